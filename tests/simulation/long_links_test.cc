// Two stream engines with no group above them.

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "engines/stream/stream_engine.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSilence = 2s;

// The bytes of a frame follow from its number, and differ along it.
std::byte byte_at(std::uint64_t frame, std::size_t offset) {
  return static_cast<std::byte>(frame * 31 + offset + offset / 251);
}

class End {
 public:
  End(World& world, coordinator::PeerId id)
      : host(*world.add_host(Cluster::name_of(static_cast<int>(id)))),
        id_(id),
        identity_(host.make_identity()),
        engine_(host, identity_, {}, nullptr,
                [this](const coordinator::Broken& report) { broken = report; }) {}

  void meet(const End& other, Duration delay) {
    other_ = other.id_;
    host.on_loop({}, [this] {
      engine_.observe(coordinator::Welcome{.id = id_, .silence = net::seconds(kSilence)});
    });
    const coordinator::View view{.epoch = 1, .members = {member(), other.member()}};
    host.on_loop(delay, [this, view] { engine_.observe(view); });
  }

  engines::Link& link() {
    await([this] { return engine_.link(other_) != nullptr; });
    return *engine_.link(other_);
  }

  /// Says false if the link has closed.
  bool send(std::size_t bytes) {
    std::byte* room = nullptr;
    await([&] { return (room = link().reserve(bytes)) != nullptr || link().closed(); });
    if (room == nullptr) return false;
    for (std::size_t i = 0; i < bytes; ++i) room[i] = byte_at(sent_, i);
    link().send({.bytes = static_cast<std::uint32_t>(bytes),
                 .kind = net::Kind::round,
                 .epoch = bytes,
                 .part = sent_++},
                room);
    return true;
  }

  /// Checks that the frame is the next one, and whole. Says false if the link has closed.
  bool receive() {
    const std::byte* payload = nullptr;
    await([&] { return link().peek(&payload) != nullptr || link().closed(); });
    const net::Header* header = link().peek(&payload);
    if (header == nullptr) return false;
    EXPECT_TRUE(header->kind == net::Kind::round);
    EXPECT_EQ(header->part, received);
    EXPECT_EQ(header->bytes, header->epoch);
    std::size_t right = 0;
    while (right < header->bytes && payload[right] == byte_at(received, right)) ++right;
    EXPECT_EQ(right, header->bytes);
    link().release();
    ++received;
    return true;
  }

  void drain() {
    engine_.drain();
    await([this] { return engine_.drained(); });
  }

  Host& host;
  std::uint64_t received = 0;
  std::optional<coordinator::Broken> broken;

 private:
  coordinator::Member member() const {
    coordinator::Member self{.id = id_, .contact = engine_.contact({})};
    self.contact.fingerprint = identity_.fingerprint;
    return self;
  }

  void await(const std::function<bool()>& done) {
    for (auto seen = host.bell().count(); !done(); seen = host.bell().count()) {
      host.bell().wait(seen, 1h);
    }
  }

  coordinator::PeerId id_;
  coordinator::PeerId other_ = 0;
  net::Identity identity_;
  engines::StreamEngine engine_;
  std::uint64_t sent_ = 0;
};

// Either end may be the one that calls, and either may hear of the other late.
struct Pair {
  Pair(std::uint64_t seed, Duration latency, double bytes_per_second, std::size_t window)
      : world(seed), sender(world, 1 + seed % 2), receiver(world, 2 - seed % 2) {
    world.latency = latency;
    world.bytes_per_second = bytes_per_second;
    world.window = window;
    sender.meet(receiver, world.between(0ms, 20 * latency));
    receiver.meet(sender, world.between(0ms, 20 * latency));
  }

  void run(Task sending, Task receiving) {
    sender.host.run({}, std::move(sending));
    receiver.host.run({}, std::move(receiving));
    if (world.run(10min)) return;
    ADD_FAILURE() << "an end hangs";
    std::fflush(stdout);
    std::_Exit(1);
  }

  /// The bytes a second of a large transfer, once the link has settled.
  double transfer() {
    constexpr std::uint64_t kFrames = 200;
    constexpr Duration kStart = 3s;
    run(
        [&] {
          sender.host.sleep(kStart);
          for (std::uint64_t i = 0; i < kFrames; ++i) sender.send(net::kChunkBytes);
        },
        [&] {
          while (receiver.received < kFrames && receiver.receive()) {
          }
        });
    EXPECT_EQ(receiver.received, kFrames);
    return kFrames * net::kChunkBytes / net::seconds(world.now() - kStart);
  }

  World world;
  End sender;
  End receiver;
};

TEST(LongLinks, EveryFrameArrivesInOrderThoughTheSenderLeavesAtOnce) {
  for_each_seed(60, [](std::uint64_t seed) {
    Pair pair(seed, 1ms * (3 + seed % 37), seed % 3 == 0 ? 1e7 : 1e9,
              std::size_t{1} << (14 + seed % 7));
    World& world = pair.world;
    const auto frames = static_cast<std::uint64_t>(world.between(1, 80));
    const auto now_and_then_rest = [&](End& end) {
      if (world.between(0, 15) == 0) end.host.sleep(world.between(0ms, 6 * world.latency));
    };
    pair.run(
        [&] {
          for (std::uint64_t i = 0; i < frames; ++i) {
            now_and_then_rest(pair.sender);
            const std::int64_t most = world.between(0, 2) == 0 ? 100 : net::kMaxPayload;
            EXPECT_TRUE(pair.sender.send(std::min(world.between(0, 2 * most), most)));
          }
          pair.sender.drain();
        },
        [&] {
          while (pair.receiver.receive()) now_and_then_rest(pair.receiver);
        });
    EXPECT_EQ(pair.receiver.received, frames);
  });
}

TEST(LongLinks, AReceiverThatRestsHoldsTheSenderBackAndLosesNothing) {
  for_each_seed(4, [](std::uint64_t seed) {
    constexpr std::uint64_t kFrames = 300;
    Pair pair(seed, 10ms, 1e9, 256 << 10);
    std::uint64_t sent = 0;
    pair.run(
        [&] {
          while (sent < kFrames && pair.sender.send(net::kChunkBytes)) ++sent;
        },
        [&] {
          pair.receiver.host.sleep(3 * kSilence);
          EXPECT_LT(sent, kFrames / 2);
          while (pair.receiver.received < kFrames && pair.receiver.receive()) {
            pair.receiver.host.sleep(pair.world.between(0ms, 4ms));
          }
        });
    EXPECT_EQ(pair.receiver.received, kFrames);
  });
}

TEST(LongLinks, SeveralStreamsCarryMoreThanTheWindowOfOne) {
  constexpr std::size_t kWindow = 128 << 10;
  Pair pair(0, 20ms, 1e9, kWindow);
  // A stream's window opens as it is read, at least one latency after it was filled.
  EXPECT_GT(pair.transfer(), 3 * kWindow / net::seconds(pair.world.latency));
  EXPECT_EQ(pair.sender.host.streams_to(pair.receiver.host), net::Bundle::kMostChannels);
}

TEST(LongLinks, AShortLinkHasOneStream) {
  Pair pair(0, 200us, 1e8, 1 << 20);
  pair.transfer();
  EXPECT_EQ(pair.sender.host.streams_to(pair.receiver.host), 1);
}

TEST(LongLinks, TheFiguresAreThoseOfThePath) {
  for (const Duration latency : {Duration{200us}, Duration{20ms}}) {
    constexpr double kRate = 1e7;
    Pair pair(0, latency, kRate, 1 << 20);
    engines::LinkFigures before;
    pair.world.schedule(2s, [&] { before = pair.receiver.link().figures(); });
    EXPECT_GT(pair.transfer(), 0.95 * kRate);
    EXPECT_DOUBLE_EQ(before.round_trip, net::seconds(2 * latency));
    EXPECT_EQ(before.bytes_per_second, 0);
    EXPECT_NEAR(pair.sender.link().figures().bytes_per_second, kRate, 0.25 * kRate);
  }
}

TEST(LongLinks, OneStreamThatBreaksOrFallsSilentBreaksTheLink) {
  for_each_seed(64, [](std::uint64_t seed) {
    Pair pair(seed, 10ms, 1e7, 64 << 10);
    const bool silent = (seed & 2) != 0;
    const bool busy = (seed & 4) != 0;
    const std::size_t stream = seed / 8 % net::Bundle::kMostChannels;
    constexpr Duration kHarm = 1s;
    pair.world.schedule(kHarm, [&] {
      (pair.sender.host.*(silent ? &Host::mute_stream_to : &Host::reset_stream_to))(
          pair.receiver.host, stream);
    });
    pair.run(
        [&] {
          pair.sender.host.sleep(kHarm - 100ms);
          while (busy ? pair.sender.send(40'000) : pair.sender.receive()) {
          }
        },
        [&] {
          while (pair.receiver.receive()) {
          }
        });
    const auto report = pair.receiver.broken.value_or(coordinator::Broken{});
    EXPECT_EQ(report.reason, silent ? "it was silent for 2 s" : "its connection closed");
    EXPECT_EQ(report.silent, silent);
    EXPECT_TRUE(pair.sender.broken);
    EXPECT_LT(pair.world.now(), kHarm + (silent ? 1.5 : 0.25) * kSilence);
  });
}

}  // namespace
}  // namespace libatoll::sim
