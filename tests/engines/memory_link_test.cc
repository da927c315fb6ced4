#include "engines/stream/memory_link.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <random>
#include <thread>

namespace libatoll::engines {
namespace {

net::Fd copy_of(int fd) {
  return net::Fd([fd] { return ::dup(fd); });
}

std::size_t random_size(std::mt19937& random) {
  return random() % (random() % 2 == 0 ? 200 : net::kMaxPayload + 1);
}

// Each end waits only on its bell, so a missed ring is a hang. The rings wrap many times.
TEST(MemoryLink, DeliversFramesOfAnySizeInOrderAndWakesBothEnds) {
  constexpr std::uint64_t kFrames = 5000;
  net::SharedBell sender_bell;
  net::SharedBell receiver_bell;
  auto memory = std::make_unique<net::SharedMemory>(MemoryLink::bytes_for(100));
  MemoryLink receiver(std::make_unique<net::SharedMemory>(copy_of(memory->fd())),
                      copy_of(sender_bell.fd()), false);
  MemoryLink sender(std::move(memory), copy_of(receiver_bell.fd()), true);
  const auto await = [](net::Bell& bell, auto attempt) {
    while (true) {
      const std::uint32_t seen = bell.count();
      if (auto* got = attempt()) return got;
      bell.wait(seen, std::chrono::hours(1));
    }
  };

  const std::jthread sending([&] {
    std::vector<std::byte> elsewhere(net::kMaxPayload + 64);
    std::mt19937 random(1);
    for (std::uint64_t i = 0; i < kFrames; ++i) {
      const std::size_t bytes = random_size(random);
      std::byte* const room = await(sender_bell, [&] { return sender.reserve(bytes); });
      std::byte* const payload = i % 2 == 0 ? room : elsewhere.data() + i % 64;
      std::fill_n(payload, bytes, static_cast<std::byte>(i));
      sender.send({.bytes = static_cast<std::uint32_t>(bytes), .kind = net::Kind::round, .part = i},
                  payload);
    }
  });

  std::mt19937 random(1);
  for (std::uint64_t i = 0; i < kFrames; ++i) {
    const std::byte* payload = nullptr;
    const net::Header* header = await(receiver_bell, [&] { return receiver.peek(&payload); });
    EXPECT_EQ(header->part, i);
    EXPECT_EQ(std::count(payload, payload + header->bytes, static_cast<std::byte>(i)),
              random_size(random));
    receiver.release();
  }
}

}  // namespace
}  // namespace libatoll::engines
