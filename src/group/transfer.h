#pragma once

#include <functional>
#include <span>

#include "group/pace.h"
#include "group/wire.h"

namespace libatoll {

/// A run of bytes for one peer, made a chunk at a time.
struct Outgoing {
  std::size_t to;
  std::size_t bytes;
  /// Gives a chunk, in `room` or from where it lies. An empty one stands for zeros.
  std::function<std::span<const std::byte>(std::size_t offset, std::span<std::byte> room)> chunk;

  static Outgoing of(std::size_t to, std::span<const std::byte> bytes, Pace& pace = Pace::none());
};

struct Incoming {
  std::size_t from;
  std::size_t bytes;
  std::function<void(std::size_t offset, std::span<const std::byte> chunk)> take;

  static Incoming of(std::size_t from, std::span<std::byte> bytes, Pace& pace = Pace::none());
};

/// Moves all of them at once. A peer appears at most once in each list.
void transfer(Wire& wire, std::span<const Outgoing> outgoing, std::span<const Incoming> incoming);

/// The source sends `bytes`, and each of the receivers overwrites its own. Others do nothing.
void hand_out(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
              std::span<std::byte> bytes);

/// memcpy, past the cache if the whole destination of `total` bytes would not fit in it.
void copy_part(std::byte* to, std::span<const std::byte> from, std::size_t total);

}  // namespace libatoll
