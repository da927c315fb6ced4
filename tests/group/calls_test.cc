// The C++ forms of the calls, on real threads and links.

#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "atoll/atoll.h"

namespace libatoll {
namespace {

using namespace std::chrono_literals;
using Ints = std::vector<std::int32_t>;

TEST(Calls, EachTakesSpansAndGivesVectors) {
  spawn(
      [](Group& group) {
        const int rank = group.rank();
        const Ints own{rank, 10 * rank, 100 * rank, 1};
        Ints values = own;
        group.allreduce(std::span{values});
        EXPECT_EQ(values, (Ints{3, 30, 300, 3}));
        values = own;
        group.reduce(std::span{values}, 1, Op::max);
        EXPECT_EQ(values, rank == 1 ? (Ints{2, 20, 200, 1}) : own);
        group.broadcast(std::span{values}, 1);
        EXPECT_EQ(values, (Ints{2, 20, 200, 1}));

        EXPECT_EQ(group.allgather(std::span{own}.first(rank)), (Ints{1, 2, 20}));
        EXPECT_EQ(group.reduce_scatter(std::span{own}),
                  (std::array{Ints{3, 30}, Ints{300}, Ints{3}}[rank]));
        EXPECT_EQ(group.alltoall(std::span{own}, {1, 0, 3}),
                  (std::array{Ints{0, 1, 2}, Ints{}, Ints{0, 0, 1, 10, 100, 1, 20, 200, 1}}[rank]));

        values = own;
        group.send(std::span{values}, (rank + 1) % 3, 7);
        EXPECT_THROW(group.recv<float>((rank + 2) % 3, 7), Mismatch);
        EXPECT_EQ(group.recv<std::int32_t>((rank + 2) % 3, 7)[0], (rank + 2) % 3);
        EXPECT_THROW(group.recv<float>(0, 8, {.timeout = 1ms}), Timeout);

        if (auto pair = group.split(rank > 0 ? std::optional(0) : std::nullopt, -rank)) {
          EXPECT_EQ(pair->allgather(std::span{own}.first(1)), (Ints{2, 1}));
        }
        group.barrier();
      },
      3);
}

TEST(Calls, HandlesWaitOrCancelAsTheyGo) {
  spawn(
      [](Group& group) {
        Ints large(500'000, 1);
        const Ints small{1, 2};
        auto gathered = group.allgather_async(std::span{small});
        auto scattered = group.reduce_scatter_async(std::span{small});
        auto exchanged = group.alltoall_async(std::span{small});
        {
          const auto never = group.recv_async<float>(0, 99);
          const Handle sum = group.allreduce_async(std::span{large});
        }
        EXPECT_EQ(large, Ints(large.size(), 2));
        EXPECT_TRUE(gathered.done());
        EXPECT_EQ(gathered.wait(), (Ints{1, 2, 1, 2}));
        EXPECT_EQ(scattered.wait(), Ints{2 + 2 * group.rank()});
        EXPECT_EQ(exchanged.wait(), Ints(2, 1 + group.rank()));
      },
      2);
}

TEST(Calls, ThreadsShareAGroup) {
  spawn(
      [](Group& group) {
        const int other = 1 - group.rank();
        const std::jthread sender([&] {
          for (int i = 0; i < 200; ++i) {
            Ints values(i * 400, i);
            i % 2 == 0 ? group.send(std::span{values}, other)
                       : group.send_async(std::span{values}, other).wait();
          }
        });
        const std::jthread receiver([&] {
          for (int i = 0; i < 200; ++i)
            EXPECT_EQ(group.recv<std::int32_t>(other), Ints(i * 400, i));
        });
        for (int i = 0; i < 200; ++i) {
          Ints first(i * 300, i);
          Ints second = first;
          const Handle handle = group.allreduce_async(std::span{first});
          i % 2 == 0 ? handle.wait() : group.broadcast(std::span{second});
          EXPECT_EQ(first, Ints(first.size(), 2 * i));
        }
      },
      2);
}

TEST(Calls, SpawnThrowsTheCauseAndNotTheLossesThatFollow) {
  const auto program = [](Group& group) {
    if (group.rank() == 2) throw std::range_error("mine");
    group.barrier();
  };
  EXPECT_THROW(spawn(program, 3), std::range_error);
}

}  // namespace
}  // namespace libatoll
