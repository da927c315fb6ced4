#pragma once

#include <memory>
#include <vector>

#include "kernels/fragments.h"
#include "kernels/gpu/module.h"

namespace libatoll::kernels::gpu {

/// The wire form of a whole model, twice: on the device and in pinned memory. An update comes down
/// in batches of chunks while the host sends the first ones; then the result takes its place, chunk
/// by chunk, and each batch goes up as soon as it is whole.
class Staging {
 public:
  /// The layout must outlive it. Transfers are queued on its place's stream.
  Staging(const Layout& layout, const Lent& lent);

  std::byte* on_device() const { return device_.get(); }
  std::byte* on_host(std::size_t chunk) const {
    return host_.get() + layout_.chunk(chunk).offset();
  }

  /// Forgets the update and the result.
  void reset();
  /// Starts to bring down the update, which earlier work on the stream puts on the device.
  void download();
  /// Waits for a chunk of the update. Null if none came down, or the result has replaced it.
  const std::byte* update(std::size_t chunk);

  /// Waits until no transfer uses a chunk's host memory, and returns it for the result.
  std::byte* open(std::size_t chunk);
  void close(std::size_t chunk);
  /// Queues whatever has been closed and has not gone up yet.
  void flush();
  /// Waits for every transfer.
  void drain();

 private:
  enum class Holds : std::uint8_t { nothing, update, result };

  struct Batch {
    std::size_t offset = 0;
    std::size_t bytes = 0;
    std::size_t chunks = 0;
    std::size_t unsent = 0;           ///< Chunks closed since it last went up.
    std::unique_ptr<Event> transfer;  ///< The last one, unless it is known to be done.
  };

  void download_until(std::size_t batches);
  void settle(std::size_t chunk);
  void upload(Batch& batch);

  const Layout& layout_;
  Buffer device_;
  Buffer host_;
  std::vector<Holds> holds_;
  std::vector<Batch> batches_;
  std::size_t next_download_ = 0;
};

}  // namespace libatoll::kernels::gpu
