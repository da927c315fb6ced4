#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "atoll/window.h"

namespace libatoll::windows {

/// A window's arrays, end to end in host memory. Once it is filled and shared it never changes, so
/// any number of neighbors and readers can have it with no lock.
using Block = std::shared_ptr<std::byte>;

/// `factor` times a block, or zero if there is none.
struct Load {
  Block block;
  double factor = 1;
  /// Push-sum's. Its loads have this as their factor, so their values never underflow with it.
  double weight = 0;
  /// Whether it stands in for all that came before, or adds to it.
  bool replaces = false;
};

/// The memory and the arithmetic of one window. Safe on any thread.
class Values {
 public:
  explicit Values(const WindowArrays& like);

  std::size_t bytes() const { return bytes_; }
  /// These throw std::invalid_argument: for arrays unlike the window's, and for integers.
  void check(const WindowArrays& arrays, std::string_view name) const;
  void require_floating(std::string_view what) const;

  /// Blocks are reused, since fresh ones cost page faults.
  Block allocate() const;
  /// From now on they are freed.
  void stop_reusing() const;

  /// Null if `x` is not finite.
  Block copy(const WindowArrays& x) const;
  /// For a block that is not shared yet.
  void fill(const Block& block, std::size_t offset, std::span<const std::byte> piece) const;
  /// Applies `more` to `sum`. With `in_place`, nobody else has its block.
  void add(Load& sum, Load more, bool in_place = false) const;

  enum class Flaw { none, input, overflow };
  /// Writes `factor` times `x`, if there is one, plus the loads. `kept` is null or gets a copy.
  Flaw mix(const WindowArrays* x, double factor, std::span<const Load> loads,
           const WindowArrays& out, std::byte* kept) const;

 private:
  class Spares;

  /// Calls visit(array, its offset, the block's, bytes) on pieces that stay in the cache, until it
  /// gives false.
  template <class Visit>
  bool all_pieces(Visit visit) const;

  WindowArrays like_;
  std::size_t bytes_ = 0;
  std::shared_ptr<Spares> spares_;
};

}  // namespace libatoll::windows
