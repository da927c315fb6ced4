#pragma once

#include <optional>

#include "training/follower.h"
#include "training/pieces.h"

namespace libatoll::training {

/// A guest's way through a run. It uploads each update to its host, hears of the commit from the
/// coordinator, and follows its host to that round. It goes on through the loss of either.
class Visit final : private Errand {
 public:
  /// Waits until a run has room for it, or has finished. Throws Refused.
  explicit Visit(Session& session);

  /// The run's settings and model, unless it had finished.
  const coordinator::Spec& spec() const { return spec_; }

  /// Submits the update, if there is one and the run is still where it started from, and makes the
  /// model that of the next commit. Gives that, and says in `bad` if the update was not finite.
  /// The commit is released if the run is over.
  coordinator::Commit attend(SharedModel& model, const coordinator::Standing& holds, bool has_work,
                             const kernels::OuterStep& step, bool& bad);
  /// The newest commit that it has heard of, and the last that attend() gave.
  const coordinator::Commit& heard() const { return latest_; }
  const coordinator::Commit& reached() const { return reached_; }
  std::uint64_t take_bytes_sent() { return std::exchange(bytes_sent_, 0); }

 private:
  bool pump(bool /*dig*/) override { return false; }
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload) override;

  void lodge();
  void rejoin();
  const coordinator::Commit& latest();
  void await_round_after(std::int64_t round);
  /// Calls `step` with the link to the host, for as long as that is open.
  void drive(const std::function<Session::Progress(engines::Link&)>& step);
  void say(Says what, std::int64_t round);
  bool upload(SharedModel& model, std::int64_t round);
  void catch_up(SharedModel& model, std::int64_t held, const kernels::OuterStep& step);
  bool fetch(Says what, std::int64_t round, std::size_t tensor, std::span<std::byte> into);

  Session& session_;
  coordinator::Spec spec_;
  coordinator::PeerId host_ = 0;  // 0 while it has none.
  coordinator::Commit latest_;
  coordinator::Commit reached_;
  std::optional<Follower> follower_;
  bool settled_ = false;  // Its model has been checked against a host's.
  std::uint64_t bytes_sent_ = 0;

  // What fetch() waits for.
  std::span<std::byte> into_;
  std::size_t answers_ = 0;
  bool refused_ = false;
};

}  // namespace libatoll::training
