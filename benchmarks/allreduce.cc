// Times an in-place float32 all-reduce through the C++ API. Under `atoll launch`, it takes sizes in
// bytes, and rank 0 prints "BYTES SECONDS" for each: the median over batches of the slowest peer.
// With `--neighbor ARRAYS BYTES` on two peers, it prints the seconds of a neighbor average instead.

#include <atoll/atoll.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <string>
#include <vector>

namespace {

constexpr int kBatches = 15;
constexpr int kWarmUp = 3;

// `reduce` must make `expected` of rank 0's threes and the others' zeros.
double time_calls(atoll::Group& group, std::vector<std::vector<float>>& arrays, float expected,
                  const auto& reduce) {
  const std::size_t bytes = arrays.size() * arrays[0].size() * sizeof(float);
  const std::size_t calls = std::clamp<std::size_t>((32 << 20) / (bytes + 1), 1, 200);
  std::vector<double> seconds;
  for (int batch = 0; batch < kWarmUp + kBatches; ++batch) {
    for (auto& values : arrays) std::ranges::fill(values, group.rank() == 0 ? 3.0F : 0.0F);
    reduce();
    for (auto& values : arrays) {
      if (std::ranges::count(values, expected) != std::ssize(values)) {
        throw std::runtime_error("the result is wrong");
      }
      std::ranges::fill(values, 0.0F);
    }
    group.barrier();
    const auto start = std::chrono::steady_clock::now();
    for (std::size_t call = 0; call < calls; ++call) reduce();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (batch >= kWarmUp) seconds.push_back(took.count() / static_cast<double>(calls));
  }
  group.allreduce(std::span{seconds}, atoll::Op::max);
  std::ranges::sort(seconds);
  return seconds[kBatches / 2];
}

double time_allreduce(atoll::Group& group, std::size_t bytes) {
  std::vector arrays(1, std::vector<float>(bytes / sizeof(float)));
  return time_calls(group, arrays, 3, [&] { group.allreduce(std::span{arrays[0]}); });
}

double time_neighbor_average(atoll::Group& group, std::size_t count, std::size_t bytes) {
  std::vector arrays(count, std::vector<float>(bytes / count / sizeof(float)));
  atoll::Call call{.kind = atoll::Call::Kind::neighbor_allreduce,
                   .neighbors = atoll::topology::ring()};
  for (auto& values : arrays) call.in.emplace_back(std::span{values});
  call.out = call.in;
  return time_calls(group, arrays, 1.5, [&] { group.call(call); });
}

}  // namespace

int main(int argc, char** argv) try {
  auto group = atoll::connect();
  if (argc == 4 && std::string(argv[1]) == "--neighbor") {
    const double seconds = time_neighbor_average(group, std::stoull(argv[2]), std::stoull(argv[3]));
    if (group.rank() == 0) std::printf("%.9f\n", seconds);
    return 0;
  }
  for (int i = 1; i < argc; ++i) {
    const std::size_t bytes = std::stoull(argv[i]);
    const double seconds = time_allreduce(group, bytes);
    if (group.rank() == 0) std::printf("%zu %.9f\n", bytes, seconds);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
