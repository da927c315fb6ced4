#pragma once

#include <deque>
#include <map>
#include <set>

#include "group/session.h"
#include "training/shared_model.h"

namespace libatoll::training {

/// Fetches a run's state in pieces, from several members at once, while they train. When they
/// commit a round it fetches that round's result first and applies it, so that the pieces it holds
/// are all of one round. The caller's tensors hold nothing of use until the next commit.
class Follower final : private Errand {
 public:
  /// Up to this many bytes, a round waits for the transfer, which costs about one more trip.
  static constexpr std::size_t kSmallState = 256 << 10;

  /// `held` is the round whose whole state the model has, or -1.
  Follower(Session& session, SharedModel& model, kernels::OuterStep step, std::int64_t held);

  /// Returns when it has all, has no donor left, or gave up. Throws Error if its link is too slow
  /// ever to catch up, and the run would have to wait long for it.
  void catch_up(const coordinator::Behind& behind);
  /// The round whose whole state it has, or -1.
  std::int64_t complete_at() const { return pieces_.missing == 0 ? round_ : -1; }
  /// The rounds come too fast, and the state is small enough for one to wait.
  bool gave_up() const { return gave_up_; }

 private:
  // The pieces of the state, or the chunks of a result.
  struct Parts {
    void reset(std::size_t count);
    bool arrive(std::size_t index);

    std::vector<bool> here;
    std::deque<std::size_t> unasked;
    std::size_t missing = 0;
  };
  struct Source {
    void note_answer(net::Duration now);

    std::set<std::size_t> asked;           // In this phase.
    std::deque<net::Duration> unanswered;  // When each was asked, in any phase.
    net::Duration quickest = net::Duration::max();
    std::size_t window = 2;
    bool refuses = false;  // It has not got what this phase needs.
    net::Duration heard{};
  };

  bool pump(bool /*dig*/) override { return false; }
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload) override;
  void take_result(const net::Header& header, std::span<const std::byte> payload);

  Session::Progress step();
  void choose_phase();
  void take_back(Source& source);
  bool ask(engines::Link& link, Source& source);
  void note_setback();

  Session& session_;
  SharedModel& model_;
  kernels::Replica& replica_;
  kernels::OuterStep step_;

  std::int64_t round_;       // Of the pieces.
  std::int64_t newest_ = 0;  // That any member is known to be at.
  std::int64_t generation_ = -1;
  Parts pieces_;
  Parts result_;
  bool wants_result_ = false;
  bool result_begun_ = false;
  double result_share_ = 1;  // Of its room, which a result of topk does not fill.
  std::map<coordinator::PeerId, Source> sources_;

  int setbacks_ = 0;  // Rounds in a row that brought it no closer.
  std::size_t fewest_missing_ = 0;
  bool gave_up_ = false;
  net::Duration start_;
  std::int64_t first_round_ = -1;
  double bytes_ = 0;
  net::Duration busy_{};  // With questions open.
};

}  // namespace libatoll::training
