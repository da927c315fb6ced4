#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "kernels/codec.h"
#include "kernels/device.h"
#include "kernels/replica.h"

namespace libatoll::kernels {

using Bytes = std::vector<std::byte>;

inline constexpr Compression kCodecs[] = {Compression::none, Compression::fp16, Compression::bf16,
                                          Compression::int8, Compression::int4};
inline constexpr DType kFloatTypes[] = {DType::float32, DType::bfloat16, DType::float16,
                                        DType::float64};
inline constexpr OuterStep kPlain{};
inline constexpr OuterStep kNesterov{.plain = false, .lr = 0.7F, .momentum = 0.9F};
inline constexpr float kLargest = std::numeric_limits<float>::max();
inline constexpr float kSmallest = std::numeric_limits<float>::denorm_min();
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

/// One way to run the kernels: an instruction set and a number of threads, or a GPU.
struct Backend {
  std::string name;
  std::int64_t target = 0;
  std::size_t threads = 1;
  int gpu = -1;
  Residence residence = Residence::automatic;

  friend std::ostream& operator<<(std::ostream& out, const Backend& b) { return out << b.name; }
};

/// Every compiled instruction set that this processor has, and the GPU.
std::vector<Backend> backends();

/// A test that runs on every backend. It skips a missing GPU, unless ATOLL_TEST_GPU is set.
class BackendTest : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override;
  void TearDown() override;

  Place place{GetParam().gpu};
  ThreadPool pool{GetParam().threads};
};

#define ATOLL_ON_EVERY_BACKEND(Suite)                              \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(backends()), \
                           testing::PrintToStringParamName())

Bytes to_bytes(DType dtype, const std::vector<float>& values);
std::vector<float> to_floats(DType dtype, const Bytes& bytes);
Bytes random_bytes(std::size_t count, std::mt19937& random);
std::vector<float> random_floats(std::size_t count, float scale, std::mt19937& random);
testing::AssertionResult same_bytes(const Bytes& actual, const Bytes& expected);

/// An array in some place, `skew` bytes past a cache line. get() fails the test if the bytes
/// around it changed.
class Tensor {
 public:
  Tensor(const Place& place, const Bytes& contents, std::size_t skew = 0);
  std::byte* data() const { return buffer_.get() + start_; }
  Bytes get() const;
  void set(const Bytes& contents);
  void move_to_stream(void* stream) { place_.stream = stream; }

 private:
  static constexpr std::size_t kGuard = 64;
  Place place_;
  std::size_t start_;
  std::size_t bytes_;
  Buffer buffer_;
};

struct Parameter {
  DType dtype;
  std::vector<float> values;
  std::size_t skew = 0;
};

/// Parameters and their captured replica.
class Peer {
 public:
  Peer(std::vector<Parameter> parameters, Compression codec, const Backend& backend,
       ThreadPool& pool, const Division& division = {});

  Replica* operator->() const { return replica_.get(); }

  Bytes bytes(std::size_t parameter) const { return tensors_[parameter].get(); }
  std::vector<float> get(std::size_t parameter = 0) const;
  void set(const std::vector<float>& values, std::size_t parameter = 0);
  /// Gives the parameters new addresses.
  void relocate();
  void move_to_stream(void* stream);
  Bytes state() const;

  struct Update {
    std::vector<Bytes> chunks;
    Verdict verdict = Verdict::ok;  ///< The first that is not ok.
  };
  /// Begins an attempt and encodes every chunk.
  Update encode(const OuterStep& step);
  void combine(std::size_t chunk, const std::vector<Update>& updates,
               const std::vector<float>& weights);
  Bytes result(std::size_t chunk) const;
  /// A whole round with no other peer, which must be accepted.
  void round_alone(const OuterStep& step);

  bool captured = false;

 private:
  std::vector<TensorView> views() const;

  Place place_;
  std::vector<Parameter> parameters_;
  std::vector<Tensor> tensors_;
  std::unique_ptr<Replica> replica_;
};

class ReplicaTest : public BackendTest {
 protected:
  Peer make_peer(std::vector<Parameter> parameters, Compression codec) {
    return {std::move(parameters), codec, GetParam(), pool};
  }

  std::mt19937 random{7};
};

}  // namespace libatoll::kernels
