#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "base/thread_pool.h"
#include "coordinator/invite.h"
#include "coordinator/line.h"
#include "engines/engine.h"
#include "group/device_links.h"
#include "group/staging.h"
#include "net/env.h"

namespace libatoll {

namespace engines {
class LocalPort;
}

struct SessionOptions {
  std::optional<coordinator::Invite> invite;  ///< With none, the peer is alone.
  std::string name;
  std::string engine = "stream";  ///< For host memory.
  net::Address listen;
  std::optional<net::Address> advertise;
  net::Duration patience = std::chrono::minutes(10);
  std::function<void()> check_interrupt;
  DeviceLinks::Use nccl = DeviceLinks::Use::never;
  /// 0 shares this host's cores among its peers.
  std::size_t threads = 0;
  /// Let go when the session closes.
  std::shared_ptr<void> claim;
  /// Says whether this is a forked copy of the process that opened the session.
  std::function<bool()> forked = [] { return false; };
};

/// One peer's side of a run: its line to the coordinator, its engine, and what it knows of the
/// view. The loop only queues messages. They take effect in poll(), on the thread that holds a
/// Turn.
class Session {
 public:
  using Decision = std::variant<coordinator::Begin, coordinator::Commit, coordinator::Dismissal>;

  /// The right to call a session. A thread that has it may take it again.
  class Turn {
   public:
    explicit Turn(Session& session);

   private:
    std::unique_lock<std::recursive_mutex> lock_;
  };

  /// Starts the Env, and returns once there is a view. `local` may be null.
  static std::shared_ptr<Session> open(std::shared_ptr<net::Env> env, SessionOptions options,
                                       std::unique_ptr<engines::LocalPort> local);
  ~Session();

  void close();
  bool closed() const { return closing_; }
  /// Throws in a forked child.
  void check_process() const;

  net::Env& env() const { return *env_; }
  ThreadPool& pool() { return *pool_; }
  const SessionOptions& options() const { return options_; }
  const coordinator::Welcome& self() const { return welcome_; }
  const coordinator::View& view() const { return view_; }
  std::string_view engine_name() const { return devices_.in_use() ? "nccl" : engine_name_; }
  Staging& staging() { return staging_; }
  DeviceLinks& devices() { return devices_; }
  std::string name_of(coordinator::PeerId id) const;

  /// Copies that other threads may read during a call.
  struct Standing {
    std::atomic<int> rank, size, local_rank, local_size, slots;
  };
  const Standing& standing() const { return standing_; }

  /// Null until it is up.
  engines::Link* link(coordinator::PeerId id);

  // Waiting.

  /// Takes in the coordinator's messages. Throws if this peer is out of the run, or closed.
  void poll();
  /// `polling` is like `none`, but for something that rings no bell.
  enum class Progress { none, polling, some, done };
  /// Calls `step` until it is done, and sleeps while it makes no progress. A long wait is logged
  /// with what `awaited` says.
  void drive(const std::function<Progress()>& step, const std::function<std::string()>& awaited);

  // Plain collectives.

  coordinator::Position position() const { return {view_.epoch, sequence_}; }
  /// Moves to the newest view, and says whether there was one.
  bool adopt_view();
  void await_view();
  /// Adopts the newest view, and throws if this peer is outside it.
  void require_view();
  /// Throws unless a collective can start.
  void open_collective();
  void complete_collective() { ++sequence_; }
  void abandon_collective();
  /// The coordinator has moved the current collective to a new view.
  struct Replaced {};
  /// Throws PeerLost, Mismatch or Replaced if the current collective cannot complete.
  void check_halts() const;
  /// Throws PeerLost if this peer is known to have left.
  void check_present(coordinator::PeerId id) const;

  // Requests: heal, atomic blocks and rounds.

  void enter(coordinator::Purpose purpose, coordinator::Report report = {});
  bool has_decision() const { return decision_.has_value(); }
  /// The newest decision on the open request. Adopts the view that came with it.
  Decision await_decision();
  void vote(coordinator::Epoch epoch, coordinator::Outcome outcome, std::string reason = {});
  /// Takes back any open request, and drops out of `run` unless it is -1.
  void withdraw(int run = -1);
  [[noreturn]] static void raise(const coordinator::Dismissal& dismissal);

  /// Set while an atomic block runs: what to do when it commits.
  std::optional<std::vector<std::function<void()>>> deferred;

 private:
  Session(std::shared_ptr<net::Env> env, SessionOptions options)
      : env_(std::move(env)), options_(std::move(options)) {}

  void start(std::unique_ptr<engines::LocalPort> local);
  void wait(std::uint32_t seen, net::Duration limit);
  void take(coordinator::ToPeer message);
  void decide(coordinator::Ticket ticket, Decision decision);
  bool applies(const coordinator::Halt& halt) const;

  std::shared_ptr<net::Env> env_;
  SessionOptions options_;
  std::unique_ptr<engines::Engine> engine_;  // Null when alone.
  std::unique_ptr<coordinator::Line> line_;  // Null once closed.
  std::unique_ptr<ThreadPool> pool_;
  Staging staging_;
  DeviceLinks devices_{options_.nccl};
  std::string_view engine_name_ = "stream";

  std::recursive_mutex turn_;
  std::atomic<bool> closing_ = false;
  bool interrupting_ = false;
  Standing standing_{};

  coordinator::Welcome welcome_;
  coordinator::View view_;
  std::optional<coordinator::View> next_view_;
  std::map<coordinator::PeerId, std::shared_ptr<engines::Link>> links_;
  std::uint64_t sequence_ = 0;
  bool abandoned_ = false;
  bool was_in_view_ = false;
  std::vector<coordinator::Halt> halts_;

  coordinator::Ticket ticket_ = 0;
  coordinator::Ticket withdrawal_ = 0;  // Until it is confirmed, being called in is old news.
  std::optional<Decision> decision_;
  std::optional<coordinator::Dismissal> removal_;
};

}  // namespace libatoll
