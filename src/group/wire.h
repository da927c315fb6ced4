#pragma once

#include <optional>
#include <span>
#include <vector>

#include "group/session.h"

namespace libatoll {

/// One operation's share of the links: frames to and from its participants, by rank, under its tag.
/// Frames left over from operations that were given up are dropped on the way.
class Wire {
 public:
  using Progress = Session::Progress;

  /// The coordinator has decided on this attempt, so its exchange is over.
  struct Superseded {};

  struct Received {
    std::uint64_t part;
    std::span<const std::byte> bytes;
  };

  /// For the next plain collective of the view.
  explicit Wire(Session& session);
  /// For an attempt at a round.
  Wire(Session& session, const coordinator::Begin& begin);

  std::size_t size() const { return ends_.size(); }
  std::size_t rank() const { return rank_; }
  std::size_t rank_of(coordinator::PeerId id) const;
  std::string name(std::size_t rank) const { return session_.name_of(ends_[rank].id); }
  ThreadPool& pool() const { return session_.pool(); }
  net::Duration now() const { return session_.env().now(); }
  std::vector<coordinator::PeerId> participants() const;
  std::size_t bytes_sent() const { return bytes_sent_; }
  /// For bytes that go by another way.
  void count_sent(std::size_t bytes) { bytes_sent_ += bytes; }

  /// Room for a payload, or null if there is none yet.
  std::byte* reserve(std::size_t to, std::size_t bytes);
  /// The payload is in that room, or is copied there.
  void send(std::size_t to, std::uint64_t part, std::span<const std::byte> payload);
  /// The next frame, which stays valid until release().
  std::optional<Received> peek(std::size_t from);
  void release(std::size_t from) { ends_[from].link->release(); }

  /// Throws Error, naming the peer, unless what it sent is as expected.
  void require(bool as_expected, std::size_t from) const;

  /// Calls `step` until it is done. Throws if the operation can no longer complete.
  void drive(const std::function<Progress()>& step);

 private:
  struct End {
    coordinator::PeerId id;
    engines::Link* link = nullptr;
    bool awaited = false;  // The last step wanted something of it that it could not give.
    bool dead = false;     // And it never will.
  };

  bool connect(End& end);
  bool is_stale(const net::Header& header) const;
  void check() const;

  Session& session_;
  net::Header tag_;
  std::vector<End> ends_;
  std::size_t rank_ = 0;
  std::size_t bytes_sent_ = 0;
};

}  // namespace libatoll
