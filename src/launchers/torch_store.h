#pragma once

#include <memory>

#include "launchers/board.h"
#include "net/address.h"

namespace libatoll::launchers {

/// A client of PyTorch's TCPStore, with keys under "atoll/". Throws Error if none listens.
std::unique_ptr<Board> open_torch_store(const net::Address& address, Wait& wait);

}  // namespace libatoll::launchers
