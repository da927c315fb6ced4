#include "kernels/reduce.h"

#include <cmath>

#include "kernels/fold.h"
#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

template <class T>
Bytes repeat(T value, std::size_t count) {
  Bytes bytes(count * sizeof(T));
  for (std::size_t i = 0; i < count; ++i) write(value, bytes.data(), i);
  return bytes;
}

class Reduce : public BackendTest {
 protected:
  // Enough for whole vectors and a tail.
  static constexpr std::size_t kCount = 131;

  Bytes run(DType dtype, Op op, const std::vector<Bytes>& inputs, std::size_t skew = 0,
            bool in_place = false) {
    std::vector<Tensor> tensors;
    std::vector<const std::byte*> pointers;
    pointers.reserve(inputs.size());
    for (const Bytes& input : inputs) {
      pointers.push_back(tensors.emplace_back(place, input, skew * (pointers.size() + 1)).data());
    }
    if (!in_place) tensors.emplace_back(place, Bytes(inputs[0].size(), std::byte{0x5a}), skew);
    reduce(place, dtype, op, pointers, tensors.back().data(), inputs[0].size() / size_of(dtype),
           pool);
    return tensors.back().get();
  }

  void expect_floats(DType dtype, Op op, const std::vector<float>& values, float expected) {
    std::vector<Bytes> inputs;
    inputs.reserve(values.size());
    for (const float x : values) inputs.push_back(to_bytes(dtype, std::vector(kCount, x)));
    EXPECT_TRUE(
        same_bytes(run(dtype, op, inputs, 0, true), to_bytes(dtype, std::vector(kCount, expected))))
        << to_string(op) << " of " << to_string(dtype) << testing::PrintToString(values);
  }

  template <class T>
  void expect_values(Op op, const std::vector<T>& values, T expected) {
    std::vector<Bytes> inputs;
    inputs.reserve(values.size());
    for (const T x : values) inputs.push_back(repeat(x, kCount));
    EXPECT_TRUE(same_bytes(run(dtype_of<T>(), op, inputs), repeat(expected, kCount)))
        << to_string(op) << " of " << testing::PrintToString(values);
  }

  void expect_scalar_bits(DType dtype, Op op, std::size_t count, std::size_t peers) {
    std::vector<Bytes> inputs;
    const bool any_bits = !is_floating(dtype) || random() % 2 == 0;
    while (inputs.size() < peers) {
      inputs.push_back(any_bits ? random_bytes(count * size_of(dtype), random)
                                : to_bytes(dtype, random_floats(count, 3, random)));
      if (dtype != DType::boolean) continue;
      for (std::byte& byte : inputs.back()) byte &= std::byte{1};
    }
    Bytes expected(count * size_of(dtype));
    with_reduction(dtype, op, [&]<class T, Op kOp>(T, OpConstant<kOp>) {
      for (std::size_t i = 0; i < count; ++i) {
        const auto input = [&](std::size_t k) { return read<T>(inputs[k].data(), i); };
        write(fold_all<T, kOp>(peers, input), expected.data(), i);
      }
    });
    for (const std::size_t skew : {0, 1, 8}) {
      ASSERT_TRUE(same_bytes(run(dtype, op, inputs, skew, random() % 2 == 0), expected))
          << to_string(op) << " of " << peers << " x " << count << " " << to_string(dtype);
    }
  }

  std::mt19937 random{11};
};

TEST_P(Reduce, MatchesTheScalarFormulaForEveryDtypeAndOp) {
  for (int d = 0; d <= static_cast<int>(DType::boolean); ++d) {
    for (const Op op : {Op::sum, Op::mean, Op::min, Op::max, Op::prod}) {
      const auto dtype = static_cast<DType>(d);
      if (op == Op::mean && !is_floating(dtype)) continue;
      for (const std::size_t peers : {1, 2, 3, 7}) {
        for (const std::size_t count : {0, 5, 1021}) expect_scalar_bits(dtype, op, count, peers);
      }
    }
  }
}

TEST_P(Reduce, TakesLongArraysAndManyInputs) {
  expect_scalar_bits(DType::float32, Op::mean, 300'007, 2);
  expect_scalar_bits(DType::bfloat16, Op::sum, 300'007, 3);
  expect_scalar_bits(DType::float16, Op::mean, 100, 1000);
}

TEST_P(Reduce, GivesPlainValues) {
  for (const DType dtype : kFloatTypes) {
    expect_floats(dtype, Op::sum, {2, -3, 7}, 6);
    expect_floats(dtype, Op::mean, {2, -3, 7}, 2);
    expect_floats(dtype, Op::min, {2, -3, 7}, -3);
    expect_floats(dtype, Op::max, {2, 7, -3}, 7);
    expect_floats(dtype, Op::prod, {2, -3, 7}, -42);
  }
}

TEST_P(Reduce, AMeanNeitherOverflowsNorFlushes) {
  const std::pair<DType, std::vector<float>> kExtremes[] = {
      {DType::float16, {65504, 0x1p-24F}},
      {DType::bfloat16, {0x1.fep127F, 0x1p-133F}},
      {DType::float32, {kLargest, kSmallest}}};
  for (const std::size_t peers : {2, 3, 5, 8}) {
    for (const auto& [dtype, extremes] : kExtremes) {
      for (const float x : extremes) expect_floats(dtype, Op::mean, std::vector(peers, -x), -x);
    }
    for (const double x : {0x1.8p1023, 0x1p-1074})
      expect_values(Op::mean, std::vector(peers, x), x);
  }
  expect_floats(DType::float32, Op::mean, {kLargest, kLargest, -kLargest, -kLargest}, 0);
  expect_floats(DType::float32, Op::mean, {kLargest, kLargest, -kInfinity}, -kInfinity);
}

TEST_P(Reduce, ShortFloatsRoundOnce) {
  expect_floats(DType::bfloat16, Op::sum, {256, 1, 1}, 258);
  expect_floats(DType::float16, Op::sum, {2048, 1, 1}, 2050);
  expect_floats(DType::float16, Op::sum, {65504, 65504, -65504}, 65504);
  expect_floats(DType::float16, Op::sum, {65504, 65504}, kInfinity);
}

TEST_P(Reduce, PropagatesOneKindOfNaN) {
  for (const DType dtype : kFloatTypes) {
    for (const Op op : {Op::sum, Op::mean, Op::min, Op::max, Op::prod}) {
      expect_floats(dtype, op, {-kNaN, 1, 2}, kNaN);
      expect_floats(dtype, op, {1, -kNaN}, kNaN);
    }
    expect_floats(dtype, Op::sum, {kInfinity, -kInfinity}, kNaN);
  }
}

TEST_P(Reduce, IntegersAreExactAndWrap) {
  expect_values<std::int64_t>(Op::sum, {1LL << 60, 1}, (1LL << 60) + 1);
  expect_values<std::int64_t>(Op::min, {1LL << 60, -1}, -1);
  expect_values<std::int32_t>(Op::sum, {INT32_MAX, 1}, INT32_MIN);
  expect_values<std::int16_t>(Op::prod, {-300, 300}, -24464);
  expect_values<std::int8_t>(Op::max, {-1, 1}, 1);
  expect_values<std::uint8_t>(Op::max, {255, 1}, 255);
  expect_values<bool>(Op::sum, {true, false, true}, true);
  expect_values<bool>(Op::prod, {true, false, true}, false);
  EXPECT_THROW(expect_values<std::int32_t>(Op::mean, {1, 1}, 1), std::invalid_argument);
}

ATOLL_ON_EVERY_BACKEND(Reduce);

using CopyPastCache = BackendTest;

TEST_P(CopyPastCache, TakesAnyLengthAndAlignment) {
  std::mt19937 random(3);
  for (const std::size_t bytes : {0, 1, 63, 64, 65, 200, 5000}) {
    for (const std::size_t skew : {0, 1, 16, 63}) {
      const Bytes from = random_bytes(bytes, random);
      const Tensor to({}, Bytes(bytes), skew);
      copy_past_cache(to.data(), from.data(), bytes);
      EXPECT_TRUE(same_bytes(to.get(), from));
    }
  }
}

ATOLL_ON_EVERY_BACKEND(CopyPastCache);

}  // namespace
}  // namespace libatoll::kernels
