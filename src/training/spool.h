#pragma once

#include <cstddef>
#include <span>

#include "net/real/fd.h"

namespace libatoll::training {

/// Bytes in a file of the temporary folder, which has no name and goes with the process. It is made
/// at the first write. Calls throw Error.
class Spool {
 public:
  void write(std::size_t offset, std::span<const std::byte> bytes);
  void read(std::size_t offset, std::span<std::byte> bytes) const;

 private:
  net::Fd file_;
};

}  // namespace libatoll::training
