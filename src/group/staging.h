#pragma once

#include <memory>
#include <vector>

#include "atoll/tensor.h"
#include "group/pace.h"
#include "kernels/device.h"

namespace libatoll {

/// Takes a GPU tensor through an engine that moves host memory. The input comes down in batches,
/// just ahead of its use, and each batch of the output goes up as soon as it is whole, all on the
/// tensor's stream. The pinned memory is kept between calls, since pinning is slow.
class Staging final : public Pace {
 public:
  ~Staging() override;

  /// Starts a call. Gives the host's copy of the tensor, which need() fills.
  TensorView input(const TensorView& tensor);
  /// Gives host memory for a result that wrote() sends to `to`, in the input's place.
  std::byte* output(void* to, std::size_t bytes);
  /// The same, over the input.
  std::byte* output_in_place(void* to);

  void need(std::span<const std::byte> input) override;
  void wrote(std::span<const std::byte> output) override;

 private:
  struct Pinned {
    std::byte* fit(const Place& place, std::size_t bytes);
    kernels::Buffer memory;
    std::size_t size = 0;
  };

  std::byte* open_output(std::byte* host, void* to, std::size_t bytes);

  Pinned input_;
  Pinned output_;
  Place place_;
  std::span<const std::byte> source_;
  std::vector<std::shared_ptr<kernels::Event>> downloads_;  // So far; null once known to be done.
  std::byte* result_ = nullptr;
  std::span<std::byte> destination_;
  std::vector<std::size_t> written_;  // By batch.
  std::shared_ptr<kernels::Event> last_;
};

}  // namespace libatoll
