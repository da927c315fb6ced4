#include "engines/stream/memory_link.h"

#include <algorithm>
#include <bit>

#include "atoll/error.h"

namespace libatoll::engines {
namespace {

constexpr std::size_t kLine = 64;
constexpr std::size_t kControlBytes = 4096;
constexpr std::size_t kSmallestRing = 512 << 10;
constexpr std::size_t kLargestRing = 1 << 20;
constexpr std::size_t kAllRings = 4 << 20;

// A record is a header on its own cache line and a payload, and never wraps around. A heartbeat
// header says that the next record is at the start of the ring.
constexpr std::size_t record_bytes(std::size_t payload) {
  return kLine + (payload + kLine - 1) / kLine * kLine;
}
static_assert(2 * record_bytes(net::kMaxPayload) <= kSmallestRing);

}  // namespace

struct MemoryLink::Control {
  alignas(2 * kLine) std::atomic<std::uint64_t> written;
  alignas(2 * kLine) std::atomic<std::uint64_t> released;
  std::atomic<bool> writer_waits;
};

std::size_t MemoryLink::bytes_for(std::size_t neighbors) {
  const std::size_t ring = std::bit_floor(kAllRings / std::max<std::size_t>(neighbors, 1));
  return kControlBytes + 2 * std::clamp(ring, kSmallestRing, kLargestRing);
}

MemoryLink::MemoryLink(std::unique_ptr<net::SharedMemory> memory, net::Fd their_bell, bool first)
    : memory_(std::move(memory)),
      their_bell_(std::move(their_bell)),
      capacity_((memory_->size() - kControlBytes) / 2) {
  if (memory_->size() < kControlBytes + 2 * kSmallestRing || !std::has_single_bit(capacity_)) {
    throw Error("its shared memory has the wrong size");
  }
  memory_->close_fd();
  auto* controls = reinterpret_cast<Control*>(memory_->data());
  std::byte* rings = memory_->data() + kControlBytes;
  out_ = {controls, rings};
  in_ = {controls + 1, rings + capacity_};
  if (!first) std::swap(out_, in_);
}

net::Header& MemoryLink::header_at(const Ring& ring) const {
  return *reinterpret_cast<net::Header*>(ring.data + (ring.own & (capacity_ - 1)));
}

// The writer raises its flag and looks again; the reader releases and then looks at the flag. One
// of them sees the other.
bool MemoryLink::has_room(std::uint64_t end) {
  const auto fits = [&] { return end - out_.other <= capacity_; };
  if (fits()) return true;
  out_.other = out_.control->released.load();
  if (fits()) return true;
  out_.control->writer_waits.store(true);
  out_.other = out_.control->released.load();
  return fits();
}

std::byte* MemoryLink::reserve(std::size_t bytes) {
  const std::size_t left = capacity_ - (out_.own & (capacity_ - 1));
  const std::size_t skip = left < record_bytes(bytes) ? left : 0;
  if (!has_room(out_.own + skip + record_bytes(bytes))) return nullptr;
  if (skip > 0) {
    header_at(out_) = net::Header{};
    out_.own += skip;
  }
  return reinterpret_cast<std::byte*>(&header_at(out_)) + kLine;
}

void MemoryLink::send(const net::Header& header, const std::byte* payload) {
  std::byte* const room = reinterpret_cast<std::byte*>(&header_at(out_)) + kLine;
  if (payload != room) copier_.copy(room, {payload, header.bytes});
  header_at(out_) = header;
  out_.own += record_bytes(header.bytes);
  out_.control->written.store(out_.own, std::memory_order_release);
  their_bell_.ring();
}

const net::Header* MemoryLink::peek(const std::byte** payload) {
  if (in_.own == in_.other) in_.other = in_.control->written.load(std::memory_order_acquire);
  if (in_.own == in_.other) return nullptr;
  // A skip is published only together with the record after it.
  if (header_at(in_).kind == net::Kind::heartbeat) in_.own = (in_.own | (capacity_ - 1)) + 1;
  *payload = reinterpret_cast<const std::byte*>(&header_at(in_)) + kLine;
  return &header_at(in_);
}

void MemoryLink::release() {
  in_.own += record_bytes(header_at(in_).bytes);
  in_.control->released.store(in_.own);
  if (in_.control->writer_waits.load() && in_.control->writer_waits.exchange(false)) {
    their_bell_.ring();
  }
}

}  // namespace libatoll::engines
