#include <algorithm>
#include <cmath>

#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

using Floats = std::vector<float>;
using Verdicts = ReplicaTest;

bool all_finite(const Floats& values) {
  return std::ranges::all_of(values, [](float x) { return std::isfinite(x); });
}

Floats with(Floats values, std::size_t i, float x) {
  values[i] = x;
  return values;
}

TEST_P(Verdicts, CaptureRefusesParametersThatAreNotFinite) {
  for (const DType dtype : kFloatTypes) {
    EXPECT_TRUE(make_peer({{dtype, Floats(300, 65504)}}, Compression::int8).captured);
    for (const float bad : {kNaN, kInfinity, -kInfinity}) {
      for (const std::size_t i : {3, 299}) {
        EXPECT_FALSE(make_peer({{dtype, with(Floats(300), i, bad)}}, Compression::int8).captured);
      }
    }
  }
}

TEST_P(Verdicts, AnUpdateWithNaNOrInfinityIsNamedAndChangesNothing) {
  for (const Compression codec : kCodecs) {
    for (const DType dtype : kFloatTypes) {
      const Floats start = random_floats(300, 1, random);
      Peer peer = make_peer({{dtype, start}}, codec);
      const Bytes before = peer.state();
      for (const float bad : {kNaN, -kNaN, kInfinity, -kInfinity}) {
        for (const std::size_t i : {0, 200, 299}) {
          peer.set(with(start, i, bad));
          const Peer::Update update = peer.encode(kNesterov);
          EXPECT_EQ(update.verdict, Verdict::non_finite);
          peer.combine(0, {update}, {1});
          EXPECT_FALSE(peer->result_is_safe());
        }
      }
      EXPECT_TRUE(same_bytes(peer.state(), before));
      peer->restore();
      EXPECT_EQ(peer.encode(kNesterov).verdict, Verdict::ok);
    }
  }
}

TEST_P(Verdicts, AFiniteUpdateThatWouldOverflowIsRejected) {
  for (const Compression codec : kCodecs) {
    for (const DType dtype : kFloatTypes) {
      // The step is 1.33 times the update with momentum, and the update itself without.
      const float large = dtype == DType::float16 ? 60'000 : 3e38F;
      Peer peer = make_peer({{DType::float32, {1}}, {dtype, Floats(200)}}, codec);
      peer.set(with(Floats(200), 150, large), 1);
      const Peer::Update update = peer.encode(kNesterov);
      EXPECT_EQ(update.verdict, Verdict::overflow);
      peer.combine(0, {update}, {1});
      EXPECT_FALSE(peer->result_is_safe());
      peer->begin(kNesterov, false);
      peer->receive(0, update.chunks[0].data());
      EXPECT_FALSE(peer->result_is_safe());
      peer.round_alone(kPlain);
    }
  }
}

TEST_P(Verdicts, TheLimitIsExact) {
  const std::pair<DType, float> kLimits[] = {{DType::float16, 65520},
                                             {DType::bfloat16, 0x1.ffp127F}};
  for (const auto& [dtype, limit] : kLimits) {
    // A large neighbor of a wider type shares the chunk, and must not count against it.
    Peer peer = make_peer({{dtype, {0}}, {DType::float32, {kLargest}}}, Compression::none);
    for (const float x : {limit, std::nextafter(limit, 0.0F)}) {
      peer->begin(kPlain, false);
      peer->receive(0, to_bytes(DType::float32, with(Floats(256), 0, x)).data());
      EXPECT_EQ(peer->result_is_safe(), x < limit);
    }
    peer->apply();
    EXPECT_TRUE(all_finite(peer.get()));
  }
}

TEST_P(Verdicts, MomentumAloneCanOverflow) {
  Peer peer = make_peer({{DType::float16, {0}}}, Compression::none);
  peer.set({40'000});
  peer.round_alone(kNesterov);
  EXPECT_EQ(peer.encode(kPlain).verdict, Verdict::ok);
  EXPECT_EQ(peer.encode(kNesterov).verdict, Verdict::overflow);

  Peer newcomer = make_peer({{DType::float16, {0}}}, Compression::none);
  newcomer->write_state(0, peer.state());
  newcomer->restore();
  EXPECT_EQ(newcomer.encode(kNesterov).verdict, Verdict::overflow);
}

TEST_P(Verdicts, TheMeanOfTheLargestUpdatesStaysFinite) {
  for (const Compression codec : kCodecs) {
    Peer peer = make_peer({{DType::float32, Floats(128)}}, codec);
    peer.set(Floats(128, kLargest));
    const Peer::Update update = peer.encode(kPlain);
    ASSERT_EQ(update.verdict, Verdict::ok);
    for (std::size_t peers = 2; peers < 13; ++peers) {
      peer->begin(kPlain, false);
      peer.combine(0, {peers, update}, Floats(peers, 1 / static_cast<float>(peers)));
      EXPECT_TRUE(peer->result_is_safe()) << peers << " peers with " << to_string(codec);
    }
    peer->apply();
    EXPECT_GT(peer.get()[0], 0.99F * kLargest);
  }
}

TEST_P(Verdicts, AResultWithAChunkMissingIsNotSafe) {
  Peer peer = make_peer({{DType::float32, Floats(40'000)}}, Compression::none);
  peer.round_alone(kPlain);
  const Peer::Update update = peer.encode(kPlain);
  peer->receive(1, update.chunks[1].data());
  EXPECT_FALSE(peer->result_is_safe());
  peer->receive(0, update.chunks[0].data());
  EXPECT_TRUE(peer->result_is_safe());
}

TEST_P(Verdicts, DamagedBytesAreSafeExactlyWhenApplyingThemStaysFinite) {
  for (const Compression codec : kCodecs) {
    int safe = 0;
    constexpr int kTrials = 120;
    for (int trial = 0; trial < kTrials; ++trial) {
      Peer peer = make_peer({{kFloatTypes[trial / 2 % 4], random_floats(256, 1, random)}}, codec);
      peer.set(random_floats(256, 1, random));
      Peer::Update update = peer.encode(kNesterov);
      Bytes& wire = update.chunks[0];
      const std::size_t damage = std::size_t{1} << (trial % 2 == 0 ? trial % 11 : trial % 5);
      for (std::size_t i = 0; i < damage; ++i) {
        wire[random() % wire.size()] = std::byte(i % 3 == 0 ? 0x7f : random());
      }
      if (trial % 3 == 0) {
        peer.combine(0, {update}, {1});
      } else {
        peer->receive(0, wire.data());
      }
      const bool verdict = peer->result_is_safe();
      peer->apply();
      const bool finite = all_finite(to_floats(DType::float32, peer.state()));
      // Rounding a NaN with any payload is not defined, so only finite state is looked at.
      ASSERT_EQ(verdict, finite && all_finite(peer.get())) << to_string(codec) << " " << trial;
      safe += verdict;
    }
    EXPECT_GT(safe, 10);
    EXPECT_LT(safe, kTrials - 10);
  }
}

ATOLL_ON_EVERY_BACKEND(Verdicts);

}  // namespace
}  // namespace libatoll::kernels
