#include "simulation/world.h"

#include <fmt/core.h>
#include <sched.h>

#include <utility>

#include "atoll/error.h"

namespace libatoll::sim {
namespace {

// Only one thread runs at a time, and waking it on another core costs more than its turn. The
// peers' threads are moved as they start.
class OneCore {
 public:
  OneCore() {
    ::sched_getaffinity(0, sizeof(before_), &before_);
    move_to(::sched_getcpu());
  }
  ~OneCore() { ::sched_setaffinity(0, sizeof(before_), &before_); }
  OneCore(const OneCore&) = delete;
  OneCore& operator=(const OneCore&) = delete;

  static void move_to(int core) {
    cpu_set_t one{};
    CPU_SET(core, &one);
    ::sched_setaffinity(0, sizeof(one), &one);
  }

 private:
  cpu_set_t before_{};
};

}  // namespace

World::~World() {
  for (auto& [name, host] : hosts_) {
    if (host->thread_.joinable()) host->thread_.join();
    host->ready_.clear();
  }
  // An event may hold a stream, which schedules its own end as it goes.
  while (!events_.empty()) std::exchange(events_, {});
}

std::shared_ptr<Host> World::add_host(const std::string& name) {
  return hosts_[name] = std::make_shared<Host>(*this, name);
}

Host* World::find(const std::string& name) const {
  const auto found = hosts_.find(name);
  return found == hosts_.end() ? nullptr : found->second.get();
}

void World::schedule(Duration delay, Task task) { events_.emplace(now_ + delay, std::move(task)); }

bool World::run(Duration limit) {
  const OneCore pinned;
  core_ = ::sched_getcpu();
  while (programs_ > 0 && !events_.empty() && events_.begin()->first <= limit) {
    const auto event = events_.extract(events_.begin());
    now_ = event.key();
    event.mapped()();
  }
  return programs_ == 0;
}

void World::cut(const Host& a, const Host& b, bool cut) {
  if (cut) {
    cuts_.insert(std::minmax(&a, &b));
  } else {
    cuts_.erase(std::minmax(&a, &b));
  }
}

void World::note_write(std::size_t bytes) {
  trace_ = (trace_ + bytes + now_.count()) * 0x9e3779b97f4a7c15;
  ++writes_;
  while (!faults_.empty() && faults_.begin()->first <= writes_) {
    schedule({}, std::move(faults_.extract(faults_.begin()).mapped()));
  }
}

void Host::enqueue(Duration delay, Task task) {
  world_.schedule(delay, [this, task = std::move(task)]() mutable {
    ready_.push_back(std::move(task));
    run_ready();
  });
}

void Host::run_ready() {
  if (now() < frozen_until_) return world_.schedule(frozen_until_ - now(), [this] { run_ready(); });
  while (!ready_.empty()) {
    const Task task = std::move(ready_.front());
    ready_.pop_front();
    const auto start = std::chrono::steady_clock::now();
    task();
    busy += std::chrono::steady_clock::now() - start;
  }
}

void Host::on_loop(Duration delay, Task task) {
  enqueue(delay, [this, task = std::move(task)] {
    if (!stopped_) task();
  });
}

void Host::post(Task task) {
  on_loop({}, [this, then = stops_, task = std::move(task)] {
    if (then == stops_) task();
  });
}

std::unique_ptr<net::Pending> Host::after(Duration delay, Task task) {
  struct Timer : net::Pending {
    std::shared_ptr<Task> task;
  };
  auto timer = std::make_unique<Timer>();
  timer->task = std::make_shared<Task>(std::move(task));
  on_loop(delay, [weak = std::weak_ptr(timer->task)] {
    if (const auto due = weak.lock()) (*due)();
  });
  return timer;
}

void Host::run(Duration delay, Task program) {
  ++world_.programs_;
  thread_ = std::thread([this, program = std::move(program)] {
    baton_.acquire();
    OneCore::move_to(world_.core_);
    program();
    --world_.programs_;
    world_.baton_.release();
  });
  asleep_ = true;
  wake_after(delay);
}

void Host::wake_after(Duration delay) {
  enqueue(delay, [this, nap = naps_] {
    if (!asleep_ || nap != naps_) return;
    asleep_ = false;
    ++naps_;
    baton_.release();
    world_.baton_.acquire();
  });
}

// The program wakes a little later, so that messages can pile up as they do for real.
void Host::ring() {
  ++rings_;
  if (asleep_ && naps_ > 0) wake_after(world_.between(Duration{}, std::chrono::microseconds(300)));
}

void Host::wait(std::uint32_t seen, Duration limit) {
  if (seen != rings_) return;
  asleep_ = true;
  wake_after(limit);
  world_.baton_.release();
  baton_.acquire();
}

void Host::sleep(Duration time) {
  for (const Duration end = now() + time; now() < end;) wait(rings_, end - now());
}

std::string Host::random_hex(std::size_t bytes) {
  std::string text;
  for (std::size_t i = 0; i < bytes; ++i) text += fmt::format("{:02x}", world_.between(0, 255));
  return text;
}

std::optional<std::string> Host::read_file(const std::string& path, std::size_t) {
  const auto found = world_.files.find(path);
  return found == world_.files.end() ? std::nullopt : std::optional(found->second);
}

void Host::write_file(const std::string& path, const std::string& content) {
  if (world_.disk_full) throw Error(fmt::format("cannot write {}: No space left on device", path));
  if (crashed_) return;
  world_.files[path] = content;
  world_.on_store();
}

}  // namespace libatoll::sim
