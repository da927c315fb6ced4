#pragma once

#include "atoll/diloco.h"
#include "coordinator/messages.h"

namespace libatoll::training {

/// When DiLoCo's rounds are due, and which of them only average. Rounds go by their number.
class Schedule {
 public:
  /// Throws std::invalid_argument.
  explicit Schedule(const DiLoCoOptions& options);

  /// For peers to compare, and for guests to read back.
  void describe(coordinator::Spec& spec) const;
  static void read(const coordinator::Spec& spec, DiLoCoOptions& options);

  bool is_timed() const { return period_.seconds().has_value(); }
  /// How much of the way to a round so many steps and seconds are. At 1 it is due.
  double progress(std::int64_t round, std::int64_t steps, double seconds) const;
  /// How long all that way takes.
  double seconds_to(std::int64_t round, double step_seconds) const;
  bool warms_up(const coordinator::Begin& begin) const;

 private:
  std::int64_t steps_to(std::int64_t round) const;

  Period period_;
  std::int64_t fragments_;
  std::int64_t overlap_;
  std::optional<std::int64_t> warmup_;  // In rounds of each fragment. With none, it goes by steps.
};

/// The rounds of plain averaging, of so many steps each.
std::int64_t warmup_rounds(std::optional<std::int64_t> warmup, std::int64_t sync_every);

/// These read a setting that the spec has.
const std::string& setting_of(const coordinator::Spec& spec, std::string_view key);
double number_of(const coordinator::Spec& spec, std::string_view key);

}  // namespace libatoll::training
