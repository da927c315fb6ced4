#pragma once

#include <atomic>
#include <list>
#include <map>
#include <mutex>

#include "group/message.h"

namespace libatoll {

class Session;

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
  bool busy() const { return unfinished_ > 0; }

  /// Addresses what was posted, by the current view.
  void admit();
  /// Says whether anything moved. While the driver is `exchanging` other frames, those are set
  /// aside only if it is also `stalled`. That also makes it take in messages that nobody has asked
  /// for.
  bool pump(bool exchanging, bool stalled);
  void take(coordinator::PeerId from, const net::Header& header, const std::byte* payload);

  /// The soonest of any call.
  std::optional<net::Duration> deadline() const { return deadline_; }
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

  std::atomic<int> unfinished_ = 0;
  std::mutex mutex_;  // Guards posted_.
  std::vector<std::shared_ptr<Job>> posted_;
};

}  // namespace libatoll
