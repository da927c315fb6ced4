#include "group/staging.h"

#include <algorithm>
#include <utility>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll {
namespace {

constexpr std::size_t kBatch = 2 << 20;
// Downloads stay only this far ahead, so that uploads do not queue behind them all.
constexpr std::size_t kBatchesAhead = 4;

std::size_t batches_in(std::size_t bytes) { return (bytes + kBatch - 1) / kBatch; }

template <class Byte>
std::span<Byte> batch_of(std::span<Byte> all, std::size_t index) {
  return all.subspan(index * kBatch, std::min(kBatch, all.size() - index * kBatch));
}

}  // namespace

Staging::~Staging() {
  try {
    if (last_) last_->wait();
  } catch (const Error& error) {
    log::write(log::Level::debug, error.what());  // CUDA may have shut down with the process.
  }
}

// Growing by half keeps a run of rising sizes from pinning memory again each time.
std::byte* Staging::Pinned::fit(const Place& place, std::size_t bytes) {
  if (bytes > size) {
    const std::size_t larger = std::max(bytes, size + size / 2);
    *this = {};
    *this = {kernels::allocate_pinned(place, larger), larger};
  }
  return memory.get();
}

TensorView Staging::input(const TensorView& tensor) {
  if (last_) std::exchange(last_, nullptr)->wait();
  place_ = tensor.place;
  source_ = {static_cast<const std::byte*>(tensor.data), tensor.bytes()};
  downloads_.clear();
  destination_ = {};
  return {input_.fit(place_, source_.size()), tensor.dtype, tensor.shape};
}

std::byte* Staging::output(void* to, std::size_t bytes) {
  return open_output(output_.fit(place_, bytes), to, bytes);
}

std::byte* Staging::output_in_place(void* to) {
  return open_output(input_.memory.get(), to, source_.size());
}

std::byte* Staging::open_output(std::byte* host, void* to, std::size_t bytes) {
  destination_ = {static_cast<std::byte*>(to), bytes};
  written_.assign(batches_in(bytes), 0);
  return result_ = host;
}

void Staging::need(std::span<const std::byte> input) {
  if (input.empty()) return;
  std::byte* const host = input_.memory.get();
  const std::size_t end = batches_in(input.data() - host + input.size());
  while (downloads_.size() < std::min(end + kBatchesAhead, batches_in(source_.size()))) {
    const auto batch = batch_of(source_, downloads_.size());
    last_ =
        kernels::copy_async(place_, host + downloads_.size() * kBatch, batch.data(), batch.size());
    downloads_.push_back(last_);
  }
  // The stream's order makes all earlier batches done too.
  if (downloads_[end - 1]) std::exchange(downloads_[end - 1], nullptr)->wait();
}

void Staging::wrote(std::span<const std::byte> output) {
  if (destination_.empty()) return;
  for (std::size_t offset = output.data() - result_, end = offset + output.size(); offset < end;) {
    const std::size_t index = offset / kBatch;
    const std::size_t next = std::min(end, (index + 1) * kBatch);
    const auto batch = batch_of(destination_, index);
    written_[index] += next - std::exchange(offset, next);
    if (written_[index] < batch.size()) continue;
    last_ = kernels::copy_async(place_, batch.data(), result_ + index * kBatch, batch.size());
  }
}

}  // namespace libatoll
