// A whole group on the threads of one process.

#include <fmt/core.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "atoll/group.h"
#include "base/descriptors.h"
#include "base/log.h"
#include "coordinator/server.h"
#include "engines/stream/local_port.h"
#include "group/session.h"
#include "net/real/real_env.h"

namespace libatoll {
namespace {

// Each pair of peers has a link, with its memory and descriptors.
constexpr int kMostPeers = 64;

// The threads of a group, and how they end.
class Crew {
 public:
  explicit Crew(int peers) : running_(peers) {}

  void check() const {
    if (stopping_) throw Error("spawn() was interrupted");
  }

  void enlist(const Group& group) {
    const std::lock_guard lock(mutex_);
    check();
    groups_.push_back(group);
  }

  // Those who lose a peer only tell of another's error, so any other kind comes first.
  void fail(std::exception_ptr error, bool secondary) {
    const std::lock_guard lock(mutex_);
    if (!error_ || (secondary_ && !secondary)) {
      error_ = std::move(error);
      secondary_ = secondary;
    }
  }

  void leave() {
    const std::lock_guard lock(mutex_);
    --running_;
    ended_.notify_one();
  }

  void wait(const std::function<void()>& check_interrupt) {
    std::unique_lock lock(mutex_);
    while (!ended_.wait_for(lock, Session::kInterruptPeriod, [this] { return running_ == 0; })) {
      lock.unlock();
      try {
        if (check_interrupt && !stopping_) check_interrupt();
      } catch (...) {
        fail(std::current_exception(), false);
        stop();
      }
      lock.lock();
    }
    if (error_) std::rethrow_exception(error_);
  }

 private:
  void stop() {
    std::unique_lock lock(mutex_);
    stopping_ = true;
    std::vector<Group> groups = groups_;
    lock.unlock();
    for (Group& group : groups) group.close();
  }

  std::atomic<bool> stopping_ = false;
  std::mutex mutex_;
  std::condition_variable ended_;
  std::vector<Group> groups_;
  int running_;
  std::exception_ptr error_;
  bool secondary_ = false;
};

void be_peer(const std::function<void(Group&)>& program, SessionOptions options, Crew& crew) {
  std::optional<Group> group;  // It leaves only once its error is on record.
  try {
    auto env = std::make_shared<net::RealEnv>();
    options.local_port = [env] { return std::make_unique<engines::LocalPort>(*env); };
    options.check_interrupt = [&crew] { crew.check(); };
    crew.enlist(group.emplace(Session::open(env, std::move(options))));
    program(*group);
  } catch (const PeerLost&) {
    crew.fail(std::current_exception(), true);
  } catch (...) {
    crew.fail(std::current_exception(), false);
  }
  if (group) group->close();
}

}  // namespace

void spawn(const std::function<void(Group&)>& program, int peers,
           const std::function<void()>& check_interrupt) {
  if (peers < 1 || peers > kMostPeers) {
    throw std::invalid_argument(
        fmt::format("spawn runs from 1 to {} peers, and was asked for {}", kMostPeers, peers));
  }
  log::configure(log::Level::warning);
  allow_descriptors(std::size_t{1024} + 4 * peers * (peers + 4));

  // Threads die together, so silence only means that the process is busy or in a debugger.
  coordinator::ServerOptions options{
      .listen = {"127.0.0.1"}, .settings = {.peers = peers, .silence = 86'400, .launched = true}};
  for (int slot = 0; slot < peers; ++slot) options.names.push_back(fmt::format("peer-{}", slot));
  net::RealEnv env;
  coordinator::Server server(env, options);
  env.start();
  const std::unique_ptr<net::Env, void (*)(net::Env*)> stop(&env,
                                                            [](net::Env* one) { one->stop(); });

  Crew crew(peers);
  std::vector<std::jthread> threads;
  threads.reserve(peers);
  for (const std::string& name : options.names) {
    threads.emplace_back([&] {
      be_peer(program,
              {.invite = server.invite(),
               .name = name,
               .listen = options.listen,
               .forked = [depth = net::fork_depth()] { return net::fork_depth() != depth; }},
              crew);
      env.post([&] { server.on_process_ended(name); });
      crew.leave();
    });
  }
  crew.wait(check_interrupt);
}

}  // namespace libatoll
