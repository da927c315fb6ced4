#include <cfenv>
#include <numeric>

#include "kernels/reference.h"
#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

using Floats = std::vector<float>;

class Round : public ReplicaTest {
 protected:
  // Runs a round in which each peer owns every n-th chunk, and compares all that it makes.
  static void expect_reference_round(std::vector<Peer>& peers, Reference& reference,
                                     const OuterStep& step, const Floats& weights,
                                     std::size_t parameters) {
    std::vector<Peer::Update> updates;
    Floats mean;
    for (std::size_t k = 0; k < peers.size(); ++k) {
      Floats update = reference.update(peers[k]);
      const std::vector<Bytes> expected = reference.encode(update);
      updates.push_back(peers[k].encode(step));
      ASSERT_EQ(updates[k].verdict, Verdict::ok);
      ASSERT_EQ(updates[k].chunks.size(), expected.size());
      for (std::size_t chunk = 0; chunk < expected.size(); ++chunk) {
        ASSERT_LE(expected[chunk].size(), kMaxChunkBytes);
        ASSERT_TRUE(same_bytes(updates[k].chunks[chunk], expected[chunk])) << "chunk " << chunk;
      }
      mean.resize(update.size(), -0.0F);
      for (std::size_t i = 0; i < mean.size(); ++i) mean[i] += weights[k] * update[i];
    }

    const std::vector<Bytes> results = reference.encode(mean);
    for (std::size_t chunk = 0; chunk < results.size(); ++chunk) {
      Peer& owner = peers[chunk % peers.size()];
      owner.combine(chunk, updates, weights);
      ASSERT_TRUE(same_bytes(owner.result(chunk), results[chunk])) << "chunk " << chunk;
      const Tensor wire({}, results[chunk], chunk % 3);
      for (Peer& peer : peers) {
        if (&peer != &owner) peer->receive(chunk, wire.data());
      }
    }

    reference.apply(step, mean);
    const Bytes state = reference.state();
    for (Peer& peer : peers) {
      ASSERT_TRUE(peer->result_is_safe());
      peer->apply();
      ASSERT_TRUE(same_bytes(peer.state(), state));
      ASSERT_EQ(peer->fingerprint(), reference.fingerprint());
      for (std::size_t i = 0; i < parameters; ++i) {
        ASSERT_TRUE(same_bytes(peer.bytes(i), reference.parameter(i))) << "parameter " << i;
      }
    }
  }

  void expect_reference_run(const std::vector<Parameter>& model, Compression codec,
                            const Floats& weights, const std::vector<OuterStep>& steps) {
    SCOPED_TRACE(to_string(codec));
    Reference reference(model, codec);
    std::vector<Peer> peers;
    while (peers.size() < weights.size()) peers.push_back(make_peer(model, codec));
    for (const OuterStep& step : steps) {
      for (Peer& peer : peers) {
        for (std::size_t i = 0; i < model.size(); ++i) {
          Floats values = peer.get(i);
          const Floats noise = random_floats(values.size(), 0.1F, random);
          for (std::size_t k = 0; k < values.size(); ++k) values[k] += values[k] * noise[k];
          peer.set(values, i);
        }
      }
      ASSERT_NO_FATAL_FAILURE(
          expect_reference_round(peers, reference, step, weights, model.size()));
    }
  }
};

TEST_P(Round, MatchesTheReferenceForEveryDtypeSizeAndAlignment) {
  std::vector<Parameter> model;
  for (const DType dtype : kFloatTypes) {
    for (const std::size_t count : {0, 1, 7, 127, 128, 129, 1000}) {
      for (const std::size_t skew : {0, 1, 8, 16}) {
        model.push_back({dtype, random_floats(count, 1, random), skew});
      }
    }
    model.push_back({dtype, random_floats(35'001, 100, random)});
  }
  for (const Compression codec : kCodecs) {
    expect_reference_run(model, codec, {0.2F, 0.5F, 0.3F}, {kNesterov, kPlain, kNesterov});
  }
}

TEST_P(Round, MatchesTheReferenceAtEveryMagnitude) {
  std::vector<Parameter> model{{DType::float32, Floats(300, 0)}};
  for (int exponent = -149; exponent < 126; exponent += 2) {
    const Floats values = random_floats(130, std::ldexp(1.0F, exponent), random);
    model.push_back({exponent % 3 == 0 ? DType::bfloat16 : DType::float32, values});
    if (exponent > -30 && exponent < 15) model.push_back({DType::float16, values});
  }
  for (const Compression codec : kCodecs) {
    expect_reference_run(model, codec, {0.5F, 0.5F}, {kNesterov, kNesterov});
  }
}

TEST_P(Round, AnAttemptThatStaysOnTheDeviceHasTheSameBits) {
  // The last parameter's weighted sum passes the largest float, and must saturate.
  const std::vector<Parameter> model{{DType::float32, Floats(300'001, 0)},
                                     {DType::float32, Floats(9, 0)}};
  const Floats weights{0.6F, 0.4000001F};
  for (const Compression codec : kCodecs) {
    Peer staged = make_peer(model, codec);
    Peer direct = make_peer(model, codec);
    DeviceAttempt* attempt = direct->on_device();
    ASSERT_EQ(attempt == nullptr, place.on_host());
    if (attempt == nullptr) return;

    std::vector<Peer::Update> updates;
    for (int k = 0; k < 2; ++k) {
      const Floats values = random_floats(300'001, 1, random);
      for (Peer* peer : {&staged, &direct}) {
        peer->set(values);
        peer->set(Floats(9, kLargest), 1);
      }
      updates.push_back(staged.encode(kPlain));
    }
    for (std::size_t chunk = 0; chunk < staged->chunks(); ++chunk)
      staged.combine(chunk, updates, weights);

    Bytes first;
    for (const Bytes& chunk : updates[0].chunks)
      first.insert(first.end(), chunk.begin(), chunk.end());
    const Tensor other(place, first);
    ASSERT_EQ(attempt->begin_on_device(kPlain, true), Verdict::ok);
    const auto* own = static_cast<const std::byte*>(attempt->wire().data);
    const std::size_t cut = direct->chunk_bytes(0);
    attempt->combine_on_device(cut, first.size() - cut,
                               std::vector<const std::byte*>{other.data() + cut, own + cut},
                               weights);
    attempt->combine_on_device(0, cut, std::vector<const std::byte*>{other.data(), own}, weights);
    EXPECT_FALSE(direct->result_is_safe());
    attempt->take_result();

    for (Peer* peer : {&staged, &direct}) {
      ASSERT_TRUE((*peer)->result_is_safe());
      (*peer)->apply();
    }
    EXPECT_TRUE(same_bytes(direct.state(), staged.state()));
    EXPECT_EQ(direct->fingerprint(), staged->fingerprint());

    direct.set(Floats(9, -kLargest), 1);
    EXPECT_EQ(attempt->begin_on_device(kPlain, true), Verdict::non_finite);
    direct.set(Floats(9, 0), 1);
    EXPECT_EQ(attempt->begin_on_device({.plain = false, .lr = 5}, true), Verdict::overflow);
  }
}

TEST_P(Round, TakesTenThousandTinyParameters) {
  std::vector<Parameter> model;
  model.reserve(10'000);
  for (std::size_t i = 0; i < 10'000; ++i) {
    model.push_back({kFloatTypes[i % 4], random_floats(i % 5, 1, random)});
  }
  expect_reference_run(model, Compression::int8, {1}, {kNesterov});
}

TEST_P(Round, TakesAModelWithNothingInIt) {
  for (const std::size_t empty_parameters : {0, 2}) {
    Peer peer = make_peer({empty_parameters, {DType::float32, {}}}, Compression::int8);
    EXPECT_TRUE(peer.captured);
    EXPECT_EQ(peer->chunks(), 0);
    EXPECT_EQ(peer->state_bytes(), 0);
    peer.round_alone(kNesterov);
    EXPECT_FALSE(peer->moved());
  }
}

TEST_P(Round, GivesThePublishedValuesOfDiLoCo) {
  const Floats centers{1, 2, 6};
  Peer peer = make_peer({{DType::float32, {0}}}, Compression::none);
  for (const float expected : {1.633945F, 3.074541F, 3.978049F}) {
    const float start = peer.get()[0];
    std::vector<Peer::Update> updates;
    for (const float center : centers) {
      float x = start;
      for (int step = 0; step < 5; ++step) x -= 0.1F * (x - center);
      peer.set({x});
      updates.push_back(peer.encode(kNesterov));
    }
    peer.combine(0, updates, Floats(3, 1.0F / 3));
    ASSERT_TRUE(peer->result_is_safe());
    peer->apply();
    EXPECT_NEAR(peer.get()[0], expected, 2e-6);
  }
}

TEST_P(Round, KeepsEachCodecsPrecisionFromSubnormalToHuge) {
  constexpr float kErrors[] = {0, 0x1p-11F, 0x1p-8F, 1.001F / 254, 1.001F / 14};
  for (const Compression codec : kCodecs) {
    for (const float scale : {1e-43F, 1e-39F, 1e-30F, 1e-9F, 1.0F, 1e30F, kLargest}) {
      Floats values = random_floats(128, scale, random);
      values[5] = scale;
      Peer peer = make_peer({{DType::float32, Floats(128, 0)}}, codec);
      peer.set(values);
      peer.round_alone(kPlain);
      // A subnormal scale may differ by one unit between the update and the result.
      const float units = codec == Compression::int4 ? 8 : 1;
      const float floor = codec == Compression::bf16 ? 0x1p-134F : units * kSmallest;
      const float saturation = scale == kLargest && codec != Compression::none ? 0x1p120F : 0;
      const float error = std::max({scale * kErrors[static_cast<int>(codec)] + floor, saturation});
      const Floats got = peer.get();
      for (std::size_t i = 0; i < got.size(); ++i) {
        ASSERT_NEAR(got[i], values[i], error) << to_string(codec) << " at " << scale;
      }
    }
  }
}

TEST_P(Round, AnOutlierDoesNotFlattenOtherBlocksOrParameters) {
  Peer peer =
      make_peer({{DType::float32, Floats(130, 0)}, {DType::float32, {0}}}, Compression::int8);
  Floats values(130, 1e-6F);
  values[129] = 1e6F;
  peer.set(values);
  peer.set({1e-6F}, 1);
  peer.round_alone(kPlain);
  EXPECT_FLOAT_EQ(peer.get()[127], 1e-6F);
  EXPECT_FLOAT_EQ(peer.get(1)[0], 1e-6F);
}

TEST_P(Round, UpdatesTooSmallForAShortParameterAddUp) {
  for (const DType dtype : {DType::bfloat16, DType::float16}) {
    Peer peer = make_peer({{dtype, Floats(200, 1)}}, Compression::int8);
    peer.set(Floats(200, 2));
    const Peer::Update plus_one = peer.encode(kPlain);
    peer->restore();
    for (int round = 0; round < 128; ++round) {
      const Peer::Update untouched = peer.encode(kPlain);
      ASSERT_TRUE(same_bytes(untouched.chunks[0], Bytes(peer->chunk_bytes(0))));
      peer.combine(0, {plus_one, untouched}, {0x1p-13F, 1 - 0x1p-13F});
      peer->apply();
    }
    EXPECT_EQ(peer.get(), Floats(200, 1 + 0x1p-6F));
  }
}

TEST_P(Round, TakesChunksInAnyOrderAfterAnAttemptThatWasAbandoned) {
  constexpr std::size_t kCount = 1'200'003;
  const std::vector<Parameter> model{{DType::float32, random_floats(kCount, 1, random)}};
  Reference reference(model, Compression::none);
  Peer peer = make_peer(model, Compression::none);
  peer.set(random_floats(kCount, 1, random));
  const Peer::Update abandoned = peer.encode(kNesterov);
  for (std::size_t chunk = 0; chunk < 20; ++chunk) {
    peer->receive(chunk, abandoned.chunks[chunk].data());
  }

  peer.set(random_floats(kCount, 1, random));
  Floats update = reference.update(peer);
  const std::vector<Bytes> updates = reference.encode(update);
  Floats mean = random_floats(update.size(), 1, random);
  const std::vector<Bytes> results = reference.encode(mean);
  // Two encodings and two results of each chunk, of which the first result is a wrong one.
  std::vector<std::size_t> calls(4 * results.size());
  std::iota(calls.begin(), calls.end(), 0);
  std::ranges::shuffle(calls, random);
  std::vector<int> received(results.size());
  peer->begin(kNesterov, true);
  for (const std::size_t call : calls) {
    const std::size_t chunk = call / 4;
    if (call % 2 == 0) {
      peer->receive(chunk, (received[chunk]++ == 0 ? abandoned.chunks : results)[chunk].data());
    } else {
      Bytes wire(peer->chunk_bytes(chunk));
      ASSERT_EQ(peer->encode(chunk, wire.data()), Verdict::ok);
      ASSERT_TRUE(same_bytes(wire, updates[chunk])) << "chunk " << chunk;
    }
  }
  ASSERT_TRUE(peer->result_is_safe());
  peer->apply();
  reference.apply(kNesterov, mean);

  // This is cudaStreamPerThread. What follows on it must come after the step.
  peer.move_to_stream(reinterpret_cast<void*>(2));
  EXPECT_TRUE(same_bytes(peer.bytes(0), reference.parameter(0)));
  EXPECT_TRUE(same_bytes(peer.state(), reference.state()));
  EXPECT_EQ(peer->fingerprint(), reference.fingerprint());
}

TEST_P(Round, IgnoresTheCallersRoundingMode) {
  const std::vector<Parameter> model{{DType::float32, random_floats(1000, 1, random)}};
  const Floats trained = random_floats(1000, 1, random);
  const auto run = [&](int mode) {
    Peer peer = make_peer(model, Compression::int8);
    peer.set(trained);
    std::fesetround(mode);
    peer.round_alone(kNesterov);
    const volatile float tiny = 0x1p-30F;
    const volatile float sum = 1 + tiny;
    std::fesetround(FE_TONEAREST);
    EXPECT_EQ(sum > 1, mode == FE_UPWARD) << "the caller's mode must come back";
    return peer.state();
  };
  EXPECT_TRUE(same_bytes(run(FE_UPWARD), run(FE_TONEAREST)));
}

ATOLL_ON_EVERY_BACKEND(Round);

}  // namespace
}  // namespace libatoll::kernels
