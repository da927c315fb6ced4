#pragma once

// The memory that one thread of cpu/columns.cc works in.

#include <vector>

#include "kernels/device.h"

namespace libatoll::kernels::cpu {

/// Rows are read a tile of this many columns at a time.
inline constexpr std::size_t kColumns = 256;
/// They are sorted a strip at a time, so that a hundred rows fit the first cache.
inline constexpr std::size_t kStrip = 64;
/// Plain sums take this many columns of this many rows at a time.
inline constexpr std::size_t kSpan = 16 << 10;
inline constexpr std::size_t kGroup = 5;
/// Tiles of doubles lie this far apart, which spreads them over the cache's sets.
inline constexpr std::size_t kPitch = kColumns + 8;
/// The Gram matrix is made in squares of this side, which fit the registers.
inline constexpr std::size_t kSide = 3;

constexpr std::size_t padded_side(std::size_t rows) { return (rows + kSide - 1) / kSide * kSide; }

template <class A>
class Aligned {
 public:
  void fit(std::size_t count) { memory_ = allocate_scratch({}, count * sizeof(A)); }
  A* get() const { return reinterpret_cast<A*>(memory_.get()); }

 private:
  Buffer memory_;
};

template <class A>
class Bench {
 public:
  void fit(std::size_t rows, std::size_t values) {
    sources.resize(rows);
    tiles_.fit(rows * kColumns);
    strips_.fit(values * kStrip);
    span_.fit(kSpan);
  }

  A* tile(std::size_t row) const { return tiles_.get() + row * kColumns; }
  A* strip(std::size_t value) const { return strips_.get() + value * kStrip; }
  double* span() const { return span_.get(); }

  /// Where each row's tile is now: in the row itself, or in tile().
  std::vector<const A*> sources;

 private:
  Aligned<A> tiles_;
  Aligned<A> strips_;
  Aligned<double> span_;
};

/// A Highway target cannot export templates, so it gets both and uses one.
struct Benches {
  Bench<float> floats;
  Bench<double> doubles;
};

}  // namespace libatoll::kernels::cpu
