#include "kernels/layout.h"

#include <stdexcept>
#include <string>

namespace libatoll::kernels {
namespace {

struct Placed {
  std::vector<Segment> segments;
  Place place;
};

// An empty parameter has no memory, so its place does not count.
Placed place_all(std::span<const TensorView> parameters) {
  Placed placed;
  auto& [segments, place] = placed;
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    const TensorView& view = parameters[i];
    if (!is_floating(view.dtype)) {
      throw std::invalid_argument("parameter " + std::to_string(i) + " is not floating-point");
    }
    const std::size_t count = view.count();
    if (count == 0) continue;
    if (segments.empty()) place = view.place;
    if (view.place.gpu != place.gpu) {
      throw std::invalid_argument("parameter " + std::to_string(i) +
                                  " is on another device than those before it; move them to one");
    }
    const std::size_t first = segments.empty() ? 0 : segments.back().end();
    segments.push_back({static_cast<std::byte*>(view.data), count, first, view.dtype});
  }
  return placed;
}

}  // namespace

Layout::Layout(std::span<const TensorView> parameters, Compression codec, std::size_t origin)
    : codec_(codec), origin_(origin) {
  Placed placed = place_all(parameters);
  place_ = placed.place;
  segments_ = std::move(placed.segments);
  limits_.assign((blocks() + blocks_per_chunk(codec) - 1) / blocks_per_chunk(codec), kInfinite);
  for (std::size_t i = 0; i < chunks(); ++i) {
    for_each_segment(chunk(i).first, chunk(i).end, [&](const Segment& segment) {
      limits_[i] = std::min(limits_[i], limit_of(segment.dtype));
    });
  }
}

bool Layout::bind(std::span<const TensorView> parameters) {
  Placed placed = place_all(parameters);
  const auto alike = [](const Segment& a, const Segment& b) {
    return a.count == b.count && a.dtype == b.dtype;
  };
  if (placed.place.gpu != place_.gpu || !std::ranges::equal(placed.segments, segments_, alike)) {
    throw std::invalid_argument(
        "the parameters changed in number, size, dtype or device since training began");
  }
  const bool moved =
      !std::ranges::equal(placed.segments, segments_, {}, &Segment::data, &Segment::data);
  place_ = placed.place;
  segments_ = std::move(placed.segments);
  return moved;
}

std::size_t Layout::parameter_bytes() const {
  std::size_t bytes = 0;
  for (const Segment& segment : segments_) bytes += segment.bytes();
  return bytes;
}

void Layout::check_state_range(std::size_t offset, std::size_t bytes) const {
  if (offset > 2 * array_bytes() || bytes > 2 * array_bytes() - offset) {
    throw std::invalid_argument("the range lies outside the replica's state");
  }
}

std::pair<Layout::StatePart, Layout::StatePart> Layout::split_state(std::size_t offset,
                                                                    std::size_t bytes) const {
  check_state_range(offset, bytes);
  const std::size_t half = array_bytes();
  const std::size_t start = std::min(offset, half);
  const std::size_t shared = std::min(bytes, half - start);
  return {{start, 0, shared}, {std::max(offset, half) - half, shared, bytes - shared}};
}

}  // namespace libatoll::kernels
