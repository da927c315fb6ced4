#include "kernels/cpu/pages.h"

#include <sys/mman.h>

#include <cstdint>
#include <new>

namespace libatoll::kernels::cpu {
namespace {

constexpr std::size_t kHugePage = 2 << 20;

std::byte* next_huge_page(std::byte* address) {
  return address + -reinterpret_cast<std::uintptr_t>(address) % kHugePage;
}

}  // namespace

Pages::Pages(std::size_t bytes) : mapped_(bytes + kHugePage) {
  void* mapping = mmap(nullptr, mapped_, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = static_cast<std::byte*>(mapping);
  data_ = next_huge_page(mapping_);
  // Both are hints: a kernel that refuses them is only slower.
  madvise(mapping_, mapped_, MADV_WIPEONFORK);
  madvise(data_, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

Pages::~Pages() { munmap(mapping_, mapped_); }

void Pages::trim(std::size_t bytes) {
  std::byte* const from = next_huge_page(data_ + bytes);
  if (from < mapping_ + mapped_) madvise(from, mapping_ + mapped_ - from, MADV_DONTNEED);
}

}  // namespace libatoll::kernels::cpu
