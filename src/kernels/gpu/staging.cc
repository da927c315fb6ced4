#include "kernels/gpu/staging.h"

namespace libatoll::kernels::gpu {
namespace {

// About 2 MiB: enough to fill the bus, and the first is down within 0.1 ms.
constexpr std::size_t kBatchChunks = 16;

// Downloads stay only this far ahead of the host, so that uploads do not queue behind them all.
constexpr std::size_t kBatchesAhead = 4;

Buffer borrow(std::byte* lent, Reusable::Allocate otherwise, const Layout& layout) {
  if (lent == nullptr) return otherwise(layout.place(), layout.wire_bytes());
  return {lent, [](std::byte*) {}};
}

}  // namespace

Staging::Staging(const Layout& layout, const Lent& lent)
    : layout_(layout),
      device_(borrow(lent.device, allocate_scratch, layout)),
      host_(borrow(lent.host, allocate_pinned, layout)),
      holds_(layout.chunks(), Holds::nothing) {
  for (std::size_t chunk = 0; chunk < layout.chunks(); ++chunk) {
    if (chunk % kBatchChunks == 0) batches_.push_back({layout.chunk(chunk).offset()});
    batches_.back().bytes += layout.chunk(chunk).bytes();
    ++batches_.back().chunks;
  }
  reset();
}

void Staging::reset() {
  std::ranges::fill(holds_, Holds::nothing);
  for (Batch& batch : batches_) batch.unsent = 0;
  next_download_ = batches_.size();
}

void Staging::download() {
  std::ranges::fill(holds_, Holds::update);
  next_download_ = 0;
  download_until(1);
}

const std::byte* Staging::update(std::size_t chunk) {
  if (holds_[chunk] != Holds::update) return nullptr;
  settle(chunk);
  return on_host(chunk);
}

std::byte* Staging::open(std::size_t chunk) {
  settle(chunk);
  holds_[chunk] = Holds::result;
  return on_host(chunk);
}

void Staging::close(std::size_t chunk) {
  Batch& batch = batches_[chunk / kBatchChunks];
  if (++batch.unsent == batch.chunks) upload(batch);
}

void Staging::flush() {
  for (Batch& batch : batches_) {
    if (batch.unsent > 0) upload(batch);
  }
}

void Staging::drain() {
  for (Batch& batch : batches_) {
    if (batch.transfer) batch.transfer->wait();
  }
}

void Staging::download_until(std::size_t batches) {
  for (; next_download_ < std::min(batches, batches_.size()); ++next_download_) {
    Batch& batch = batches_[next_download_];
    batch.transfer = copy_async(layout_.place(), host_.get() + batch.offset,
                                device_.get() + batch.offset, batch.bytes);
  }
}

// A batch always comes down before any of its result is written, so nothing overwrites that.
void Staging::settle(std::size_t chunk) {
  const std::size_t index = chunk / kBatchChunks;
  download_until(index + 1);
  if (batches_[index].transfer) batches_[index].transfer->wait();
  batches_[index].transfer.reset();
  download_until(index + 1 + kBatchesAhead);
}

void Staging::upload(Batch& batch) {
  batch.transfer = copy_async(layout_.place(), device_.get() + batch.offset,
                              host_.get() + batch.offset, batch.bytes);
  batch.unsent = 0;
}

}  // namespace libatoll::kernels::gpu
