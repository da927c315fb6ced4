#pragma once

#include <optional>
#include <span>
#include <vector>

#include "net/channel.h"

namespace libatoll::net {

/// Says which of a bundle's channels takes the next bytes, and when.
///
/// Each piece goes where it will leave soonest. So a stream that is held up by its buffer, a loss
/// or a slow start takes less, and the others make up for it.
///
/// After a pause, though, the first stream takes a whole window alone. Any stream may stall, so a
/// short exchange is best off on as few as can carry it.
///
/// Left to that, the streams would fight each other for a full path. So together they have an
/// allowance of bytes on their way, which follows the delay as in FAST TCP (Wei, Jin, Low and
/// Hegde, 2006): it grows while there is no queue, and settles where this link keeps a little in
/// the queue. The links of a peer then also get equal shares of its wire, and finish together.
///
/// A queue may be other people's, and they would crowd out a sender that only yields. So the
/// allowance never holds back the first stream, which competes as any other TCP stream does.
class Spread {
 public:
  struct Choice {
    Channel* channel;
    std::size_t bytes;
  };

  /// Comes before each series of choices. The channels only ever grow in number.
  void survey(Duration now, std::span<Channel* const> channels, Duration least_trip);
  /// Where to send the start of `bytes`, which the caller then does. Nothing if they must wait
  /// until a channel has sent a frame or, when there are several, for a tick.
  std::optional<Choice> choose(std::size_t bytes);
  Duration tick() const;

 private:
  struct Lane {
    Channel* channel;
    Traffic traffic;  // With what was chosen since the survey as unsent.
  };
  // What has been seen in this round trip.
  struct Round {
    Duration start{};
    double weight = 0;
    double weighted_trips = 0;
    bool held_back = false;
  };

  void adjust(Duration now);
  std::size_t piece_for(const Lane& lane, std::size_t bytes) const;

  std::vector<Lane> lanes_;
  Duration surveyed_{};
  Round round_;
  // Times are in seconds, and amounts in bytes.
  double least_trip_ = 0;
  double usual_trip_ = 0;  // The least mean of any round, so jitter does not pass for a queue.
  double allowance_ = 0;
  std::size_t head_start_ = 0;  // What the first stream may still take alone.
  double on_the_way_ = 0;       // What is in flight, or unsent on a stream other than the first.
};

}  // namespace libatoll::net
