#pragma once

#include "engines/gloo/module.h"

namespace libatoll::engines::gloo {

bool offers(const NativeCall& call);

std::unique_ptr<Collective> start_collective(const NativeCall& call,
                                             std::vector<std::shared_ptr<Connection>> connections,
                                             Collective::Reduce reduce, net::Task finished);

}  // namespace libatoll::engines::gloo
