// GPU tensors on the stream engine, with the fake GPU: it runs work only once somebody waits for
// it, so a copy that is read too early gives wrong bytes.

#include <gtest/gtest.h>

#include <array>

#include "atoll/diloco.h"
#include "atoll/window.h"
#include "group/session.h"
#include "kernels/device.h"
#include "simulation/cluster.h"

namespace libatoll::sim {
namespace {

using Values = std::vector<float>;

// Each peer has a stream of its own.
class OnGpu {
 public:
  OnGpu(Host& host, const Values& values)
      : values_(values),
        memory_(kernels::allocate_scratch({0, &host}, values.size() * sizeof(float))),
        view_(memory_.get(), DType::float32, {std::ssize(values)}, {0, &host}) {
    kernels::copy_async(view_.place, memory_.get(), std::as_bytes(std::span{values_}).data(),
                        view_.bytes());
  }

  const TensorView& view() const { return view_; }
  auto allocator() const {
    return [this](const Arrival& arrival) {
      arrival.arrays[0].data = view_.data;
      arrival.arrays[0].place = view_.place;
    };
  }
  Values get() const {
    Values values(values_.size());
    kernels::copy(view_.place, std::as_writable_bytes(std::span{values}).data(), memory_.get(),
                  view_.bytes());
    return values;
  }

 private:
  Values values_;
  kernels::Buffer memory_;
  TensorView view_;
};

Values ramp(std::size_t size, int factor) {
  Values values(size);
  for (std::size_t i = 0; i < size; ++i) values[i] = static_cast<float>(i % 1009 * factor);
  return values;
}

void on_three_peers(const std::function<void(Group&, Host&)>& program) {
  Cluster cluster(0, 3);
  cluster.world.window = 1 << 20;
  for (int slot = 0; slot < 3; ++slot) cluster.start(slot, {}, program);
  cluster.run();
  EXPECT_TRUE(cluster.errors.empty()) << cluster.errors.begin()->second;
}

TEST(SimulatedStaging, WindowsReadAndWriteInTheStreamsOrder) {
  on_three_peers([](Group& group, Host& host) {
    for (const std::size_t size : {0, 100, 150'001}) {
      const OnGpu x(host, ramp(size, 1 << group.rank()));
      const OnGpu out(host, Values(size, -1));
      Window window = group.window(x.view(), topology::full(), true);
      window.put(x.view());
      window.flush();
      group.barrier();
      window.update(x.view(), x.view(), {{{0, 1}, {1, 1}, {2, 1}}});
      EXPECT_TRUE(x.get() == ramp(size, 7)) << size;
      window.collect(out.view());
      EXPECT_TRUE(out.get() == ramp(size, 7 - (1 << group.rank()))) << size;
    }
  });
}

TEST(SimulatedStaging, CollectivesReadAndWriteInTheStreamsOrder) {
  on_three_peers([](Group& group, Host& host) {
    for (const std::size_t size : {0, 100, 3'000'001, 40'000}) {
      const OnGpu in(host, ramp(size, 1 << group.rank()));
      const OnGpu out(host, Values(size, -1));
      group.call({.kind = Call::Kind::allreduce, .in = {in.view()}, .out = {out.view()}});
      EXPECT_TRUE(out.get() == ramp(size, 7)) << size;
      group.call(
          {.kind = Call::Kind::broadcast, .in = {in.view()}, .out = {out.view()}, .peer = 1});
      EXPECT_TRUE(out.get() == ramp(size, 2)) << size;

      const OnGpu all(host, Values(3 * size, -1));
      group.call({.kind = Call::Kind::allgather, .in = {in.view()}, .allocate = all.allocator()});
      EXPECT_TRUE(all.get() ==
                  group.allgather(std::span<const float>{ramp(size, 1 << group.rank())}))
          << size;

      group.atomic([&] { group.allreduce(in.view(), Op::max); });
      group.allreduce(in.view());
      EXPECT_TRUE(in.get() == ramp(size, 12)) << size;
    }
  });
}

TEST(SimulatedStaging, ListsMixPlacesAndMayBeCompressed) {
  on_three_peers([](Group& group, Host& host) {
    for (const Algorithm algorithm : {Algorithm::one_hop, Algorithm::direct, Algorithm::ring}) {
      for (const Compression compression : {Compression::none, Compression::int8}) {
        std::vector<Values> expected{ramp(700'001, group.rank()), ramp(5, 1), ramp(400'000, 2)};
        const OnGpu first(host, expected[0]);
        Values second = expected[1];
        const OnGpu third(host, expected[2]);
        const auto sum = [&](const std::vector<TensorView>& all) {
          return group.start({.kind = Call::Kind::allreduce,
                              .in = all,
                              .out = all,
                              .options = {compression, {}, algorithm}});
        };
        sum({first.view(), std::span{second}, third.view()}).wait();
        sum({std::span{expected[0]}, std::span{expected[1]}, std::span{expected[2]}}).wait();
        EXPECT_TRUE(expected == (std::vector{first.get(), second, third.get()}));
        EXPECT_NEAR(second[4], 12, 0.2);
      }
    }
  });
}

TEST(SimulatedStaging, SharesAndMessagesReachTheGpu) {
  on_three_peers([](Group& group, Host& host) {
    const Values own = ramp(1'500'000, 1 + group.rank());
    const OnGpu in(host, own);
    const OnGpu share(host, Values(500'000));
    const OnGpu whole(host, Values(own.size()));
    group.call(
        {.kind = Call::Kind::reduce_scatter, .in = {in.view()}, .allocate = share.allocator()});
    EXPECT_TRUE(share.get() == group.reduce_scatter(std::span{own}));
    group.call({.kind = Call::Kind::alltoall, .in = {in.view()}, .allocate = whole.allocator()});
    EXPECT_TRUE(whole.get() == group.alltoall(std::span{own}));

    const int source = (group.rank() + 2) % 3;
    group.send(in.view(), (group.rank() + 1) % 3);
    group.call({.kind = Call::Kind::recv, .out = {whole.view()}, .peer = source});
    EXPECT_TRUE(whole.get() == ramp(own.size(), 1 + source));
    group.reduce(in.view(), 2);
    EXPECT_TRUE(in.get() == (group.rank() == 2 ? ramp(own.size(), 6) : own));
  });
}

TEST(SimulatedStaging, NeighborOperationsGiveWhatTheyDoOnTheHost) {
  on_three_peers([](Group& group, Host& host) {
    for (const Compression compression : {Compression::none, Compression::int8}) {
      const Neighbors one_way = topology::ring({.directed = true});
      Values own = ramp(1'300'001, 1 + group.rank());
      const OnGpu in(host, own);
      const OnGpu gathered(host, Values(own.size()));
      group.call({.kind = Call::Kind::neighbor_allgather,
                  .in = {in.view()},
                  .allocate = gathered.allocator(),
                  .neighbors = one_way,
                  .options = {compression}});
      EXPECT_TRUE(gathered.get() ==
                  group.neighbor_allgather(std::span{own}, one_way, {compression}));

      group.neighbor_allreduce(in.view(), one_way, {compression});
      group.neighbor_allreduce_async(in.view(), one_way.between_hosts(), {compression}).wait();
      for (int i = 0; i < 2; ++i) group.neighbor_allreduce(std::span{own}, one_way, {compression});
      EXPECT_TRUE(in.get() == own);
      EXPECT_NEAR(own[1000], std::to_array({2250, 1750, 2000}).at(group.rank()), 25);
    }
  });
}

TEST(SimulatedStaging, TheDeviceFindsAPeakWhereverItIs) {
  on_three_peers([](Group& group, Host& host) {
    for (const std::size_t at : {0, 700, 4095, 4200}) {
      Values values = ramp(4201, 1);
      values[at] = group.rank() == 0 ? -2000 : 2000;
      Session& session = group.session();
      EXPECT_EQ(session.devices().peak(OnGpu(host, values).view(), session.pool()), 2000);
    }
  });
}

TEST(SimulatedStaging, CpuAndGpuPeersEndWithTheSameBits) {
  std::set<std::pair<std::uint64_t, Values>> ends;
  on_three_peers([&](Group& group, Host& host) {
    Values on_cpu = ramp(300'000, group.rank());
    const OnGpu on_gpu(host, on_cpu);
    const TensorView view = group.rank() == 1 ? TensorView(std::span{on_cpu}) : on_gpu.view();
    DiLoCo run(group, view, {.sync_every = 1, .outer_warmup = 1});
    for (const std::int64_t step : run.steps(3)) {
      const Values next = ramp(on_cpu.size(), static_cast<int>(step) + group.rank());
      kernels::copy(view.place, static_cast<std::byte*>(view.data),
                    std::as_bytes(std::span{next}).data(), view.bytes());
      run.step();
      EXPECT_EQ(run.last_round()->contributors.size(), 3);
    }
    ends.emplace(run.fingerprint(), group.rank() == 1 ? on_cpu : on_gpu.get());
  });
  ASSERT_EQ(ends.size(), 1);
  EXPECT_GT(ends.begin()->second[1000], 1000);
}

}  // namespace
}  // namespace libatoll::sim
