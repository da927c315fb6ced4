#include <set>

#include "kernels/fingerprint.h"
#include "kernels/support.h"

namespace libatoll::kernels {
namespace {

class State : public ReplicaTest {
 protected:
  std::vector<Parameter> mixed_model(std::size_t count) {
    std::vector<Parameter> model;
    for (const DType dtype : kFloatTypes) model.push_back({dtype, random_floats(count, 1, random)});
    return model;
  }

  void train(Peer& peer, std::size_t count) {
    for (std::size_t i = 0; i < 4; ++i) peer.set(random_floats(count, 1, random), i);
  }

  static Bytes parameters_of(const Peer& peer) {
    Bytes all;
    for (std::size_t i = 0; i < 4; ++i) std::ranges::copy(peer.bytes(i), std::back_inserter(all));
    return all;
  }
};

TEST_P(State, TravelsInPiecesToAPeerWithAnotherCodec) {
  Peer donor = make_peer(mixed_model(40'001), Compression::int8);
  Peer newcomer = make_peer(mixed_model(40'001), Compression::none);
  train(donor, 40'001);
  donor.round_alone(kNesterov);
  EXPECT_NE(newcomer->fingerprint(), donor->fingerprint());
  for (std::size_t end = donor->state_bytes(); end > 0;) {
    Bytes piece(std::min<std::size_t>(end, 99'991));
    end -= piece.size();
    donor->read_state(end, piece);
    newcomer->write_state(end, piece);
  }
  newcomer->restore();
  EXPECT_EQ(newcomer->fingerprint(), donor->fingerprint());
  EXPECT_TRUE(same_bytes(newcomer.state(), donor.state()));
  EXPECT_TRUE(same_bytes(parameters_of(newcomer), parameters_of(donor)));

  Bytes two(2);
  EXPECT_THROW(donor->read_state(donor->state_bytes() - 1, two), std::invalid_argument);
  EXPECT_THROW(donor->write_state(~std::size_t{0}, two), std::invalid_argument);
}

TEST_P(State, APlainStepAfterATransferFingerprintsTheNewMomentum) {
  const std::vector<Parameter> model = mixed_model(100);
  Peer donor = make_peer(model, Compression::none);
  Peer newcomer = make_peer(model, Compression::none);
  train(donor, 100);
  donor.round_alone(kNesterov);
  const Peer::Update update = donor.encode(kPlain);
  newcomer->write_state(0, donor.state());
  for (Peer* peer : {&donor, &newcomer}) {
    (*peer)->begin(kPlain, false);
    (*peer)->receive(0, update.chunks[0].data());
    (*peer)->apply();
  }
  EXPECT_EQ(newcomer->fingerprint(), donor->fingerprint());
}

TEST_P(State, CaptureForgetsTheMomentum) {
  Peer peer = make_peer({{DType::float32, {1, 2}}}, Compression::none);
  peer.set({3, 4});
  peer.round_alone(kNesterov);
  peer.set({5, 6});
  ASSERT_TRUE(peer->capture());
  const Peer fresh = make_peer({{DType::float32, {5, 6}}}, Compression::none);
  EXPECT_TRUE(same_bytes(peer.state(), fresh.state()));
  EXPECT_EQ(peer->fingerprint(), fresh->fingerprint());
}

TEST_P(State, EveryFlippedBitAndSwapChangesTheFingerprint) {
  Peer peer = make_peer({{DType::float32, random_floats(256, 1, random)}}, Compression::int8);
  peer.set(random_floats(256, 1, random));
  peer.round_alone(kNesterov);
  const Bytes state = peer.state();
  std::set<std::uint64_t> seen{peer->fingerprint()};
  const auto is_new = [&](const Bytes& changed) {
    peer->write_state(0, changed);
    return seen.insert(peer->fingerprint()).second;
  };
  EXPECT_FALSE(is_new(state));
  for (std::size_t bit = 0; bit < state.size() * 8; bit += 13) {
    Bytes changed = state;
    changed[bit / 8] ^= std::byte(1 << bit % 8);
    ASSERT_TRUE(is_new(changed)) << "bit " << bit;
  }
  // Neighbors, lanes, vectors, whole blocks, and the shared model with the momentum.
  for (const std::ptrdiff_t values : {1, 2, 8, 16, 128, 256}) {
    Bytes changed = state;
    std::swap_ranges(changed.begin(), changed.begin() + 4 * values, changed.begin() + 4 * values);
    EXPECT_TRUE(is_new(changed)) << values << " values";
  }
}

TEST(Fingerprint, HasDistinctKeys) {
  std::set<std::uint32_t> keys{0};
  for (std::size_t i = 0; i < kBlock; ++i) EXPECT_TRUE(keys.insert(key_at(i)).second);
}

TEST_P(State, MovedSeesAnyOneValue) {
  Peer peer = make_peer(mixed_model(300), Compression::int8);
  train(peer, 300);
  peer.round_alone(kNesterov);
  for (std::size_t parameter = 0; parameter < 4; ++parameter) {
    for (const std::size_t i : {0, 129, 299}) {
      EXPECT_FALSE(peer->moved());
      std::vector<float> values = peer.get(parameter);
      values[i] = i == 0 ? kNaN : values[i] + 1;
      peer.set(values, parameter);
      EXPECT_TRUE(peer->moved());
      peer->restore();
    }
  }
}

TEST_P(State, SwapOutUndoesWhateverWasWrittenEvenInTheMiddleOfARound) {
  Peer peer = make_peer(mixed_model(3001), Compression::int8);
  for (const bool result_pending : {false, true}) {
    const Bytes shared = parameters_of(peer);
    train(peer, 3001);
    const Bytes local = parameters_of(peer);
    if (result_pending) peer.combine(0, {peer.encode(kNesterov)}, {1});
    const Bytes state = peer.state();
    const Bytes result = result_pending ? peer.result(0) : Bytes();

    peer->swap_in();
    EXPECT_TRUE(same_bytes(parameters_of(peer), shared));
    train(peer, 3001);
    peer.relocate();
    peer->swap_out();
    EXPECT_TRUE(same_bytes(parameters_of(peer), local));
    EXPECT_TRUE(same_bytes(peer.state(), state));
    EXPECT_TRUE(same_bytes(result_pending ? peer.result(0) : Bytes(), result));
    peer.round_alone(kNesterov);
  }
}

TEST_P(State, RefusesParametersThatItCannotHold) {
  const Tensor memory(place, Bytes(64));
  const auto view = [&](DType dtype, std::int64_t count) {
    return std::vector{TensorView(memory.data(), dtype, {count}, place)};
  };
  EXPECT_THROW(make_replica(view(DType::int32, 4), Compression::none, pool), std::invalid_argument);
  const auto replica = make_replica(view(DType::float32, 4), Compression::none, pool);
  EXPECT_THROW(replica->bind(view(DType::float32, 5)), std::invalid_argument);
  EXPECT_THROW(replica->bind(view(DType::float16, 4)), std::invalid_argument);
  EXPECT_THROW(replica->bind({}), std::invalid_argument);

  std::vector<TensorView> scattered(2, view(DType::float32, 4)[0]);
  scattered[1].place.gpu += 1;
  EXPECT_THROW(make_replica(scattered, Compression::none, pool), std::invalid_argument);
}

ATOLL_ON_EVERY_BACKEND(State);

}  // namespace
}  // namespace libatoll::kernels
