#include "coordinator/lockstep_round.h"

#include <algorithm>
#include <iterator>
#include <set>

namespace libatoll::coordinator {
namespace {

bool trains(const Round::Participant& one) { return one.member && !one.report.leaving; }

}  // namespace

LockstepRound::LockstepRound(std::vector<Participant> participants, const Standing& progress,
                             bool founding)
    : Round(std::move(participants), progress, founding),
      meeting_(!std::ranges::all_of(participants_, &Participant::member)) {
  const std::vector<Participant*> trainers = present(trains);
  for (const Participant* one : trainers) {
    meeting_ |= one->report.fingerprint != trainers.front()->report.fingerprint;
  }
  for (const Participant& one : participants_) meeting_ |= one.report.lockstep.meets;
  for (Participant& one : participants_) {
    one.report.has_work &= !meeting_;
    // A newcomer's state stands at its donor's place in the loop, even if that donor is then lost.
    if (one.member) progress_.cursor = std::max(progress_.cursor, one.report.cursor);
  }
}

std::vector<Round::Participant*> LockstepRound::present(bool (*wanted)(const Participant&)) {
  std::vector<Participant*> found;
  for (Participant& one : participants_) {
    if (one.present && wanted(one)) found.push_back(&one);
  }
  return found;
}

std::optional<Begin> LockstepRound::attempt(Epoch epoch) {
  const bool first = epoch_ == 0;
  epoch_ = epoch;
  interrupted_ = false;
  for (Participant& one : participants_) {
    one.voted = true;
    one.weight = 0;
  }

  Begin begin{.epoch = epoch, .founding = founding(), .number = progress_.round + 1};
  const std::vector<Participant*> trainers = present(trains);
  if (!meeting_ && !trainers.empty()) {
    plan_step(trainers, begin);
    const auto holds = [&](const Participant* one) {
      return one->report.lockstep.holds_result_of == trainers.size();
    };
    if (first && std::ranges::all_of(trainers, holds)) begin.participants.clear();
  } else if (!plan_handover(trainers, begin)) {
    return std::nullopt;
  }
  for (const PeerId id : begin.participants) find(id)->voted = false;
  return begin;
}

void LockstepRound::plan_step(const std::vector<Participant*>& trainers, Begin& begin) {
  std::set<std::uint32_t> buffers;
  for (Participant* one : trainers) {
    one->weight = rejected_.contains(one->name) || !one->report.usable ? 0 : one->report.weight;
    begin.participants.push_back(one->id);
    begin.weights.push_back(one->weight);
    buffers.insert(one->report.changed_buffers.begin(), one->report.changed_buffers.end());
  }
  begin.changed_buffers.assign(buffers.begin(), buffers.end());
}

// Among the finite models that have been through the most rounds, the most common one wins.
Round::Participant* LockstepRound::newest(std::vector<Participant*> holders) {
  std::erase_if(holders, [](const Participant* one) { return !one->member || one->fetching; });
  std::map<std::pair<std::int64_t, std::uint64_t>, int> counts;
  const auto state = [](const Participant* one) {
    return std::pair{one->report.lockstep.age, one->report.fingerprint};
  };
  for (const Participant* one : holders) ++counts[state(one)];
  const auto best = std::ranges::max_element(holders, {}, [&](const Participant* one) {
    return std::tuple{one->report.lockstep.finite, one->report.lockstep.age, counts[state(one)]};
  });
  return best != holders.end() ? *best : nullptr;
}

bool LockstepRound::plan_handover(const std::vector<Participant*>& trainers, Begin& begin) {
  const auto finite = present([](const Participant& one) { return one.report.lockstep.finite; });
  const Participant* donor = finite.empty() ? nullptr : finite.front();
  if (!founding()) {
    donor = newest(trainers.empty() ? present([](const Participant&) { return true; }) : trainers);
  }
  if (donor == nullptr) return false;
  begin.donor = donor->id;
  for (Participant& one : participants_) {
    if (!one.present) continue;
    const bool behind =
        (trainers.empty() || trains(one)) && one.report.fingerprint != donor->report.fingerprint;
    if (&one != donor && (!one.member || one.fetching || behind)) {
      if (one.member && one.report.lockstep.age == donor->report.lockstep.age && !one.fetching) {
        rejected_[one.name] = "its model had drifted from the others', and was replaced";
      }
      one.fetching = true;
      begin.fetchers.push_back(one.id);
    } else if (&one != donor) {
      continue;
    }
    begin.participants.push_back(one.id);
    begin.weights.push_back(0);
  }
  return true;
}

Lineup LockstepRound::lineup() const {
  Lineup lineup;
  std::vector<const Participant*> staying;
  std::map<std::string_view, int> counts;
  std::set<std::uint32_t> buffers;
  bool any_used = false;
  for (const Participant& one : participants_) {
    const Lockstep& step = one.report.lockstep;
    if (one.weight > 0) {
      const std::vector<std::uint32_t> so_far = any_used ? lineup.unused : step.unused;
      lineup.unused.clear();
      std::ranges::set_intersection(so_far, step.unused, std::back_inserter(lineup.unused));
      any_used = true;
    }
    if (!one.present || one.report.leaving) continue;
    lineup.trainers.push_back(one.id);
    lineup.weights.push_back(one.report.weight);
    buffers.insert(one.report.changed_buffers.begin(), one.report.changed_buffers.end());
    staying.push_back(&one);
    counts[step.settings] += one.report.usable ? 1 : 0;
  }
  lineup.buffers.assign(buffers.begin(), buffers.end());
  if (staying.empty() || meeting_) return lineup;
  const Participant* usual = std::ranges::max(staying, {}, [&](const Participant* one) {
    return std::pair{counts[one->report.lockstep.settings], ~one->id};
  });
  lineup.order = usual->report.lockstep.order;
  lineup.settings = usual->report.lockstep.settings;
  return lineup;
}

}  // namespace libatoll::coordinator
