#include "net/meter.h"

#include <algorithm>
#include <vector>

namespace libatoll::net {
namespace {

constexpr Duration kShortestPeriod = std::chrono::milliseconds(10);
// Bytes arrive in bursts, so a rate has to span several.
constexpr std::size_t kLeastBytes = 512 << 10;
constexpr std::size_t kRatesKept = 16;

}  // namespace

Duration Meter::period() const { return std::max(round_trip_, kShortestPeriod); }

void Meter::read(Duration now, const Traffic& traffic) {
  round_trip_ = traffic.least_round_trip;
  if (traffic.unsent == 0) return last_.reset();

  if (last_) {
    if (traffic.delivered < last_->delivered + kLeastBytes) return;
    if (rates_.size() == kRatesKept) rates_.pop_front();
    rates_.push_back(static_cast<double>(traffic.delivered - last_->delivered) /
                     seconds(now - last_->time));
    // The upper quartile: slow starts and slow readers make many rates too low, and bursts make a
    // few too high.
    std::vector<double> sorted(rates_.begin(), rates_.end());
    std::ranges::sort(sorted);
    bytes_per_second_ = sorted[sorted.size() * 3 / 4];
  }
  last_ = {now, traffic.delivered};
}

}  // namespace libatoll::net
