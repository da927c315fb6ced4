#include "kernels/device.h"

#include <algorithm>
#include <new>

#include "kernels/fold.h"
#include "kernels/gpu/module.h"
#include "kernels/reduce.h"

namespace libatoll::kernels {
namespace {

class Finished final : public Event {
 public:
  bool done() override { return true; }
  void wait() override {}
};

Buffer allocate_on_host(std::size_t bytes) {
  static constexpr std::align_val_t kLine{64};
  return {static_cast<std::byte*>(::operator new(bytes, kLine)),
          [](std::byte* data) { ::operator delete(data, kLine); }};
}

}  // namespace

int count_gpus() { return gpu::load_module().count_gpus(); }

Buffer allocate_pinned(const Place& place, std::size_t bytes) {
  return place.on_host() ? allocate_on_host(bytes)
                         : gpu::load_module().allocate_pinned(place, bytes);
}

Buffer allocate_scratch(const Place& place, std::size_t bytes) {
  return place.on_host() ? allocate_on_host(bytes)
                         : gpu::load_module().allocate_scratch(place, bytes);
}

std::unique_ptr<Event> record(const Place& place) {
  if (place.on_host()) return std::make_unique<Finished>();
  return gpu::load_module().record(place);
}

void copy(const Place& place, std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_async(place, to, from, bytes)->wait();
}

std::unique_ptr<Event> copy_async(const Place& place, std::byte* to, const std::byte* from,
                                  std::size_t bytes) {
  if (place.on_host()) {
    std::copy_n(from, bytes, to);
  } else {
    gpu::load_module().copy(place, to, from, bytes);
  }
  return record(place);
}

void reduce(const Place& place, DType dtype, Op op, std::span<const std::byte* const> inputs,
            std::byte* out, std::size_t count, ThreadPool& pool) {
  if (place.on_host()) return reduce(dtype, op, inputs, out, count, pool);
  check_reduction(dtype, op, inputs.size());
  gpu::load_module().reduce(place, dtype, op, inputs, out, count);
}

}  // namespace libatoll::kernels
