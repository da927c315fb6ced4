#include "simulation/cluster.h"

#include <gtest/gtest.h>

#include <cstdlib>

#include "base/log.h"
#include "engines/stream/local_port.h"
#include "group/session.h"

namespace libatoll::sim {

using namespace std::chrono_literals;

Cluster::Cluster(std::uint64_t seed, int founders, int latecomers)
    : world(seed), seed_(seed), coordinator_(world.add_host("coordinator")) {
  log::configure(log::Level::off);
  world.latency = world.between(20us, world.between(0, 1) == 0 ? 1ms : 40ms);
  world.bytes_per_second = world.between(0, 1) == 0 ? 1e7 : 1e9;
  world.window = std::size_t{1} << world.between(12, 20);

  coordinator::ServerOptions options{.folder = "run", .settings = {founders, 0, kSilence, true}};
  for (int slot = 0; slot < founders + latecomers; ++slot) options.names.push_back(name_of(slot));
  server_ = std::make_unique<coordinator::Server>(*coordinator_, options);
}

void Cluster::start(int slot, Duration delay, std::function<void(Group&, Host&)> program) {
  const std::shared_ptr<Host> env = world.add_host(name_of(slot));
  ++started_;
  env->run(delay, [this, slot, env = std::weak_ptr(env), program = std::move(program)] {
    try {
      Group group(Session::open(env.lock(),
                                {.invite = server_->invite(),
                                 .name = name_of(slot),
                                 .patience = 20s,
                                 .threads = 1,
                                 .background = false},
                                nullptr));
      program(group, host(slot));
    } catch (const Error& error) {
      errors[slot] = error.what();
    }
    on_exit(slot);
    coordinator_->post([this, slot] { server_->on_process_ended(name_of(slot)); });
  });
}

void Cluster::inject_faults(int most, std::int64_t writes) {
  for (std::int64_t count = world.between(0, most); count > 0; --count) {
    world.after_writes(world.between(1, writes), [this] { inject_fault(); });
  }
}

void Cluster::inject_fault() {
  const int slot = static_cast<int>(world.between(0, started_ - 1));
  const int other_slot =
      (slot + static_cast<int>(world.between(1, std::max(started_ - 1, 1)))) % started_;
  Host& one = host(slot);
  Host& other = host(other_slot);
  const Duration silence = net::from_seconds(kSilence);
  const auto cut_for = [&](Host& second, Duration time) {
    world.cut(one, second, true);
    world.schedule(time, [this, &one, &second] { world.cut(one, second, false); });
  };

  // The first three are over too soon to cost anything.
  const std::int64_t kind = world.between(0, 9);
  log::debug("fault {} hits p{} and p{} at {:.3f} s", kind, slot, other_slot,
             net::seconds(world.now()));
  switch (kind) {
    case 0:
      return one.freeze(silence / 8);
    case 1:
      return cut_for(other, silence / 16);
    case 2:
      return coordinator_->freeze(silence / 8);
    case 3:
      victims.insert(slot);
      return one.freeze(world.between(silence / 2, 3 * silence));
    case 4:
      victims.insert({slot, other_slot});
      return cut_for(other, world.between(silence / 2, 20 * silence));
    case 5:
      victims.insert({slot, other_slot});
      return one.reset_streams_to(other);
    case 6:
      victims.insert(slot);
      return cut_for(*coordinator_, world.between(silence / 2, 3 * silence));
    default:
      victims.insert(slot);
      return one.crash();
  }
}

void Cluster::run(Duration limit) {
  if (world.run(limit)) return;
  ADD_FAILURE() << "a peer hangs; replay with ATOLL_SEED=" << seed_ << " ATOLL_LOG=debug";
  std::fflush(stdout);
  std::_Exit(1);
}

void for_each_seed(int usual, const std::function<void(std::uint64_t)>& test) {
  const char* one = std::getenv("ATOLL_SEED");
  const char* many = std::getenv("ATOLL_SEEDS");
  const std::uint64_t first = one != nullptr ? std::stoull(one) : 0;
  const std::uint64_t count = one != nullptr ? 1 : many != nullptr ? std::stoull(many) : usual;
  for (std::uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("replay with ATOLL_SEED=" + std::to_string(seed));
    test(seed);
  }
}

}  // namespace libatoll::sim
