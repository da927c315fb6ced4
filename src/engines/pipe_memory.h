#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <memory>
#include <new>

namespace libatoll::engines {

/// Pages that cost nothing until they are used. A forked child does not get them, so that the
/// parent's stay where a network card was told they are.
inline std::shared_ptr<std::byte> make_pipe_memory(std::size_t bytes) {
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  ::madvise(pages, bytes, MADV_DONTFORK);
  return {static_cast<std::byte*>(pages), [bytes](std::byte* first) { ::munmap(first, bytes); }};
}

}  // namespace libatoll::engines
