#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/codec.h"

namespace libatoll::kernels {

/// Consecutive values of one parameter, which start a block of the model.
struct Segment {
  std::byte* data;
  std::size_t count;
  std::size_t first;  ///< The block that they start.
  DType dtype;

  constexpr std::size_t end() const { return first + (count + kBlock - 1) / kBlock; }
  constexpr std::size_t bytes() const { return count * float_size(dtype); }
  constexpr std::byte* data_at(std::size_t block) const {
    return data + (block - first) * kBlock * float_size(dtype);
  }
  /// How many values lie in this block and those after it.
  constexpr std::size_t count_from(std::size_t block) const {
    return count - (block - first) * kBlock;
  }
  /// What it has of the blocks from one of its own to `to`.
  constexpr Segment part(std::size_t from, std::size_t to) const {
    return {data_at(from), std::min(count_from(from), (to - from) * kBlock), from, dtype};
  }
};

/// Calls visit(segment) for the parts of parameters that lie in blocks `first` to `end`.
template <class Visit>
void for_each_segment(std::span<const Segment> parameters, std::size_t first, std::size_t end,
                      Visit visit) {
  auto whole = std::partition_point(parameters.begin(), parameters.end(),
                                    [&](const Segment& s) { return s.end() <= first; });
  for (; first < end; first = whole++->end()) visit(whole->part(first, end));
}

/// Maps parameters to blocks and chunks. Each parameter starts a new block, and zeros fill its
/// last.
class Layout {
 public:
  /// Throws std::invalid_argument for a parameter that is not floating. `origin` is Division's.
  Layout(std::span<const TensorView> parameters, Compression codec, std::size_t origin = 0);

  /// Takes the parameters' new addresses, and says whether any changed. Throws
  /// std::invalid_argument, and changes nothing, if their number, dtypes, sizes or device did.
  bool bind(std::span<const TensorView> parameters);

  Compression codec() const { return codec_; }
  std::size_t origin() const { return origin_; }
  const Place& place() const { return place_; }
  /// The parameters that are not empty.
  std::span<const Segment> segments() const { return segments_; }

  std::size_t blocks() const { return segments_.empty() ? 0 : segments_.back().end(); }
  std::size_t chunks() const { return limits_.size(); }
  Chunk chunk(std::size_t index) const { return Chunk::at(index, codec_, blocks()); }
  /// The lowest limit_of() among the parameters in a chunk.
  Magnitude limit(std::size_t chunk) const { return limits_[chunk]; }

  /// The size of the shared model, and also of the momentum.
  std::size_t array_bytes() const { return blocks() * kBlock * sizeof(float); }
  std::size_t wire_bytes() const {
    return chunks() == 0 ? 0 : chunk(chunks() - 1).offset() + chunk(chunks() - 1).bytes();
  }
  std::size_t parameter_bytes() const;

  template <class Visit>
  void for_each_segment(std::size_t first, std::size_t end, Visit visit) const {
    kernels::for_each_segment(segments_, first, end, visit);
  }

  /// Throws std::invalid_argument if a range of bytes does not lie within the state.
  void check_state_range(std::size_t offset, std::size_t bytes) const;

  /// Cuts a range of the state, which is the shared model and then the momentum, where they meet.
  struct StatePart {
    std::size_t offset;  ///< In the array.
    std::size_t skip;    ///< In the range.
    std::size_t bytes;
  };
  std::pair<StatePart, StatePart> split_state(std::size_t offset, std::size_t bytes) const;

 private:
  Compression codec_;
  std::size_t origin_;
  Place place_;
  std::vector<Segment> segments_;
  std::vector<Magnitude> limits_;
};

}  // namespace libatoll::kernels
