#include "training/schedule.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "training/member.h"

namespace libatoll::training {
namespace {

constexpr std::int64_t kWarmupSteps = 300;
constexpr std::int64_t kMostFragments = 1024;

template <class Number>
Number parse(const std::string& text) {
  Number number{};
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

}  // namespace

const std::string& setting_of(const coordinator::Spec& spec, std::string_view key) {
  const auto found = std::ranges::find(spec, key, &coordinator::Spec::value_type::first);
  if (found == spec.end()) throw Mismatch(fmt::format("the run has no setting for {}", key));
  return found->second;
}

double number_of(const coordinator::Spec& spec, std::string_view key) {
  return parse<double>(setting_of(spec, key));
}

std::int64_t warmup_rounds(std::optional<std::int64_t> warmup, std::int64_t sync_every) {
  return warmup.value_or((kWarmupSteps - 1) / sync_every + 1);
}

Schedule::Schedule(const DiLoCoOptions& options)
    : period_(options.sync_every),
      fragments_(options.fragments),
      overlap_(options.overlap),
      warmup_(options.outer_warmup) {
  require(fragments_ >= 1 && fragments_ <= kMostFragments, "fragments must be from 1 to 1024",
          static_cast<double>(fragments_));
  require(overlap_ >= 0, "overlap must be at least 0", static_cast<double>(overlap_));
  if (const std::optional<double> time = period_.seconds()) {
    require(*time > 0 && *time <= 1e9, "sync_every must be over 0 seconds and finite", *time);
    return;
  }
  const std::int64_t steps = period_.steps();
  require(steps >= 1, "sync_every must be at least 1", static_cast<double>(steps));
  require(
      fragments_ <= steps,
      fmt::format("each fragment needs a step, so fragments must be at most sync_every, {}", steps),
      static_cast<double>(fragments_));
  require(overlap_ <= steps / fragments_,
          fmt::format("a round ends before the next starts, so overlap must be at most sync_every "
                      "// fragments, {}",
                      steps / fragments_),
          static_cast<double>(overlap_));
  warmup_ = warmup_rounds(warmup_, steps);
}

void Schedule::describe(coordinator::Spec& spec) const {
  const std::optional<double> time = period_.seconds();
  spec.emplace_back("sync_every",
                    time ? fmt::format("{} s", *time) : std::to_string(period_.steps()));
  spec.emplace_back("fragments", std::to_string(fragments_));
  spec.emplace_back("overlap", std::to_string(overlap_));
  spec.emplace_back("outer_warmup", warmup_ ? std::to_string(*warmup_) : "auto");
}

void Schedule::read(const coordinator::Spec& spec, DiLoCoOptions& options) {
  const std::string& period = setting_of(spec, "sync_every");
  options.sync_every = period.ends_with('s')
                           ? Period(std::chrono::duration<double>(parse<double>(period)))
                           : Period(parse<std::int64_t>(period));
  options.fragments = parse<std::int64_t>(setting_of(spec, "fragments"));
}

// The steps that do not divide evenly are spread over the fragments.
std::int64_t Schedule::steps_to(std::int64_t round) const {
  const std::int64_t index = (round - 1) % fragments_;
  const std::int64_t rest = period_.steps() % fragments_;
  return period_.steps() / fragments_ + rest * (index + 1) / fragments_ - rest * index / fragments_;
}

double Schedule::progress(std::int64_t round, std::int64_t steps, double seconds) const {
  if (is_timed()) return seconds / seconds_to(round, 0);
  return static_cast<double>(steps) / static_cast<double>(steps_to(round));
}

double Schedule::seconds_to(std::int64_t round, double step_seconds) const {
  if (const auto& time = period_.seconds()) return *time / static_cast<double>(fragments_);
  return step_seconds * static_cast<double>(steps_to(round));
}

bool Schedule::warms_up(const coordinator::Begin& begin) const {
  return warmup_ ? (begin.number - 1) / fragments_ < *warmup_ : begin.step < kWarmupSteps;
}

}  // namespace libatoll::training
