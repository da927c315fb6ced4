#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>

#include "atoll/tensor.h"
#include "coordinator/messages.h"
#include "net/env.h"
#include "net/frame.h"

namespace libatoll::engines {

/// What has been measured of a link. 0 is for not known, or too good to matter.
struct LinkFigures {
  double round_trip = 0;  ///< In seconds, with no queue.
  double bytes_per_second = 0;
};

/// Frames to and from one peer, in order, in buffers that the link lends. No call blocks: whenever
/// a call that gave nothing may give something, Engine::wait() returns. One thread at a time uses
/// the links, but not always the same. Their buffers are bounded, so a sender waits for a slow
/// receiver. What was sent arrives with no further call by the sender.
class Link {
 public:
  virtual ~Link() = default;

  /// Room for a payload of up to net::kMaxPayload bytes, or null if there is none yet.
  virtual std::byte* reserve(std::size_t bytes) = 0;
  /// Sends `payload`, which is that room or is copied there. `header.bytes` is at most what was
  /// reserved.
  virtual void send(const net::Header& header, const std::byte* payload) = 0;

  /// The oldest frame, with its payload in `*payload`, or null. It stays until release().
  virtual const net::Header* peek(const std::byte** payload) = 0;
  virtual void release() = 0;

  /// No frame will ever arrive beyond those that peek() can already give.
  virtual bool closed() const = 0;

  /// Cheap enough to ask in every call.
  virtual LinkFigures figures() const { return {}; }
};

/// A collective on one array in host memory, for an engine's own implementation.
struct NativeCall {
  enum class Kind : std::uint8_t {
    allreduce,
    reduce,
    reduce_scatter,
    broadcast,
    allgather,
    alltoall
  };

  // These are the same on all who take part.
  Kind kind = Kind::allreduce;
  std::span<const coordinator::PeerId> peers;  ///< By rank: two or more of the view, in any order.
  DType dtype = DType::float32;
  Op op = Op::sum;
  std::size_t root = 0;
  std::size_t largest = 0;  ///< The bytes of the largest input or output on any peer.

  std::size_t rank = 0;
  const std::byte* in = nullptr;
  /// Apart from `in`, or for the first, second and fourth kind the same. Null where a reduce has no
  /// result.
  std::byte* out = nullptr;
  /// Where each rank's part starts, in bytes, with the total last: in the input of reduce_scatter
  /// and alltoall, and in the output of allgather and alltoall.
  std::span<const std::size_t> in_offsets;
  std::span<const std::size_t> out_offsets;
};

/// Moves bytes between the peers of a group. Every algorithm is written above this.
///
/// Made before the Env starts, and destroyed after it stops. contact() comes first, observe()
/// belongs to the loop, and the rest to the thread that uses the links.
class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string_view name() const = 0;
  /// An advertised port of 0 means the one that it listens on.
  virtual coordinator::Contact contact(const std::optional<net::Address>& advertise) const = 0;
  /// Takes what it needs from the coordinator's messages.
  virtual void observe(const coordinator::ToPeer& message) = 0;

  /// Null until the link is up. One that cannot be made is reported to the coordinator.
  virtual std::shared_ptr<Link> link(coordinator::PeerId peer) = 0;
  /// As Bell::wait, but also returns when a link may give something.
  virtual void wait(net::Bell& bell, std::uint32_t seen, net::Duration limit) {
    bell.wait(seen, limit);
  }

  /// Whether its own collective keeps the promises of kernels::reduce, the order of a sum aside,
  /// and gives all peers the same bits. It looks only at what is the same on all peers.
  virtual bool offers(const NativeCall& /*call*/) const { return false; }
  /// Whether that is also faster than Atoll's algorithms over the links.
  virtual bool prefers(const NativeCall& /*call*/) const { return false; }
  /// Returns once `done` does, calling wait() in between. Throws if the call must be given up.
  using Await = std::function<void(const std::function<bool()>& done)>;
  /// All its peers are known to have begun the call. Once this returns or throws, nothing touches
  /// the arrays any more.
  virtual void run(const NativeCall& /*call*/, const Await& /*await*/) {}

  /// Starts to deliver what was sent and then close every link. wait() returns once drained().
  virtual void drain() = 0;
  virtual bool drained() const = 0;
};

}  // namespace libatoll::engines
