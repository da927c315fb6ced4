// Fits y = 3x + 1, with each peer seeing its own stretch of x:
//
//     atoll launch -n 4 build/dev/examples/fit_line

#include <atoll/atoll.h>

#include <array>
#include <cstdio>
#include <random>

int main() try {
  auto group = atoll::connect();
  std::mt19937 random(group.slot());
  std::normal_distribution<float> data(static_cast<float>(group.slot() % 4) / 4, 1);

  std::array<float, 2> parameters{};
  auto& [slope, intercept] = parameters;
  atoll::DiLoCo run{group, std::span{parameters}, {.sync_every = 100}};
  for ([[maybe_unused]] const auto step : run.steps(2000)) {
    const float x = data(random);
    const float error = slope * x + intercept - (3 * x + 1);
    slope -= 0.02F * error * x;
    intercept -= 0.02F * error;
    run.step();
  }
  run.finish();

  std::array steps{2000.0};
  group.allreduce(std::span{steps}, atoll::Op::sum);
  if (run.is_leader())
    std::printf("y = %.2fx + %.2f after %.0f steps\n", slope, intercept, steps[0]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
