#pragma once

#include <algorithm>
#include <chrono>

namespace libatoll::cli {

/// The pause before each restart. It grows while attempts fail soon after they start.
class Backoff {
 public:
  using Clock = std::chrono::steady_clock;

  /// Call it when an attempt has failed.
  Clock::duration next() {
    const Clock::time_point now = Clock::now();
    pause_ = now - started_ >= kSteady ? kShortest : std::clamp(2 * pause_, kShortest, kLongest);
    started_ = now + pause_;
    return pause_;
  }

 private:
  static constexpr Clock::duration kShortest = std::chrono::milliseconds(500);
  static constexpr Clock::duration kLongest = std::chrono::seconds(16);
  static constexpr Clock::duration kSteady = std::chrono::seconds(30);

  Clock::time_point started_ = Clock::now();
  Clock::duration pause_{};
};

}  // namespace libatoll::cli
