#pragma once

#include <span>
#include <vector>

#include "atoll/tensor.h"
#include "group/pace.h"
#include "group/wire.h"

namespace libatoll {

/// What is reduced, in chunks of at most net::kChunkBytes that are the same on every peer.
class Reduction {
 public:
  virtual ~Reduction() = default;

  virtual std::size_t chunks() const = 0;
  virtual std::size_t bytes(std::size_t chunk) const = 0;

  /// This peer's contribution, made in `room` or from where it lies. With no room, it need last
  /// only until the next call.
  virtual const std::byte* contribution(std::size_t chunk, std::byte* room) = 0;

  /// Makes the result from the contributions, which are in rank order.
  virtual void combine(std::size_t chunk, std::span<const std::byte* const> contributions) = 0;
  virtual const std::byte* result(std::size_t chunk) const = 0;
  /// Takes a result that another peer made.
  virtual void receive(std::size_t chunk, std::span<const std::byte> result) = 0;
};

/// Reduce-scatter and all-gather, directly between all pairs and pipelined: two hops, and each peer
/// sends 2(n-1)/n of the data. Chunk c is combined by rank c mod n. Every peer gets the result,
/// whether it contributes or not. At least one must.
void reduce_directly(Wire& wire, Reduction& reduction, const std::vector<bool>& contributes);

/// The same for `count` values in host memory. `out` may be `in`.
void reduce_directly(Wire& wire, DType dtype, Op op, const std::byte* in, std::byte* out,
                     std::size_t count, const std::vector<bool>& contributes,
                     Pace& pace = Pace::none());

}  // namespace libatoll
