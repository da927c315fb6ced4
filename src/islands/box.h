#pragma once

#include <algorithm>
#include <functional>

#include "atoll/tensor.h"

namespace libatoll::islands {

/// The values of a row-major tensor that one rank holds. Its own lie in the same order, so those
/// in any range of the whole are one range of its own.
class Box {
 public:
  /// Throws std::invalid_argument unless it lies within the whole.
  Box(Shape whole, Shape offset, Shape shape);

  std::size_t count() const { return count_; }
  bool overlaps(const Box& other) const;
  bool operator==(const Box&) const = default;

  /// How many of its values come before that one of the whole.
  std::size_t before(std::size_t index) const;
  /// Calls visit(where among these, where in the whole, how many) for its own `count` values from
  /// `first`, a stretch at a time.
  void for_each_stretch(
      std::size_t first, std::size_t count,
      const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) const;

 private:
  Shape whole_;
  Shape offset_;
  Shape shape_;
  std::size_t count_ = 1;
};

}  // namespace libatoll::islands
