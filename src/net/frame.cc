#include "net/frame.h"

#include <new>

#include "base/bytes.h"

namespace libatoll::net {
namespace {

constexpr std::size_t kSmallestPooled = 32 << 10;
constexpr std::size_t kMostSpare = 32;

}  // namespace

Frame::Frame(std::size_t capacity)
    : memory_(std::make_unique_for_overwrite<std::byte[]>(sizeof(Header) + capacity)),
      capacity_(capacity) {
  new (memory_.get()) Header{.bytes = static_cast<std::uint32_t>(capacity)};
}

Frame Frame::of_text(std::string_view text) {
  Frame frame(text.size());
  frame.header().kind = Kind::text;
  copy_bytes(frame.payload().data(), std::as_bytes(std::span{text}));
  return frame;
}

Frame Frame::of_kind(Kind kind) {
  Frame frame(0);
  frame.header().kind = kind;
  return frame;
}

Frame FramePool::take(std::size_t bytes) {
  if (bytes < kSmallestPooled || bytes > kMaxPayload) return Frame(bytes);
  Frame frame;
  {
    const std::lock_guard lock(mutex_);
    if (!spare_.empty()) {
      frame = std::move(spare_.back());
      spare_.pop_back();
    }
  }
  if (frame.capacity() == 0) frame = Frame(kMaxPayload);
  frame.header().bytes = static_cast<std::uint32_t>(bytes);
  return frame;
}

void FramePool::give(Frame frame) {
  if (frame.capacity() != kMaxPayload) return;
  const std::lock_guard lock(mutex_);
  if (spare_.size() < kMostSpare) spare_.push_back(std::move(frame));
}

}  // namespace libatoll::net
