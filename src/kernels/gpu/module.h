#pragma once

// The boundary between the core and libatoll_cuda.so.

#include <array>
#include <memory>
#include <span>

#include "kernels/blend.h"
#include "kernels/device.h"
#include "kernels/fingerprint.h"
#include "kernels/sparse.h"

namespace libatoll::kernels::gpu {

/// A replica as a kernel sees it. The device can reach every pointer.
struct Model {
  Compression codec;
  std::size_t blocks;
  const Segment* segments;
  const std::uint32_t* tiles;  ///< For each tile, the segment that holds its first block.
  float* shared;
  float* momentum;
  std::size_t origin;  ///< See Division.
  Feedback feedback;   ///< Only with topk.
};

/// What one launch combines. It travels with the launch, so the host waits for no upload.
struct Terms {
  std::size_t count;
  std::array<const std::byte*, kMaxDeviceUpdates> updates;
  std::array<float, kMaxDeviceUpdates> weights;
};

/// The inner products of rows less a center, in float64. A null row or center stands for zeros.
struct Products {
  DType dtype;
  std::size_t count;
  const std::byte* const* rows;
  std::size_t side;
  const std::byte* center;
  bool diagonal;  ///< Whether only each row's product with itself is wanted.
  std::size_t slices;
  double* sums;

  /// The part of entry (i, j), where j <= i, that comes from one slice of the columns.
  constexpr double& sum(std::size_t slice, std::size_t i, std::size_t j) const {
    return diagonal ? sums[slice * side + i] : sums[(slice * side + i) * side + j];
  }
};

/// Every call throws Error if the device fails. Those that take arrays only queue their work on the
/// place's stream.
class Module {
 public:
  virtual int count_gpus() const = 0;
  virtual std::size_t free_bytes(const Place& place) const = 0;
  virtual Buffer allocate_pinned(const Place& place, std::size_t bytes) const = 0;
  virtual Buffer allocate_scratch(const Place& place, std::size_t bytes) const = 0;
  virtual std::unique_ptr<Event> record(const Place& place) const = 0;
  /// Makes later work on the stream wait for an event that record() returned.
  virtual void follow(const Place& place, Event& event) const = 0;
  virtual void copy(const Place& place, void* to, const void* from, std::size_t bytes) const = 0;
  virtual void clear(const Place& place, void* to, std::size_t bytes) const = 0;
  virtual void reduce(const Place& place, DType dtype, Op op,
                      std::span<const std::byte* const> inputs, std::byte* out,
                      std::size_t count) const = 0;
  /// blend_column() for every column. Raises `flawed` to one if any is not finite.
  virtual void blend(const Place& place, const Recipe& recipe, std::byte* out,
                     std::uint32_t* flawed) const = 0;
  virtual void multiply(const Place& place, const Products& products) const = 0;

  /// shared = parameters, momentum = 0.
  virtual void capture(const Place& place, const Model& model) const = 0;
  virtual void restore(const Place& place, const Model& model) const = 0;
  /// Raises `differs` to one if restore() would change a parameter.
  virtual void compare(const Place& place, const Model& model, std::uint32_t* differs) const = 0;
  /// Adds to the digests, one for each chunk.
  virtual void digest(const Place& place, const Model& model, Digests* digests) const = 0;
  /// Lays chunks `first` to `end` of the update end to end in `wire`, and raises their peaks, which
  /// start at `peaks`. With topk it also writes their next feedback.
  virtual void encode(const Place& place, const Model& model, std::size_t first, std::size_t end,
                      std::byte* wire, Magnitude* peaks) const = 0;
  /// Lays chunks `first` to `end` of the weighted sum end to end in `wire`, which may be one of the
  /// updates, or null. Raises the sums' peaks, which start at `peaks`. Not for topk.
  virtual void combine(const Place& place, const Model& model, const Terms& terms,
                       std::size_t first, std::size_t end, std::byte* wire,
                       Magnitude* peaks) const = 0;
  /// Adds to the digests as digest() does, but a plain step leaves those of the momentum alone.
  /// With topk the step is plain.
  virtual void apply(const Place& place, const Model& model, const OuterStep& step,
                     const std::byte* wire, Digests* digests) const = 0;

 protected:
  ~Module() = default;
};

/// Loads the module on first use, and never unloads it. Throws Error if that fails.
const Module& load_module();

}  // namespace libatoll::kernels::gpu
