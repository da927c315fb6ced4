#include "group/window_values.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <mutex>
#include <stdexcept>

#include "group/description.h"
#include "group/parcel.h"
#include "kernels/columns.h"
#include "kernels/convert.h"
#include "kernels/cpu/pages.h"
#include "kernels/reduce.h"
#include "kernels/weighted_sum.h"

namespace libatoll::windows {
namespace {

constexpr std::size_t kPieceBytes = 256 << 10;
constexpr std::size_t kLeastPagedBytes = 2 << 20;

std::byte* start_of(const TensorView& array) { return static_cast<std::byte*>(array.data); }

bool is_finite(DType dtype, const std::byte* values, std::size_t bytes) {
  return !is_floating(dtype) || std::isfinite(kernels::peak(dtype, values, bytes / size_of(dtype)));
}

void copy_piece(std::byte* to, const std::byte* from, std::size_t bytes, bool cold) {
  cold ? kernels::copy_past_cache(to, from, bytes) : void(std::memcpy(to, from, bytes));
}

// Weights that are rounded to float32 do not add up to 1, so push-sum's estimates would drift.
void sum_in_float64(DType dtype, std::span<const kernels::Addend> terms, std::byte* out,
                    std::size_t count) {
  kernels::Rows rows{dtype, count};
  kernels::Blend how{.mix = kernels::Matrix(1)};
  for (const auto& [values, weight] : terms) {
    rows.data.push_back(values);
    how.mix[0].push_back(weight);
  }
  ThreadPool alone(1);
  kernels::Workspace workspace(alone);
  kernels::blend(rows, how, out, workspace);
}

// Integers have no weight but 1.
void sum_pieces(DType dtype, std::span<const kernels::Addend> terms, bool precise, std::byte* out,
                std::size_t bytes) {
  const std::size_t count = bytes / size_of(dtype);
  if (terms.empty()) return void(std::memset(out, 0, bytes));
  if (precise && dtype != DType::float64) return sum_in_float64(dtype, terms, out, count);
  if (is_floating(dtype)) return kernels::weighted_sum(dtype, terms, out, count);
  std::vector<const std::byte*> inputs(terms.size());
  std::ranges::transform(terms, inputs.begin(), &kernels::Addend::values);
  ThreadPool alone(1);
  kernels::reduce(dtype, Op::sum, inputs, out, count, alone);
}

}  // namespace

class Values::Spares {
 public:
  Block take(std::size_t bytes) {
    if (const std::lock_guard lock(mutex_); !blocks_.empty()) {
      Block block = std::move(blocks_.back());
      blocks_.pop_back();
      return block;
    }
    if (bytes < kLeastPagedBytes) return kernels::allocate_scratch({}, bytes);
    const auto pages = std::make_shared<kernels::cpu::Pages>(bytes);
    return {pages, pages->data()};
  }
  void give(Block block) {
    const std::lock_guard lock(mutex_);
    if (open_) blocks_.push_back(std::move(block));
  }
  void close() {
    const std::lock_guard lock(mutex_);
    open_ = false;
    blocks_.clear();
  }

 private:
  std::mutex mutex_;
  std::vector<Block> blocks_;
  bool open_ = true;
};

Values::Values(const WindowArrays& like) : like_(like), spares_(std::make_shared<Spares>()) {
  for (TensorView& array : like_.views) {
    if (std::ranges::any_of(array.shape, [](std::int64_t length) { return length < 0; }))
      throw std::invalid_argument("a shape has a negative length");
    array.data = nullptr;
    bytes_ += array.bytes();
  }
}

void Values::check(const WindowArrays& arrays, std::string_view name) const {
  if (arrays.views.size() != like_.views.size() || arrays.form != like_.form) {
    throw std::invalid_argument(
        fmt::format("{} must have the same arrays, lists and keys as the window", name));
  }
  for (std::size_t i = 0; i < like_.views.size(); ++i) {
    const TensorView& given = arrays.views[i];
    if (given.dtype == like_.views[i].dtype && given.shape == like_.views[i].shape) continue;
    throw std::invalid_argument(fmt::format("{} has {} where the window has {}", name,
                                            description::describe(given),
                                            description::describe(like_.views[i])));
  }
}

void Values::require_floating(std::string_view what) const {
  const auto other = std::ranges::find_if_not(like_.views, is_floating, &TensorView::dtype);
  if (other == like_.views.end()) return;
  throw std::invalid_argument(
      fmt::format("{} is for floating values, and the window has {}; open it with a floating type",
                  what, to_string(other->dtype)));
}

Block Values::allocate() const {
  Block memory = spares_->take(bytes_);
  std::byte* const data = memory.get();
  return {data, [spares = spares_, memory = std::move(memory)](std::byte*) mutable {
            spares->give(std::move(memory));
          }};
}

void Values::stop_reusing() const { spares_->close(); }

template <class Visit>
bool Values::all_pieces(Visit visit) const {
  std::size_t offset = 0;
  for (std::size_t i = 0; i < like_.views.size(); ++i) {
    const std::size_t bytes = like_.views[i].bytes();
    for (std::size_t at = 0; at < bytes; at += kPieceBytes) {
      if (!visit(i, at, offset + at, std::min(kPieceBytes, bytes - at))) return false;
    }
    offset += bytes;
  }
  return true;
}

Block Values::copy(const WindowArrays& x) const {
  const Block block = allocate();
  const bool finite = all_pieces([&](auto i, auto at, auto offset, auto bytes) {
    const TensorView& array = x.views[i];
    std::byte* const to = block.get() + offset;
    if (array.place.on_host()) {
      copy_piece(to, start_of(array) + at, bytes, outgrows_cache(bytes_));
    } else if (at == 0) {
      kernels::copy(array.place, to, start_of(array), array.bytes());
    }
    return is_finite(array.dtype, array.place.on_host() ? start_of(array) + at : to, bytes);
  });
  return finite ? block : nullptr;
}

void Values::fill(const Block& block, std::size_t offset, std::span<const std::byte> piece) const {
  if (!piece.empty())
    copy_piece(block.get() + offset, piece.data(), piece.size(), outgrows_cache(bytes_));
}

// A sum that overflows is found when it is read.
void Values::add(Load& sum, Load more, bool in_place) const {
  if (!more.block) return;
  if (more.replaces || !sum.block) return void(sum = std::move(more));
  const double weight = sum.weight + more.weight;
  const bool pushed = weight > 0 && sum.factor == sum.weight && more.factor == more.weight;
  const double factor = pushed ? weight : 1;
  Block block = in_place ? more.block : allocate();
  all_pieces([&](auto i, auto, auto offset, auto bytes) {
    const kernels::Addend terms[] = {{sum.block.get() + offset, sum.factor / factor},
                                     {more.block.get() + offset, more.factor / factor}};
    sum_pieces(like_.views[i].dtype, terms, pushed, block.get() + offset, bytes);
    return true;
  });
  sum = {std::move(block), factor, weight, sum.replaces};
}

// An array on a GPU goes through a block, down before its first piece and up after its last.
Values::Flaw Values::mix(const WindowArrays* x, double factor, std::span<const Load> loads,
                         const WindowArrays& out, std::byte* kept) const {
  Block staging;
  const auto on_host = [&](const TensorView& array, std::size_t at, std::size_t offset) {
    if (array.place.on_host()) return start_of(array) + at;
    if (!staging) staging = allocate();
    return staging.get() + offset;
  };
  const bool cold = outgrows_cache(bytes_);
  const bool precise = std::ranges::any_of(loads, [](const Load& one) { return one.weight > 0; });
  std::unique_ptr<std::byte[]> room;
  std::vector<kernels::Addend> terms;
  Flaw flaw = Flaw::none;
  all_pieces([&](auto i, auto at, auto offset, auto bytes) {
    const TensorView& result = out.views[i];
    std::byte* const own = x != nullptr ? on_host(x->views[i], at, offset) : nullptr;
    if (own != nullptr && at == 0 && !x->views[i].place.on_host())
      kernels::copy(x->views[i].place, own, start_of(x->views[i]), result.bytes());
    terms.clear();
    if (own != nullptr) terms.push_back({own, factor});
    for (const Load& load : loads) {
      if (load.block) terms.push_back({load.block.get() + offset, load.factor});
    }

    // The input must outlast the sum, to tell whose flaw it is.
    std::byte* const to = on_host(result, at, offset);
    std::byte* const keep = kept != nullptr ? kept + offset : nullptr;
    std::byte* made = cold ? nullptr : to != own ? to : keep;
    if (made == nullptr && !room)
      room = std::make_unique_for_overwrite<std::byte[]>(std::min(bytes_, kPieceBytes));
    if (made == nullptr) made = room.get();
    sum_pieces(result.dtype, terms, precise, made, bytes);
    if (!is_finite(result.dtype, made, bytes)) {
      flaw = own != nullptr && !is_finite(result.dtype, own, bytes) ? Flaw::input : Flaw::overflow;
      return false;
    }
    if (to != made) copy_piece(to, made, bytes, cold && to != own);
    if (keep != nullptr && keep != made) copy_piece(keep, made, bytes, cold);
    if (!result.place.on_host() && at + bytes == result.bytes())
      kernels::copy(result.place, start_of(result), to - at, result.bytes());
    return true;
  });
  return flaw;
}

}  // namespace libatoll::windows
