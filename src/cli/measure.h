#pragma once

#include <cstdint>
#include <vector>

#include "atoll/group.h"

// Every peer of the group makes these calls, and all get the same figures. Each starts no new
// measurement once its `seconds` have passed.

namespace libatoll::cli {

struct LinkFigures {
  int from = 0;  ///< Ranks.
  int to = 0;
  double round_trip = 0;
  double bytes_per_second = 0;
  double bytes_per_second_back = 0;
};

/// One pair at a time, so that they do not compete, and neighbors in rank first.
std::vector<LinkFigures> measure_links(Group& group, double seconds);

struct AllreduceTime {
  std::int64_t values = 0;
  double seconds = 0;
};

/// Of ever more float32 values, for the slowest peer. Gives at least two sizes.
std::vector<AllreduceTime> measure_allreduce(Group& group, Compression compression, double seconds);

/// The time for so many values: a delay, and a cost for each as in the largest size.
double extrapolate(const std::vector<AllreduceTime>& times, double values);

/// The time that a round spends on its two trips to the coordinator.
double measure_commit(Group& group);

}  // namespace libatoll::cli
