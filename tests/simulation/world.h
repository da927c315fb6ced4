#pragma once

#include <semaphore.h>

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <random>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "net/env.h"

namespace libatoll::sim {

using net::Duration;
using net::Task;

class Host;

/// Passes the turn between threads. The standard semaphore spins and yields first, which on a busy
/// machine gives a whole time slice away at each pass.
class Baton {
 public:
  Baton() { ::sem_init(&semaphore_, 0, 0); }
  ~Baton() { ::sem_destroy(&semaphore_); }
  Baton(const Baton&) = delete;
  Baton& operator=(const Baton&) = delete;

  void release() { ::sem_post(&semaphore_); }
  void acquire() {
    while (::sem_wait(&semaphore_) != 0) {
    }
  }

 private:
  sem_t semaphore_{};
};

/// Virtual time, and all that happens in it. One seed gives one history.
///
/// A host's program has a thread, so that it can block as it does for real, but only one thread
/// runs at a time, and only the world says which.
class World {
 public:
  explicit World(std::uint64_t seed) : random_(seed) {}
  ~World();

  Duration now() const { return now_; }
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % (high - low + 1));
  }
  Duration between(Duration low, Duration high) {
    return Duration(between(low.count(), high.count()));
  }

  std::shared_ptr<Host> add_host(const std::string& name);
  Host* find(const std::string& name) const;
  void schedule(Duration delay, Task task);

  /// Goes on until every program has ended, or says false at `limit`.
  bool run(Duration limit);

  // The network.

  Duration latency = std::chrono::milliseconds(1);
  /// From one host to another, for all their streams together.
  double bytes_per_second = 1e9;
  Duration& busy_until(const Host& from, const Host& to) { return busy_[{&from, &to}]; }
  /// How much a stream holds that its reader has not read.
  std::size_t window = 256 << 10;

  /// While cut, what two hosts send each other waits, as it does in TCP.
  void cut(const Host& a, const Host& b, bool cut);
  bool is_cut(const Host& a, const Host& b) const { return cuts_.contains(std::minmax(&a, &b)); }

  /// Runs `fault` once this many more writes have been made to streams, so at any message.
  void after_writes(std::int64_t count, Task fault) {
    faults_.emplace(writes_ + count, std::move(fault));
  }
  void note_write(std::size_t bytes);
  std::int64_t writes() const { return writes_; }
  /// Differs if two histories did.
  std::uint64_t trace() const { return trace_; }

  std::map<std::string, std::string> files;
  bool disk_full = false;
  /// Runs when a file has been written.
  Task on_store = [] {};

 private:
  friend class Host;

  std::mt19937_64 random_;
  Duration now_{};
  std::multimap<Duration, Task> events_;  // Equal times keep their order.
  std::map<std::string, std::shared_ptr<Host>> hosts_;
  std::set<std::pair<const Host*, const Host*>> cuts_;
  std::map<std::pair<const Host*, const Host*>, Duration> busy_;
  std::multimap<std::int64_t, Task> faults_;
  std::int64_t writes_ = 0;
  std::uint64_t trace_ = 0;
  int core_ = 0;
  int programs_ = 0;
  Baton baton_;
};

struct Pipe;

/// A process on a machine of its own.
class Host final : public net::Env, private net::Bell {
 public:
  Host(World& world, std::string name) : world_(world), name_(std::move(name)) {}

  World& world() const { return world_; }
  const std::string& name() const { return name_; }

  /// Starts the program after `delay`.
  void run(Duration delay, Task program);
  /// For the program: computes for a while.
  void sleep(Duration time);

  /// Resets its streams, and lets it make no more. To all others it has died; its program finds
  /// that it is alone, and ends.
  void crash();
  bool crashed() const { return crashed_; }
  /// For a host with no program, once all that ran on it has been destroyed.
  void reboot() { crashed_ = false; }
  void reset_streams_to(const Host& other);
  /// These harm the outgoing half of one stream, numbered from the oldest. A muted one delivers
  /// nothing more.
  void reset_stream_to(const Host& other, std::size_t number) const;
  void mute_stream_to(const Host& other, std::size_t number) const;
  std::size_t streams_to(const Host& other) const { return pipes_to(other).size(); }
  /// Nothing runs on it until then.
  void freeze(Duration time) { frozen_until_ = world_.now() + time; }

  void start() override { stopped_ = false; }
  void stop() override {
    stopped_ = true;
    ++stops_;
  }
  Duration now() const override { return world_.now(); }
  void post(Task task) override;
  std::unique_ptr<net::Pending> after(Duration delay, Task task) override;
  net::Bell& bell() override { return *this; }

  std::unique_ptr<net::Listener> listen(
      const net::Address& address, const net::Identity& identity,
      std::function<void(std::unique_ptr<net::Stream>)> accept) override;
  std::unique_ptr<net::Pending> dial(const std::vector<net::Address>& addresses,
                                     const net::Identity& identity, const std::string& fingerprint,
                                     Duration limit,
                                     std::function<void(net::Dialed)> done) override;

  net::Identity make_identity() override { return {"key", random_hex(16)}; }
  std::string random_hex(std::size_t bytes) override;
  std::string host_id() const override { return name_; }
  std::optional<std::string> read_file(const std::string& path, std::size_t limit) override;
  void write_file(const std::string& path, const std::string& content) override;

  void on_loop(Duration delay, Task task);

  /// The real time that its loop has taken.
  Duration busy{};

 private:
  friend class World;
  struct Port {
    std::string fingerprint;
    std::function<void(std::unique_ptr<net::Stream>)> accept;
  };

  std::uint32_t count() const override { return rings_; }
  void ring() override;
  void wait(std::uint32_t seen, Duration limit) override;

  void enqueue(Duration delay, Task task);
  void run_ready();
  void wake_after(Duration delay);
  std::vector<std::shared_ptr<Pipe>> pipes_to(const Host& other) const;
  net::Dialed connect(Host* target, const net::Identity& identity, const std::string& fingerprint);

  World& world_;
  std::string name_;
  std::weak_ptr<Port> port_;
  std::vector<std::weak_ptr<Pipe>> pipes_;
  std::deque<Task> ready_;
  Duration frozen_until_{};
  bool stopped_ = false;
  int stops_ = 0;
  bool crashed_ = false;

  std::uint32_t rings_ = 0;
  std::uint64_t naps_ = 0;
  bool asleep_ = false;
  Baton baton_;
  std::thread thread_;
};

}  // namespace libatoll::sim
