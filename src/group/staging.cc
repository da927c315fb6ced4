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

std::size_t total_bytes(std::span<const TensorView> arrays) {
  std::size_t bytes = 0;
  for (const TensorView& array : arrays) bytes += array.bytes();
  return bytes;
}

}  // namespace

Staging::~Staging() {
  try {
    if (last_) last_->wait();
  } catch (const Error& error) {
    log::write(log::Level::debug, error.what());  // CUDA may have shut down with the process.
  }
}

std::vector<TensorView> Staging::Mirror::open(std::span<const TensorView> views,
                                              std::byte* copies) {
  *this = {.host = copies};
  std::vector<TensorView> on_host;
  for (const TensorView& view : views) {
    on_host.emplace_back(host + offsets.back(), view.dtype, view.shape);
    arrays.push_back(static_cast<std::byte*>(view.data));
    offsets.push_back(offsets.back() + view.bytes());
  }
  return on_host;
}

template <class Copy>
void Staging::Mirror::for_each_part(std::size_t batch, Copy copy) const {
  const std::size_t end = std::min((batch + 1) * kBatch, offsets.back());
  for (std::size_t offset = batch * kBatch; offset < end;) {
    const std::size_t index = std::ranges::upper_bound(offsets, offset) - offsets.begin() - 1;
    const std::size_t next = std::min(end, offsets[index + 1]);
    copy(arrays[index] + (offset - offsets[index]), host + offset, next - offset);
    offset = next;
  }
}

std::vector<TensorView> Staging::input(const Place& place, std::span<const TensorView> arrays) {
  if (last_) std::exchange(last_, nullptr)->wait();
  place_ = place;
  downloads_.clear();
  return source_.open(arrays, input_.fit(place_, total_bytes(arrays)));
}

std::vector<TensorView> Staging::output(std::span<const TensorView> arrays, bool over_input) {
  const std::size_t bytes = total_bytes(arrays);
  written_.assign(batches_in(bytes), 0);
  return destination_.open(arrays, over_input ? source_.host : output_.fit(place_, bytes));
}

void Staging::need(std::span<const std::byte> input) {
  if (input.empty()) return;
  const std::size_t end = batches_in(input.data() - source_.host + input.size());
  while (downloads_.size() < std::min(end + kBatchesAhead, batches_in(source_.offsets.back()))) {
    source_.for_each_part(downloads_.size(), [&](std::byte* array, std::byte* host, auto bytes) {
      last_ = kernels::copy_async(place_, host, array, bytes);
    });
    downloads_.push_back(last_);
  }
  // The stream's order makes all earlier batches done too.
  if (downloads_[end - 1]) std::exchange(downloads_[end - 1], nullptr)->wait();
}

void Staging::wrote(std::span<const std::byte> output) {
  const std::size_t total = destination_.offsets.back();
  for (std::size_t offset = output.data() - destination_.host, end = offset + output.size();
       offset < end;) {
    const std::size_t batch = offset / kBatch;
    const std::size_t next = std::min(end, (batch + 1) * kBatch);
    written_[batch] += next - std::exchange(offset, next);
    if (written_[batch] < std::min(kBatch, total - batch * kBatch)) continue;
    destination_.for_each_part(batch, [&](std::byte* array, std::byte* host, auto bytes) {
      last_ = kernels::copy_async(place_, array, host, bytes);
    });
  }
}

}  // namespace libatoll
