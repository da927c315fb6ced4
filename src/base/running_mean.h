#pragma once

namespace libatoll {

/// The mean of finite values, kept in a form that cannot overflow.
struct RunningMean {
  double value = 0;
  double count = 0;

  void add(double x) {
    ++count;
    value += x / count - value / count;
  }
};

}  // namespace libatoll
