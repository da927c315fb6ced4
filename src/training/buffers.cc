#include "training/buffers.h"

#include <algorithm>
#include <cmath>

#include "atoll/error.h"
#include "base/bytes.h"
#include "base/hash.h"
#include "group/array_reduction.h"
#include "group/transfer.h"
#include "kernels/device.h"
#include "kernels/numbers.h"

namespace libatoll::training {
namespace {

double load(DType dtype, const std::byte* array, std::size_t i) {
  if (dtype == DType::float64) return kernels::read<double>(array, i);
  return kernels::with_float_type(
      dtype, [&]<class T>(T) { return kernels::widen(kernels::read<T>(array, i)); });
}

void store(DType dtype, double value, std::byte* array, std::size_t i) {
  if (dtype == DType::float64) return kernels::write(value, array, i);
  kernels::with_float_type(dtype, [&]<class T>(T) {
    kernels::write(kernels::narrow<T>(static_cast<float>(value)), array, i);
  });
}

bool same(std::span<const std::byte> a, std::span<const std::byte> b) {
  return a.empty() || std::memcmp(a.data(), b.data(), a.size()) == 0;
}

}  // namespace

// Divides by the largest first, so that the sum cannot overflow.
std::vector<double> shares_of(std::vector<double> weights) {
  const double largest = std::ranges::max(weights);
  double sum = 0;
  for (double& weight : weights) sum += weight /= largest;
  for (double& weight : weights) weight /= sum;
  return weights;
}

void Buffers::rebind(std::vector<TensorView> views) {
  const auto alike = [](const TensorView& a, const TensorView& b) {
    return a.dtype == b.dtype && a.shape == b.shape;
  };
  if (!std::ranges::equal(views, views_, alike)) {
    throw std::invalid_argument(
        "the model's buffers have changed in number, dtype or shape since it joined the run");
  }
  bind(std::move(views));
}

void Buffers::read(Bytes& into) const {
  into.resize(offsets_.back());
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const auto to = part(into, i);
    kernels::copy(views_[i].place, to.data(), static_cast<const std::byte*>(views_[i].data),
                  to.size());
  }
}

// A constant is not written, so it may be in read-only or expanded memory.
void Buffers::write(const Bytes& from) const {
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const TensorView& view = views_[i];
    auto* to = static_cast<std::byte*>(view.data);
    const auto values = std::span{from}.subspan(offsets_[i], view.bytes());
    if (view.place.on_host() && same(values, {to, values.size()})) continue;
    kernels::copy(view.place, to, values.data(), values.size());
  }
}

void Buffers::capture() {
  offsets_ = {0};
  for (const TensorView& view : views_) offsets_.push_back(offsets_.back() + view.bytes());
  read(shared_);
}

void Buffers::swap_in() {
  set_aside();
  restore();
}

void Buffers::restore_untouched() {
  read(aside_);
  for (std::size_t i = 0; i < views_.size(); ++i) {
    if (same(part(aside_, i), part(local_, i)))
      copy_bytes(part(aside_, i).data(), part(shared_, i));
  }
  swap_out();
}

std::vector<std::uint32_t> Buffers::collect() {
  aside_ = {};
  read(local_);
  std::vector<std::uint32_t> changed;
  for (std::uint32_t i = 0; i < views_.size(); ++i) {
    if (!same(part(local_, i), part(shared_, i))) changed.push_back(i);
  }
  return changed;
}

bool Buffers::changes_are_finite() const {
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const DType dtype = views_[i].dtype;
    const auto now = std::span{local_}.subspan(offsets_[i], views_[i].bytes());
    const auto before = std::span{shared_}.subspan(offsets_[i], now.size());
    if (!is_floating(dtype) || same(now, before)) continue;
    const std::size_t size = size_of(dtype);
    for (std::size_t k = 0; k * size < now.size(); ++k) {
      if (!std::isfinite(load(dtype, now.data(), k)) &&
          !same(now.subspan(k * size, size), before.subspan(k * size, size))) {
        return false;
      }
    }
  }
  return true;
}

void Buffers::exchange(Wire& wire, std::span<const std::uint32_t> changed, std::size_t source,
                       std::span<const double> shares) {
  result_.clear();
  if (changed.empty()) return;
  std::vector<std::uint32_t> floating;
  std::vector<std::uint32_t> whole;
  for (const std::uint32_t index : changed) {
    if (index >= views_.size()) throw Error("a peer named a buffer that the model does not have");
    (is_floating(views_[index].dtype) ? floating : whole).push_back(index);
  }
  result_ = shared_;
  average(wire, floating, shares);
  copy_from(wire, whole, source);
}

// In float64, the mean of equal float32 values rounds back to that value.
void Buffers::average(Wire& wire, std::span<const std::uint32_t> indices,
                      std::span<const double> weights) {
  std::vector<double> values;
  const double weight = weights[wire.rank()];
  for (const std::uint32_t index : indices) {
    const TensorView& view = views_[index];
    for (std::size_t k = 0, count = view.count(); k < count; ++k) {
      values.push_back(weight > 0 ? weight * load(view.dtype, part(local_, index).data(), k) : 0);
    }
  }
  std::vector<bool> contributes;
  for (const double share : weights) contributes.push_back(share > 0);
  const TensorView all(std::span{values});
  Parcel parcel({&all, 1}, Compression::none);
  ArrayReduction sum(wire, {&parcel, 1}, {.parts = wire.size()});
  sum.set_output(parcel, false);
  reduce_directly(wire, sum, contributes);

  const double* next = values.data();
  for (const std::uint32_t index : indices) {
    const TensorView& view = views_[index];
    std::byte* to = part(result_, index).data();
    for (std::size_t k = 0, count = view.count(); k < count; ++k, ++next) {
      // A sum that is not finite holds a constant that some peer has not replaced yet.
      if (std::isfinite(*next)) store(view.dtype, *next, to, k);
    }
  }
}

void Buffers::copy_from(Wire& wire, std::span<const std::uint32_t> indices, std::size_t source) {
  Bytes packed;
  for (const std::uint32_t index : indices) {
    const auto values = part(wire.rank() == source ? local_ : shared_, index);
    packed.insert(packed.end(), values.begin(), values.end());
  }
  std::vector<std::size_t> others;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    if (rank != source) others.push_back(rank);
  }
  hand_out(wire, source, others, packed);

  std::size_t offset = 0;
  for (const std::uint32_t index : indices) {
    const auto to = part(result_, index);
    copy_bytes(to.data(), std::span{packed}.subspan(offset, to.size()));
    offset += to.size();
  }
}

void Buffers::adopt_result() {
  if (!result_.empty()) shared_ = std::exchange(result_, {});
}

void Buffers::apply() {
  adopt_result();
  local_ = {};
  restore();
}

std::uint64_t Buffers::fingerprint() const { return hash(shared_); }

}  // namespace libatoll::training
