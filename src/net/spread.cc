#include "net/spread.h"

#include <algorithm>
#include <utility>

namespace libatoll::net {
namespace {

constexpr std::size_t kMostQueued = 256 << 10;
constexpr std::size_t kSmallestPiece = 6 << 10;
constexpr double kLeastAllowance = 128 << 10;
// What a link keeps in the queue of a full path.
constexpr double kQueueBytes = 128 << 10;
// A round trip within this factor of the usual one shows no queue.
constexpr double kNoQueue = 1.04;
constexpr int kTicksInTrip = 16;
constexpr double kShortestTick = 0.001;
// A stream is given work for this part of a round trip ahead, and for long enough that a late tick
// does not leave it idle. More would leave others waiting behind it when it stalls.
constexpr double kHorizon = 0.2;
constexpr double kShortestHorizon = 0.01;

// The seconds until a stream has sent what it holds.
double wait_of(const Traffic& traffic) {
  const auto unsent = static_cast<double>(traffic.unsent);
  const double windows =
      (unsent + static_cast<double>(traffic.in_flight)) / static_cast<double>(traffic.window);
  return std::max(traffic.pace > 0 ? unsent / traffic.pace : 0,
                  traffic.window > 0 ? (windows - 1) * seconds(traffic.round_trip) : 0);
}

}  // namespace

Duration Spread::tick() const {
  return from_seconds(std::max(least_trip_ / kTicksInTrip, kShortestTick));
}

void Spread::survey(Duration now, std::span<Channel* const> channels, Duration least_trip) {
  if (lanes_.size() == channels.size() && (lanes_.size() == 1 || now - surveyed_ < tick() / 2))
    return;
  lanes_.clear();
  on_the_way_ = 0;
  for (Channel* channel : channels) {
    Traffic& traffic = lanes_.emplace_back(channel, channel->traffic()).traffic;
    traffic.unsent += channel->queued();
    const auto in_flight = static_cast<double>(traffic.in_flight);
    on_the_way_ += in_flight + (lanes_.size() == 1 ? 0 : static_cast<double>(traffic.unsent));
    round_.weight += in_flight;
    round_.weighted_trips += in_flight * seconds(traffic.round_trip);
  }
  least_trip_ = std::max(seconds(least_trip), kShortestTick);
  adjust(now);
  const Traffic& first = lanes_.front().traffic;
  if (on_the_way_ + static_cast<double>(first.unsent) < kSmallestPiece) head_start_ = first.window;
  surveyed_ = now;
}

void Spread::adjust(Duration now) {
  allowance_ = std::max(allowance_, kLeastAllowance);
  const double age = seconds(now - round_.start);
  if (age < least_trip_) return;
  const Round round = std::exchange(round_, {.start = now});
  if (round.weight == 0 || seconds(now - surveyed_) > least_trip_) return;  // It has been idle.

  const double trip = std::max(round.weighted_trips / round.weight, least_trip_);
  usual_trip_ = usual_trip_ == 0 ? trip : std::clamp(usual_trip_, least_trip_, trip);
  const double fitting =
      allowance_ * usual_trip_ / trip + std::max(kQueueBytes, allowance_ / kTicksInTrip);
  const double next = trip < kNoQueue * usual_trip_ ? 2 * allowance_ : (allowance_ + fitting) / 2;
  if (next < allowance_ || round.held_back) allowance_ = next;
}

std::size_t Spread::piece_for(const Lane& lane, std::size_t bytes) const {
  const auto share = static_cast<std::size_t>(allowance_) / lanes_.size();
  const std::size_t piece = std::max(std::min(lane.traffic.window / 4, share), kSmallestPiece);
  return bytes < piece + piece / 2 ? bytes : piece;
}

std::optional<Spread::Choice> Spread::choose(std::size_t bytes) {
  if (Lane& first = lanes_.front(); bytes <= head_start_ && !first.channel->blocked()) {
    if (first.channel->queued() >= kMostQueued) return std::nullopt;
    head_start_ -= bytes;
    first.traffic.unsent += bytes;
    return Choice{first.channel, bytes};
  }
  head_start_ = 0;

  Lane* best = nullptr;
  double least_wait = std::max(least_trip_ * kHorizon, kShortestHorizon);
  for (Lane& lane : lanes_) {
    if (lane.channel->blocked() || lane.channel->queued() >= kMostQueued) continue;
    if (lanes_.size() == 1) return Choice{lane.channel, bytes};
    const double wait = wait_of(lane.traffic);
    if (wait >= least_wait) continue;
    if (on_the_way_ < allowance_ || &lane == &lanes_.front()) {
      best = &lane;
      least_wait = wait;
    } else {
      round_.held_back = true;
    }
  }
  if (best == nullptr) return std::nullopt;

  const std::size_t piece = piece_for(*best, bytes);
  best->traffic.unsent += piece;
  if (best != &lanes_.front()) on_the_way_ += static_cast<double>(piece);
  return Choice{best->channel, piece};
}

}  // namespace libatoll::net
