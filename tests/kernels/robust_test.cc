// The column kernels and the rules on them. tests/python/test_robust.py checks the rules' meaning.

#include "atoll/robust.h"

#include <cmath>
#include <deque>

#include "kernels/blend.h"
#include "kernels/support.h"
#include "robust/plan.h"

namespace libatoll::kernels {
namespace {

class Robust : public BackendTest {
 protected:
  // Rows of any alignment, with a common part of this size.
  Rows make(DType dtype, std::size_t n, std::size_t count, float offset = 0) {
    Rows rows{dtype, count, place, {}};
    values.clear();
    for (std::size_t k = 0; k < n; ++k) {
      std::vector<float> row = random_floats(count, 1 + static_cast<float>(k % 7), random);
      for (float& x : row) x += offset;
      values.push_back(to_bytes(dtype, row));
      rows.data.push_back(tensors.emplace_back(place, values.back(), k % 3).data());
    }
    return rows;
  }

  void poison(const Rows& rows, std::size_t row, std::size_t column, float value) {
    const Bytes bytes = to_bytes(rows.dtype, {value});
    copy(place, const_cast<std::byte*>(rows.data[row]) + column * bytes.size(), bytes.data(),
         bytes.size());
  }

  // The scalar formula, with the values sorted beforehand.
  Bytes expected_blend(const Rows& rows, const Blend& how) const {
    Bytes bytes(values[0].size());
    with_float_type(rows.dtype, [&]<class T>(T) {
      using A = Accumulator<T>;
      std::vector<A> column(how.mix.empty() ? values.size() : how.mix.size());
      const Recipe recipe{.values = column.size(), .trim = how.trim, .deviations = how.deviations};
      for (std::size_t i = 0; i < rows.count; ++i) {
        const auto input = [&](std::size_t k) {
          return to_accumulator(read<T>(values[k].data(), i));
        };
        for (std::size_t k = 0; k < column.size(); ++k) {
          double sum = how.mix.empty() ? input(k) : 0;
          for (std::size_t j = 0; !how.mix.empty() && j < values.size(); ++j) {
            sum += how.mix[k][j] * input(j);
          }
          column[k] = static_cast<A>(sum);
        }
        if (how.trim > 0) std::ranges::sort(column);
        const auto at = [&](std::size_t k) -> A& { return column[k]; };
        bool finite = true;
        write(from_accumulator<T>(blend_column<A>(recipe, at, at, finite)), bytes.data(), i);
      }
    });
    return bytes;
  }

  TensorView view(const Rows& rows, const std::byte* data) const {
    return {
        const_cast<std::byte*>(data), rows.dtype, {static_cast<std::int64_t>(rows.count)}, place};
  }

  std::vector<TensorView> views(const Rows& rows) const {
    std::vector<TensorView> all(rows.data.size());
    std::ranges::transform(rows.data, all.begin(), [&](auto data) { return view(rows, data); });
    return all;
  }

  std::mt19937 random{5};
  std::vector<Bytes> values;
  std::deque<Tensor> tensors;
  Workspace workspace{pool};
};

TEST_P(Robust, BlendsHaveTheBitsOfTheScalarFormula) {
  for (const DType dtype : kFloatTypes) {
    for (const auto& [n, count] : {std::pair(3, 1), {4, 513}, {13, 300}, {200, 70}}) {
      const Rows rows = make(dtype, n, count);
      Matrix mix(3, std::vector<double>(n));
      for (auto& weights : mix) {
        std::ranges::generate(weights, [&] { return static_cast<double>(random() % 4) / 3; });
      }
      for (const Blend& how : std::vector<Blend>{{},
                                                 {.trim = 1},
                                                 {.trim = (rows.data.size() - 1) / 2},
                                                 {.deviations = 1.5},
                                                 {.mix = {mix[0]}},
                                                 {.mix = mix},
                                                 {.mix = mix, .trim = 1}}) {
        const Tensor out(place, values[0], 1);
        EXPECT_TRUE(blend(rows, how, out.data(), workspace));
        ASSERT_TRUE(same_bytes(out.get(), expected_blend(rows, how))) << to_string(dtype) << n;
      }
    }
  }
}

TEST_P(Robust, AValueThatIsNotFiniteIsFoundUnlessItHasNoWeight) {
  for (const DType dtype : kFloatTypes) {
    for (const float value : {kNaN, kInfinity, -kInfinity}) {
      const Rows rows = make(dtype, 3, 700);
      poison(rows, 1, random() % 700, value);
      const Tensor out(place, values[0]);
      EXPECT_EQ(finite_rows(rows, workspace), std::vector({true, false, true}));
      EXPECT_FALSE(std::isfinite(gram(rows, nullptr, workspace)[1][1]));
      EXPECT_FALSE(blend(rows, {}, out.data(), workspace));
      EXPECT_FALSE(blend(rows, {.trim = 1}, out.data(), workspace));
      EXPECT_TRUE(blend(rows, {.mix = {{1, 0, 1}}}, out.data(), workspace));
    }
  }
}

TEST_P(Robust, InnerProductsOfAFewRowsGiveTheDistances) {
  for (const DType dtype : kFloatTypes) {
    for (std::size_t count = 2; count <= 7; ++count) {
      const Rows rows = make(dtype, count, 1001, count == 4 ? 3e4F : 0);
      const Matrix products = gram(rows, nullptr, workspace);
      for (std::size_t i = 0; i < count; ++i) {
        const std::vector<double> expected = squares(rows, rows.data[i], workspace);
        for (std::size_t j = 0; j < i; ++j) {
          EXPECT_NEAR(products[i][i] + products[j][j] - 2 * products[i][j], expected[j],
                      expected[j] * 1e-12);
        }
      }
    }
  }
}

TEST_P(Robust, InnerProductsGiveTheDistances) {
  for (const DType dtype : kFloatTypes) {
    for (const float offset : {0.0F, 3e4F}) {
      Rows rows = make(dtype, 8, 9001, offset);
      const std::byte* const origin = rows.data.back();
      rows.data.pop_back();
      const Matrix products = gram(rows, origin, workspace);
      const std::vector<double> from_origin = squares(rows, origin, workspace);
      std::vector<std::vector<float>> x(values.size());
      for (std::size_t k = 0; k < x.size(); ++k) x[k] = to_floats(dtype, values[k]);
      for (std::size_t i = 0; i < x.size(); ++i) {
        for (std::size_t j = 0; j < i; ++j) {
          double sum = 0;
          for (std::size_t c = 0; c < rows.count; ++c)
            sum += std::pow(double{x[i][c]} - x[j][c], 2);
          EXPECT_NEAR(products[i][i] + products[j][j] - 2 * products[j][i], sum, sum * 1e-12);
          if (i + 1 < x.size()) continue;
          EXPECT_NEAR(from_origin[j], sum, sum * 1e-12);
        }
      }
    }
  }
}

TEST_P(Robust, LongRowsGiveTheSameBitsOnAnyNumberOfThreads) {
  const Rows rows = make(DType::float32, 7, 120'001);
  ThreadPool one(1);
  Workspace alone(one);
  EXPECT_EQ(gram(rows, nullptr, workspace), gram(rows, nullptr, alone));
  EXPECT_EQ(squares(rows, nullptr, workspace), squares(rows, nullptr, alone));
  for (const Blend& how : {Blend{}, Blend{.trim = 2}}) {
    const Tensor out(place, values[0]);
    blend(rows, how, out.data(), workspace);
    EXPECT_TRUE(same_bytes(out.get(), expected_blend(rows, how)));
  }
}

TEST_P(Robust, ShardsGiveWhatTheRuleGivesAlone) {
  using namespace robust;
  const Rows rows = make(DType::float32, 9, 1500, 2);
  poison(rows, 2, 1400, kNaN);
  poison(rows, 4, 5, 1e30F);
  const std::size_t cuts[] = {0, 1, 1, 777, 1500};
  const auto shard = [&](std::size_t k) {
    Shard part{rows};
    part.updates.count = cuts[k + 1] - cuts[k];
    for (const std::byte*& row : part.updates.data) row += cuts[k] * sizeof(float);
    return part;
  };
  for (const Rule& rule :
       std::vector<Rule>{Median{}, TrimmedMean{2}, Krum{2, 3}, GeometricMedian{}, CenteredClip{50},
                         CenteredClip{50, 3}, AdaptiveClip{2, NearestMix{2, Median{}}}}) {
    Measures sum(measures_size(rule, 9));
    for (std::size_t k = 0; k < 4; ++k) add(sum, measure(rule, shard(k), workspace));
    const Plan chosen = plan(rule, 9, sum);
    const Tensor pieces(place, values[0]);
    for (std::size_t k = 0; k < 4; ++k) {
      EXPECT_TRUE(
          apply(rule, chosen, shard(k), pieces.data() + cuts[k] * sizeof(float), workspace));
    }
    const Tensor whole(place, values[0]);
    EXPECT_EQ(rule.explain(views(rows), view(rows, whole.data())).kept, chosen.kept);
    EXPECT_EQ(chosen.dropped, std::vector<std::size_t>{2});
    const auto expected = to_floats(rows.dtype, whole.get());
    const auto actual = to_floats(rows.dtype, pieces.get());
    for (std::size_t i = 0; i < rows.count; ++i) {
      ASSERT_NEAR(actual[i], expected[i], 1e-6) << rule.description();
      ASSERT_LT(std::abs(actual[i]), 100) << rule.description();
    }
  }
}

TEST_P(Robust, CallbacksSeeFinishedTensors) {
  using namespace robust;
  const auto pair = [&](float x, float y) {
    const Tensor& made = tensors.emplace_back(place, to_bytes(DType::float32, {x, y}));
    return TensorView(made.data(), DType::float32, {2}, place);
  };
  const auto get = [&](const TensorView& tensor) {
    Bytes bytes(tensor.bytes());
    copy(place, bytes.data(), static_cast<std::byte*>(tensor.data), bytes.size());
    return to_floats(tensor.dtype, bytes);
  };
  const std::vector updates{pair(1, 2), pair(0.5, 2.5), pair(-1, -2), pair(-1, -2), pair(30, 60)};
  const TensorView out = pair(0, 0);
  Context context{.at = pair(1, 2), .lr = 0.1};
  context.loss = [&](const TensorView& point) {
    return std::pow(std::hypot(get(point)[0], get(point)[1]), 2) / 2;
  };
  EXPECT_NEAR(Zeno({.drop = 3}).explain(updates, out, context).scores[0], 0.4725, 1e-6);
  EXPECT_EQ(get(out), std::vector({0.75F, 2.25F}));
  context.reference = updates[0];
  EXPECT_EQ(Zeno().explain(updates, out, context).kept, (std::vector<std::size_t>{0, 1, 4}));

  const Custom first([&](std::span<const TensorView> mixed, const TensorView& result) {
    copy_async(place, static_cast<std::byte*>(result.data), static_cast<std::byte*>(mixed[0].data),
               result.bytes());
  });
  NearestMix(1, first)(updates, out);
  EXPECT_EQ(get(out), std::vector({-0.125F, 0.125F}));
  EXPECT_THROW(Median()(updates, updates[1]), std::invalid_argument);
}

ATOLL_ON_EVERY_BACKEND(Robust);

TEST(Rule, ShrinksToWhatFewerUpdatesAllow) {
  using namespace robust;
  const Rule rule = NearestMix{4, Krum{3, 6}};
  EXPECT_EQ(rule.shrunk_to(9).description(), "NearestMix(f=4, then=Krum(f=3, keep=6))");
  EXPECT_EQ(rule.shrunk_to(6).description(), "NearestMix(f=2, then=Krum(f=1, keep=5))");
  EXPECT_EQ(Zeno({.drop = 5}).shrunk_to(3).description(), "Zeno(drop=2, rho=0.0005)");
  for (std::size_t n = 1; n < 9; ++n) {
    EXPECT_THROW(rule.check(n), std::invalid_argument);
    EXPECT_NO_THROW(rule.shrunk_to(n).check(n));
  }
}

}  // namespace
}  // namespace libatoll::kernels
