#pragma once

#include <atomic>
#include <deque>
#include <limits>
#include <map>
#include <memory>

#include "group/session.h"
#include "kernels/cpu/pages.h"
#include "training/flat.h"

namespace libatoll::training {

/// What a peer tells its neighbors in one exchange: one or two arrays like the model, on the wire.
struct Rumor {
  explicit Rumor(std::size_t bytes) : memory(bytes) {}

  kernels::cpu::Pages memory;
  bool idle = false;  ///< Its sender's last update was not finite, and was dropped.
};

/// Carries rumors between the peers of a line-up, on whichever thread drives the session.
///
/// A peer sends another at most two that it has not taken yet, so every frame can be read at once
/// and memory is bounded. Only meeting_step() and lapsed_until() are for any thread.
class Post final : private Errand {
 public:
  using PeerId = coordinator::PeerId;
  static constexpr std::int64_t kNever = std::numeric_limits<std::int64_t>::max();

  struct Delivery {
    std::shared_ptr<Rumor> rumor;
    float share = 0;  ///< Of push-sum's weight.
  };

  /// `form` must outlive it.
  Post(Session& session, const Flat& form, std::size_t arrays);
  ~Post();
  Post(const Post&) = delete;
  Post& operator=(const Post&) = delete;

  /// Forgets the last line-up. `epoch` is that of the commit which made this one.
  void open(coordinator::Epoch epoch, std::span<const PeerId> peers);
  /// An error on the communication thread stops it, until this.
  void resume() { session_.mailbox().serve(net::Kind::gossip, this); }
  coordinator::Epoch epoch() const { return epoch_; }
  /// Tells all that they meet in a round at that step since the commit, unless sooner.
  void propose(std::int64_t step);
  /// The same, and that this peer waits for the round. It still takes what has a share.
  void close(std::int64_t step);
  /// The soonest that anyone has named.
  std::int64_t meeting_step() const { return meeting_step_; }
  bool has_closed(PeerId id) const;
  /// Tells all that there are no exchanges until the group's collective of that number is over.
  void lapse(std::int64_t collective);
  /// That number, or kNever.
  std::int64_t lapsed_until() const { return lapsed_until_; }

  /// Memory that nobody else holds.
  std::shared_ptr<Rumor> blank();
  void send(PeerId to, Delivery delivery);
  /// How many were given for that peer, and how many of those it has not taken or not even got.
  std::uint64_t sent(PeerId to) const;
  std::uint64_t untaken(PeerId to) const;
  std::size_t unsent(PeerId to) const { return routes_.at(to).outbox.size(); }

  /// Whether it is still to get some of the first `count` from that peer, which it is not if that
  /// has come back under a new id.
  bool expects(PeerId from, std::uint64_t count) const;
  /// Asks that peer for its next. Until then it sends only what covers the way of this request, so
  /// that a rumor for a later exchange does not slow down the one that is awaited.
  void request(PeerId from);
  /// Whether a whole one waits.
  bool has(PeerId from) const;
  bool is_arriving(PeerId from) const { return routes_.at(from).chunks_in > 0; }
  Delivery take(PeerId from);

  std::uint64_t take_bytes_sent() { return std::exchange(bytes_sent_, 0); }

 private:
  enum class Word : std::uint8_t { chunk, receipt, request, proposal, closing, lapse };
  struct Route {
    std::deque<std::pair<Word, std::uint64_t>> notes;
    std::deque<Delivery> outbox;
    std::size_t chunks_out = 0;  // Of the first.
    std::uint64_t sent = 0;
    std::uint64_t receipts = 0;
    std::uint64_t requests = 0;
    bool closed = false;

    std::deque<Delivery> inbox;
    std::size_t chunks_in = 0;  // Of the last, while it is not whole.
    std::uint64_t received = 0;
  };

  bool pump(bool dig) override;
  void take(PeerId from, const net::Header& header, std::span<const std::byte> payload) override;
  void take_chunk(PeerId from, const net::Header& header, std::span<const std::byte> payload);
  bool send_some(Route& route, engines::Link& link);
  void tell_all(Word word, std::int64_t number);
  void heed(Word word, std::int64_t number);
  std::span<std::byte> chunk_of(const Rumor& rumor, std::size_t index) const;

  Session& session_;
  const Flat& form_;
  const std::size_t chunks_;
  const std::size_t bytes_;
  coordinator::Epoch epoch_ = 0;
  std::map<PeerId, Route> routes_;
  std::vector<std::pair<PeerId, net::Frame>> early_;  // From peers that heard of a commit first.
  std::vector<std::shared_ptr<Rumor>> pool_;
  std::atomic<std::int64_t> meeting_step_ = kNever;
  std::atomic<std::int64_t> lapsed_until_ = kNever;
  std::uint64_t bytes_sent_ = 0;
};

}  // namespace libatoll::training
