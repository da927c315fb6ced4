#pragma once

#include <array>
#include <span>
#include <string>
#include <vector>

#include "group/description.h"
#include "group/parcel.h"
#include "group/wire.h"

namespace libatoll {

class Opening;

/// One try at a collective on host memory. It writes nothing before finish().
class Operation {
 public:
  virtual ~Operation() = default;

  /// Whether its data goes with the opening, and if so what a rank gets: at most net::kChunkBytes,
  /// or null.
  virtual bool is_small() const = 0;
  virtual Parcel* payload(std::size_t to) = 0;
  /// Whether partial sums of its values could overflow where their mean does not.
  virtual bool may_overflow() { return false; }
  /// Sends what it can while the opening is on its way, and says if there was any.
  virtual bool send_ahead() = 0;

  /// Once all peers are known to agree. Gives what is wrong with the call on all of them, if
  /// anything.
  virtual std::string finish(Opening& opening) = 0;
};

/// The exchange that opens every collective: each peer tells all the others of its call and its
/// links, with its data if that is small. The frames stay in the links until this is released.
class Opening {
 public:
  /// Through the links; or through the device engine, with or without a communicator for it yet.
  enum class Route : std::uint8_t { host, device, unlinked_device };

  /// `operation` is null for a barrier, a call that is `faulty`, or one that is not for the host.
  Opening(Wire& wire, const Call& call, Route route, bool faulty, Operation* operation);
  ~Opening() { release(); }
  Opening(const Opening&) = delete;
  Opening& operator=(const Opening&) = delete;

  /// The same on every peer, and empty if all calls agree.
  const std::string& disagreement() const { return disagreement_; }
  /// The first rank whose call is wrong in itself.
  std::optional<std::size_t> faulty() const;
  std::size_t count(Route route) const;
  bool may_overflow() const;

  /// Whether it needed a second stage, which drops the payloads and all that was sent ahead.
  bool took_two_stages() const { return two_stages_; }
  bool has_payload(std::size_t rank) const { return !two_stages_ && peers_[rank].head.small; }
  /// Throws unless it has that size.
  const std::byte* payload(std::size_t rank, std::size_t bytes) const;
  /// For the kinds in which shapes differ by peer.
  Call call(std::size_t rank) const;

  void release();

 private:
  // On the wire: this, the description if it is short, padding to a cache line, and the payload.
  struct Head {
    std::uint64_t team;
    std::uint64_t agreement;  // A hash of what must be the same on all.
    std::uint64_t description_bytes;
    float round_trip;
    float bytes_per_second;
    Route route;
    std::uint8_t faulty;
    std::uint8_t small;
    std::uint8_t may_overflow;
    std::array<std::uint8_t, 4> unused;
  };
  struct Peer {
    Head head{};
    std::span<const std::byte> description;
    std::span<const std::byte> payload;
    bool sent = false;
    bool apart = false;  // It made a neighbor operation instead, and has no head.
  };

  static bool is_short(const Head& head);
  static std::size_t payload_offset(const Head& head);
  bool send(std::size_t to, Operation* operation);
  bool receive(std::size_t from);
  void exchange_heads(Operation* operation);
  void exchange_descriptions();

  Wire& wire_;
  description::Bytes own_;
  std::vector<Peer> peers_;
  std::vector<description::Bytes> descriptions_;
  std::string disagreement_;
  bool held_ = false;
  bool two_stages_ = false;
};

}  // namespace libatoll
