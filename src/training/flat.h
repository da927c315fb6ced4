#pragma once

#include <span>
#include <vector>

#include "kernels/layout.h"

namespace libatoll::training {

/// Floating tensors, on the host or a GPU, as the chunks that their updates travel in. A chunk's
/// values are float32, with zeros after the end of each tensor.
class Flat {
 public:
  /// Throws what kernels::Layout does.
  Flat(std::span<const TensorView> tensors, Compression codec) : layout_(tensors, codec) {}

  void bind(std::span<const TensorView> tensors) { layout_.bind(tensors); }
  const kernels::Layout& layout() const { return layout_; }

  std::size_t chunks() const { return layout_.chunks(); }
  /// Where a chunk starts among the values of all, and how many it has.
  std::size_t first(std::size_t chunk) const;
  std::size_t count(std::size_t chunk) const;
  /// The same for its bytes on the wire.
  std::size_t offset(std::size_t chunk) const { return layout_.chunk(chunk).offset(); }
  std::size_t bytes(std::size_t chunk) const { return layout_.chunk(chunk).bytes(); }
  /// For the values of any chunk.
  std::vector<float> room() const { return std::vector<float>(chunks() > 0 ? count(0) : 0); }

  /// From the tensors and to them.
  void read(std::size_t chunk, float* values) const;
  void write(std::size_t chunk, const float* values) const;
  /// The same for tensors on the host, but a float64 one keeps its bits beyond float32's.
  void write_over(std::size_t chunk, const float* values) const;
  /// With topk, it makes a dense chunk.
  void encode(std::size_t chunk, const float* values, std::byte* wire) const;
  void decode(std::size_t chunk, const std::byte* wire, float* values) const;
  /// Adds `factor` times a chunk on the wire to the values.
  void add(std::size_t chunk, const std::byte* wire, double factor, float* values) const;
  /// Writes that sum to the tensors instead, and says whether it is finite.
  bool write_sum(std::size_t chunk, const std::byte* wire, double factor,
                 const float* values) const;
  /// Whether the values after each tensor's end are zeros.
  bool is_padded(std::size_t chunk, const float* values) const;

  /// Between a chunk's values and their places among all the tensors', end to end.
  std::size_t total() const;
  void pack(std::size_t chunk, const float* values, float* all) const;
  void unpack(std::size_t chunk, const float* all, float* values) const;

 private:
  /// Calls visit(part of a tensor, its place in the chunk).
  template <class Visit>
  void for_each_part(std::size_t chunk, Visit visit) const;
  kernels::Segment whole(std::size_t chunk, const float* values) const;
  std::size_t packed_before(std::size_t chunk) const;

  kernels::Layout layout_;
  mutable std::vector<std::byte> staging_;
};

}  // namespace libatoll::training
