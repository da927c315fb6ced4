#include "kernels/cpu/columns.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/targets.h"
#include "kernels/cpu/tiles.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/columns.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

using DoubleTag = hn::ScalableTag<double>;
using Doubles = hn::Vec<DoubleTag>;
constexpr DoubleTag kDoubles;
constexpr std::size_t kWide = hn::MaxLanes(kDoubles);

// Processors follow only a few streams by themselves, and here there is one for each row.
constexpr std::size_t kAheadBytes = 1024;

HWY_INLINE void fetch(const std::byte* from, std::size_t bytes) {
#pragma GCC unroll 8
  for (std::size_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(from + i, 0, 2);
}

HWY_INLINE void fetch_ahead(const void* values, std::size_t bytes) {
  fetch(static_cast<const std::byte*>(values) + kAheadBytes, bytes);
}

HWY_INLINE Doubles load_doubles(const double* from) { return hn::LoadU(kDoubles, from); }
HWY_INLINE Doubles load_doubles(const float* from) {
  return hn::PromoteTo(kDoubles, hn::LoadU(hn::Rebind<float, DoubleTag>(), from));
}

HWY_INLINE void store_doubles(Doubles x, double* to) { hn::StoreU(x, kDoubles, to); }
HWY_INLINE void store_doubles(Doubles x, float* to) {
  // Highway's emulation would turn infinity into the largest float.
  if constexpr (HWY_TARGET == HWY_SCALAR || HWY_TARGET == HWY_EMU128) {
    HWY_ALIGN double lanes[kWide];
    hn::Store(x, kDoubles, lanes);
    for (std::size_t i = 0; i < kWide; ++i) to[i] = static_cast<float>(lanes[i]);
  } else {
    const hn::Rebind<float, DoubleTag> tag;
    hn::StoreU(hn::DemoteTo(tag, x), tag, to);
  }
}

HWY_INLINE double total(Doubles x) { return hn::GetLane(hn::SumOfLanes(kDoubles, x)); }

template <class T>
HWY_NOINLINE void widen_tile(const std::byte* from, float* to) {
  fetch_ahead(from, kColumns * sizeof(T));
  for (std::size_t i = 0; i < kColumns; i += kLanes) {
    hn::Store(load_floats<T>(from, i), kFloats, to + i);
  }
}

template <class T>
HWY_NOINLINE void narrow_tile(const float* from, std::byte* to) {
  for (std::size_t i = 0; i < kColumns; i += kLanes) {
    const Floats x = hn::Load(kFloats, from + i);
    store_floats<T>(hn::IfThenElse(hn::IsNaN(x), hn::Set(kFloats, from_bits(kQuietNaN)), x), to, i);
  }
}

// Values are held as A, which is the Accumulator of their dtype.
template <class A>
struct Tiles {
  using D = hn::ScalableTag<A>;
  static constexpr std::size_t kWidth = hn::MaxLanes(D());

  // A tile of a row: where it lies if that will do, and else in `buffer`, filled up with zeros.
  static HWY_INLINE const A* get(DType dtype, const std::byte* row, std::size_t first,
                                 std::size_t end, A* buffer) {
    const std::size_t size = float_size(dtype);
    if (row != nullptr && size == sizeof(A) && end - first >= kColumns) {
      return reinterpret_cast<const A*>(row) + first;
    }
    return convert(dtype, row, first, end, buffer);
  }

  static HWY_NOINLINE const A* convert(DType dtype, const std::byte* row, std::size_t first,
                                       std::size_t end, A* buffer) {
    if (row == nullptr) return static_cast<A*>(std::memset(buffer, 0, kColumns * sizeof(A)));
    const std::size_t size = float_size(dtype);
    const std::byte* from = row + first * size;
    HWY_ALIGN std::byte padded[kColumns * sizeof(A)];
    if (end - first < kColumns) {
      std::memset(padded, 0, sizeof padded);
      from = static_cast<std::byte*>(std::memcpy(padded, from, (end - first) * size));
    }
    if (size == sizeof(A)) {
      std::memcpy(buffer, from, sizeof padded);
    } else if constexpr (std::is_same_v<A, float>) {
      (dtype == DType::float16 ? widen_tile<Half> : widen_tile<BFloat>)(from, buffer);
    }
    return buffer;
  }

  static void get_all(const Recipe& recipe, std::size_t rows, std::size_t first, std::size_t end,
                      Bench<A>& bench) {
    for (std::size_t k = 0; k < rows; ++k) {
      bench.sources[k] = get(recipe.dtype, recipe.rows[k], first, end, bench.tile(k));
    }
  }

  static void put(DType dtype, const A* tile, std::byte* row, std::size_t first, std::size_t end) {
    HWY_ALIGN std::byte narrowed[kColumns * sizeof(A)];
    const void* from = tile;
    if constexpr (std::is_same_v<A, float>) {
      if (dtype != DType::float32) {
        (dtype == DType::float16 ? narrow_tile<Half> : narrow_tile<BFloat>)(tile, narrowed);
        from = narrowed;
      }
    }
    const std::size_t size = float_size(dtype);
    std::memcpy(row + first * size, from, std::min(kColumns, end - first) * size);
  }

  // Adds term(0) to term(count - 1), each a strip and its weight, to `start` if there is one.
  template <class GetTerm, class To>
  static HWY_INLINE void sum(const double* start, std::size_t count, GetTerm term, double divisor,
                             To* to) {
    constexpr std::size_t kSums = 8;
    for (std::size_t i = 0; i < kStrip; i += kSums * kWide) {
      Doubles sums[kSums];
#pragma GCC unroll 8
      for (std::size_t v = 0; v < kSums; ++v) {
        sums[v] = start == nullptr ? hn::Zero(kDoubles) : load_doubles(start + i + v * kWide);
      }
      for (std::size_t t = 0; t < count; ++t) {
        const auto [strip, weight] = term(t);
        const Doubles factor = hn::Set(kDoubles, weight);
#pragma GCC unroll 8
        for (std::size_t v = 0; v < kSums; ++v) {
          sums[v] = hn::Add(sums[v], hn::Mul(factor, load_doubles(strip + i + v * kWide)));
        }
      }
#pragma GCC unroll 8
      for (std::size_t v = 0; v < kSums; ++v) {
        if (divisor != 1) sums[v] = hn::Div(sums[v], hn::Set(kDoubles, divisor));
        store_doubles(sums[v], to + i + v * kWide);
      }
    }
  }

  // x - x has no bit set unless x is not finite.
  static HWY_INLINE hn::Vec<D> note(hn::Vec<D> flaws, hn::Vec<D> x) {
    return hn::Or(flaws, hn::Sub(x, x));
  }

  static HWY_INLINE hn::Vec<D> note(hn::Vec<D> flaws, const A* strip) {
#pragma GCC unroll 8
    for (std::size_t i = 0; i < kStrip; i += kWidth) flaws = note(flaws, hn::Load(D(), strip + i));
    return flaws;
  }

  static HWY_INLINE bool flawless(hn::Vec<D> flaws) { return hn::AllFalse(D(), hn::IsNaN(flaws)); }

  // Leaves one strip of the recipe's values in the bench, with the kept ones in their order.
  static HWY_NOINLINE bool order(const Recipe& recipe, std::size_t column, Bench<A>& bench) {
    const A* const* const sources = bench.sources.data();
    A* const strips = bench.strip(0);
    auto flaws = hn::Zero(D());
    for (std::size_t k = 0; k < recipe.values; ++k) {
      A* const strip = strips + k * kStrip;
      if (recipe.starts != nullptr) {
        const Term* const terms = recipe.terms + recipe.starts[k];
        const std::size_t count = recipe.starts[k + 1] - recipe.starts[k];
        const auto term = [&](std::size_t t) {
          return std::pair(sources[terms[t].row] + column, terms[t].weight);
        };
        sum(nullptr, count, term, 1, strip);
        flaws = note(flaws, strip);
        continue;
      }
      const A* const from = sources[k] + column;
      fetch_ahead(from, kStrip * sizeof(A));
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kStrip; i += kWidth) {
        const auto x = hn::LoadU(D(), from + i);
        flaws = note(flaws, x);
        hn::Store(x, D(), strip + i);
      }
    }
    for (const Comparator pair : std::span(recipe.network, recipe.comparators)) {
      A* const low = strips + pair.low * kStrip;
      A* const high = strips + pair.high * kStrip;
#pragma GCC unroll 8
      for (std::size_t i = 0; i < kStrip; i += kWidth) {
        const auto a = hn::Load(D(), low + i);
        const auto b = hn::Load(D(), high + i);
        hn::Store(hn::Min(a, b), D(), low + i);
        hn::Store(hn::Max(a, b), D(), high + i);
      }
    }
    return flawless(flaws);
  }

  static HWY_NOINLINE void deviate(const Recipe& recipe, const A* strips, A* to) {
    const auto kept = static_cast<double>(recipe.kept());
    const double scale = recipe.scale();
    for (std::size_t i = 0; i < kStrip; i += kWide) {
      const auto value = [&](std::size_t k) { return load_doubles(strips + k * kStrip + i); };
      Doubles mean = hn::Zero(kDoubles);
      Doubles squares = mean;
      for (std::size_t k = 0; k < recipe.kept(); ++k) {
        mean = hn::Add(mean, hn::Mul(hn::Set(kDoubles, scale), value(k)));
      }
      mean = hn::Div(mean, hn::Set(kDoubles, kept * scale));
      for (std::size_t k = 0; k < recipe.kept(); ++k) {
        const Doubles gap = hn::Sub(value(k), mean);
        squares = hn::Add(squares, hn::Mul(gap, gap));
      }
      const Doubles deviation = hn::Sqrt(hn::Div(squares, hn::Set(kDoubles, kept - 1)));
      store_doubles(hn::Add(mean, hn::Mul(hn::Set(kDoubles, recipe.deviations), deviation)),
                    to + i);
    }
  }

  // A blend that is one weighted sum. Memory is fastest for a few long runs at a time, so the sums
  // of a span wait in the cache while the rows go by in groups.
  static HWY_NOINLINE bool add_up(const Recipe& recipe, std::size_t first, std::size_t end,
                                  Bench<A>& bench, std::byte* out) {
    const bool mixed = recipe.starts != nullptr;
    const std::size_t count = mixed ? recipe.starts[1] : recipe.values;
    const double scale = recipe.scale();
    const double divisor = static_cast<double>(recipe.kept()) * scale;
    const std::size_t groups = std::max<std::size_t>((count + kGroup - 1) / kGroup, 1);
    HWY_ALIGN A result[kColumns];
    auto flaws = hn::Zero(D());
    for (std::size_t group = 0; group < groups; ++group) {
      const std::size_t low = count * group / groups;
      const std::size_t size = count * (group + 1) / groups - low;
      const bool last = group + 1 == groups;
      for (std::size_t at = first; at < end; at += kColumns) {
        std::pair<const A*, double> tiles[kGroup];
        for (std::size_t t = 0; t < size; ++t) {
          const Term term = mixed ? recipe.terms[low + t] : Term{low + t, scale};
          tiles[t] = {get(recipe.dtype, recipe.rows[term.row], at, end, bench.tile(t)),
                      term.weight};
        }
        for (std::size_t column = 0; column < kColumns; column += kStrip) {
          const auto term = [&](std::size_t t) {
            fetch_ahead(tiles[t].first + column, kStrip * sizeof(A));
            return std::pair(tiles[t].first + column, tiles[t].second);
          };
          double* const sums = bench.span() + (at - first) + column;
          if (last) {
            sum(group == 0 ? nullptr : sums, size, term, divisor, result + column);
            flaws = note(flaws, result + column);
          } else {
            sum(group == 0 ? nullptr : sums, size, term, 1, sums);
          }
        }
        if (last) put(recipe.dtype, result, out, at, end);
      }
    }
    return flawless(flaws);
  }

  static HWY_NOINLINE bool blend(const Recipe& recipe, std::size_t rows, std::size_t first,
                                 std::size_t end, Bench<A>& bench, std::byte* out) {
    bool finite = true;
    if (recipe.starts != nullptr ? recipe.values == 1
                                 : recipe.trim == 0 && recipe.deviations == 0) {
      for (; first < end; first += kSpan) {
        finite &= add_up(recipe, first, std::min(end, first + kSpan), bench, out);
      }
      return finite;
    }
    const double scale = recipe.scale();
    const double divisor = static_cast<double>(recipe.kept()) * scale;
    const A* const kept = bench.strip(recipe.trim);
    const auto term = [&](std::size_t k) { return std::pair(kept + k * kStrip, scale); };
    HWY_ALIGN A result[kColumns];
    auto flaws = hn::Zero(D());
    for (; first < end; first += kColumns) {
      get_all(recipe, rows, first, end, bench);
      for (std::size_t column = 0; column < kColumns; column += kStrip) {
        finite &= order(recipe, column, bench);
        recipe.deviations == 0 ? sum(nullptr, recipe.kept(), term, divisor, result + column)
                               : deviate(recipe, kept, result + column);
        flaws = note(flaws, result + column);
      }
      put(recipe.dtype, result, out, first, end);
    }
    return finite && flawless(flaws);
  }

  template <bool kFromZero>
  static HWY_NOINLINE double square(DType dtype, const std::byte* row, const std::byte* origin,
                                    std::size_t first, std::size_t end) {
    constexpr std::size_t kSums = 8;
    HWY_ALIGN A buffers[2][kColumns];
    Doubles parts[kSums];
#pragma GCC unroll 8
    for (Doubles& lanes : parts) lanes = hn::Zero(kDoubles);
    for (; first < end; first += kColumns) {
      const A* const tile = get(dtype, row, first, end, buffers[0]);
      const A* const center = kFromZero ? nullptr : get(dtype, origin, first, end, buffers[1]);
      for (std::size_t i = 0; i < kColumns; i += kSums * kWide) {
        fetch_ahead(tile + i, kSums * kWide * sizeof(A));
#pragma GCC unroll 8
        for (std::size_t v = 0; v < kSums; ++v) {
          Doubles gap = load_doubles(tile + i + v * kWide);
          if constexpr (!kFromZero) gap = hn::Sub(gap, load_doubles(center + i + v * kWide));
          parts[v] = hn::MulAdd(gap, gap, parts[v]);
        }
      }
    }
#pragma GCC unroll 8
    for (std::size_t v = 1; v < kSums; ++v) parts[0] = hn::Add(parts[0], parts[v]);
    return total(parts[0]);
  }

  // Writes a tile of every row, and of the origin, as doubles: less the medians, if `centers`.
  static HWY_NOINLINE void stage(const Recipe& median, const std::byte* origin, bool centers,
                                 std::size_t first, std::size_t end, Bench<A>& bench,
                                 double* staged) {
    const std::size_t rows = median.values;
    get_all(median, rows, first, end, bench);
    bench.sources[rows] = get(median.dtype, origin, first, end, bench.tile(rows));
    HWY_ALIGN double middle[kColumns];
    for (std::size_t column = 0; centers && column < kColumns; column += kStrip) {
      order(median, column, bench);
      for (std::size_t i = 0; i < kStrip; i += kWide) {
        store_doubles(load_doubles(bench.strip(median.trim) + i), middle + column + i);
      }
    }
    for (std::size_t k = 0; k <= rows; ++k) {
      const A* const from = bench.sources[k];
      double* const to = staged + k * kPitch;
      if (centers) {
#pragma GCC unroll 4
        for (std::size_t i = 0; i < kColumns; i += kWide) {
          store_doubles(hn::Sub(load_doubles(from + i), load_doubles(middle + i)), to + i);
        }
      } else {
#pragma GCC unroll 4
        for (std::size_t i = 0; i < kColumns; i += kWide) {
          store_doubles(load_doubles(from + i), to + i);
        }
      }
    }
  }
};

// Adds the products of kSide rows with kSide others.
HWY_INLINE void multiply(const double* left, const double* right, double* sums, std::size_t pitch) {
  Doubles parts[kSide * kSide];
#pragma GCC unroll 16
  for (Doubles& lanes : parts) lanes = hn::Zero(kDoubles);
#pragma GCC unroll 2
  for (std::size_t i = 0; i < kColumns; i += kWide) {
    Doubles others[kSide];
#pragma GCC unroll 4
    for (std::size_t b = 0; b < kSide; ++b) others[b] = hn::Load(kDoubles, right + b * kPitch + i);
#pragma GCC unroll 4
    for (std::size_t a = 0; a < kSide; ++a) {
      const Doubles x = hn::Load(kDoubles, left + a * kPitch + i);
#pragma GCC unroll 4
      for (std::size_t b = 0; b < kSide; ++b) {
        parts[a * kSide + b] = hn::MulAdd(x, others[b], parts[a * kSide + b]);
      }
    }
  }
#pragma GCC unroll 16
  for (std::size_t k = 0; k < kSide * kSide; ++k) {
    sums[k / kSide * pitch + k % kSide] += total(parts[k]);
  }
}

// The rows' next tiles, which start at `next`, are fetched meanwhile, a few at a time.
HWY_NOINLINE void multiply_all(const Recipe& median, std::size_t next, const double* staged,
                               double* sums) {
  const std::size_t side = padded_side(median.values + 1);
  const std::size_t size = float_size(median.dtype);
  const std::size_t share = median.values / (side / kSide * (side / kSide + 1) / 2) + 1;
  std::size_t fetched = 0;
  for (std::size_t i = 0; i < side; i += kSide) {
    for (std::size_t j = 0; j <= i; j += kSide) {
      for (std::size_t k = 0; k < share && fetched < median.values; ++k) {
        fetch(median.rows[fetched++] + next * size, kColumns * size);
      }
      multiply(staged + i * kPitch, staged + j * kPitch, sums + i * side + j, side);
    }
  }
}

// Adds the products of so few rows that their sums about fit the registers, so none is staged.
template <std::size_t kRows>
HWY_NOINLINE void multiply_few(const Recipe& median, std::size_t first, std::size_t end,
                               Bench<float>& bench, double* sums) {
  Doubles parts[kRows * kRows];
#pragma GCC unroll 36
  for (Doubles& lanes : parts) lanes = hn::Zero(kDoubles);
  for (; first < end; first += kColumns) {
    Tiles<float>::get_all(median, kRows, first, end, bench);
    const float* tiles[kRows];
    std::copy_n(bench.sources.data(), kRows, tiles);
    for (std::size_t i = 0; i < kColumns; i += kWide) {
      Doubles x[kRows];
#pragma GCC unroll 6
      for (std::size_t a = 0; a < kRows; ++a) {
        fetch_ahead(tiles[a] + i, 1);
        x[a] = load_doubles(tiles[a] + i);
#pragma GCC unroll 6
        for (std::size_t b = 0; b <= a; ++b)
          parts[a * kRows + b] = hn::MulAdd(x[a], x[b], parts[a * kRows + b]);
      }
    }
  }
#pragma GCC unroll 36
  for (std::size_t k = 0; k < kRows * kRows; ++k) {
    if (k % kRows <= k / kRows)
      sums[k / kRows * padded_side(kRows + 1) + k % kRows] += total(parts[k]);
  }
}

// Whether some distance is so short beside its two rows that it would lose ten bits.
bool cancels(const double* sums, std::size_t rows) {
  const std::size_t side = padded_side(rows);
  for (std::size_t i = 0; i < rows; ++i) {
    for (std::size_t j = 0; j < i; ++j) {
      const double both = sums[i * side + i] + sums[j * side + j];
      if (both - 2 * sums[i * side + j] < both * 0x1p-10 || std::isinf(both)) return true;
    }
  }
  return false;
}

bool blend_range(const Recipe& recipe, std::size_t rows, std::size_t first, std::size_t end,
                 Benches& benches, std::byte* out) {
  return recipe.dtype == DType::float64
             ? Tiles<double>::blend(recipe, rows, first, end, benches.doubles, out)
             : Tiles<float>::blend(recipe, rows, first, end, benches.floats, out);
}

template <class A>
auto square_of(const std::byte* origin) {
  return origin == nullptr ? Tiles<A>::template square<true> : Tiles<A>::template square<false>;
}

void squares_range(DType dtype, std::span<const std::byte* const> rows, const std::byte* origin,
                   std::size_t first, std::size_t end, double* sums) {
  const auto square =
      dtype == DType::float64 ? square_of<double>(origin) : square_of<float>(origin);
  for (; first < end; first += kSpan) {
    for (std::size_t k = 0; k < rows.size(); ++k) {
      sums[k] += square(dtype, rows[k], origin, first, std::min(end, first + kSpan));
    }
  }
}

// Zero is as good a center as the medians unless some distance cancels, and it takes no sorting.
// The first tile mostly shows which case it is.
void gram_range(const Recipe& median, const std::byte* origin, std::size_t first, std::size_t end,
                Benches& benches, double* staged, double* sums) {
  const std::size_t rows = median.values + 1;
  constexpr std::array kFew{multiply_few<3>, multiply_few<4>, multiply_few<5>, multiply_few<6>};
  const bool few = median.values >= 3 && median.values - 3 < kFew.size() && origin == nullptr &&
                   median.dtype != DType::float64;
  const auto add = [&](bool centers, std::size_t from, std::size_t to) {
    if (few && !centers) return kFew[median.values - 3](median, from, to, benches.floats, sums);
    for (std::size_t at = from; at < to; at += kColumns) {
      median.dtype == DType::float64
          ? Tiles<double>::stage(median, origin, centers, at, to, benches.doubles, staged)
          : Tiles<float>::stage(median, origin, centers, at, to, benches.floats, staged);
      multiply_all(median, at + kColumns, staged, sums);
    }
  };
  const std::size_t second = std::min(end, first + kColumns);
  for (const bool centers : {false, true}) {
    std::fill_n(sums, padded_side(rows) * padded_side(rows), 0.0);
    add(centers, first, second);
    if (centers || !cancels(sums, rows)) add(centers, second, end);
    if (!cancels(sums, rows)) return;
  }
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace libatoll::kernels::cpu {
namespace {

HWY_EXPORT(blend_range);
HWY_EXPORT(squares_range);
HWY_EXPORT(gram_range);

// Cuts the columns into slices whatever the number of threads, so that sums keep their order.
class Slices {
 public:
  // Each slice has `sums` results of its own.
  Slices(std::size_t count, std::size_t rows, std::size_t sums, ThreadPool& pool)
      : count_(count), pitch_(sums + kPadding), pool_(pool) {
    const std::size_t most = std::clamp<std::size_t>(kAllSums / pitch_, 8, 256);
    const std::size_t wanted = std::clamp<std::size_t>(count * rows / kLeastValues, 1, most);
    width_ = (count / wanted / kColumns + 1) * kColumns;
    slices_ = (count + width_ - 1) / width_;
    sums_.resize(slices_ * pitch_);
  }

  std::size_t threads() const { return std::min(slices_, pool_.size()); }

  // Calls work(thread, first, end, sums) for every slice, and adds up their sums.
  template <class Work>
  std::vector<double> run(Work work) {
    std::atomic<std::size_t> next = 0;
    pool_.run(threads(), [&](std::size_t thread) {
      const StandardFloats standard;
      for (std::size_t slice = next++; slice < slices_; slice = next++) {
        work(thread, slice * width_, std::min(count_, (slice + 1) * width_),
             &sums_[slice * pitch_]);
      }
    });
    std::vector<double> all(pitch_ - kPadding);
    for (std::size_t slice = 0; slice < slices_; ++slice) {
      for (std::size_t i = 0; i < all.size(); ++i) all[i] += sums_[slice * pitch_ + i];
    }
    return all;
  }

 private:
  // Fewer values take about as long as starting a thread.
  static constexpr std::size_t kLeastValues = 256 << 10;
  static constexpr std::size_t kAllSums = 256 << 10;
  // Keeps the sums of two threads off one cache line.
  static constexpr std::size_t kPadding = 16;

  std::size_t count_;
  std::size_t pitch_;
  ThreadPool& pool_;
  std::size_t width_;
  std::size_t slices_;
  std::vector<double> sums_;
};

// Tasks may not throw, so their memory is allocated before.
std::vector<Benches> make_benches(const Slices& slices, const Recipe& recipe, std::size_t rows) {
  std::vector<Benches> benches(slices.threads());
  for (Benches& each : benches) {
    recipe.dtype == DType::float64 ? each.doubles.fit(rows, recipe.values)
                                   : each.floats.fit(rows, recipe.values);
  }
  return benches;
}

}  // namespace

bool blend(const Recipe& recipe, std::size_t rows, std::byte* out, ThreadPool& pool) {
  Slices slices(recipe.count, rows + 1, 1, pool);
  std::vector<Benches> benches = make_benches(slices, recipe, rows);
  const auto flaws = slices.run([&](auto thread, auto first, auto end, double* flawed) {
    if (!HWY_DYNAMIC_DISPATCH(blend_range)(recipe, rows, first, end, benches[thread], out)) {
      *flawed = 1;
    }
  });
  return flaws[0] == 0;
}

std::vector<double> squares(DType dtype, std::span<const std::byte* const> rows,
                            const std::byte* origin, std::size_t count, ThreadPool& pool) {
  return Slices(count, rows.size(), rows.size(), pool)
      .run([&](auto, auto first, auto end, double* sums) {
        HWY_DYNAMIC_DISPATCH(squares_range)(dtype, rows, origin, first, end, sums);
      });
}

std::vector<double> gram(const Recipe& median, const std::byte* origin, ThreadPool& pool) {
  const std::size_t rows = median.values + 1;
  const std::size_t side = padded_side(rows);
  Slices slices(median.count, rows, side * side, pool);
  std::vector<Benches> benches = make_benches(slices, median, rows);
  std::vector<Aligned<double>> staged(slices.threads());
  for (Aligned<double>& tile : staged) {
    tile.fit(side * kPitch);
    std::fill(tile.get() + rows * kPitch, tile.get() + side * kPitch, 0.0);
  }
  const auto padded = slices.run([&](auto thread, auto first, auto end, double* sums) {
    HWY_DYNAMIC_DISPATCH(gram_range)
    (median, origin, first, end, benches[thread], staged[thread].get(), sums);
  });
  std::vector<double> products(rows * rows);
  for (std::size_t i = 0; i < rows; ++i) std::copy_n(&padded[i * side], rows, &products[i * rows]);
  return products;
}

}  // namespace libatoll::kernels::cpu
#endif
