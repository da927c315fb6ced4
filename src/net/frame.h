#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <vector>

namespace libatoll::net {

static_assert(std::endian::native == std::endian::little, "frames are little-endian");

/// `piece`, `end` and `receipt` stay between the two ends of a Conduit. In a Bundle, a kind has
/// only the lowest byte.
enum class Kind : std::uint32_t {
  heartbeat,
  text,
  collective,
  round,
  message,
  state,
  piece,
  end,
  receipt,
  tunnel,
  window,
  gossip
};

/// What every frame starts with. It is the same in all protocol versions, so that peers of two
/// versions can tell each other so.
struct Header {
  std::uint32_t bytes = 0;  ///< Of the payload that follows.
  Kind kind = Kind::heartbeat;
  std::uint64_t epoch = 0;
  std::uint64_t sequence = 0;  ///< Which operation of the epoch.
  std::uint64_t part = 0;      ///< Which piece of the operation.
};
static_assert(sizeof(Header) == 32);

/// The largest payload of a data frame: a chunk, and room to describe it.
inline constexpr std::size_t kChunkBytes = 128 << 10;
inline constexpr std::size_t kMaxPayload = kChunkBytes + 1024;

/// A header and its payload in one allocation.
class Frame {
 public:
  Frame() = default;
  /// The payload is left uninitialized.
  explicit Frame(std::size_t capacity);
  static Frame of_text(std::string_view text);
  /// With no payload.
  static Frame of_kind(Kind kind);

  std::size_t capacity() const { return capacity_; }
  std::size_t footprint() const { return sizeof(Header) + capacity_; }
  Header& header() const { return *reinterpret_cast<Header*>(memory_.get()); }
  std::span<std::byte> payload() const { return {memory_.get() + sizeof(Header), header().bytes}; }
  std::span<const std::byte> whole() const {
    return {memory_.get(), sizeof(Header) + header().bytes};
  }
  std::string_view text() const {
    return {reinterpret_cast<const char*>(payload().data()), header().bytes};
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::size_t capacity_ = 0;
};

/// Keeps a few large frames for reuse, since fresh ones cost page faults. Safe on any thread.
class FramePool {
 public:
  /// A frame whose header says `bytes`.
  Frame take(std::size_t bytes);
  void give(Frame frame);

 private:
  std::mutex mutex_;
  std::vector<Frame> spare_;
};

}  // namespace libatoll::net
