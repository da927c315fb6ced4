#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "group/message.h"

namespace libatoll {

class Mailbox;
class Session;

/// Frames of one kind, such as a run's state, which travel beside all else as messages do.
class Errand {
 public:
  /// Says whether anything moved. `dig` is for Port::deliver.
  virtual bool pump(bool dig) = 0;
  virtual void take(coordinator::PeerId from, const net::Header& header,
                    std::span<const std::byte> payload) = 0;

  // These are for services only.

  /// The session has moved to a new view.
  virtual void follow_view() {}
  /// It will not be pumped again until there is one.
  virtual void fail(const std::exception_ptr& /*error*/) {}
  /// One that says so after a pump needs none until the next Mailbox::serve().
  virtual bool idle() { return false; }

 protected:
  ~Errand() = default;
};

/// Makes an errand the mailbox's for as long as it lives.
class Listening {
 public:
  Listening(Mailbox& mailbox, Errand* errand);
  ~Listening();
  Listening(const Listening&) = delete;
  Listening& operator=(const Listening&) = delete;

 private:
  Mailbox& mailbox_;
  Errand* earlier_;
};

/// A peer's sends and receives. They advance whenever the session is driven, whatever for.
///
/// A message normally waits in its link, so a sender waits for a slow receiver. It is taken in
/// early only where that could otherwise hold both up. Only post() and busy() are for any thread;
/// the rest are the driver's.
class Mailbox {
 public:
  /// The most that it holds of messages that no recv has asked for.
  static constexpr std::size_t kMostUnclaimed = std::size_t{8} << 30;

  explicit Mailbox(Session& session) : session_(session) {}

  void post(std::shared_ptr<Job> job);
  bool busy() const { return unfinished_ > 0 || serving_ || (errand_is_due && errand_ != nullptr); }

  /// For any thread. Gives the last errand, which is not used again.
  Errand* set_errand(Errand* errand);
  /// While this is so, which any thread may say, the mailbox is busy with its errand.
  std::atomic<bool> errand_is_due = false;

  static bool is_served(net::Kind kind) {
    return kind == net::Kind::window || kind == net::Kind::gossip;
  }
  /// For any thread. Gives all frames of such a kind to `service`, or with null drops them. A
  /// service keeps the mailbox busy, but after fail_all() only from the next serve() or view.
  void serve(net::Kind kind, Errand* service);
  void follow_view();

  /// Addresses what was posted, by the current view.
  void admit();
  /// Says whether anything moved. While the driver is `exchanging` other frames, those are set
  /// aside only if it is also `stalled`. That also makes it take in messages that nobody has asked
  /// for.
  bool pump(bool exchanging, bool stalled);
  void take(coordinator::PeerId from, const net::Header& header, const std::byte* payload);

  /// The soonest of any call.
  std::optional<net::Duration> deadline() const { return deadline_; }
  /// For a service's pump(): asks for the next by then.
  void wake_by(net::Duration time) { deadline_ = std::min(deadline_.value_or(time), time); }
  /// Those that a caller is blocked on.
  std::string awaited() const;

  void fail_all(const std::exception_ptr& error);
  /// Ends every call, and drops the messages of earlier views.
  void restart();
  void forget(coordinator::PeerId peer);

 private:
  struct Correspondent {
    std::list<Sending> outbox;
    std::list<std::shared_ptr<Job>> asking;
    std::list<Letter> inbox;  // Only the last can be incomplete.
    std::uint64_t ended = 0;  // Messages from it, whole or cut short.
  };

  void address(std::shared_ptr<Job> job);
  bool send(coordinator::PeerId id, Correspondent& peer);
  bool receive(coordinator::PeerId id, Correspondent& peer, bool dig);
  void match(Correspondent& peer);
  void settle(Correspondent& peer, std::list<Letter>::iterator letter);
  /// Ends the calls for which `reason` gives an error.
  template <class Reason>
  void fail(coordinator::PeerId id, Correspondent& peer, Reason reason);
  void check(coordinator::PeerId id, const Correspondent& peer, const Job& job, bool dead);
  void finish(const std::shared_ptr<Job>& job, std::exception_ptr error = nullptr);

  Session& session_;
  std::map<coordinator::PeerId, Correspondent> peers_;
  std::size_t unclaimed_ = 0;
  coordinator::Epoch first_view_ = 0;
  std::optional<net::Duration> deadline_;
  std::size_t finished_ = 0;

  std::recursive_mutex errand_mutex_;  // Held while it or a service is in use.
  std::atomic<Errand*> errand_ = nullptr;
  std::map<net::Kind, Errand*> services_;
  std::atomic<bool> serving_ = false;
  std::atomic<int> unfinished_ = 0;
  std::mutex mutex_;  // Guards posted_.
  std::vector<std::shared_ptr<Job>> posted_;
};

}  // namespace libatoll
