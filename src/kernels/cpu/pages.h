#pragma once

#include <cstddef>

namespace libatoll::kernels::cpu {

/// Zeroed memory that costs nothing until it is touched. It comes in huge pages where the system
/// has them, and a forked child does not share it, so a DataLoader causes no copy-on-write.
class Pages {
 public:
  /// Throws std::bad_alloc.
  explicit Pages(std::size_t bytes);
  ~Pages();
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;

  std::byte* data() const { return data_; }

  /// Hands the memory after the first `bytes` back to the system. It stays usable.
  void trim(std::size_t bytes);

 private:
  std::size_t mapped_;
  std::byte* mapping_;
  std::byte* data_;
};

}  // namespace libatoll::kernels::cpu
