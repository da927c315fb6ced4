#pragma once

#include "training/sharer.h"

namespace libatoll::islands {

/// What it makes is a Stepper too.
using MakePeer = std::function<std::unique_ptr<training::Sharer>(Model, DiLoCoOptions)>;

/// A collective, which gives a Rank. Only the first calls `make_peer`, as it joins.
std::unique_ptr<training::Member> make_rank(DiLoCo* run, Group group, Model model,
                                            const DiLoCoOptions& options, MakePeer make_peer);

}  // namespace libatoll::islands
