#include "coordinator/pacer.h"

#include <algorithm>

namespace libatoll::coordinator {
namespace {

// A peer that must go waits this long for a round that is about to come anyway.
constexpr double kUrgentSeconds = 2;
// A peer answers a call at the end of its step. These leave room for a step that takes longer.
constexpr double kStepsToAnswer = 3;
constexpr double kLeastAnswerSeconds = 1;
constexpr int kMissesBeforeWaiting = 2;

double longest_round(std::span<const Report* const> ready) {
  double longest = 0;
  for (const Report* one : ready) longest = std::max(longest, one->pace.round_seconds);
  return longest;
}

bool any_urgent(std::span<const Report* const> ready) {
  return std::ranges::any_of(ready, &Report::urgent);
}

}  // namespace

double Pacer::grace(std::span<const Report* const> ready) const {
  return ready.front()->pace.grace.value_or(std::max(silence_, longest_round(ready) / 4));
}

std::size_t Pacer::short_of_quorum(std::span<const Report* const> ready, std::size_t live) {
  if (ready.empty()) return 1;
  const Pace& pace = ready.front()->pace;
  const std::size_t quorum = !pace.timed ? live : pace.quorum > 0 ? pace.quorum : (live + 1) / 2;
  return std::max(std::min(quorum, live), ready.size()) - ready.size();
}

std::optional<Pacer::Clock> Pacer::clock(std::span<const Report* const> ready,
                                         std::size_t live) const {
  if (ready.empty() || ready.front()->lockstep.on) return std::nullopt;
  // It has had its wait, and now only hands in one fragment after another.
  const auto drains = [](const Report* one) {
    return one->urgent && one->has_work && one->steps == 0;
  };
  if (std::ranges::any_of(ready, drains)) return Clock{Reason::urgency, 0};
  if (any_urgent(ready)) return Clock{Reason::urgency, std::min(kUrgentSeconds, grace(ready))};
  if (short_of_quorum(ready, live) > 0) return std::nullopt;
  if (std::ranges::any_of(ready, &Report::full)) return Clock{Reason::quorum, grace(ready)};
  // Those that came early cut no round short, but a peer that is stuck must not keep them for ever.
  if (longest_round(ready) <= 0) return std::nullopt;
  return Clock{Reason::leaver, grace(ready) + 4 * longest_round(ready)};
}

std::optional<double> Pacer::time_to_answer(std::span<const Report* const> ready,
                                            std::span<const PeerId> missing) const {
  if (ready.empty() || !ready.front()->pace.timed) return std::nullopt;
  const double most = grace(ready);
  double time = any_urgent(ready) ? std::max(most, kLeastAnswerSeconds) : kLeastAnswerSeconds;
  for (const PeerId id : missing) {
    const auto found = peers_.find(id);
    const History history = found != peers_.end() ? found->second : History{};
    const double needs = history.step_seconds > 0 ? kStepsToAnswer * history.step_seconds : most;
    time = std::max(time, history.waited_for ? needs : std::min(needs, most));
  }
  return time;
}

void Pacer::note(PeerId id, const Report& report) {
  if (report.pace.step_seconds > 0) peers_[id].step_seconds = report.pace.step_seconds;
}

void Pacer::note_contribution(PeerId id) { peers_[id].misses = 0; }

std::string Pacer::note_miss(PeerId id) {
  if (++peers_[id].misses < kMissesBeforeWaiting) return "it did not answer when it was called in";
  peers_[id].waited_for = true;
  return "it again did not answer when it was called in; from now on, rounds wait for its step";
}

}  // namespace libatoll::coordinator
