#include "group/transfer.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/reduce.h"

namespace libatoll {
namespace {

constexpr std::size_t kCacheBytes = 16 << 20;

}  // namespace

void copy_part(std::byte* to, std::span<const std::byte> from, std::size_t total) {
  if (total > kCacheBytes) return kernels::copy_past_cache(to, from.data(), from.size());
  copy_bytes(to, from);
}

Outgoing Outgoing::of(std::size_t to, std::span<const std::byte> bytes, Pace& pace) {
  return {to, bytes.size(), [bytes, &pace](std::size_t offset, std::span<std::byte> room) {
            const auto chunk = bytes.subspan(offset, room.size());
            pace.need(chunk);
            return chunk;
          }};
}

Incoming Incoming::of(std::size_t from, std::span<std::byte> bytes, Pace& pace) {
  return {from, bytes.size(), [bytes, &pace](std::size_t offset, std::span<const std::byte> chunk) {
            copy_part(bytes.data() + offset, chunk, bytes.size());
            pace.wrote(bytes.subspan(offset, chunk.size()));
          }};
}

void hand_out(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
              std::span<std::byte> bytes) {
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (const std::size_t rank : receivers) {
    if (wire.rank() == source) outgoing.push_back(Outgoing::of(rank, bytes));
    if (wire.rank() == rank) incoming.push_back(Incoming::of(source, bytes));
  }
  transfer(wire, outgoing, incoming);
}

void transfer(Wire& wire, std::span<const Outgoing> outgoing, std::span<const Incoming> incoming) {
  std::vector<std::size_t> sent(outgoing.size());
  std::vector<std::size_t> received(incoming.size());
  std::vector<std::byte> zeros;

  const auto send_chunk = [&](const Outgoing& out, std::size_t& offset) {
    const std::size_t bytes = std::min(net::kChunkBytes, out.bytes - offset);
    std::byte* room = wire.reserve(out.to, bytes);
    if (room == nullptr) return false;
    wire.send(out.to, offset, out.chunk(offset, {room, bytes}));
    offset += bytes;
    return true;
  };
  const auto receive_chunk = [&](const Incoming& in, std::size_t& offset) {
    const auto frame = wire.peek(in.from);
    if (!frame) return false;
    const std::size_t bytes = std::min(net::kChunkBytes, in.bytes - offset);
    if (frame->bytes.empty()) zeros.resize(bytes);
    const auto chunk = frame->bytes.empty() ? zeros : frame->bytes;
    wire.require(frame->part == offset && chunk.size() == bytes, in.from);
    in.take(offset, chunk);
    wire.release(in.from);
    offset += bytes;
    return true;
  };

  wire.drive([&] {
    bool moved = false;
    bool done = true;
    for (std::size_t i = 0; i < outgoing.size(); ++i) {
      moved |= sent[i] < outgoing[i].bytes && send_chunk(outgoing[i], sent[i]);
      done &= sent[i] == outgoing[i].bytes;
    }
    for (std::size_t i = 0; i < incoming.size(); ++i) {
      moved |= received[i] < incoming[i].bytes && receive_chunk(incoming[i], received[i]);
      done &= received[i] == incoming[i].bytes;
    }
    return done ? Wire::Progress::done : moved ? Wire::Progress::some : Wire::Progress::none;
  });
}

}  // namespace libatoll
