#pragma once

#include <deque>
#include <optional>

#include "net/env.h"

namespace libatoll::net {

/// The round trip and bandwidth of a path, from readings of the traffic on it.
class Meter {
 public:
  /// With no queue.
  Duration round_trip() const { return round_trip_; }
  /// 0 until a sender has had to wait for the path.
  double bytes_per_second() const { return bytes_per_second_; }

  /// The time to leave between readings.
  Duration period() const;
  /// Only the time between two readings that both found bytes unsent says what the path can carry.
  void read(Duration now, const Traffic& traffic);

 private:
  struct Reading {
    Duration time;
    std::uint64_t delivered;
  };

  Duration round_trip_{};
  double bytes_per_second_ = 0;
  std::optional<Reading> last_;
  std::deque<double> rates_;
};

}  // namespace libatoll::net
