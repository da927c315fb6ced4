#include "coordinator/round.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <utility>

#include "base/running_mean.h"

namespace libatoll::coordinator {

Round::Round(std::vector<Participant> participants, Standing progress, bool founding)
    : participants_(std::move(participants)), progress_(std::move(progress)), founding_(founding) {
  for (std::size_t i = 0; i < participants_.size(); ++i) places_[participants_[i].id] = i;
}

std::vector<const Round::Participant*> Round::survivors() const {
  std::vector<const Participant*> present;
  for (const Participant& one : participants_) {
    if (one.present) present.push_back(&one);
  }
  return present;
}

Round::Participant* Round::find(PeerId id) {
  const auto found = places_.find(id);
  if (found == places_.end() || !participants_[found->second].present) return nullptr;
  return &participants_[found->second];
}

// Founders take the lowest slot's model, which may be the only one that was loaded from a file.
// Later the most common fingerprint wins, and the lowest slot breaks a tie.
Round::Participant* Round::choose_donor() {
  std::vector<Participant*> holders;
  std::map<std::uint64_t, int> counts;
  for (Participant& one : participants_) {
    if (!one.present || !(founding_ ? one.report.usable : one.member && !one.fetching)) continue;
    holders.push_back(&one);
    if (!founding_) ++counts[one.report.fingerprint];
  }
  if (holders.empty()) return nullptr;
  return *std::ranges::max_element(holders, {},
                                   [&](auto* one) { return counts[one->report.fingerprint]; });
}

std::optional<Begin> Round::attempt(Epoch epoch) {
  const Participant* donor = choose_donor();
  if (donor == nullptr) return std::nullopt;
  epoch_ = epoch;
  interrupted_ = false;

  Begin begin{.epoch = epoch, .donor = donor->id, .founding = founding_};
  begin.number = progress_.round + 1;
  begin.step = progress_.step;
  begin.on_device = begin.islands = true;
  std::set<std::uint32_t> buffers;
  std::int64_t most_steps = -1;
  for (Participant& one : participants_) {
    one.voted = false;
    one.weight = 0;
    if (!one.present) continue;

    const bool differs = donor->fetching || one.report.fingerprint != donor->report.fingerprint;
    if (&one != donor && (one.fetching || differs)) {
      one.fetching = true;
      begin.fetchers.push_back(one.id);
      if (one.member)
        rejected_[one.name] = "its copy of the shared model differed from the others'";
    }
    if (one.member && one.report.has_work && !rejected_.contains(one.name)) {
      one.weight = one.report.weight;
    }
    begin.on_device &= one.report.on_device;
    begin.islands &= one.report.island;
    begin.participants.push_back(one.id);
    begin.weights.push_back(one.weight);
    if (one.weight <= 0) continue;

    begin.full |= one.report.full;
    begin.ripe |= one.report.ripe;
    buffers.insert(one.report.changed_buffers.begin(), one.report.changed_buffers.end());
    if (one.report.steps > most_steps) {
      most_steps = one.report.steps;
      begin.furthest = one.id;
    }
  }
  begin.changed_buffers.assign(buffers.begin(), buffers.end());
  return begin;
}

void Round::vote(PeerId id, const Vote& vote) {
  Participant* voter = find(id);
  if (voter == nullptr || vote.epoch != epoch_) return;
  if (vote.outcome == Outcome::ok) {
    voter->voted = true;
    if (std::exchange(screened_in_, epoch_) != epoch_) screening_ = vote.screening;
    return;
  }
  if (vote.outcome == Outcome::damaged) {
    voter->fetching = interrupted_ = true;
    return;
  }
  if (vote.outcome == Outcome::retry) {
    interrupted_ |= std::exchange(voter->report.on_device, false);
    interrupted_ |= std::exchange(voter->report.island, false);
    return;
  }
  for (const Participant& one : participants_) {
    if (one.weight > 0 && (vote.outcome == Outcome::unsafe || &one == voter)) {
      rejected_.try_emplace(one.name, vote.reason);
      interrupted_ = true;
    }
  }
}

void Round::drop(PeerId id) {
  if (Participant* gone = find(id)) {
    gone->present = false;
    interrupted_ = true;
  }
}

bool Round::agreed() const {
  if (std::exchange(counted_in_, epoch_) != epoch_) voted_up_to_ = 0;
  for (; epoch_ != 0 && voted_up_to_ < participants_.size(); ++voted_up_to_) {
    if (participants_[voted_up_to_].present && !participants_[voted_up_to_].voted) return false;
  }
  return epoch_ != 0;
}

Lineup Round::lineup() const {
  Lineup lineup;
  for (const Participant* one : survivors()) {
    if (one->report.pace.gossips && !one->report.leaving) lineup.trainers.push_back(one->id);
  }
  return lineup;
}

Record Round::record() const {
  Record record{progress_.round, progress_.step, progress_.cursor, {}, rejected_, {}};
  const Screening none;
  const Screening& screening = screened_in_ == epoch_ ? screening_ : none;
  record.rejected.insert(screening.rejected.begin(), screening.rejected.end());
  record.scores = screening.scores;
  record.late = screening.late;
  std::map<std::string, RunningMean> means;
  for (const Participant& one : participants_) {
    if (one.weight > 0 && !screening.rejected.contains(one.name))
      record.contributors.push_back(one.name);
    if (!one.member || !(one.present || one.weight > 0)) continue;
    record.cursor = std::max(record.cursor, one.report.cursor);
    if (!one.report.has_work) continue;

    record.number = progress_.round + 1;
    record.step = std::max(record.step, progress_.step + one.report.steps);
    if (rejected_.contains(one.name) ||
        (record.rejected.contains(one.name) && !record.scores.contains(one.name)))
      continue;
    for (const auto& [key, value] : one.report.metrics) means[key].add(value);
  }
  std::ranges::copy(screening.guests, std::back_inserter(record.contributors));
  for (const auto& [key, mean] : means) record.metrics[key] = mean.value;
  return record;
}

}  // namespace libatoll::coordinator
