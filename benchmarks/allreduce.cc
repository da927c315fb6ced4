// Times an in-place float32 all-reduce through the C++ API. Under `atoll launch`, it takes sizes in
// bytes, and rank 0 prints "BYTES SECONDS" for each: the median over batches of the slowest peer.

#include <atoll/atoll.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

namespace {

constexpr int kBatches = 15;
constexpr int kWarmUp = 3;

double time_allreduce(atoll::Group& group, std::size_t bytes) {
  const std::size_t calls = std::clamp<std::size_t>((32 << 20) / (bytes + 1), 1, 200);
  std::vector<float> values(bytes / sizeof(float));
  std::vector<double> seconds;
  for (int batch = 0; batch < kWarmUp + kBatches; ++batch) {
    std::ranges::fill(values, group.rank() == 0 ? 3.0F : 0.0F);
    group.allreduce(std::span{values});
    if (std::ranges::count(values, 3.0F) != std::ssize(values)) {
      throw std::runtime_error("the sum is wrong");
    }
    std::ranges::fill(values, 0.0F);
    group.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t call = 0; call < calls; ++call) group.allreduce(std::span{values});
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (batch >= kWarmUp) seconds.push_back(took.count() / static_cast<double>(calls));
  }
  group.allreduce(std::span{seconds}, atoll::Op::max);
  std::ranges::sort(seconds);
  return seconds[kBatches / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  auto group = atoll::connect();
  for (int i = 1; i < argc; ++i) {
    const std::size_t bytes = std::stoull(argv[i]);
    const double seconds = time_allreduce(group, bytes);
    if (group.rank() == 0) std::printf("%zu %.9f\n", bytes, seconds);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
