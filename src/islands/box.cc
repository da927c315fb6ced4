#include "islands/box.h"

#include <fmt/core.h>

#include <stdexcept>

namespace libatoll::islands {

Box::Box(Shape whole, Shape offset, Shape shape)
    : whole_(std::move(whole)), offset_(std::move(offset)), shape_(std::move(shape)) {
  bool fits = offset_.size() == whole_.size() && shape_.size() == whole_.size();
  for (const std::int64_t length : shape_) count_ *= static_cast<std::size_t>(length);
  for (std::size_t axis = 0; fits && count_ > 0 && axis < whole_.size(); ++axis)
    fits = offset_[axis] >= 0 && offset_[axis] <= whole_[axis] - shape_[axis];
  if (!fits) {
    throw std::invalid_argument(fmt::format("a shard of shape {} at {} is not within shape {}",
                                            to_string(shape_), to_string(offset_),
                                            to_string(whole_)));
  }
}

bool Box::overlaps(const Box& other) const {
  bool all = count_ > 0 && other.count_ > 0;
  for (std::size_t axis = 0; axis < whole_.size(); ++axis) {
    all &= offset_[axis] < other.offset_[axis] + other.shape_[axis] &&
           other.offset_[axis] < offset_[axis] + shape_[axis];
  }
  return all;
}

// From the last axis to the first: what lies before, within the index's own slice of each.
std::size_t Box::before(std::size_t index) const {
  if (count_ == 0) return 0;
  auto rest = static_cast<std::int64_t>(index);
  std::int64_t found = 0;
  std::int64_t slice = 1;
  for (std::size_t axis = whole_.size(); axis-- > 0; slice *= shape_[axis]) {
    const std::int64_t at = rest % whole_[axis] - offset_[axis];
    rest /= whole_[axis];
    const bool inside = at >= 0 && at < shape_[axis];
    found = std::clamp<std::int64_t>(at, 0, shape_[axis]) * slice + (inside ? found : 0);
  }
  return rest > 0 ? count_ : found;
}

void Box::for_each_stretch(
    std::size_t first, std::size_t count,
    const std::function<void(std::size_t, std::size_t, std::size_t)>& visit) const {
  std::size_t stretch = 1;
  for (std::size_t axis = whole_.size(); axis-- > 0;) {
    stretch *= shape_[axis];
    if (shape_[axis] != whole_[axis]) break;
  }
  for (std::size_t done = 0; done < count;) {
    std::size_t rest = first + done;
    const std::size_t length = std::min(stretch - rest % stretch, count - done);
    std::size_t index = 0;
    std::size_t stride = 1;
    for (std::size_t axis = whole_.size(); axis-- > 0; stride *= whole_[axis]) {
      index += (rest % shape_[axis] + offset_[axis]) * stride;
      rest /= shape_[axis];
    }
    visit(done, index, length);
    done += length;
  }
}

}  // namespace libatoll::islands
