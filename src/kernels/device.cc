#include "kernels/device.h"

#include <algorithm>
#include <array>
#include <new>

#include "kernels/convert.h"
#include "kernels/elsewhere.h"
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
  if (place.gpu < 0) return std::make_unique<Finished>();
  return gpu::load_module().record(place);
}

void copy(const Place& place, std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_async(place, to, from, bytes)->wait();
}

std::unique_ptr<Event> copy_async(const Place& place, std::byte* to, const std::byte* from,
                                  std::size_t bytes) {
  if (place.on_host()) {
    std::copy_n(from, bytes, to);
  } else if (place.elsewhere != nullptr) {
    place.elsewhere->copy(to, from, bytes);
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

// Growing by half keeps a run of rising sizes from allocating again each time.
std::byte* Reusable::fit(const Place& place, std::size_t bytes) {
  if (bytes <= size_ && place.gpu == gpu_) return get();
  const std::size_t larger = std::max({bytes, size_ + size_ / 2, std::size_t{1}});
  memory_.reset();
  size_ = 0;
  memory_ = allocate_(place, larger);
  size_ = larger;
  gpu_ = place.gpu;
  return get();
}

// The device folds equal slices into their least and greatest values, and the host does the rest.
double peak(const TensorView& values, Reusable& pinned, ThreadPool& pool) {
  const auto* data = static_cast<const std::byte*>(values.data);
  const std::size_t count = values.count();
  if (values.place.on_host()) return peak(values.dtype, data, count);

  std::array<const std::byte*, 64> slices{};
  const std::size_t size = size_of(values.dtype);
  const std::size_t slice = count / slices.size() / 8 * 8;
  const std::size_t rest = count - slice * slices.size();
  for (std::size_t i = 0; i < slices.size(); ++i) slices[i] = data + i * slice * size;
  std::byte* const folded = pinned.fit(values.place, (2 * slice + rest) * size);
  reduce(values.place, values.dtype, Op::min, slices, folded, slice, pool);
  reduce(values.place, values.dtype, Op::max, slices, folded + slice * size, slice, pool);
  copy(values.place, folded + 2 * slice * size, data + (count - rest) * size, rest * size);
  return peak(values.dtype, folded, 2 * slice + rest);
}

}  // namespace libatoll::kernels
