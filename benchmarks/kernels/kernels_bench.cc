// Times the kernels of a round as one of two peers would call them, with no network between.
//
//     kernels_bench [cpu|gpu|gpu-host] [gpt2|1b] [dtype] [threads] [codec...]

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/device.h"
#include "kernels/numbers.h"
#include "kernels/replica.h"
#include "kernels/sparse.h"

namespace libatoll::kernels {
namespace {

using Clock = std::chrono::steady_clock;
using Bytes = std::vector<std::byte>;

template <class Work>
double milliseconds(Work work) {
  const auto start = Clock::now();
  work();
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

double median(std::vector<double> times) {
  std::ranges::sort(times);
  return times[times.size() / 2];
}

template <class Work>
double median_of(std::size_t repeats, Work work) {
  std::vector<double> times(repeats);
  for (double& time : times) time = milliseconds(work);
  return median(times);
}

std::vector<std::int64_t> gpt2_sizes(std::int64_t layers, std::int64_t d) {
  std::vector<std::int64_t> sizes{50257 * d, 1024 * d, d, d};
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    sizes.insert(sizes.end(),
                 {d, d, 3 * d * d, 3 * d, d * d, d, d, d, 4 * d * d, 4 * d, 4 * d * d, d});
  }
  return sizes;
}

// Parameters that lie end to end, and random values to overwrite them with.
class Model {
 public:
  Model(const Place& place, DType dtype, const std::vector<std::int64_t>& sizes)
      : place_(place), dtype_(dtype), noise_(kNoise * size_of(dtype)) {
    for (const std::int64_t size : sizes) count += size;
    memory_ = allocate_scratch(place, bytes());
    std::byte* next = memory_.get();
    for (const std::int64_t size : sizes) {
      next += views.emplace_back(next, dtype, Shape{size}, place).bytes();
    }
  }

  std::size_t bytes() const { return count * size_of(dtype_); }

  void randomize() {
    with_float_type(dtype_, [&]<class T>(T) {
      for (std::size_t i = 0; i < kNoise; ++i) {
        seed_ = seed_ * 1664525 + 1013904223;
        write(narrow<T>(static_cast<float>(seed_) * 0x1p-32F - 0.5F), noise_.data(), i);
      }
    });
    for (std::size_t at = 0; at < bytes(); at += noise_.size()) {
      copy(place_, memory_.get() + at, noise_.data(), std::min(noise_.size(), bytes() - at));
    }
  }

  void set_first(float first) {
    std::byte value[8];
    with_float_type(dtype_, [&]<class T>(T) { write(narrow<T>(first), value); });
    copy(place_, memory_.get(), value, size_of(dtype_));
  }

  float first() const {
    std::byte value[8];
    copy(place_, value, memory_.get(), sizeof value);
    return with_float_type(dtype_, [&]<class T>(T) { return widen(read<T>(value)); });
  }

  std::size_t count = 0;
  std::vector<TensorView> views;

 private:
  static constexpr std::size_t kNoise = 1 << 20;
  Place place_;
  DType dtype_;
  Bytes noise_;
  Buffer memory_;
  std::uint32_t seed_ = 1;
};

// Both peers bring the same update, so the result is known.
std::map<std::string, double> time_round(Replica& replica, Model& model, const Place& place) {
  Bytes wire(kMaxChunkBytes);
  const std::byte* const updates[] = {wire.data(), wire.data()};
  const float weights[] = {0.5F, 0.5F};
  std::map<std::string, double> ms;
  bool ok = true;
  ms["encode"] = milliseconds([&] { replica.begin({false, 0.7F, 0.9F}, true); });
  for (std::size_t chunk = 0; chunk < replica.chunks(); ++chunk) {
    ms["encode"] += milliseconds([&] { ok &= replica.encode(chunk, wire.data()) == Verdict::ok; });
    if (chunk == 0) ms["first chunk"] = ms["encode"];
    if (chunk % 2 == 0) {
      ms["combine"] += milliseconds([&] { replica.combine(chunk, updates, weights); });
    } else {
      ms["receive"] += milliseconds([&] { replica.receive(chunk, wire.data()); });
    }
  }
  ms["check"] = milliseconds([&] {
    ok &= replica.result_is_safe();
    record(place)->wait();
  });
  ms["apply"] = milliseconds([&] {
    replica.apply();
    replica.fingerprint();
    replica.settle_feedback(true);
  });
  if (!ok || !std::isfinite(model.first())) throw std::runtime_error("the round was rejected");
  ms["total"] = ms["encode"] + ms["combine"] + ms["receive"] + ms["check"] + ms["apply"];
  return ms;
}

void bench_rounds(Model& model, const Place& place, Residence residence, Compression codec,
                  ThreadPool& pool, double copy_rate) {
  const auto replica = make_replica(model.views, codec, pool, residence);
  model.randomize();
  replica->capture();
  float shared = model.first();
  float momentum = 0;
  std::map<std::string, std::vector<double>> times;
  for (int round = 0; round < (residence == Residence::host ? 4 : 8); ++round) {
    model.randomize();
    // It stands out, so that topk picks it and gives it a level of its own.
    model.set_first(shared + (round % 2 == 0 ? 500.0F : -500.0F));
    const float update = shared - model.first();
    for (const auto& [phase, ms] : time_round(*replica, model, place)) {
      if (round > 0) times[phase].push_back(ms);
    }
    momentum = (codec == Compression::topk ? 0 : 0.9F * momentum) + update;
    shared -= 0.7F * (update + 0.9F * momentum);
    if (std::abs(model.first() - shared) > 5) throw std::runtime_error("the result is wrong");
  }

  fmt::print("{:5}", to_string(codec));
  for (const char* phase : {"encode", "combine", "receive", "check", "apply", "total"}) {
    fmt::print("  {} {:.2f}", phase, median(times[phase]));
  }
  // A GPU encodes the whole model in one launch, before the first chunk comes out.
  const double encode_ms = median(times[place.on_host() ? "encode" : "first chunk"]);
  std::size_t both = model.bytes();
  for (std::size_t chunk = 0; chunk < replica->chunks(); ++chunk) {
    both += filled(codec, {replica->result(chunk), replica->chunk_bytes(chunk)}).size();
  }
  // Topk reads and writes its feedback as it encodes, where the others do their momentum to apply.
  const std::size_t moved = codec == Compression::topk ? 8 * model.count : 0;
  const auto percent = [&](std::size_t bytes, double ms) {
    return 100 * static_cast<double>(bytes) / ms / copy_rate;
  };
  fmt::print(" ms\n       encode pass {:.2f} ms at {:.0f}% of copy bandwidth, apply at {:.0f}%\n",
             encode_ms, percent(both + 4 * model.count + moved, encode_ms),
             percent(both + 16 * model.count - moved, median(times["apply"])));
}

void bench_reduce(const Place& place, ThreadPool& pool) {
  for (const std::int64_t bytes : {4 << 10, 128 << 10, 64 << 20}) {
    Model arrays(place, DType::float32, {bytes / 4, bytes / 4});
    arrays.randomize();
    auto* const out = static_cast<std::byte*>(arrays.views[0].data);
    const std::byte* const inputs[] = {out, out + bytes};
    constexpr int kCalls = 20;
    const double ms = median_of(9, [&] {
      for (int call = 0; call < kCalls; ++call) {
        reduce(place, DType::float32, Op::sum, inputs, out, bytes / 4, pool);
      }
      record(place)->wait();
    });
    fmt::print("sum of two {} KiB arrays in place: {:.3f} us\n", bytes >> 10, 1e3 * ms / kCalls);
  }
}

// Bytes read and written in a millisecond.
double bench_copy(const Model& model, const Place& place) {
  const Buffer to = allocate_scratch(place, model.bytes());
  const auto* const from = static_cast<const std::byte*>(model.views[0].data);
  const double ms = median_of(7, [&] { copy(place, to.get(), from, model.bytes()); });
  const double rate = 2 * static_cast<double>(model.bytes()) / ms;
  fmt::print("{} parameters in {} tensors; a copy moves {:.1f} GB/s\n", model.count,
             model.views.size(), rate / 1e6);
  return rate;
}

void run(std::vector<std::string> arguments) {
  const std::vector<std::string> defaults{"cpu",  "gpt2", "float32", "1",
                                          "int8", "int4", "topk",    "none"};
  if (arguments.size() < 5) {
    arguments.insert(arguments.end(), defaults.begin() + std::ssize(arguments), defaults.end());
  }
  const Place place{arguments[0] == "cpu" ? -1 : 0};
  const Residence residence = arguments[0] == "gpu-host" ? Residence::host : Residence::device;
  auto dtype = DType::float32;
  for (const DType other : {DType::float16, DType::bfloat16, DType::float64}) {
    if (arguments[2] == to_string(other)) dtype = other;
  }
  ThreadPool pool(std::stoul(arguments[3]));
  Model model(place, dtype, arguments[1] == "1b" ? gpt2_sizes(18, 2048) : gpt2_sizes(12, 768));
  model.randomize();
  const double copy_rate = bench_copy(model, place);
  for (std::size_t i = 4; i < arguments.size(); ++i) {
    bench_rounds(model, place, residence, parse_compression(arguments[i]), pool, copy_rate);
  }
  bench_reduce(place, pool);
}

}  // namespace
}  // namespace libatoll::kernels

int main(int argc, char** argv) {
  try {
    libatoll::kernels::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
