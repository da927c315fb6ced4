#pragma once

#include <span>
#include <vector>

#include "atoll/call.h"
#include "group/opening.h"

namespace libatoll {

/// The GPU that some of the arrays are on, or the host.
Place place_of(std::span<const TensorView> arrays);

/// Runs `work`, and then waits for the place's stream, even if it throws. Nothing that it queued
/// there is left to touch the arrays of a call that has ended.
template <class Work>
void until_complete(const Place& place, Work work) {
  try {
    work();
  } catch (...) {
    kernels::record(place)->wait();
    throw;
  }
  kernels::record(place)->wait();
}

/// Where each rank's share of an array lies, in rows with the total last.
std::vector<std::int64_t> row_offsets(const TensorView& array, const Call& call, std::size_t peers);
/// Rows `first` to `end`. An array with no axes is one row.
TensorView rows_of(const TensorView& array, std::int64_t first, std::int64_t end);

/// What each rank has of a list of arrays.
class Shares {
 public:
  /// For each array, where the ranks' rows start, with the total last.
  std::vector<std::vector<std::int64_t>> offsets;

  /// As reduce_scatter and alltoall divide their input.
  static Shares of_input(const Call& call, std::size_t peers);
  /// As allgather and alltoall join their output. `largest` is NativeCall's, for the first array.
  static Shares of_output(const Wire& wire, const Opening& opening, std::size_t* largest);

  std::vector<TensorView> of(std::size_t rank, std::span<const TensorView> arrays) const;
  /// Arrays with no memory yet, for all ranks' rows or for one's.
  std::vector<TensorView> like(std::span<const TensorView> arrays,
                               std::optional<std::size_t> rank = {}) const;
  /// For the first array.
  std::vector<std::size_t> byte_offsets(const TensorView& array) const;
  std::vector<std::int64_t> rows() const;
};

/// The call's `out`, or else what its allocator makes of `wanted`.
std::vector<TensorView> allocate(const Call& call, std::vector<TensorView> wanted,
                                 std::span<const std::int64_t> rows = {});

/// A call's arrays in host memory, where those on a GPU get through the session's staging.
class HostArrays {
 public:
  HostArrays(Session& session, const Call& call);

  std::span<const TensorView> in() const { return staged_.empty() ? call_.in : staged_; }
  std::span<const TensorView> out() const { return out_; }
  /// Makes out(), like the input or like `wanted`.
  void allocate_like_input();
  void allocate(std::vector<TensorView> wanted, std::span<const std::int64_t> rows = {});

  /// For parts of in() and out().
  Parcel input(std::span<const TensorView> parts) const;
  Parcel output(std::span<const TensorView> parts) const;
  /// Whether the result is so large that it should bypass the cache.
  bool cold() const;

  /// What the engine's own collective would be asked, but for `largest` and the offsets. Nothing if
  /// the engine cannot be asked. A mean may be its sum, which run() then divides.
  std::optional<engines::NativeCall> native(const Wire& wire);
  /// Whether that is to be used.
  bool takes(const Wire& wire, const std::optional<engines::NativeCall>& native) const;
  void run(Wire& wire, engines::NativeCall native);
  /// What is wrong with a call that asks for an engine's collective, and gets none.
  std::string refusal(const Wire& wire) const;

 private:
  void stage_output(bool over_input);

  Staging& staging_;
  const Call& call_;
  std::vector<TensorView> staged_;
  std::vector<TensorView> made_;
  std::span<const TensorView> out_;
  Pace* input_pace_ = &Pace::none();
  Pace* output_pace_ = &Pace::none();
  std::vector<coordinator::PeerId> peers_;
};

}  // namespace libatoll
