#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "coordinator/ledger.h"

namespace libatoll::coordinator {

struct Peer {
  Member member;
  bool in_view = false;
  bool was_in_view = false;
  bool visiting = false;  ///< It is outside the view, and is told what the view would be with it.
  std::string invite;
  bool returning = false;                     ///< It was removed before, under another id.
  std::optional<Enter> entry;                 ///< Its open request.
  std::pair<Ticket, int> last_commit{0, -1};  ///< With its run.
  std::set<PeerId> told;  ///< Those whose open requests it knows to wait for it.
  std::set<PeerId> follows;
  std::optional<Halt> gave_up;  ///< In this view, with only its followers told.

  bool wants(Purpose purpose) const { return entry && entry->purpose == purpose; }
};

/// Who is connected, and which of them form the view. Lists of peers are in slot order.
class Roster {
 public:
  /// The ledger's view is there from the start, and its peers are expected back.
  Roster(Settings settings, Ledger& ledger, Output& output);

  const Settings& settings() const { return settings_; }
  /// No more peers are to come than `count`, as far as a launcher can tell.
  bool complete_with(std::size_t count) const {
    return settings_.launched && static_cast<int>(count) + absent_ >= settings_.peers;
  }

  const std::map<PeerId, Peer>& peers() const { return peers_; }
  bool has(PeerId id) const { return peers_.contains(id); }
  Peer& at(PeerId id) { return peers_.at(id); }
  const std::string& name(PeerId id) const { return peers_.at(id).member.name; }

  template <class Predicate>
  std::vector<PeerId> select(Predicate wanted) const {
    std::vector<PeerId> found;
    for (const auto& [slot, peer] : by_slot_) {
      if (wanted(*peer)) found.push_back(peer->member.id);
    }
    return found;
  }
  std::vector<PeerId> view() const {
    return select([](const Peer& peer) { return peer.in_view; });
  }
  /// At most one.
  std::vector<PeerId> named(const std::string& name) const {
    return select([&](const Peer& peer) { return peer.member.name == name; });
  }
  /// Those outside the view that wait to get in.
  std::vector<PeerId> waiting() const {
    return select([](const Peer& peer) { return !peer.in_view && peer.wants(Purpose::heal); });
  }

  /// Gives a newcomer its name and slot, or refuses it and returns false.
  bool add(PeerId id, const Hello& hello);
  /// The same for a guest, whom the roster knows only by that slot.
  std::optional<Member> lend_slot(PeerId id, const Hello& hello);
  bool has_slot_for(const Hello& hello) const { return choose_slot(hello).has_value(); }
  void return_slot(int slot) { lent_.erase(slot); }
  int slots() const;
  /// Answers a Hello, and closes the connection.
  void refuse(PeerId id, Failure failure, const std::string& reason);
  /// `at` is where a peer stood that left by itself.
  void remove(PeerId id, const std::string& reason, const std::optional<Position>& at = {});
  /// Removes a peer that may be alive, and tells it why.
  void evict(PeerId id, Failure failure, const std::string& reason);
  /// Takes a peer out of the view, but keeps its connection.
  void exclude(PeerId id);
  /// Tells a peer outside the view what the view would be with it, and the view of that peer.
  void introduce(PeerId id);
  void welcome(PeerId id, bool resumed);
  /// Tells a peer that has heard of view `heard` what it may have missed.
  void bring_up_to_date(PeerId id, Epoch heard);
  /// A peer that the first view waits for will never come.
  void expect_one_less() { ++absent_; }

  /// If nobody is in the view and enough peers are connected, they become the view.
  void form();
  /// Publishes a new view if the current one is stale or there are newcomers for it.
  void refresh(const std::vector<PeerId>& newcomers = {});
  void publish(const std::vector<PeerId>& newcomers);
  /// Whether some plain collective of the view can never complete.
  bool stale() const { return horizon_.has_value(); }
  Epoch view_epoch() const { return ledger_.view.epoch; }
  Epoch next_epoch();

  /// Tells the view that a peer gave up the collective at `at`, and all that follow.
  void abandon(PeerId id, const Position& at, const std::string& detail);
  void follow(PeerId id, const std::vector<PeerId>& others);
  /// Tells each of `awaited`, once, that one of `waiting` waits for it in `what`, and so does each
  /// that it follows.
  void call_in(const std::vector<PeerId>& waiting, const std::vector<PeerId>& awaited,
               const std::string& what);

  void send(PeerId id, ToPeer message) {
    output_.letters.push_back({{{id, 0}}, std::move(message)});
  }
  void send(const std::vector<PeerId>& ids, ToPeer message);
  void note(bool warning, std::string text) { output_.notes.push_back({warning, std::move(text)}); }
  /// These answer the open requests of peers. All but the first close them.
  void begin(const std::vector<PeerId>& ids, Begin begin);
  void commit(const std::vector<PeerId>& ids, Commit commit);
  void dismiss(PeerId id, Failure failure, const std::string& reason);
  void send_back(PeerId id, Behind behind) { answer({id}, std::move(behind), true); }

 private:
  bool is_taken(int slot) const { return by_slot_.contains(slot) || lent_.contains(slot); }
  std::optional<int> choose_slot(const Hello& hello) const;
  std::optional<Member> seat(PeerId id, const Hello& hello);
  void answer(const std::vector<PeerId>& ids, ToPeer message, bool closes);
  void send_preview(PeerId id);
  std::vector<PeerId> visitors() const;
  void halt(const Halt& halt);
  Position in_current_view(Position at) const;
  View describe(Epoch epoch, const std::vector<PeerId>& ids) const;

  Settings settings_;
  Ledger& ledger_;
  Output& output_;
  std::map<PeerId, Peer> peers_;
  std::map<int, const Peer*> by_slot_;
  std::set<int> lent_;
  Epoch epoch_;
  std::optional<std::uint64_t> horizon_;  // The view's first collective that cannot complete.
  int absent_ = 0;
  int slots_used_ = 0;
};

}  // namespace libatoll::coordinator
