#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>

#include "coordinator/messages.h"

namespace libatoll::coordinator {

/// How long a round waits for the members that have not entered it. Times are in seconds.
class Pacer {
 public:
  /// What starts the clock, from the most patient to the least.
  enum class Reason : std::uint8_t { leaver, quorum, urgency };
  struct Clock {
    Reason reason;
    double seconds;
  };

  explicit Pacer(double silence) : silence_(silence) {}

  /// `ready` are the reports of those that have entered with the run's state, of `live` that hold
  /// it. Gives the time until the rest are called in, or nothing if they are not.
  std::optional<Clock> clock(std::span<const Report* const> ready, std::size_t live) const;
  /// How many more must be ready before there can be a clock.
  static std::size_t short_of_quorum(std::span<const Report* const> ready, std::size_t live);
  /// The time that the `missing` then have to answer, or nothing if it has no limit.
  std::optional<double> time_to_answer(std::span<const Report* const> ready,
                                       std::span<const PeerId> missing) const;

  void note(PeerId id, const Report& report);
  void note_contribution(PeerId id);
  /// Gives the reason to record.
  std::string note_miss(PeerId id);
  bool has_missed(PeerId id) const { return peers_.contains(id) && peers_.at(id).misses > 0; }
  void forget(PeerId id) { peers_.erase(id); }

 private:
  struct History {
    double step_seconds = 0;
    int misses = 0;  // In a row.
    bool waited_for = false;
  };

  double grace(std::span<const Report* const> ready) const;

  double silence_;
  std::map<PeerId, History> peers_;
};

}  // namespace libatoll::coordinator
