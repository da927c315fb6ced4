#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "net/address.h"

namespace libatoll::net {

using Duration = std::chrono::nanoseconds;
using Task = std::function<void()>;

inline double seconds(Duration time) { return std::chrono::duration<double>(time).count(); }
inline Duration from_seconds(double time) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(time));
}

/// Something in progress. Destroying it cancels its callback, which may itself do that.
class Pending {
 public:
  virtual ~Pending() = default;
};

/// A private key with its certificate, and the fingerprint by which others know them.
struct Identity {
  std::string key;
  std::string fingerprint;
};

/// The other end closed the stream, or it broke.
class StreamClosed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// From this round trip on, it is often TCP that limits a stream, and not the wire.
inline constexpr Duration kLongRoundTrip = std::chrono::milliseconds(5);

/// How the outgoing half of a stream is doing. What is not known is 0.
struct Traffic {
  Duration least_round_trip{};
  Duration round_trip{};        ///< Of late, with the queues on the way.
  std::uint64_t delivered = 0;  ///< Bytes in all.
  std::size_t unsent = 0;       ///< Bytes that were written and have not left.
  std::size_t in_flight = 0;
  std::size_t window = 0;  ///< The most that may be in flight just now.
  double pace = 0;         ///< The most bytes that may leave in a second.
};

/// Which part an end plays in a handshake.
enum class Side : std::uint8_t { client, server };

/// An encrypted byte stream whose other end has proved an identity. No call blocks.
class Stream {
 public:
  virtual ~Stream() = default;

  /// `ready` runs when a read or write that returned 0 may now go on. It may destroy the stream.
  virtual void watch(Task ready) = 0;
  /// These return the bytes moved and throw StreamClosed. After a write that returned 0, the next
  /// must offer the same bytes.
  virtual std::size_t read(std::span<std::byte> into) = 0;
  virtual std::size_t write(std::span<const std::byte> from) = 0;
  /// Ends the outgoing half after what was written.
  virtual void end_writing() = 0;

  /// Starts a second session inside this one, under the same identity, with whoever is beyond the
  /// relay at the other end. Then handshake() comes before any read or write: it goes as far as it
  /// can, throws StreamClosed, and returns true once fingerprint() is the far end's.
  virtual void nest(Side side) = 0;
  virtual bool handshake() = 0;

  virtual const std::string& fingerprint() const = 0;
  virtual Traffic traffic() const { return {}; }
};

class Listener : public Pending {
 public:
  /// Where others may reach it.
  virtual std::vector<Address> addresses() const = 0;

  /// What to tell others: `advertise` if there is one, whose port 0 means the one it listens on.
  std::vector<Address> advertised(const std::optional<Address>& advertise) const {
    if (!advertise) return addresses();
    return {{advertise->host, advertise->port != 0 ? advertise->port : addresses().front().port}};
  }
};

/// Whom to dial, and how to know that it is the one.
struct Destination {
  std::vector<Address> addresses;
  std::string fingerprint;
};

struct Dialed {
  std::unique_ptr<Stream> stream;  ///< Null if no address worked.
  std::string error;
  bool wrong_identity = false;  ///< Something answered with another key.
};

/// Wakes a thread that waits for anything at all. The waiter reads count(), looks for work, and
/// only then waits, so that no ring is missed.
class Bell {
 public:
  virtual ~Bell() = default;
  virtual std::uint32_t count() const = 0;
  virtual void ring() = 0;
  /// Returns once count() differs from `seen`, or `limit` has passed, or for no reason.
  virtual void wait(std::uint32_t seen, Duration limit) = 0;
};

/// Everything outside the process: time, the network, files and randomness. The simulator replaces
/// it, so code above this seam uses no other clock, socket or thread.
///
/// It runs one loop. Callbacks run there, one at a time, and never from inside the call that asked
/// for them. after(), listen(), dial() and the objects they give belong to the loop, except before
/// start() and after stop(). The other calls are safe on any thread.
class Env {
 public:
  virtual ~Env() = default;

  /// It may start again after stop(), without what had been posted by then.
  virtual void start() = 0;
  /// Returns when no callback runs.
  virtual void stop() = 0;

  virtual Duration now() const = 0;
  virtual void post(Task task) = 0;
  virtual std::unique_ptr<Pending> after(Duration delay, Task task) = 0;
  virtual Bell& bell() = 0;

  /// Throws Error if the address cannot be bound.
  virtual std::unique_ptr<Listener> listen(const Address& address, const Identity& identity,
                                           std::function<void(std::unique_ptr<Stream>)> accept) = 0;
  /// Tries all addresses at once, and gives the first stream whose other end has `fingerprint`.
  virtual std::unique_ptr<Pending> dial(const std::vector<Address>& addresses,
                                        const Identity& identity, const std::string& fingerprint,
                                        Duration limit, std::function<void(Dialed)> done) = 0;

  /// Who carries this process's streams to those that it cannot dial, or null. Set before start().
  const Destination* relay() const { return relay_ ? &*relay_ : nullptr; }
  void set_relay(Destination relay) { relay_ = std::move(relay); }

  virtual Identity make_identity() = 0;
  /// `bytes` unguessable bytes, in hexadecimal.
  virtual std::string random_hex(std::size_t bytes) = 0;
  /// The same for processes that share a machine and its network.
  virtual std::string host_id() const = 0;

  /// Nothing if there is no such file. Throws Error if it cannot be read or is over `limit` bytes.
  virtual std::optional<std::string> read_file(const std::string& path, std::size_t limit) = 0;
  /// Replaces a file, durably and all at once, and lets only its owner read it. Throws Error.
  virtual void write_file(const std::string& path, const std::string& content) = 0;

 private:
  std::optional<Destination> relay_;
};

}  // namespace libatoll::net
