// The C++ peer of test_frameworks.py's all-reduce. It prints the sum.

#include <atoll/atoll.h>

#include <array>
#include <cstdio>

int main() try {
  auto group = atoll::connect();
  std::array values{1.0F, 2.0F, 3.0F};
  group.allreduce(std::span{values}, atoll::Op::sum);
  std::printf("[%.1f, %.1f, %.1f]\n", values[0], values[1], values[2]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
