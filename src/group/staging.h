#pragma once

#include <memory>
#include <span>
#include <vector>

#include "atoll/tensor.h"
#include "group/pace.h"
#include "kernels/device.h"

namespace libatoll {

/// Takes GPU tensors through an engine that moves host memory. The input comes down in batches,
/// just ahead of its use, and each batch of the output goes up as soon as it is whole, all on the
/// place's stream. The pinned memory is kept between calls, since pinning is slow.
class Staging final : public Pace {
 public:
  ~Staging() override;

  /// Starts a call on arrays in the place or on the host. Gives their copies, which need() fills.
  std::vector<TensorView> input(const Place& place, std::span<const TensorView> arrays);
  /// Gives host memory for results that wrote() sends to `arrays`. It is the input's, if each value
  /// of that is read before the same of the result is written.
  std::vector<TensorView> output(std::span<const TensorView> arrays, bool over_input);

  void need(std::span<const std::byte> input) override;
  void wrote(std::span<const std::byte> output) override;

 private:
  /// Arrays, and their copies end to end in pinned memory.
  struct Mirror {
    std::vector<TensorView> open(std::span<const TensorView> views, std::byte* copies);
    /// Calls `copy(array, host, bytes)` for each array's part of a batch.
    template <class Copy>
    void for_each_part(std::size_t batch, Copy copy) const;

    std::byte* host = nullptr;
    std::vector<std::byte*> arrays;
    std::vector<std::size_t> offsets{0};  // With the total last.
  };

  kernels::Reusable input_{kernels::allocate_pinned};
  kernels::Reusable output_{kernels::allocate_pinned};
  Place place_;
  Mirror source_;
  Mirror destination_;
  std::vector<std::shared_ptr<kernels::Event>> downloads_;  // So far; null once known to be done.
  std::vector<std::size_t> written_;                        // By batch.
  std::shared_ptr<kernels::Event> last_;
};

}  // namespace libatoll
