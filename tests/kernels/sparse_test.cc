#include "kernels/sparse.h"

#include <numeric>

#include "kernels/convert.h"
#include "kernels/reference.h"
#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

using Floats = std::vector<float>;

constexpr std::size_t kChunkValues = 992 * 128;
constexpr OuterStep kSparseStep{.plain = false, .lr = 1, .momentum = 0.5F};

// One peer's topk as docs/kernels.md describes it, by sorting.
struct Picker {
  struct Layer {
    std::vector<Bytes> chunks;
    Floats values;
  };

  Layer encode(const Floats& update) {
    feedback.resize(update.size());
    next.resize(update.size());
    for (std::size_t i = 0; i < next.size(); ++i) next[i] = feedback[i] * 0.95F + update[i];
    Layer layer{{}, Floats(update.size())};
    for (std::size_t first = 0; first < next.size(); first += 4096) {
      if (first % kChunkValues == 0) layer.chunks.push_back({std::byte{1}, {}, {}, {}});
      const Bytes tile = encode_tile(first, layer.values);
      layer.chunks.back().insert(layer.chunks.back().end(), tile.begin(), tile.end());
    }
    return layer;
  }

  Bytes encode_tile(std::size_t first, Floats& sent) {
    const auto size = [&](std::size_t i) { return std::abs(next[first + i]); };
    std::vector<std::size_t> picks(std::min<std::size_t>(4096, next.size() - first));
    std::iota(picks.begin(), picks.end(), 0);
    std::ranges::sort(picks, {}, [&](std::size_t i) { return std::pair{-size(i), i}; });
    const int unit = std::max(std::ilogb(size(picks[0])), -112) - 22;
    picks.resize(128);
    std::erase_if(picks, [&](std::size_t i) { return size(i) == 0; });
    std::ranges::sort(picks);

    const auto units = [&](std::size_t i) {
      return std::floor(std::ldexp(double{size(i)}, -unit));
    };
    double total = 0;
    for (const std::size_t i : picks) total += units(i);
    const auto is_large = [&](std::size_t i) { return units(i) > total / double(picks.size()); };
    Floats levels(2);
    for (const bool large : {false, true}) {
      double sum = 0;
      double count = 0;
      for (const std::size_t i : picks) {
        sum += is_large(i) == large ? units(i) : 0;
        count += is_large(i) == large ? 1 : 0;
      }
      const auto mean =
          static_cast<float>(std::ldexp(std::floor(sum / std::max(count, 1.0)), unit));
      levels[large] = std::min(mean, 0x1.fep127F);
    }

    Bytes tile = to_bytes(DType::float32, levels);
    tile.resize(172);
    const auto set = [&](std::size_t bit) { tile[bit / 8] |= std::byte{1} << bit % 8; };
    for (std::size_t j = 0; const std::size_t i : picks) {
      float& x = next[first + i];
      set(8 * 8 + j + i / 128);
      if (is_large(i)) set(8 * 28 + j);
      tile[44 + j++] = static_cast<std::byte>(i % 128 + (x < 0 ? 128 : 0));
      sent[first + i] = std::copysign(levels[is_large(i)], x);
    }
    for (const std::size_t i : picks) next[first + i] -= sent[first + i];
    return tile;
  }

  Floats feedback;
  Floats next;
};

Floats feedback_of(const Peer& peer) {
  Floats values(peer->state_bytes() / 2 / sizeof(float));
  peer->read_feedback(0, std::as_writable_bytes(std::span{values}));
  return values;
}

Bytes used(const Bytes& room) {
  const auto bytes = filled(Compression::topk, room);
  return {bytes.begin(), bytes.end()};
}

class Sparse : public ReplicaTest {
 protected:
  // `train` gives a parameter's next values.
  void expect_reference_run(const std::vector<Parameter>& model, const Floats& weights,
                            const std::function<Floats(Floats)>& train) {
    Reference reference(model, Compression::int8);
    std::vector<Picker> pickers(weights.size());
    std::vector<Peer> peers;
    while (peers.size() < weights.size()) peers.push_back(make_peer(model, Compression::topk));
    for (const OuterStep& step : {kPlain, kSparseStep, kSparseStep}) {
      std::vector<Peer::Update> updates;
      Floats mean;
      for (std::size_t k = 0; k < peers.size(); ++k) {
        for (std::size_t i = 0; i < model.size(); ++i) peers[k].set(train(peers[k].get(i)), i);
        const Picker::Layer expected = pickers[k].encode(reference.update(peers[k]));
        updates.push_back(peers[k].encode(step));
        ASSERT_EQ(updates[k].verdict, Verdict::ok);
        ASSERT_EQ(updates[k].chunks.size(), expected.chunks.size());
        for (std::size_t chunk = 0; chunk < expected.chunks.size(); ++chunk)
          ASSERT_TRUE(same_bytes(used(updates[k].chunks[chunk]), expected.chunks[chunk]));
        mean.resize(expected.values.size());
        for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += weights[k] * expected.values[i];
      }
      if (peers.size() > 24) reference.encode(mean);

      for (std::size_t chunk = 0; chunk < peers[0]->chunks(); ++chunk) {
        Peer& owner = peers[chunk % peers.size()];
        owner.combine(chunk, updates, weights);
        const Bytes result = used(owner.result(chunk));
        if (peers.size() <= 24) {
          ASSERT_EQ(result.size() - 4, peers.size() * (used(updates[0].chunks[chunk]).size() - 4));
        }
        const Tensor wire({}, result, chunk % 3);
        for (Peer& peer : peers) {
          if (&peer != &owner) peer->receive(chunk, wire.data());
        }
      }

      for (float& x : mean) x *= step.plain ? 1 : 1.5F;
      reference.apply(kPlain, mean);
      for (std::size_t k = 0; k < peers.size(); ++k) {
        ASSERT_TRUE(peers[k]->result_is_safe());
        peers[k]->apply();
        peers[k]->settle_feedback(true);
        pickers[k].feedback = pickers[k].next;
        ASSERT_EQ(feedback_of(peers[k]), pickers[k].feedback);
        ASSERT_TRUE(same_bytes(peers[k].state(), reference.state()));
        ASSERT_EQ(peers[k]->fingerprint(), reference.fingerprint());
        for (std::size_t i = 0; i < model.size(); ++i)
          ASSERT_TRUE(same_bytes(peers[k].bytes(i), reference.parameter(i))) << "parameter " << i;
      }
    }
  }

  Floats shake(Floats values) {
    const Floats noise = random_floats(values.size(), 0.1F, random);
    for (std::size_t i = 0; i < values.size(); ++i) values[i] += values[i] * noise[i];
    return values;
  }

  // It has sent the top of one update, and holds the rest.
  Peer peer_with_feedback() {
    Peer peer = make_peer({{DType::float32, Floats(130'000, 0)}}, Compression::topk);
    peer.set(random_floats(130'000, 1, random));
    peer.round_alone(kPlain);
    peer->settle_feedback(true);
    return peer;
  }
};

TEST_P(Sparse, MatchesTheReferenceForEveryDtypeSizeAndAlignment) {
  std::vector<Parameter> model;
  for (const DType dtype : kFloatTypes) {
    for (const std::size_t count : {0, 1, 7, 127, 128, 129, 1000}) {
      for (const std::size_t skew : {0, 1, 16})
        model.push_back({dtype, random_floats(count, 1, random), skew});
    }
    model.push_back({dtype, random_floats(30'001, 100, random)});
  }
  expect_reference_run(model, {0.2F, 0.5F, 0.3F}, [&](Floats x) { return shake(std::move(x)); });
}

TEST_P(Sparse, MatchesTheReferenceAtEveryMagnitude) {
  std::vector<Parameter> model{{DType::float32, Floats(4096, 0)}};
  for (int exponent = -149; exponent < 126; exponent += 13)
    model.push_back({DType::float32, random_floats(4096, std::ldexp(1.0F, exponent), random)});
  expect_reference_run(model, {0.5F, 0.5F}, [&](Floats x) { return shake(std::move(x)); });
}

// Each tile has so many values of a few sizes, at random places or in a few columns.
TEST_P(Sparse, PicksTheFirstOfEqualValuesAndNoZeros) {
  const std::vector<Parameter> model(24, {DType::float32, Floats(4096, 0)});
  std::size_t turn = 0;
  expect_reference_run(model, {1}, [&](Floats values) {
    const std::size_t count = std::array{1, 100, 128, 129, 300, 40'000}[turn % 6];
    const bool columns = turn / 6 % 2 == 1;
    const std::size_t sizes = turn++ / 12 % 2 == 0 ? 1 : 5;
    const Floats start = values;
    for (std::size_t k = 0; k < count; ++k) {
      const std::size_t i = columns ? k % 16 * 256 + k / 16 % 256 : random() % 4096;
      values[i] = start[i] + static_cast<float>(random() % sizes + 1) * (k % 3 == 0 ? -1.F : 1.F);
    }
    return values;
  });
}

TEST_P(Sparse, TheMeanOfManyUpdatesIsExactUntilInt8IsSmaller) {
  for (const std::size_t peers : {24, 25}) {
    expect_reference_run({{DType::float32, random_floats(4500, 1, random)}},
                         Floats(peers, 1.0F / static_cast<float>(peers)),
                         [&](Floats x) { return shake(std::move(x)); });
  }
}

TEST_P(Sparse, OnlyAnUpdateThatCountedChangesTheFeedback) {
  Peer peer = peer_with_feedback();
  const Floats before = feedback_of(peer);
  const std::uint64_t fingerprint = peer->fingerprint();
  const Floats trained = random_floats(130'000, 1, random);
  peer.set(trained);
  const Peer::Update first = peer.encode(kPlain);
  EXPECT_EQ(feedback_of(peer), before);

  for (const float bad : {kNaN, kInfinity}) {
    for (const std::size_t at : {0, 129'999}) {
      Floats poisoned = trained;
      poisoned[at] = bad;
      peer.set(poisoned);
      EXPECT_EQ(peer.encode(kPlain).verdict, Verdict::non_finite);
      peer->settle_feedback(at == 0);
      ASSERT_EQ(feedback_of(peer), before);
    }
  }

  peer.set(trained);
  EXPECT_EQ(peer.encode(kPlain).chunks, first.chunks);
  peer->begin(kPlain, false);
  peer->settle_feedback(true);
  const Floats after = feedback_of(peer);
  EXPECT_NE(after, before);
  peer->settle_feedback(true);
  EXPECT_EQ(feedback_of(peer), after);
  EXPECT_TRUE(peer->verify());
  EXPECT_EQ(peer->fingerprint(), fingerprint);
}

TEST_P(Sparse, FeedbackFadesWhenAnUpdateIsRejectedAndGoesOnFromACopy) {
  Peer peer = peer_with_feedback();
  Floats expected = feedback_of(peer);
  peer.set(random_floats(130'000, 1e6F, random));
  peer.encode(kPlain);
  peer->settle_feedback(false);
  for (float& x : expected) x *= 0.95F;
  EXPECT_EQ(feedback_of(peer), expected);

  peer->restore();
  Peer copy = make_peer({{DType::float32, peer.get()}}, Compression::topk);
  copy->write_feedback(0, std::as_bytes(std::span{expected}));
  EXPECT_EQ(copy.encode(kPlain).chunks, peer.encode(kPlain).chunks);
}

TEST_P(Sparse, AStepThatWouldOverflowIsFoundExactly) {
  for (const auto& [end, verdict] :
       {std::pair{40'000.F, Verdict::ok}, {44'000.F, Verdict::overflow}}) {
    Peer peer = make_peer({{DType::float16, Floats(5000, 0)}}, Compression::topk);
    Floats values(5000, 1);
    values[4999] = end;
    peer.set(values);
    const std::vector updates{peer.encode(kSparseStep)};
    EXPECT_EQ(updates[0].verdict, verdict);
    peer.combine(0, updates, {1});
    EXPECT_EQ(peer->result_is_safe(), verdict == Verdict::ok);
  }
}

TEST_P(Sparse, MalformedBytesAreNoUpdateAndStillDecode) {
  Peer peer = make_peer({{DType::float32, Floats(4096, 0)}}, Compression::topk);
  peer.set(random_floats(4096, 1, random));
  const Chunk chunk{Compression::topk, 0, 32};
  const Bytes good = used(peer.encode(kPlain).chunks[0]);
  EXPECT_TRUE(sparse::is_update(chunk, good));
  EXPECT_TRUE(is_whole(chunk.codec, good, chunk.bytes()));
  for (const std::size_t size : {0, 3, 175})
    EXPECT_FALSE(is_whole(chunk.codec, std::span{good}.first(size), chunk.bytes()));

  // More layers, a level that is NaN, too many marks, and one place for many picks.
  for (const auto& [first, count] : {std::pair{0, 1}, {4, 4}, {12, 20}, {48, 128}}) {
    Bytes bad = good;
    std::fill_n(bad.begin() + first, count, std::byte{0xff});
    EXPECT_FALSE(sparse::is_update(chunk, bad)) << first;
    EXPECT_EQ(is_whole(chunk.codec, bad, chunk.bytes()), first > 0);
    if (first > 0) {
      EXPECT_EQ(std::isfinite(square_sum(chunk, bad.data())), first != 4);
    }
  }
}

ATOLL_ON_EVERY_BACKEND(Sparse);

}  // namespace
}  // namespace libatoll::kernels
