#include "training/buckets.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "kernels/device.h"
#include "kernels/reduce.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kSmallestBucket = 1 << 20;
constexpr std::size_t kLargestBucket = 25 << 20;
constexpr std::size_t kCopyTaskBytes = 1 << 20;

}  // namespace

Buckets::Buckets(const Tensors& tensors, const DataParallelOptions& options)
    : tensors_(tensors), compression_(options.compression), sparse_(options.sparse) {
  for (TensorView& view : tensors.with(Role::trained)) slots_.push_back({std::move(view)});
  if (slots_.empty()) throw std::invalid_argument("the model has nothing to train");
  place_ = slots_[0].like.place;
  for (const std::size_t index : sparse_) {
    const std::string& name = tensors.name_of_trained(index);
    if (std::exchange(slots_[index].sparse, true) || slots_[index].like.shape.empty()) {
      throw std::invalid_argument(name + " is listed as sparse twice, or has no rows");
    }
  }
  std::vector<std::uint32_t> order;
  for (auto index = static_cast<std::uint32_t>(slots_.size()); index-- > 0;) {
    if (slots_[index].sparse) continue;
    order.push_back(index);
    total_bytes_ += slots_[index].like.bytes();
  }
  bucket_bytes_ =
      options.bucket_bytes.value_or(std::clamp(total_bytes_ / 8, kSmallestBucket, kLargestBucket));
  arrange(order);
}

void Buckets::arrange(const std::vector<std::uint32_t>& order) {
  if (order.size() != slots_.size() - sparse_.size()) return;
  std::vector<bool> seen(slots_.size());
  for (const std::uint32_t index : order) {
    if (index >= slots_.size() || slots_[index].sparse || seen[index]) return;
    seen[index] = true;
  }

  order_ = order;
  buckets_.clear();
  std::size_t offset = 0;
  std::size_t start = 0;
  for (const std::uint32_t index : order) {
    Slot& slot = slots_[index];
    // A large tensor does not hold up the small ones before it.
    if (buckets_.empty() || (offset - start >= bucket_bytes_ / 2 &&
                             offset - start + slot.like.bytes() > bucket_bytes_)) {
      buckets_.emplace_back();
      start = offset;
    }
    buckets_.back().tensors.push_back(index);
    buckets_.back().given += slot.gradient ? 1 : 0;
    slot.bucket = buckets_.size() - 1;
    slot.offset = offset;
    offset += slot.like.bytes();
  }
}

void Buckets::check(std::size_t index, const Gradient& gradient) const {
  if (index >= slots_.size()) tensors_.name_of_trained(index);
  const Slot& slot = slots_[index];
  const TensorView& values = gradient.values;
  const auto& rows = gradient.rows;
  const std::ptrdiff_t free_axes = slot.sparse ? 1 : 0;
  if (values.dtype == slot.like.dtype && values.place.gpu == place_.gpu &&
      values.shape.size() == slot.like.shape.size() &&
      std::equal(values.shape.begin() + free_axes, values.shape.end(),
                 slot.like.shape.begin() + free_axes) &&
      rows.has_value() == slot.sparse &&
      (!rows || (rows->dtype == DType::int64 && rows->shape == Shape{values.shape[0]}))) {
    return;
  }
  throw std::invalid_argument(fmt::format(
      "{} was {} when it joined the run, and its {}gradient is {}, or on another device",
      tensors_.name_of_trained(index), description::describe(slot.like), rows ? "sparse " : "",
      description::describe(values)));
}

bool Buckets::add(std::size_t index, Gradient gradient) {
  check(index, gradient);
  Slot& slot = slots_[index];
  const bool again = slot.gradient.has_value();
  slot.gradient = std::move(gradient);
  if (again) {
    slot.repeats = true;
    std::erase(arrivals_, index);
  } else if (!slot.sparse) {
    ++buckets_[slot.bucket].given;
  }
  arrivals_.push_back(static_cast<std::uint32_t>(index));
  return slot.sparse || slot.bucket >= next_;
}

void Buckets::require_all() const {
  for (std::size_t index = 0; index < slots_.size(); ++index) {
    if (slots_[index].gradient) continue;
    throw std::invalid_argument("no gradient was given for " + tensors_.name_of_trained(index));
  }
}

std::byte* Buckets::means() {
  if (means_ != nullptr) return means_;
  if (place_.on_host()) return means_ = pages_.emplace(total_bytes_).data();
  device_memory_ = kernels::allocate_scratch(place_, std::max<std::size_t>(total_bytes_, 1));
  return means_ = device_memory_.get();
}

std::optional<Call> Buckets::next(bool end) {
  if (next_ == buckets_.size()) return std::nullopt;
  const auto& [indices, given] = buckets_[next_];
  if (given < indices.size()) return std::nullopt;
  if (!end && std::ranges::any_of(indices, [this](auto index) { return slots_[index].repeats; })) {
    return std::nullopt;
  }
  Call call{.kind = Call::Kind::allreduce,
            .op = Op::mean,
            .form = fmt::format("the gradients of bucket {}", next_++),
            .options = {.compression = compression_}};
  for (const std::uint32_t index : indices) {
    call.in.push_back(slots_[index].gradient->values);
    call.out.push_back(mean_of(slots_[index]));
  }
  return call;
}

TensorView Buckets::mean_of(const Slot& slot) {
  TensorView mean = slot.gradient->values;
  mean.data = slot.gradient->mean != nullptr ? slot.gradient->mean : means() + slot.offset;
  return mean;
}

void Buckets::await_gradients() const {
  std::set<void*> streams;
  for (const Slot& slot : slots_) {
    const Place& place = slot.gradient->values.place;
    if (streams.insert(place.stream).second) kernels::record(place)->wait();
  }
}

std::vector<TensorView> Buckets::dense() const {
  std::vector<TensorView> views;
  for (const Slot& slot : slots_) {
    if (!slot.sparse) views.push_back(slot.gradient->values);
  }
  return views;
}

std::vector<TensorView> Buckets::dense_means() {
  std::vector<TensorView> views;
  for (const Slot& slot : slots_) {
    if (!slot.sparse) views.push_back(mean_of(slot));
  }
  return views;
}

std::vector<std::uint32_t> Buckets::unused() const {
  std::vector<std::uint32_t> indices;
  for (std::uint32_t index = 0; index < slots_.size(); ++index) {
    if (!slots_[index].gradient->used) indices.push_back(index);
  }
  return indices;
}

std::vector<std::uint32_t> Buckets::order_seen() const {
  std::vector<std::uint32_t> order = arrivals_;
  std::erase_if(order, [this](std::uint32_t index) { return slots_[index].sparse; });
  return order;
}

std::vector<TensorView> Buckets::sparse(bool contributes) const {
  std::vector<TensorView> arrays;
  for (const std::size_t index : sparse_) {
    const Gradient& gradient = *slots_[index].gradient;
    for (TensorView array : {*gradient.rows, gradient.values}) {
      if (!contributes) array.shape[0] = 0;
      arrays.push_back(std::move(array));
    }
  }
  return arrays;
}

void Buckets::apply(ThreadPool& pool) const {
  struct Copy {
    std::byte* to;
    const std::byte* from;
    std::size_t bytes;
  };
  std::vector<Copy> copies;
  for (const Slot& slot : slots_) {
    if (slot.sparse || slot.gradient->mean != nullptr) continue;
    const TensorView& gradient = slot.gradient->values;
    auto* const to = static_cast<std::byte*>(gradient.data);
    const std::size_t bytes = gradient.bytes();
    if (!place_.on_host() && bytes > 0) {
      kernels::copy_async(gradient.place, to, means_ + slot.offset, bytes);
    }
    for (std::size_t done = 0; place_.on_host() && done < bytes; done += kCopyTaskBytes) {
      copies.push_back(
          {to + done, means_ + slot.offset + done, std::min(kCopyTaskBytes, bytes - done)});
    }
  }
  const bool cold = outgrows_cache(total_bytes_);
  const auto copy = [&](std::size_t task) {
    const auto [to, from, bytes] = copies[task];
    cold ? kernels::copy_past_cache(to, from, bytes) : void(std::memcpy(to, from, bytes));
  };
  if (total_bytes_ > kCopyTaskBytes && !copies.empty()) return pool.run(copies.size(), copy);
  for (std::size_t task = 0; task < copies.size(); ++task) copy(task);
}

void Buckets::clear() {
  for (Slot& slot : slots_) slot.gradient.reset();
  for (Bucket& bucket : buckets_) bucket.given = 0;
  arrivals_.clear();
  next_ = 0;
}

}  // namespace libatoll::training
