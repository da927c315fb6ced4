#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "atoll/error.h"
#include "base/thread_pool.h"
#include "coordinator/invite.h"
#include "coordinator/line.h"
#include "engines/engine.h"
#include "group/device_links.h"
#include "group/dispatcher.h"
#include "group/mailbox.h"
#include "group/port.h"
#include "group/staging.h"
#include "group/team.h"
#include "net/env.h"

namespace libatoll {

namespace engines {
class LocalPort;
}
namespace net {
class Files;
}
class Wire;
namespace windows {
class Service;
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
  /// Whether calls may run on a thread of their own. The simulator has none.
  bool background = true;
  /// Makes the port for shared memory, if there is to be one.
  std::function<std::unique_ptr<engines::LocalPort>()> local_port;
  /// Where checkpoints go. Null is this machine's file system.
  std::shared_ptr<net::Files> files;
  /// Let go when the session closes.
  std::shared_ptr<void> claim;
  /// Says whether this is a forked copy of the process that opened the session.
  std::function<bool()> forked = [] { return false; };
  /// The slot of a peer that is alone.
  int slot = 0;
};

/// The coordinator has removed this peer, and would take it back.
class Removed : public Error {
 public:
  using Error::Error;
};

/// One peer's side of a run: its line to the coordinator, its engine, and what it knows of the
/// view. The loop only queues messages. They take effect in poll(), on the thread that the
/// Dispatcher lets drive. Unless they say otherwise, calls are for that thread.
class Session {
 public:
  using Decision = std::variant<coordinator::Begin, coordinator::Commit, coordinator::Dismissal,
                                coordinator::Behind, coordinator::Lodging>;

  static constexpr net::Duration kInterruptPeriod = std::chrono::milliseconds(100);

  /// A caller's right to make blocking calls. A thread that has it may take it again.
  class Floor {
   public:
    explicit Floor(Session& session);

   private:
    std::unique_lock<std::recursive_mutex> lock_;
  };

  /// That, and the right to drive, once the collectives that were started earlier are done.
  class Turn {
   public:
    /// `orderly` is Dispatcher::take's.
    explicit Turn(Session& session, bool orderly = true);
    ~Turn() { session_.dispatcher_.give(); }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Floor floor_;
    Session& session_;
  };

  /// Starts the Env, and returns once there is a view.
  static std::shared_ptr<Session> open(std::shared_ptr<net::Env> env, SessionOptions options);
  ~Session();

  void close();
  bool closed() const { return closing_; }
  /// Throws in a forked child.
  void check_process() const;

  /// After Removed: connects as a new peer with the same name, outside the view. Subgroups and
  /// messages end. Throws once that has got nowhere for the session's patience.
  void rejoin();
  bool has_coordinator() const { return line_->connected(); }

  net::Env& env() const { return *env_; }
  ThreadPool& pool() { return *pool_; }
  const SessionOptions& options() const { return options_; }
  const coordinator::Welcome& self() const { return welcome_; }
  const coordinator::View& view() const { return view_; }
  std::string_view engine_name() const { return devices_.in_use() ? "nccl" : engine_name_; }
  Staging& staging() { return staging_; }
  DeviceLinks& devices() { return devices_; }
  std::string name_of(coordinator::PeerId id) const;

  /// Safe on any thread, as are the next three.
  Dispatcher& dispatcher() { return dispatcher_; }
  Mailbox& mailbox() { return mailbox_; }
  const std::shared_ptr<Team>& everyone() const { return everyone_; }
  int slots() const { return slots_; }

  /// It follows the view from now on.
  std::shared_ptr<Team> make_team(std::uint64_t id, std::vector<coordinator::PeerId> members);
  /// Never the same twice.
  std::uint64_t next_number() { return ++numbers_; }

  /// Null when alone.
  engines::Engine* engine() const { return engine_.get(); }
  /// Null until the link is up.
  Port* port(coordinator::PeerId id);

  // Waiting.

  /// Takes in the coordinator's messages. Throws if this peer is out of the run, or closed.
  void poll();
  /// `polling` is like `none`, but for something that rings no bell.
  enum class Progress { none, polling, some, done };
  /// Calls `step` until it is done, carries messages in between, and sleeps while neither makes
  /// progress. A long wait is logged with what `awaited` says. `exchanging` says that the step
  /// reads the links. Frames that it has seen but not released may have moved by its next call.
  void drive(const std::function<Progress()>& step, const std::function<std::string()>& awaited,
             bool exchanging = false);

  /// What else ends a drive(), by an exception.
  struct Bounds {
    std::optional<net::Duration> deadline;
    const std::atomic<bool>* cancelled = nullptr;
    const std::function<void()>* check = nullptr;
  } bounds;

  // Plain collectives.

  coordinator::Position position() const { return {view_.epoch, sequence_, dealings_}; }
  coordinator::Dealings& dealings(coordinator::PeerId id) { return dealings_[id]; }
  /// How many collectives this peer and that one have completed together in the view.
  std::uint64_t sequence_with(coordinator::PeerId id) const;
  /// Asks the coordinator for all that keeps these peers from a call.
  void follow(std::span<const coordinator::PeerId> ids);
  /// Moves to the newest view, and says whether there was one.
  bool adopt_view();
  void await_view();
  /// Outside the view: waits for a link to each member, so that no round fails for want of one.
  void await_links();
  /// Throws Refused for a guest.
  void require_owner() const;
  /// Throws if this peer is outside the view.
  void require_membership() const;
  /// The same, after it has adopted the newest.
  void require_view();
  /// Throws unless a collective can start.
  void open_collective(const Team& team);
  void complete_collective(const Team& team);
  void abandon_collective();
  /// The coordinator has moved the current collective to a new view.
  struct Replaced {};
  /// Throws PeerLost, Mismatch or Replaced if the current collective cannot complete.
  void check_halts(const Team& team) const;
  /// Throws PeerLost if a peer will send no more than the `received` messages. For a caller that is
  /// `blocked`, also throws Mismatch if that peer waits for it first.
  void check_sender(coordinator::PeerId id, std::uint64_t received, bool blocked) const;
  /// Whether that peer is known to wait in a request, such as an atomic block.
  bool has_entered(coordinator::PeerId id) const;
  /// Throws PeerLost if this peer is known to have left.
  void check_present(coordinator::PeerId id) const;
  const std::vector<coordinator::Halt>& halts() const { return halts_; }
  /// Whether that peer has completed the current collective, and then left.
  bool has_left_after(coordinator::PeerId id) const;

  /// For Wire::turn_away, which a drive() calls now and then once there has been a neighbor
  /// operation.
  struct Strays {
    std::optional<net::Duration> due;
    /// Whether the neighbor operation that is under way, if any, does without that peer.
    std::function<bool(coordinator::PeerId)> left_out;
  } strays;

  // Requests: heal, atomic blocks and rounds.

  void enter(coordinator::Purpose purpose, coordinator::Report report = {});
  bool has_decision() const { return decision_.has_value(); }
  /// The newest decision on the open request. Adopts the view that came with it.
  Decision await_decision();
  void vote(coordinator::Epoch epoch, coordinator::Outcome outcome, std::string reason = {},
            coordinator::Screening screening = {});
  /// Takes back any open request, and drops out of `run` unless it is -1.
  void withdraw(int run = -1);
  [[noreturn]] static void raise(const coordinator::Dismissal& dismissal);

  /// Whether a round waits for this peer's next step, or it is out of the run. Very cheap.
  bool called_in() const { return called_in_ || is_out(); }
  /// Whether a newcomer to gossip waits for a round.
  bool is_asked() const { return asked_; }
  bool is_out() const { return left_ || line_->closed(); }
  const std::vector<coordinator::PeerId>& followers() const { return followers_; }

  // Guests and their hosts.

  bool is_guest() const { return welcome_.guest; }
  /// This owner's, and a number that changes with them.
  const std::vector<coordinator::Member>& guests() const { return guests_; }
  std::uint64_t guests_version() const { return guests_version_; }
  void tell(coordinator::FromPeer message) { line_->send(std::move(message)); }
  /// For a guest: the newest commit that it has not taken yet.
  std::optional<coordinator::Commit> take_bulletin() { return std::exchange(bulletin_, {}); }
  /// Whether its update from that round is wanted now, or is too late. Very cheap.
  bool is_due(std::int64_t round) const { return due_ >= round; }
  /// Whether the owners have left its run.
  bool is_over() const { return over_; }
  /// A guest is never in a view, so it says itself when it is back in the run.
  void note_admission() { outside_since_.reset(); }

  /// From the first window on.
  std::shared_ptr<windows::Service> windows;

  /// Set while this peer is an island: islands::Crossing::exchange() for the selected fragment.
  std::function<bool(Wire&, coordinator::Epoch, const std::vector<bool>& contributes,
                     std::span<const float> shares)>
      crossing;

  /// A peer is in one run at a time.
  std::atomic<bool> in_run = false;
  /// This peer trains on during a round. So do the others that have entered it, and may still send.
  std::atomic<bool> in_flight = false;
  int runs_passed = 0;
  /// Owners score different numbers of updates, so no call of theirs could match another's.
  std::atomic<bool> scoring = false;

  /// The attempt at an atomic block that is under way. The rest belongs to its thread.
  struct Block {
    std::atomic<std::thread::id> thread;
    std::vector<std::function<void()>> on_commit;
    std::vector<std::shared_ptr<Job>> started;  ///< Its async collectives.
  } block;

 private:
  Session(std::shared_ptr<net::Env> env, SessionOptions options)
      : env_(std::move(env)), options_(std::move(options)) {}

  void start();
  void connect(std::optional<int> former_slot);
  void observe(const coordinator::ToPeer& message);
  void forget_all();
  void wait(std::uint32_t seen, net::Duration limit);
  void disconnect();
  void take(coordinator::ToPeer message);
  void decide(coordinator::Ticket ticket, Decision decision);
  void check_bounds(net::Duration now, const std::function<std::string()>& awaited) const;
  bool applies(const coordinator::Halt& halt, const Team& team) const;
  coordinator::Dealings dealings_of(const coordinator::Halt& halt) const;
  [[noreturn]] void raise_entered(const coordinator::Halt& halt, std::string_view doing) const;

  std::shared_ptr<net::Env> env_;
  SessionOptions options_;
  std::unique_ptr<engines::Engine> engine_;  // Null when alone.
  std::unique_ptr<coordinator::Line> line_;  // May be null once it has left.
  std::unique_ptr<ThreadPool> pool_;
  Staging staging_;
  DeviceLinks devices_{options_.nccl};
  std::string_view engine_name_ = "stream";

  std::recursive_mutex floor_;
  std::atomic<bool> closing_ = false;
  std::atomic<bool> left_ = false;
  Dispatcher dispatcher_{*this, options_.background};
  Mailbox mailbox_{*this};
  const std::shared_ptr<Team> everyone_ = std::make_shared<Team>();
  std::vector<std::weak_ptr<Team>> teams_;
  std::atomic<int> slots_ = 0;
  std::uint64_t numbers_ = 0;

  coordinator::Welcome welcome_;
  coordinator::View view_;
  std::optional<coordinator::View> next_view_;
  std::map<coordinator::PeerId, Port> ports_;
  std::map<coordinator::PeerId, coordinator::Dealings> dealings_;
  std::set<coordinator::PeerId> followed_;
  std::uint64_t sequence_ = 0;
  bool abandoned_ = false;
  bool was_in_view_ = false;
  std::vector<coordinator::Halt> halts_;

  coordinator::Ticket ticket_ = 0;
  coordinator::Ticket withdrawal_ = 0;  // Until it is confirmed, being called in is old news.
  std::optional<Decision> decision_;
  std::optional<coordinator::Dismissal> removal_;

  std::atomic<bool> called_in_ = false;
  std::atomic<bool> asked_ = false;
  std::vector<coordinator::PeerId> followers_;
  std::optional<net::Duration> outside_since_;

  std::vector<coordinator::Member> guests_;
  std::uint64_t guests_version_ = 0;
  std::optional<coordinator::Commit> bulletin_;
  bool over_ = false;
  std::atomic<std::int64_t> due_ = -1;
  bool has_followers_ = false;  // These two are the loop's.
  bool has_guests_ = false;
};

}  // namespace libatoll
