#include "simulation/cluster.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "base/log.h"

namespace libatoll::sim {

using namespace std::chrono_literals;

Cluster::Cluster(std::uint64_t seed, int founders, int latecomers, double silence, int guests)
    : world(seed), seed_(seed), coordinator_(world.add_host("coordinator")) {
  log::configure(log::Level::off);
  world.latency = world.between(20us, world.between(0, 1) == 0 ? 1ms : 40ms);
  world.bytes_per_second = world.between(0, 1) == 0 ? 1e7 : 1e9;
  world.window = std::size_t{1} << world.between(12, 20);

  // As `atoll serve` would be, had it seen these names before.
  coordinator::Ledger ledger{.run_id = "run"};
  for (int slot = 0; slot < founders + latecomers + guests; ++slot)
    ledger.slots[name_of(slot)] = slot;
  coordinator::Store(coordinator::folder_shelf(*coordinator_, "run")).save(ledger);
  options_ = {.folder = "run", .settings = {founders, 0, silence, true}};
  for (int k = 0; k < guests; ++k)
    options_.settings.guests.insert(name_of(founders + latecomers + k));
  server_ = std::make_unique<coordinator::Server>(*coordinator_, options_);
  invite_ = server_->invite();
  guest_invite_ = server_->guest_invite();
  world.on_store = [this] {
    if (!server_) return;
    on_store(server_->ledger());
    if (--stores_until_crash_ == 0) restart_coordinator(world.between(0ms, 5000ms));
  };
}

void Cluster::restart_coordinator(Duration downtime) {
  if (coordinator_->crashed()) return;
  coordinator_->crash();
  world.schedule({}, [this] { server_.reset(); });
  world.schedule(downtime, [this] {
    coordinator_->reboot();
    server_ = std::make_unique<coordinator::Server>(*coordinator_, options_);
    for (const std::string& name : ended_) server_->on_process_ended(name);
  });
}

void Cluster::kill(int slot, bool restart) {
  victims.insert(slot);
  host(slot).crash();
  if (restart && std::ranges::count(ended_, name_of(slot)) == 0)
    start(slot, world.between(0ms, 2000ms), programs_[slot]);
}

void Cluster::compute(Group& group, Host& host, Duration time) {
  Session& session = group.session();
  net::Bell& bell = host.bell();
  const Duration end = host.now() + time;
  host.world().schedule(time, [&bell] { bell.ring(); });
  const auto busy = [&] { return host.now() < end && session.mailbox().busy(); };
  while (host.now() < end) {
    if (!busy()) {
      bell.wait(bell.count(), end - host.now());
      continue;
    }
    try {
      const Session::Turn turn(session);
      session.drive([&] { return busy() ? Session::Progress::none : Session::Progress::done; },
                    [] { return ""; });
    } catch (const Error&) {
      session.mailbox().fail_all(std::current_exception());
    }
  }
}

void Cluster::start(int slot, Duration delay, Program program) {
  const bool again = hosts_.contains(slot);
  const std::shared_ptr<Host> env =
      world.add_host(name_of(slot) + (again ? "-" + std::to_string(started_) : ""));
  hosts_[slot] = env.get();
  programs_[slot] = program;
  ++started_;
  env->run(delay, [this, slot, env = std::weak_ptr(env), program = std::move(program)] {
    Host& own = *env.lock();
    try {
      SessionOptions options{
          .invite = options_.settings.guests.contains(name_of(slot)) ? guest_invite_ : invite_,
          .name = name_of(slot),
          .patience = 60s,
          .threads = 1,
          .background = false};
      configure(slot, options);
      Group group(Session::open(env.lock(), std::move(options)));
      program(group, own);
    } catch (const Error& error) {
      if (hosts_[slot] == &own) errors[slot] = error.what();
    }
    if (hosts_[slot] != &own) return;
    on_exit(slot);
    ended_.push_back(name_of(slot));
    coordinator_->post([this, slot] {
      if (server_) server_->on_process_ended(name_of(slot));
    });
  });
}

void Cluster::inject_faults(int most, std::int64_t writes) {
  for (std::int64_t count = world.between(0, most); count > 0; --count) {
    world.after_writes(world.between(1, writes), [this] { inject_fault(); });
  }
}

void Cluster::inject_fault() {
  const int slots = static_cast<int>(hosts_.size());
  const int slot = static_cast<int>(world.between(0, slots - 1));
  const int other_slot =
      (slot + static_cast<int>(world.between(1, std::max(slots - 1, 1)))) % slots;
  Host& one = host(slot);
  Host& other = host(other_slot);
  const Duration silence = net::from_seconds(kSilence);
  const auto cut = [this](Host& first, Host& second, Duration time) {
    world.cut(first, second, true);
    world.schedule(time, [this, &first, &second] { world.cut(first, second, false); });
  };
  const auto cut_for = [&](Host& second, Duration time) { cut(one, second, time); };

  // The first three are over too soon to cost anything, and the coordinator's own cost nothing.
  const std::int64_t kind = world.between(0, 15);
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
    case 7:
    case 8:
      return restart_coordinator(world.between(0ms, 5000ms));
    case 9:
      stores_until_crash_ = static_cast<int>(world.between(1, 3));
      return;
    case 10:
      return coordinator_->freeze(world.between(silence * 7 / 10, 3 * silence));
    case 11:
      victims.insert(slot);
      return one.reset_streams_to(*coordinator_);
    case 12: {
      // The coordinator is on one side of a split, perhaps alone.
      const Duration time = world.between(silence / 2, 4 * silence);
      std::vector<Host*> sides[2] = {{coordinator_.get()}, {}};
      for (const auto& [number, host] : hosts_) {
        victims.insert(number);
        sides[world.between(0, 1)].push_back(host);
      }
      for (Host* near : sides[0]) {
        for (Host* far : sides[1]) cut(*near, *far, time);
      }
      return;
    }
    default:
      return kill(slot, restarts && kind == 13);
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
  const char* batch = std::getenv("ATOLL_BATCH");
  const std::uint64_t count = one != nullptr ? 1 : usual;
  const std::uint64_t first =
      one != nullptr ? std::stoull(one) : count * (batch != nullptr ? std::stoull(batch) : 0);
  for (std::uint64_t seed = first; seed < first + count && !testing::Test::HasFailure(); ++seed) {
    test(seed);
    // A trace would not show in the failures of the peers' own threads.
    if (testing::Test::HasFailure()) ADD_FAILURE() << "replay with ATOLL_SEED=" << seed;
  }
}

}  // namespace libatoll::sim
