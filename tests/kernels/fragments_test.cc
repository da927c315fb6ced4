#include "kernels/fragments.h"

#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

class Fragmented : public ReplicaTest {
 protected:
  std::vector<Parameter> model_of(std::size_t count) {
    std::vector<Parameter> model;
    for (const DType dtype : kFloatTypes) model.push_back({dtype, random_floats(count, 1, random)});
    return model;
  }
  Peer divided(const std::vector<Parameter>& model, Division division) {
    return {model, Compression::int8, GetParam(), pool, division};
  }
};

TEST_P(Fragmented, ARoundOfEachGivesTheBitsOfOneRoundOfAll) {
  for (const auto& [count, fragments] : {std::pair{70'001, 3}, {300, 5}, {1, 7}}) {
    const std::vector<Parameter> model = model_of(count);
    Peer whole = make_peer(model, Compression::int8);
    Peer parts = divided(model, {.fragments = static_cast<std::size_t>(fragments)});
    for (std::size_t i = 0; i < model.size(); ++i) {
      const std::vector<float> values = random_floats(count, 1, random);
      for (Peer* peer : {&whole, &parts}) peer->set(values, i);
    }
    whole.round_alone(kNesterov);
    parts.relocate();
    for (int i = 0; i < fragments; ++i) {
      EXPECT_TRUE(parts->moved());
      parts->select(i);
      parts.round_alone(kNesterov);
    }
    EXPECT_FALSE(parts->moved());
    EXPECT_EQ(parts->fingerprint(), whole->fingerprint());
    EXPECT_TRUE(same_bytes(parts.state(), whole.state()));
    for (std::size_t i = 0; i < model.size(); ++i)
      EXPECT_TRUE(same_bytes(parts.bytes(i), whole.bytes(i)));

    Peer newcomer = divided(model, {.fragments = 2});
    const Bytes state = whole.state();
    for (std::size_t at = 0; at < state.size(); at += 9'996)
      newcomer->write_state(
          at, std::span{state}.subspan(at).first(std::min<std::size_t>(9'996, state.size() - at)));
    EXPECT_EQ(newcomer->fingerprint(), whole->fingerprint());
  }
}

TEST_P(Fragmented, AFrozenUpdateIsSentAndItsResultBlendsWithLaterSteps) {
  const auto all = [](float value) { return std::vector<float>(256, value); };
  Peer peer = divided({{DType::float32, all(0)}, {DType::bfloat16, all(0)}},
                      {.fragments = 2, .freezes = true});
  const auto set = [&](float value) {
    for (const std::size_t i : {0, 1}) peer.set(all(value), i);
  };
  set(127);
  peer->select(1);
  peer->freeze();
  set(1);
  peer.round_alone(kPlain);
  EXPECT_EQ(peer.get(1), all(1));
  peer->swap_in();
  EXPECT_EQ(std::pair(peer.get(0), peer.get(1)), std::pair(all(0), all(127)));
  peer->swap_out();
  peer.relocate();
  peer->land(Landing::blend);
  EXPECT_EQ(std::pair(peer.get(0), peer.get(1)), std::pair(all(1), all(64)));
  peer->land(Landing::fragment);
  EXPECT_EQ(std::pair(peer.get(0), peer.get(1)), std::pair(all(1), all(127)));
}

TEST_P(Fragmented, WithTopkOnlyLaterStepsAreAddedToTheResult) {
  for (const DType dtype : kFloatTypes) {
    Peer peer({{dtype, std::vector<float>(4096, 0)}}, Compression::topk, GetParam(), pool,
              {.freezes = true});
    peer.set(std::vector<float>(4096, 8), 0);
    peer->freeze();
    peer.set(std::vector<float>(4096, 11), 0);
    peer.round_alone(kPlain);
    peer->land(Landing::blend);
    const std::vector<float> landed = peer.get(0);
    EXPECT_EQ(std::ranges::count(landed, 11), 128);
    EXPECT_EQ(std::ranges::count(landed, 3), 4096 - 128);
  }
}

ATOLL_ON_EVERY_BACKEND(Fragmented);

}  // namespace
}  // namespace libatoll::kernels
