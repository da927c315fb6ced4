#include "group/call.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/bytes.h"

namespace libatoll {
namespace {

// On the wire: this, the shape, padding to a cache line, and the payload.
struct Head {
  Call::Kind kind;
  DType dtype;
  Op op;
  std::uint8_t dimensions;
  std::int32_t root;
  Call::Route route;
  std::array<std::uint8_t, 7> unused;
};

constexpr std::size_t kMostDimensions = 64;

constexpr std::size_t payload_offset(std::size_t dimensions) {
  return (sizeof(Head) + dimensions * sizeof(std::int64_t) + 63) / 64 * 64;
}
static_assert(payload_offset(kMostDimensions) + net::kChunkBytes <= net::kMaxPayload);

bool send(Wire& wire, std::size_t to, const Call& call, std::span<const std::byte> payload) {
  const std::size_t offset = payload_offset(call.shape.size());
  std::byte* room = wire.reserve(to, offset + payload.size());
  if (room == nullptr) return false;
  const Head head{call.kind, call.dtype, call.op, static_cast<std::uint8_t>(call.shape.size()),
                  call.root, call.route};
  std::memset(room, 0, offset);
  std::memcpy(room, &head, sizeof(head));
  copy_bytes(room + sizeof(head), std::as_bytes(std::span{call.shape}));
  copy_bytes(room + offset, payload);
  wire.send(to, 0, {room, offset + payload.size()});
  return true;
}

bool receive(Wire& wire, std::size_t from, Call& call, std::span<const std::byte>& payload) {
  const auto frame = wire.peek(from);
  if (!frame) return false;
  Head head{};
  wire.require(frame->bytes.size() >= sizeof(head), from);
  std::memcpy(&head, frame->bytes.data(), sizeof(head));
  wire.require(frame->bytes.size() >= payload_offset(head.dimensions), from);

  call = {head.kind, head.dtype, head.op, head.root, Shape(head.dimensions), head.route};
  const auto shape = std::as_writable_bytes(std::span{call.shape});
  copy_bytes(shape.data(), frame->bytes.subspan(sizeof(head), shape.size()));
  payload = frame->bytes.subspan(payload_offset(head.dimensions));
  return true;
}

}  // namespace

bool Call::agrees_with(const Call& other) const {
  const std::size_t free_axes = kind == Kind::allgather && !shape.empty() ? 1 : 0;
  return kind == other.kind && dtype == other.dtype && op == other.op && root == other.root &&
         shape.size() == other.shape.size() &&
         std::ranges::equal(std::span{shape}.subspan(free_axes),
                            std::span{other.shape}.subspan(free_axes));
}

std::string Call::describe() const {
  const std::string array = fmt::format("{} of shape {}", to_string(dtype), to_string(shape));
  switch (kind) {
    case Kind::barrier:
      return "barrier()";
    case Kind::allreduce:
      return fmt::format("allreduce({}, op={})", array, to_string(op));
    case Kind::broadcast:
      return fmt::format("broadcast({}, root={})", array, root);
    case Kind::allgather:
      return fmt::format("allgather({})", array);
  }
  return "an unknown operation";
}

Opening::Opening(Wire& wire, const Call& call, std::span<const std::byte> payload)
    : wire_(wire), calls_(wire.size()), payloads_(wire.size()) {
  if (call.shape.size() > kMostDimensions) {
    throw std::invalid_argument(fmt::format("an array may have at most {} axes", kMostDimensions));
  }
  calls_[wire.rank()] = call;
  payloads_[wire.rank()] = payload;

  struct Done {
    bool sent = false;
    bool received = false;
  };
  std::vector<Done> done(wire.size());
  done[wire.rank()] = {true, true};
  wire.drive([&] {
    bool all = true;
    for (std::size_t rank = 0; rank < done.size(); ++rank) {
      all &= done[rank].sent = done[rank].sent || send(wire, rank, call, payload);
    }
    for (std::size_t rank = 0; rank < done.size(); ++rank) {
      all &= done[rank].received =
          done[rank].received || receive(wire, rank, calls_[rank], payloads_[rank]);
    }
    return all ? Wire::Progress::done : Wire::Progress::none;
  });
}

std::string Opening::disagreement() const {
  for (std::size_t rank = 1; rank < calls_.size(); ++rank) {
    if (calls_[rank].agrees_with(calls_[0])) continue;
    return fmt::format("peers disagree: {} (rank 0) called {}, and {} (rank {}) called {}",
                       wire_.name(0), calls_[0].describe(), wire_.name(rank), rank,
                       calls_[rank].describe());
  }
  return {};
}

std::size_t Opening::count(Call::Route route) const {
  return std::ranges::count(calls_, route, &Call::route);
}

void Opening::release() {
  if (!std::exchange(held_, false)) return;
  for (std::size_t rank = 0; rank < wire_.size(); ++rank) {
    if (rank != wire_.rank()) wire_.release(rank);
  }
}

}  // namespace libatoll
