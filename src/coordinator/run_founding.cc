// Where a run's state comes from when it has no member: fresh weights, a checkpoint, or a peer that
// comes back.

#include <fmt/format.h>

#include <algorithm>

#include "coordinator/run.h"

namespace libatoll::coordinator {

bool Run::found(const std::vector<PeerId>& entrants) {
  // The others only left early, if one that was away still has steps to take from the last state.
  progress_.finished &= std::ranges::none_of(entrants, [this](PeerId id) {
    return report(id).run >= 0 && !report(id).leaving && progress_.is(report(id).holds);
  });
  if (finished()) {
    for (const PeerId id : entrants) turn_away(id);
    return true;
  }
  std::vector<PeerId> holders;
  for (const PeerId id : entrants) {
    const std::string& run = report(id).holds.run;
    if (run.empty()) continue;
    if (progress_.begun() && run != progress_.run) {
      refuse(id, Failure::refused,
             fmt::format("its checkpoint is of run {}, and this is run {}. To go on from it, start "
                         "a coordinator in a new folder",
                         run, progress_.run));
      return true;
    }
    holders.push_back(id);
  }

  // Peers that connected a moment after the first view are founders too.
  if (roster_.view().empty()) return false;
  const std::set<PeerId> here(entrants.begin(), entrants.end());
  if (!std::ranges::all_of(awaited(), [&](PeerId id) { return here.contains(id); })) return false;
  if (const auto late = roster_.waiting(); !late.empty()) {
    roster_.publish(late);
    return true;
  }
  if (!holders.empty()) return resume(entrants, holders);
  if (progress_.begun()) return await_any_holder(entrants);
  // Earlier founders may come back, with other weights that are also of round 0.
  if (std::exchange(progress_.last.epoch, 0) != 0) {
    ++progress_.generation;
    output_.store = true;
  }
  choose_spec(entrants);
  if (!screen(entrants)) open_round(entrants);
  return true;
}

// One that was in the run, or came in time for its end, must not take its own model for the last.
void Run::turn_away(PeerId id) {
  const bool was_in_it = report(id).run >= 0;
  if (was_in_it ? progress_.is(report(id).holds) : id > progress_.newest_at_finish) {
    Commit commit = progress_.last;
    commit.epoch = 0;
    commit.counted = false;
    commit.released = true;
    progress_.released.insert(id);
    return roster_.commit({id}, std::move(commit));
  }
  progress_.refused.insert(id);
  roster_.dismiss(
      id, Failure::error,
      fmt::format("the run finished with round {} while this peer was away, and no peer "
                  "that holds its model is left",
                  progress_.round));
}

// Fresh weights must never pass for the state of a run that has made progress.
bool Run::await_any_holder(const std::vector<PeerId>& entrants) {
  const std::string cause = fmt::format(
      "the run reached round {}, and no peer that holds its model or a checkpoint of it is here",
      progress_.round);
  double patience = 0;
  for (const PeerId id : entrants) patience = std::max(patience, report(id).patience);
  if (!roster_.complete_with(entrants.size())) {
    for (const PeerId id : entrants) {
      if (std::exchange(roster_.at(id).entry->report.usable, false))
        roster_.send(id, Notice{fmt::format("{}; waiting {:g} s for one", cause, patience)});
    }
    if (wait_ != Wait::any_holder) roster_.note(true, cause);
    if (!has_waited(Wait::any_holder, patience)) return false;
  }
  for (const PeerId id : entrants) {
    progress_.refused.insert(id);
    roster_.dismiss(id, Failure::error,
                    cause + ". To start over, start a coordinator in a new folder");
  }
  return true;
}

// The newest state wins, and those who hold it are the members. Unless it is the very one that was
// last committed, the rounds after it are lost, and their numbers will be used again.
bool Run::resume(const std::vector<PeerId>& entrants, const std::vector<PeerId>& holders) {
  const auto age = [this](PeerId id) {
    const Standing& holds = report(id).holds;
    return std::tie(holds.round, holds.generation, holds.run);
  };
  const PeerId best = std::ranges::max(holders, {}, age);
  const Standing newest = report(best).holds;
  std::vector<PeerId> members = holders;
  std::erase_if(members, [&](PeerId id) { return age(id) != age(best); });

  const bool all_here =
      roster_.complete_with(entrants.size()) ||
      (newest.round >= progress_.round && members.size() >= progress_.survivors.size());
  if (progress_.begun() && !all_here &&
      !has_waited(Wait::newer_holders, roster_.settings().silence)) {
    return false;
  }

  const std::int64_t lost = progress_.round - newest.round;
  const std::int64_t generation =
      std::max(progress_.generation, newest.generation) + (progress_.is(newest) ? 0 : 1);
  static_cast<Standing&>(progress_) = newest;
  progress_.generation = generation;
  progress_.members = {members.begin(), members.end()};
  progress_.survivors.clear();
  progress_.last.epoch = 0;
  output_.store = true;
  choose_spec(members);

  std::string text = fmt::format("the run resumes from {}'s state of round {}, at step {}",
                                 roster_.name(best), newest.round, newest.step);
  if (lost > 0) {
    text += fmt::format("; {} later {} lost", lost, lost == 1 ? "round is" : "rounds are");
    roster_.send(entrants, Notice{text});
  }
  roster_.note(lost > 0, text);
  // Nobody trains yet, so there is nothing to be gained by fetching in the background.
  for (const PeerId id : entrants) roster_.at(id).entry->report.follows = false;
  return true;
}

void Run::choose_spec(const std::vector<PeerId>& entrants) {
  std::map<Spec, int> counts;
  for (const PeerId id : entrants) counts[report(id).spec] += report(id).spec.empty() ? 0 : 1;
  const Spec& usual = report(std::ranges::max(entrants, {}, [&](PeerId id) {
                        return counts[report(id).spec];
                      })).spec;
  if (!usual.empty()) spec_ = usual;
}

}  // namespace libatoll::coordinator
