#include <gtest/gtest.h>

#include <algorithm>

#include "atoll/data_parallel.h"
#include "atoll/diloco.h"
#include "base/log.h"
#include "engines/stream/local_port.h"
#include "group/session.h"
#include "kernels/device.h"
#include "simulation/cluster.h"
#include "simulation/disk.h"
#include "training/saver.h"
#include "training/shared_model.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;
using checkpoints::Folder;
using checkpoints::Key;
using coordinator::Standing;
using Floats = std::vector<float>;
using Rounds = std::vector<std::int64_t>;

Standing at_round(std::int64_t round, std::int64_t generation = 0, std::string run = "a") {
  return {std::move(run), generation, round, 10 * round, 10 * round};
}

std::string file_of(const Standing& at, const std::string& part = {}) {
  return "saves/" + Folder::name_of(Key::of(at), part);
}

// A peer with no run, whose rounds are its own. Its tracked `place` is the number of its round.
class Keeper {
 public:
  Keeper(Group& group, float start = 1, int keep = 2, std::size_t size = 300)
      : weights(size, start),
        bias(3, start),
        base(200, start),
        turn_(group.session()),
        model({.tensors = {{"weights", std::span{weights}},
                           {"base", std::span{base}, Role::frozen},
                           {"empty", {nullptr, DType::float32, {0, 2}}},
                           {"count", std::span{&count, 1}, Role::buffer},
                           {"bias", std::span{bias}}}},
              {.compression = Compression::none}, group.session()),
        saver(group.session(), {.folder = "saves",
                                .every = 5s,
                                .keep = keep,
                                .tracked = {{"place", Tracked::of({std::span{&place, 1}})}}}) {}

  std::uint64_t advance(const Standing& to, bool last = false) {
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] -= static_cast<float>(i);
    bias[1] += 1;
    place = count = to.round;
    kernels::Replica& replica = model.replica();
    replica.begin({.plain = false, .lr = 0.7F, .momentum = 0.9F}, true);
    std::vector<std::byte> wire(kernels::kMaxChunkBytes);
    for (std::size_t chunk = 0; chunk < replica.chunks(); ++chunk) {
      replica.encode(chunk, wire.data());
      replica.combine(chunk, std::array<const std::byte*, 1>{wire.data()}, std::array{1.0F});
    }
    replica.apply();
    model.buffers().capture();
    saver.save(to, model, last);
    return model.fingerprint();
  }

  std::int64_t resume() {
    const std::optional<Standing> at = saver.load(model);
    if (!at) return 0;
    saver.restore_own(*at);
    model.commit(false);
    return at->round;
  }

  Floats weights;
  std::vector<double> bias;
  Floats base;
  std::int64_t count = 0;
  std::int64_t place = 0;

 private:
  Session::Turn turn_;

 public:
  training::SharedModel model;
  training::Saver saver;
};

class Checkpoints : public testing::Test {
 protected:
  void alone(const std::function<void(Group&, Host&)>& program) {
    log::configure(log::Level::off);
    World world(0);
    const std::shared_ptr<Host> host = world.add_host("alone");
    host->run({}, [&] {
      Group group(Session::open(host, {.threads = 1, .background = false, .files = disk}));
      EXPECT_NO_THROW(program(group, *host));
    });
    ASSERT_TRUE(world.run(1h));
  }

  Rounds rounds(const std::string& part = {}) const {
    Rounds found;
    for (const Key& key : Folder(disk, "saves").list(part)) found.push_back(key.round);
    return found;
  }

  std::vector<std::string> names_with(const std::string& text) const {
    std::vector<std::string> names = *disk->list("saves");
    std::erase_if(names, [&](const std::string& n) { return n.find(text) == std::string::npos; });
    return names;
  }

  std::shared_ptr<Disk> disk = std::make_shared<Disk>();
};

TEST_F(Checkpoints, APeerWithOtherWeightsGetsEveryBitBack) {
  alone([&](Group& group, Host&) {
    Keeper first(group);
    EXPECT_EQ(first.resume(), 0);
    for (const int round : {1, 2, 3}) first.advance(at_round(round));
    EXPECT_EQ(rounds(), (Rounds{3, 2}));
    EXPECT_EQ(rounds(".slot-0.place"), (Rounds{3, 2}));

    Keeper second(group, 7);
    EXPECT_EQ(second.resume(), 3);
    EXPECT_EQ(second.model.fingerprint(), first.model.fingerprint());
    EXPECT_EQ(std::tie(second.weights, second.bias, second.base, second.count, second.place),
              std::tie(first.weights, first.bias, first.base, first.count, first.place));
  });
}

TEST_F(Checkpoints, APowerLossAtAnyPointLeavesTheNewestThatWasCompleted) {
  for_each_seed(10, [&](std::uint64_t seed) {
    alone([&](Group& group, Host&) {
      for (std::int64_t changes = 0;; ++changes) {
        *disk = Disk(seed * 1000 + changes);
        const int keep = 1 + static_cast<int>(seed % 2);
        std::map<std::int64_t, std::uint64_t> states;
        std::int64_t completed = 0;
        {
          Keeper before(group, 1, keep);
          disk->lose_power_after(changes);
          for (int round = 1; round <= 3 && disk->powered(); ++round) {
            states[round] = before.advance(at_round(round));
            if (disk->powered()) completed = round;
          }
        }
        if (disk->powered()) {
          EXPECT_GT(changes, 30);
          return;
        }
        disk->reboot();

        Keeper after(group, 7, keep);
        const std::int64_t round = after.resume();
        ASSERT_GE(round, completed) << "after " << changes << " changes";
        ASSERT_EQ(after.place, round);
        ASSERT_TRUE(round == 0 || after.model.fingerprint() == states.at(round));
        ASSERT_TRUE(names_with(".part").empty());
      }
    });
  });
}

TEST_F(Checkpoints, AFullDiskCostsOnlyTheCheckpointThatDoesNotFit) {
  alone([&](Group& group, Host&) {
    Keeper keeper(group);
    const std::uint64_t state = keeper.advance(at_round(1));
    const std::size_t used = disk->bytes_used();
    for (const std::size_t room : {0, 100, 1000, 3000}) {
      disk->capacity = used + room;
      keeper.advance(at_round(2));
      EXPECT_THROW(keeper.advance(at_round(3), true), Error);
      EXPECT_EQ(disk->bytes_used(), used);
      Keeper other(group);
      EXPECT_EQ(other.resume(), 1);
      EXPECT_EQ(other.model.fingerprint(), state);
    }
    disk->capacity = SIZE_MAX;
    keeper.saver.save(at_round(3), keeper.model, true);
    EXPECT_EQ(rounds(), (Rounds{3, 1}));
  });
}

TEST_F(Checkpoints, AnyChangedOrMissingByteIsNoticed) {
  alone([&](Group& group, Host&) {
    Keeper keeper(group, 1, 2, 5);
    const std::uint64_t state = keeper.advance(at_round(1));
    keeper.advance(at_round(2));
    Disk::Bytes& bytes = disk->content(file_of(at_round(2)));
    const Disk::Bytes whole = bytes;
    for (std::size_t i = 0; i < whole.size(); ++i) {
      bytes[i] ^= std::byte{1} << i % 8;
      ASSERT_THROW(checkpoints::Reader(*disk, file_of(at_round(2))).verify(), checkpoints::Damaged);
      bytes.resize(i);
      ASSERT_THROW(checkpoints::Reader(*disk, file_of(at_round(2))), checkpoints::Damaged);
      bytes = whole;
    }

    bytes.back() ^= std::byte{1};
    Keeper second(group, 7, 2, 5);
    EXPECT_EQ(second.resume(), 1);
    EXPECT_EQ(second.model.fingerprint(), state);
    EXPECT_EQ(second.place, 1);

    disk->content(file_of(at_round(1))).back() ^= std::byte{1};
    Keeper third(group, 7, 2, 5);
    const std::uint64_t own = third.model.fingerprint();
    EXPECT_THROW(third.resume(), Error);
    EXPECT_EQ(third.model.fingerprint(), own);
    EXPECT_EQ(third.base[0], 7);

    // The same state again has the same header, and must replace the file all the same.
    second.advance(at_round(2));
    EXPECT_EQ(disk->content(file_of(at_round(2))), whole);
  });
}

TEST_F(Checkpoints, ADamagedOneDoesNotCountAmongThoseThatAreKept) {
  alone([&](Group& group, Host&) {
    Keeper first(group);
    for (const int round : {1, 2}) first.advance(at_round(round));
    disk->content(file_of(at_round(2))).pop_back();
    Keeper second(group);
    second.resume();
    second.advance(at_round(3, 1));
    EXPECT_EQ(rounds(), (Rounds{3, 2, 1}));
    second.advance(at_round(4, 1));
    EXPECT_EQ(rounds(), (Rounds{4, 3}));
  });
}

TEST_F(Checkpoints, AStateThatLostABitInMemoryIsNotLoaded) {
  alone([&](Group& group, Host&) {
    Keeper keeper(group);
    keeper.advance(at_round(1));
    keeper.advance(at_round(2));
    checkpoints::Reader good(*disk, file_of(at_round(2)));
    checkpoints::Snapshot flipped;
    flipped.manifest = good.manifest();
    for (const std::string name :
         {"model/weights", "momentum/weights", "model/empty", "model/count", "momentum/empty",
          "model/bias", "momentum/bias"}) {
      flipped.add(name, good.describe(name).dtype, good.describe(name).shape, [&, name](auto to) {
        std::ranges::copy(good.read(name), to.begin());
        if (name == "momentum/weights") to[40] ^= std::byte{1};
      });
    }
    flipped.take(nullptr);
    Folder(disk, "saves").publish(Folder::name_of(Key::of(at_round(2))), flipped);
    EXPECT_EQ(Keeper(group).resume(), 1);
  });
}

TEST_F(Checkpoints, ThoseAheadOfTheRunOrOfAnotherAreLeftAlone) {
  alone([&](Group& group, Host&) {
    Keeper(group).advance(at_round(9));
    Keeper(group).advance(at_round(1, 0, "b"));
    const Disk::Bytes ahead = disk->content(file_of(at_round(9)));
    Keeper keeper(group, 2, 1);
    keeper.saver.restore_own(at_round(3, 1));
    EXPECT_EQ(keeper.place, 0);
    for (const int round : {4, 5, 6}) keeper.advance(at_round(round, 1));
    EXPECT_EQ(rounds(), (Rounds{9, 6, 1}));
    EXPECT_EQ(rounds(".slot-0.place"), (Rounds{9, 6, 1}));
    EXPECT_EQ(disk->content(file_of(at_round(9))), ahead);
    EXPECT_EQ(names_with("frozen").size(), 3);
  });
}

TEST_F(Checkpoints, FrozenTensorsAreWrittenOnceAndAgainOnlyIfLost) {
  alone([&](Group& group, Host&) {
    Keeper first(group);
    first.advance(at_round(1));
    const std::string frozen = "saves/" + names_with("frozen").at(0);
    disk->content(frozen).back() ^= std::byte{1};
    first.advance(at_round(2));
    EXPECT_THROW(Keeper(group, 7).resume(), Error);

    Keeper same(group);
    EXPECT_EQ(same.resume(), 2);
    same.advance(at_round(3));
    EXPECT_EQ(Keeper(group, 7).resume(), 3);
  });
}

TEST_F(Checkpoints, AnotherModelIsRefusedByName) {
  alone([&](Group& group, Host&) {
    Keeper(group).advance(at_round(1));
    try {
      Keeper(group, 1, 2, 301).resume();
      ADD_FAILURE() << "it loaded";
    } catch (const Mismatch& error) {
      EXPECT_NE(std::string(error.what()).find("weights as trained float32 of shape (301,)"),
                std::string::npos);
    }
  });
}

TEST_F(Checkpoints, OneIsDueByTheClockAndNeverWrittenTwice) {
  alone([&](Group& group, Host& host) {
    Keeper keeper(group);
    host.sleep(4s);
    EXPECT_FALSE(keeper.saver.due());
    host.sleep(1s);
    EXPECT_TRUE(keeper.saver.due());
    keeper.advance(at_round(1));
    EXPECT_FALSE(keeper.saver.due());
    const std::size_t written = disk->bytes_written();
    keeper.saver.save(at_round(1), keeper.model, true);
    EXPECT_EQ(disk->bytes_written(), written);
  });
}

TEST_F(Checkpoints, OnlyTheDraftsOfDeadWritersAreRemoved) {
  disk->make_folder("saves");
  const std::string file = file_of(at_round(1));
  const auto alive = disk->create(file + ".by-0-aa.part");
  for (const char* writer : {".by-0-bb.part", ".by-1-cc.part"}) disk->create(file + writer);
  disk->create("saves/notes.by-0-dd.part");
  Folder folder(disk, "saves", 0, "ee");
  folder.prepare();
  EXPECT_EQ(names_with(".part").size(), 3);
  EXPECT_TRUE(names_with("-bb.").empty());
  disk->now += 1h;
  folder.sweep();
  EXPECT_EQ(names_with(".part").size(), 2);
  EXPECT_TRUE(names_with("-cc.").empty());
}

// Every peer adds 1 at each step, and tracks how many steps the run has taken.
TEST(SimulatedResume, TheNewestStateOnAnyDiskGoesOnAfterAllLosePower) {
  constexpr std::int64_t kSteps = 12;
  for_each_seed(60, [&](std::uint64_t seed) {
    const bool diloco = seed % 2 == 0;
    const bool shared = seed / 2 % 2 == 0;
    std::vector<std::shared_ptr<Disk>> disks(4);
    for (int slot = 0; slot < 4; ++slot) {
      disks[slot] = shared && slot > 0 ? disks[0] : std::make_shared<Disk>(seed + slot);
    }
    std::int64_t first_step = 0;
    int finishers = 0;
    const auto train = [&](Group& group, Host& host) {
      Floats values(200, first_step > 0 ? -5.0F : 0.0F);
      Floats gradient(200);
      std::int64_t place = -1;
      const CheckpointOptions saving{.folder = "saves", .every = 0s};
      std::optional<DiLoCo> sparse;
      std::optional<DataParallel> dense;
      if (diloco) {
        sparse.emplace(group, std::span{values},
                       DiLoCoOptions{.sync_every = 2,
                                     .compression = Compression::none,
                                     .grace = Grace::none(),
                                     .checkpoint = saving});
      } else {
        dense.emplace(group, std::span{values}, DataParallelOptions{.checkpoint = saving});
      }
      libatoll::Run& run = diloco ? static_cast<libatoll::Run&>(*sparse) : *dense;
      run.track("place", std::span{&place, 1});
      EXPECT_EQ(run.step_count(), first_step);
      EXPECT_LE(place, first_step);
      if (const auto own = Folder(disks[group.slot()], "saves", group.slot()).list({});
          !shared && !own.empty()) {
        EXPECT_GE(place, own.front().round * (diloco ? 2 : 1));
      }
      for (const std::int64_t step : run.steps(kSteps)) {
        EXPECT_NEAR(values.back(), step, 1e-4);
        host.sleep(host.world().between(1ms, 20ms));
        std::ranges::fill(gradient, 1.0F);
        if (dense) dense->average(std::span{gradient});
        for (std::size_t i = 0; i < values.size(); ++i) values[i] += gradient[i];
        place = step + 1;
        diloco ? sparse->step() : dense->step();
      }
      run.finish();
      EXPECT_NEAR(values.front(), kSteps, 1e-4);
      ++finishers;
    };
    const auto run_on = [&](Cluster& cluster, int peers) {
      cluster.configure = [&](int slot, SessionOptions& options) { options.files = disks[slot]; };
      finishers = 0;
      for (int slot = 0; slot < peers; ++slot) {
        cluster.start(slot, cluster.world.between(0ms, 500ms), train);
      }
      cluster.run();
    };

    Cluster before(seed, 3);
    for (const auto& disk : disks) disk->lose_power_after(before.world.between(20, 110));
    run_on(before, 3);
    for (const auto& disk : disks) disk->reboot();

    const int peers = static_cast<int>(before.world.between(1, 4));
    for (int slot = 0; slot < peers; ++slot) {
      const std::vector<Key> keys = Folder(disks[slot], "saves").list({});
      if (!keys.empty()) first_step = std::max(first_step, keys.front().round * (diloco ? 2 : 1));
    }
    Cluster after(seed + 1000, peers);
    run_on(after, peers);
    EXPECT_EQ(finishers, peers) << testing::PrintToString(after.errors);
  });
}

TEST_F(Checkpoints, PeersThatLoseTheCoordinatorForGoodSaveTheLastCommit) {
  const DiLoCoOptions options{
      .sync_every = 3, .compression = Compression::none, .checkpoint = {"saves"}};
  Cluster cluster(0, 2);
  cluster.configure = [&](int, SessionOptions& session) { session.files = disk; };
  for (int slot = 0; slot < 2; ++slot) {
    cluster.start(slot, {}, [&](Group& group, Host& host) {
      Floats values(2);
      DiLoCo run(group, std::span{values}, options);
      for (const std::int64_t step : run.steps(100)) {
        host.sleep(1s);
        if (step == 7) cluster.coordinator().crash();
        values[0] += 1;
        run.step();
      }
    });
  }
  cluster.run(1h);
  EXPECT_EQ(cluster.errors.size(), 2);
  alone([&](Group& group, Host&) {
    Floats values(2, -1);
    const DiLoCo run(group, std::span{values}, options);
    EXPECT_EQ(run.step_count(), 6);
    EXPECT_EQ(values, (Floats{6, 0}));
  });
}

TEST_F(Checkpoints, GpuTensorsAreSavedAndLoadedInTheirStreamsOrder) {
  const auto train = [&](float start, bool offload, std::int64_t steps) {
    Floats all(3 * 500, start);
    alone([&](Group& group, Host& host) {
      const Place place{0, &host};
      const auto bytes = std::as_writable_bytes(std::span{all});
      const kernels::Buffer memory = kernels::allocate_scratch(place, bytes.size());
      const auto third = [&](std::size_t i) {
        return TensorView(memory.get() + i * bytes.size() / 3, DType::float32, {500}, place);
      };
      kernels::copy_async(place, memory.get(), bytes.data(), bytes.size());
      DiLoCo run(group, Model{.tensors = {{"trained", third(0)}, {"base", third(1), Role::frozen}}},
                 {.sync_every = 1, .outer_warmup = 0, .offload = offload, .checkpoint = {"saves"}});
      run.track("moments", third(2));
      for (const std::int64_t step : run.steps(steps)) {
        kernels::copy(place, bytes.data(), memory.get(), bytes.size());
        all.front() += static_cast<float>(step);
        all.back() += 1;
        kernels::copy_async(place, memory.get(), bytes.data(), bytes.size());
        run.step();
      }
      run.finish();
      kernels::copy(place, bytes.data(), memory.get(), bytes.size());
    });
    return all;
  };
  const Floats calm = train(1, false, 5);
  for (const bool offload : {false, true}) {
    *disk = Disk();
    train(1, offload, 3);
    EXPECT_EQ(train(9, !offload, 5), calm);
  }
}

TEST(Safetensors, AHeaderThatDoesNotFitItsFileIsRefused) {
  const auto entry = [](const std::string& dtype, const std::string& shape, const char* offsets) {
    return R"("a":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets +
           "}";
  };
  const std::string good = entry("F32", "[2]", "[0,8]");
  EXPECT_EQ(checkpoints::Header::decode("{" + good + "}", 8).arrays.at("a").bytes, 8);
  const std::string deep = std::string(500'000, '[') + std::string(500'000, ']');
  const std::string deep_metadata = R"("__metadata__":{"k":)" + deep + "}," + good;
  for (const std::string& body :
       {entry("F32", "[3]", "[0,8]"), entry("F32", "[-2]", "[0,8]"), entry("F33", "[2]", "[0,8]"),
        entry("F32", "[2]", "[8,16]"), entry("F32", "[2]", "[8,0]"), entry("F32", "[2]", "[0]"),
        entry("F32", "[4611686018427387906]", "[0,8]"), entry("F32", "[4]", "[0,16]"),
        entry("F32", deep, "[0,8]"), deep_metadata,
        good + R"(,"b":{"dtype":"U8","shape":[1],"data_offsets":[7,8]})", good + ",",
        std::string()}) {
    EXPECT_THROW(checkpoints::Header::decode("{" + body + "}", 8), Error) << body.substr(0, 80);
  }
}

}  // namespace
}  // namespace libatoll::sim
