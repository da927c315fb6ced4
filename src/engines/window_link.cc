#include "engines/window_link.h"

#include <algorithm>

#include "base/bytes.h"

namespace libatoll::engines {
namespace {

constexpr std::size_t kWindow = 8;
// A heartbeat says that this many more frames were released.
constexpr std::size_t kBatch = kWindow / 2;

// First come the slots to send from, and one that holds a heartbeat. Those to receive in hold all
// that can be on its way at once: a window of frames, the heartbeats for one, and the end.
constexpr std::size_t kHeartbeatSlot = kWindow;
constexpr std::size_t kSlots = kHeartbeatSlot + 1 + kWindow + kWindow / kBatch + 1;

constexpr std::size_t kLine = 64;
constexpr std::size_t kSlotBytes = kLine + net::kMaxPayload;
static_assert(kSlotBytes % kLine == 0);

constexpr std::size_t offset_of(std::size_t slot) { return slot * kSlotBytes; }

}  // namespace

// The first cache line of a slot. The payload follows.
struct alignas(kLine) WindowLink::Envelope {
  net::Header header;
  std::uint64_t generation;

  std::byte* payload() { return reinterpret_cast<std::byte*>(this + 1); }
};

std::size_t WindowLink::pipe_bytes() { return kSlots * kSlotBytes; }

WindowLink::WindowLink(std::shared_ptr<Pipe> pipe, net::Task moved, net::Task broken)
    : pipe_(std::move(pipe)),
      memory_(pipe_->memory()),
      moved_(std::move(moved)),
      broken_(std::move(broken)) {
  envelope_in(kHeartbeatSlot).header = {.kind = net::Kind::heartbeat};
  for (std::size_t slot = kHeartbeatSlot + 1; slot < kSlots; ++slot) expect(slot);
}

WindowLink::Envelope& WindowLink::envelope_in(std::size_t slot) const {
  return *reinterpret_cast<Envelope*>(memory_ + offset_of(slot));
}

void WindowLink::expect(std::size_t slot) {
  expected_.push_back(slot);
  pipe_->expect(offset_of(slot), kSlotBytes);
}

bool WindowLink::take_arrival() {
  if (ended_) return false;
  const bool broken = pipe_->broken();  // Read first: its last frames come before it.
  if (!pipe_->take_arrival()) {
    if (broken && !ended_.exchange(true)) broken_();
    return false;
  }
  const std::size_t slot = expected_.front();
  expected_.pop_front();
  const net::Header& header = envelope_in(slot).header;
  if (header.kind == net::Kind::heartbeat) {
    acknowledged_ += kBatch;
    expect(slot);
  } else if (header.kind == Pipe::kEnd.kind) {
    ended_ = true;
  } else {
    unread_.push_back(slot);
    generation_ = std::max(generation_, envelope_in(slot).generation);
  }
  moved_();
  return true;
}

std::byte* WindowLink::reserve(std::size_t /*bytes*/) {
  while (sent_ - acknowledged_ == kWindow) {
    if (!take_arrival()) return nullptr;
  }
  return closed() ? nullptr : envelope_in(sent_ % kWindow).payload();
}

void WindowLink::send(const net::Header& header, const std::byte* payload) {
  const std::size_t slot = sent_++ % kWindow;
  std::byte* const room = envelope_in(slot).payload();
  if (payload != room) copy_bytes(room, {payload, header.bytes});
  envelope_in(slot) = {header, generation_};
  pipe_->send(offset_of(slot), sizeof(Envelope) + header.bytes);
  moved_();
}

const net::Header* WindowLink::peek(const std::byte** payload) {
  while (unread_.empty()) {
    if (!take_arrival()) return nullptr;
  }
  Envelope& envelope = envelope_in(unread_.front());
  *payload = envelope.payload();
  return &envelope.header;
}

void WindowLink::release() {
  const std::size_t slot = unread_.front();
  unread_.pop_front();
  if (ended_) return;
  expect(slot);
  if (++released_ % kBatch == 0) pipe_->send(offset_of(kHeartbeatSlot), sizeof(net::Header));
}

}  // namespace libatoll::engines
