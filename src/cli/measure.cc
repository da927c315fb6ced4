#include "cli/measure.h"

#include <algorithm>
#include <array>
#include <chrono>

namespace libatoll::cli {
namespace {

constexpr std::int64_t kFirstProbe = 16 << 10;
constexpr std::int64_t kLargestProbe = 32 << 20;
constexpr std::array<std::int64_t, 7> kSizes{1 << 10, 1 << 14, 1 << 16, 1 << 18,
                                             1 << 20, 1 << 22, 1 << 24};

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point start_ = Clock::now();
};

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[(times.size() - 1) / 2];
}

// Peers must take the same decisions, so they take them on one number.
double largest(Group& group, double own) {
  group.allreduce(std::span{&own, 1}, Op::max);
  return own;
}

// One peer sends probes, each after its size, and the other confirms each.
class Probes {
 public:
  Probes(Group& group, int other, std::span<std::uint8_t> room)
      : group_(group), other_(other), room_(room) {}

  double time(std::int64_t bytes) {
    const Stopwatch watch;
    announce(bytes);
    if (bytes > 0) group_.send(room_.first(bytes), other_);
    group_.recv<std::int64_t>(other_);
    return watch.seconds();
  }

  void finish() { announce(-1); }

  void answer() {
    for (std::int64_t bytes = 0; (bytes = group_.recv<std::int64_t>(other_).at(0)) >= 0;) {
      const TensorView into = room_.first(std::min(bytes, kLargestProbe));
      if (bytes > 0) group_.call({.kind = Call::Kind::recv, .out = {into}, .peer = other_});
      announce(bytes);
    }
  }

 private:
  void announce(std::int64_t bytes) { group_.send(std::span{&bytes, 1}, other_); }

  Group& group_;
  int other_;
  std::span<std::uint8_t> room_;
};

double measure_round_trip(Probes& probes, double seconds) {
  probes.time(0);  // The link may have yet to open.
  const Stopwatch watch;
  std::vector<double> times;
  while (times.size() < 2 || (times.size() < 50 && watch.seconds() < seconds))
    times.push_back(probes.time(0));
  return median(times);
}

// Probes grow until one lasts long enough to tell, which also lets TCP open its window.
double measure_bandwidth(Probes& probes, double round_trip, double seconds) {
  const Stopwatch watch;
  double best = 0;
  int at_largest = 0;
  for (std::int64_t bytes = kFirstProbe;;) {
    const double time = probes.time(bytes);
    // Where the delay is most of the time, its jitter must not pass for speed.
    const double rate = static_cast<double>(bytes) / std::max(time - round_trip, time / 2);
    // A shaped link lets a short burst through at any speed, so only the last size counts.
    best = at_largest > 0 ? std::max(best, rate) : rate;
    const double affordable = rate * (seconds - watch.seconds() - round_trip);
    if (affordable < static_cast<double>(bytes) || (bytes == kLargestProbe && ++at_largest == 3))
      return best;
    bytes = std::min({4 * bytes, kLargestProbe, static_cast<std::int64_t>(affordable)});
  }
}

}  // namespace

std::vector<LinkFigures> measure_links(Group& group, double seconds) {
  const int size = group.size();
  const int rank = group.rank();
  const double each_way = std::clamp(seconds / size / (size - 1), std::min(seconds / 2, 0.75), 2.0);
  std::vector<std::uint8_t> room;
  std::vector<LinkFigures> links;
  group.barrier();
  const Stopwatch watch;
  for (int distance = 1; distance < size; ++distance) {
    for (int from = 0, to = distance; to < size; ++from, ++to) {
      std::array<double, 4> figures{};
      auto& [round_trip, there, back, elapsed] = figures;
      if (rank == from || rank == to) {
        room.resize(kLargestProbe);
        Probes probes(group, from + to - rank, room);
        if (rank == to) probes.answer();
        const double delay = measure_round_trip(probes, each_way / 8);
        (rank == from ? there : back) = measure_bandwidth(probes, delay, each_way * 7 / 8);
        probes.finish();
        if (rank == from) probes.answer();
        round_trip = delay;
      }
      elapsed = watch.seconds();
      group.allreduce(std::span{figures}, Op::max);
      links.push_back({from, to, round_trip, there, back});
      if (elapsed > seconds) return links;
    }
  }
  return links;
}

std::vector<AllreduceTime> measure_allreduce(Group& group, Compression compression,
                                             double seconds) {
  std::vector<AllreduceTime> results;
  std::vector<float> values;
  const Stopwatch watch;
  for (const std::int64_t count : kSizes) {
    if (results.size() >= 2) {
      const double expected = extrapolate(results, static_cast<double>(count));
      if (largest(group, watch.seconds()) + 2 * expected > seconds) break;
    }
    values.assign(count, 1);
    const auto once = [&] {
      const Stopwatch call;
      group.allreduce(std::span{values}, Op::mean, {.compression = compression});
      return largest(group, call.seconds());
    };
    group.barrier();
    const double first = once();  // It also maps buffers and opens windows.
    std::vector<double> times(static_cast<int>(std::clamp(seconds / 30 / first, 1.0, 25.0)));
    std::ranges::generate(times, once);
    results.push_back({count, median(times)});
  }
  return results;
}

double extrapolate(const std::vector<AllreduceTime>& times, double values) {
  const AllreduceTime& small = times.front();
  const AllreduceTime& large = times.back();
  const double delay = std::min(small.seconds, large.seconds);
  // As for a link, a size that took little more than the delay gives only a bound.
  const double transfer = std::max(large.seconds - delay, large.seconds / 8);
  return delay + transfer * values / static_cast<double>(large.values);
}

double measure_commit(Group& group) {
  std::vector<double> times(3);
  group.barrier();
  for (double& time : times) {
    const Stopwatch watch;
    group.atomic([] {});
    time = watch.seconds();
  }
  return largest(group, median(times));
}

}  // namespace libatoll::cli
