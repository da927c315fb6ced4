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

  /// The part of the frames that start a neighbor operation.
  static constexpr std::uint64_t kGreeting = ~std::uint64_t{0};

  /// Tells each peer that waits for this one in a collective which this one has made, or is making,
  /// without it. Only a neighbor operation can leave a peer out.
  static void turn_away(Session& session);

  /// For the team's next plain collective.
  Wire(Session& session, Team& team);
  /// For an attempt at a round.
  Wire(Session& session, const coordinator::Begin& begin);

  std::size_t size() const { return ends_.size(); }
  std::size_t rank() const { return rank_; }
  std::size_t rank_of(coordinator::PeerId id) const;
  coordinator::PeerId id(std::size_t rank) const { return ends_[rank].id; }
  std::string name(std::size_t rank) const { return session_.name_of(ends_[rank].id); }
  Session& session() const { return session_; }
  /// 0 for the whole view, and in a round.
  std::uint64_t team() const { return team_ != nullptr ? team_->id() : 0; }
  Terrain& terrain() { return team_ != nullptr ? team_->terrain : terrain_; }
  /// The worst among this peer's own links.
  engines::LinkFigures measure();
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
  /// The next frame. It stays the next until release(), but its bytes may move between steps.
  std::optional<Received> peek(std::size_t from);
  void release(std::size_t from) { ends_[from].port->release(); }
  /// After a peek() that gave nothing: whether that peer is making this collective without this
  /// one, or has made it.
  bool is_turned_away(std::size_t from) const { return ends_[from].turned_away; }
  /// The same, of a peer that has left since. Its frames may also have been lost on the way.
  bool is_left_behind(std::size_t from) const;
  /// Starts the next stage of the operation. What is left of the last is dropped.
  void advance() { ++stage_; }

  /// Throws Error, naming the peer, unless what it sent is as expected.
  void require(bool as_expected, std::size_t from) const;

  /// Calls `step` until it is done. Throws if the operation can no longer complete.
  void drive(const std::function<Progress()>& step);

 private:
  struct End {
    coordinator::PeerId id;
    std::uint64_t sequence = 0;
    Port* port = nullptr;
    bool awaited = false;  // The last step wanted something of it that it could not give.
    bool dead = false;     // And it never will.
    bool turned_away = false;
  };

  bool connect(End& end);
  bool is_stale(const net::Header& header, const End& end) const;
  void check() const;

  Session& session_;
  Team* team_ = nullptr;  // Null in a round.
  Terrain terrain_;
  net::Header tag_;
  std::uint64_t stage_ = 0;
  std::vector<End> ends_;
  std::size_t rank_ = 0;
  std::size_t bytes_sent_ = 0;
};

}  // namespace libatoll
