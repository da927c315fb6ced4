#pragma once

#include <atomic>
#include <chrono>

#include "cli/etcd.h"
#include "coordinator/shelf.h"

namespace libatoll::cli {

/// A run's files in etcd, for a coordinator that only reads them. Reads throw EtcdSilent.
class EtcdShelf : public coordinator::Shelf {
 public:
  EtcdShelf(Etcd& etcd, std::string prefix, Etcd::GiveUp give_up)
      : etcd_(etcd), prefix_(std::move(prefix)), give_up_(std::move(give_up)) {}

  std::optional<std::string> read(const std::string& name) override;
  void write(const std::string& name, const std::string& text) override;
  std::string place_of(const std::string& name) const override;

 private:
  Etcd& etcd_;
  std::string prefix_;
  Etcd::GiveUp give_up_;
};

/// The time for which one coordinator leads, and the shelf that it may write meanwhile.
///
/// The key PREFIX/leader lives as long as the leader's lease, and holds that lease's id and a count
/// of its writes. Each write is a transaction that compares both and advances the count. So a write
/// fails once another leads, and one that was sent twice cannot undo a later one.
///
/// Not every decision is written, so a term also ends by this machine's clock, before etcd could
/// begin the next. Its calls throw Deposed from then on. One thread may use it as a shelf while
/// another makes the other calls.
class Term final : public coordinator::Shelf {
 public:
  using Clock = std::chrono::steady_clock;

  /// Null if another coordinator leads. Throws EtcdSilent.
  static std::shared_ptr<Term> begin(Etcd& etcd, const std::string& prefix, double silence,
                                     const Etcd::GiveUp& give_up);

  std::optional<std::string> read(const std::string& name) override;
  void write(const std::string& name, const std::string& text) override;
  std::string place_of(const std::string& name) const override;

  /// Call it every period(). It tries for as long as the term lasts, or until `give_up` says so.
  void renew(const Etcd::GiveUp& give_up);
  Clock::duration period() const { return length_ / 5; }
  bool over() const { return ended_ || Clock::now() >= ends_.load(); }
  /// Makes a call that waits for etcd throw.
  void end() { ended_ = true; }
  /// Lets a standby take over at once, if etcd can be reached. The server must have stopped.
  void hand_over();

 private:
  Term(Etcd& etcd, std::string prefix, Etcd::Lease lease, Clock::duration length)
      : etcd_(etcd), prefix_(std::move(prefix)), lease_(std::move(lease)), length_(length) {}

  std::string mark(std::uint64_t writes) const { return lease_ + ' ' + std::to_string(writes); }
  void extend(Clock::time_point asked);
  template <class Action>
  auto within_term(Action action);

  Etcd& etcd_;
  std::string prefix_;
  Etcd::Lease lease_;
  Clock::duration length_;
  std::uint64_t writes_ = 0;
  std::atomic<Clock::time_point> ends_;
  std::atomic<bool> ended_ = false;
  std::mutex mutex_;  // For the next.
  std::string why_ended_;
};

}  // namespace libatoll::cli
