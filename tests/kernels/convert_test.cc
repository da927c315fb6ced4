#include "kernels/convert.h"

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>

namespace libatoll::kernels {
namespace {

using Bytes = std::vector<std::byte>;

constexpr DType kFloating[] = {DType::float16, DType::bfloat16, DType::float32, DType::float64};

Bytes stored(DType dtype, const std::vector<float>& values) {
  Bytes bytes(values.size() * float_size(dtype));
  with_float_type(dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) write(narrow<T>(values[i]), bytes.data(), i);
  });
  return bytes;
}

std::vector<float> loaded(DType dtype, const Bytes& bytes) {
  std::vector<float> values(bytes.size() / float_size(dtype));
  with_float_type(dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = widen(read<T>(bytes.data(), i));
  });
  return values;
}

std::vector<float> noise(std::size_t count) {
  std::mt19937 random(count);
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(random);
  return values;
}

TEST(Convert, DividesInFloat32AndRoundsOnce) {
  for (const std::size_t count : {0, 1, 127, 128, 1001}) {
    for (const DType from : kFloating) {
      const Bytes input = stored(from, noise(count));
      std::vector<float> thirds = loaded(from, input);
      for (float& value : thirds) value /= 3;
      for (const DType to : {DType::float16, DType::bfloat16, DType::float32}) {
        Bytes output(count * float_size(to));
        convert(from, input.data(), to, output.data(), count, 3);
        EXPECT_EQ(output, stored(to, thirds));
      }
    }
  }
}

TEST(Convert, KeepsANanWhoseBitsWouldRoundToZero) {
  const float nan = from_bits(0xffffffff);
  BFloat result{};
  convert(DType::float32, reinterpret_cast<const std::byte*>(&nan), DType::bfloat16,
          reinterpret_cast<std::byte*>(&result), 1);
  EXPECT_TRUE(std::isnan(widen(result)));
}

TEST(Peak, FindsTheLargestValueWhereverItIs) {
  for (const DType dtype : kFloating) {
    for (const std::size_t at : {0, 700, 4095, 4200}) {
      for (const float odd : {-96.0F, std::numeric_limits<float>::quiet_NaN()}) {
        std::vector<float> values = noise(4201);
        values[at] = odd;
        EXPECT_EQ(peak(dtype, stored(dtype, values).data(), values.size()),
                  odd < 0 ? 96 : std::numeric_limits<double>::infinity());
      }
    }
  }
}

TEST(Codec, ValuesComeBackAsTheScalarFormulaDecodesThem) {
  for (const Compression codec :
       {Compression::fp16, Compression::bf16, Compression::int8, Compression::int4}) {
    for (const DType dtype : kFloating) {
      Bytes input = stored(dtype, noise(300));
      Bytes output(input.size());
      const Chunk chunk{codec, 5, 8};
      Bytes wire(chunk.bytes());
      encode({input.data(), 300, 5, dtype}, chunk, wire.data());
      decode(chunk, wire.data(), {output.data(), 300, 5, dtype});

      std::vector<float> expected = loaded(dtype, input);
      for (std::size_t i = 0; i < expected.size(); ++i) {
        const float value = decode(chunk, wire.data(), 5 + i / kBlock, i % kBlock);
        EXPECT_NEAR(value, expected[i], codec == Compression::int4 ? 0.36 : 0.02);
        expected[i] = value;
      }
      EXPECT_EQ(output, stored(dtype, expected));
    }
  }
}

TEST(Codec, AStepAndItsLengthHoldFarOutsideTheRangeOfFloat32) {
  for (const Compression codec :
       {Compression::none, Compression::fp16, Compression::int8, Compression::int4}) {
    for (const float size : {1e-30F, 1.0F, 1e37F}) {
      std::vector<float> update = noise(300);
      for (float& value : update) value *= size;
      Bytes input = stored(DType::float32, update);
      const Chunk chunk{codec, 5, 8};
      Bytes wire(chunk.bytes());
      encode({input.data(), 300, 5, DType::float32}, chunk, wire.data());
      const auto value = [&](std::size_t i) -> double {
        return decode(chunk, wire.data(), 5 + i / kBlock, i % kBlock);
      };
      double squares = 0;
      for (std::size_t i = 0; i < update.size(); ++i) squares += value(i) * value(i);
      EXPECT_NEAR(square_sum(chunk, wire.data()), squares, squares * 1e-6);

      std::vector<float> start = noise(3 * kBlock);
      for (float& x : start) x *= 1e-10F;
      const double factor = -1e-10 / size;
      for (const bool past_cache : {false, true}) {
        Bytes output(input.size());
        const Segment to{output.data(), 300, 5, DType::float32};
        EXPECT_TRUE(displace(start.data(), factor, chunk, wire.data(), to, past_cache));
        const std::vector<float> point = loaded(DType::float32, output);
        for (std::size_t i = 0; i < point.size(); ++i)
          EXPECT_NEAR(point[i], start[i] + factor * value(i), 1e-15);
        EXPECT_FALSE(displace(start.data(), 1e39 / size, chunk, wire.data(), to, past_cache));
      }
    }
  }
}

}  // namespace
}  // namespace libatoll::kernels
