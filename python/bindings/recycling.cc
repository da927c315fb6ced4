// Memory for large results. The system's allocator gives it back to the kernel when they are freed,
// and fresh pages cost several times what an all-reduce into them does.

#include <sys/mman.h>

#include <algorithm>
#include <list>

#include "bindings.h"

namespace libatoll::python {
namespace {

constexpr std::size_t kMostSpares = 8;
constexpr std::size_t kMostSpareBytes = 256 << 20;

class Mapping {
 public:
  explicit Mapping(std::size_t size)
      : bytes(size),
        data(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (data == MAP_FAILED) throw std::bad_alloc();
    madvise(data, size, MADV_HUGEPAGE);
  }
  ~Mapping() { munmap(data, bytes); }
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  const std::size_t bytes;
  void* const data;
};

// The newest first. The GIL guards it, and an array may outlive every destructor.
using Mappings = std::list<Mapping>;
Mappings& spares() {
  static auto* const all = new Mappings;
  return *all;
}

void recycle(void* held) noexcept {
  const std::unique_ptr<Mappings> one(static_cast<Mappings*>(held));
  if (one->front().bytes > kMostSpareBytes) return;
  Mappings& all = spares();
  all.splice(all.begin(), *one);
  std::size_t count = 0;
  std::size_t bytes = 0;
  all.remove_if([&](const Mapping& spare) {
    return ++count > kMostSpares || (bytes += spare.bytes) > kMostSpareBytes;
  });
}

nb::ndarray<nb::numpy, std::uint8_t> recycled(std::size_t bytes) {
  auto one = std::make_unique<Mappings>();
  const auto spare = std::ranges::find(spares(), bytes, &Mapping::bytes);
  if (spare != spares().end()) {
    one->splice(one->begin(), spares(), spare);
  } else {
    one->emplace_back(bytes);
  }
  void* const data = one->front().data;
  return {data, {bytes}, nb::capsule(one.release(), recycle)};
}

}  // namespace

void bind_recycling(nb::module_& module) { module.def("recycled", &recycled, nb::arg("bytes")); }

}  // namespace libatoll::python
