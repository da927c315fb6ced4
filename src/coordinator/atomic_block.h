#pragma once

#include <map>
#include <optional>

#include "coordinator/roster.h"

namespace libatoll::coordinator {

/// The round behind Group::atomic. Every member of the view takes part. The coordinator cannot cut
/// a user's function short, so it hears every survivor's vote before it decides.
class AtomicBlock {
 public:
  AtomicBlock(Roster& roster, Ledger& ledger, Output& output)
      : roster_(roster), ledger_(ledger), output_(output) {}

  bool open() const { return epoch_ != 0; }
  std::vector<PeerId> entrants() const;

  void vote(PeerId id, const Vote& vote);
  /// Tells those still in the block of those that have come out of it.
  void call_in();
  /// For a peer that disconnects or withdraws.
  void drop(PeerId id);
  /// `may_begin` is false while the links are in doubt.
  void advance(bool may_begin);
  /// After a restart, once the requests are in again: goes on with the attempt that was under way.
  void recover(const std::map<PeerId, Recap>& recaps);

 private:
  void decide();
  void begin(const std::vector<PeerId>& ids);

  Roster& roster_;
  Ledger& ledger_;
  Output& output_;
  Epoch epoch_ = 0;
  std::map<PeerId, std::optional<Outcome>> votes_;
};

}  // namespace libatoll::coordinator
