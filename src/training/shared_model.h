#pragma once

#include <memory>

#include "atoll/diloco.h"
#include "kernels/fragments.h"
#include "training/buffers.h"
#include "training/defense.h"
#include "training/frozen.h"
#include "training/member.h"
#include "training/tensors.h"

namespace libatoll::training {

/// Reads a piece of the state, and gives none of it if it is all zeros, as the momentum is for a
/// run's first rounds.
std::span<const std::byte> read_piece(kernels::Replica& replica, std::size_t offset,
                                      std::span<std::byte> room);

/// This peer's copy of the run's state, beside the caller's tensors, and its part in an attempt at
/// a round. The caller's trained tensors and buffers change only in commit(), land(), the swaps and
/// Zeno's scoring.
///
/// Round n is about fragment (n - 1) mod `fragments`.
class SharedModel {
 public:
  /// Starts as a copy of the caller's model. Throws std::invalid_argument.
  SharedModel(Model model, const DiLoCoOptions& options, Session& session);

  void describe(coordinator::Spec& spec) const { tensors_.describe(spec); }
  Compression codec() const { return compression_; }
  bool usable() const { return usable_; }
  bool wants_nccl() { return replica_->on_device() != nullptr && links_.wanted(trained_[0].place); }
  std::uint64_t fingerprint();

  /// Whether the state in memory is still what was committed. This reads all of it.
  bool verify();
  /// Whether it has been overwritten or damaged since the last commit, and so is no longer that.
  bool spoiled() const { return fetched_; }
  void spoil() { fetched_ = true; }

  /// The result that the last round applied, for as long as it is at hand.
  struct Applied {
    enum class Kind : std::uint8_t { gone, nothing, plain, momentum } kind = Kind::gone;
    std::vector<std::vector<std::byte>> copy;  ///< By chunk, if the replica has it no more.
  };
  const Applied& applied() const { return applied_; }

  /// Makes the caller's model the shared one.
  void capture();
  /// Asks the caller where its tensors are now.
  void locate();
  /// Opens a round, and gives the buffers that have changed since the last.
  std::vector<std::uint32_t> collect() { return buffers_.collect(); }
  bool parameters_moved() { return replica_->moved(); }

  /// Runs the transform on the update that the tensors hold for that round.
  void transform(const Transform& transform, std::int64_t round);

  /// Readies the replica for that round, which ends the last result unless somebody may need it.
  void select(std::int64_t round);
  /// Takes the update for that round aside. Until land(), an attempt may run on another thread, and
  /// reaches the tensors only through `attend`.
  void freeze(std::int64_t round, Attend attend);
  /// Runs `use` with the tensors located, on the training thread.
  void attend(const std::function<void()>& use);

  /// Under a defense: what adds this owner's guests' updates to its own.
  struct Guard {
    Defense& defense;
    std::function<void(Offers&)> add_guests;
    /// Zeno's last point may stay in the tensors: the caller calls put_back() if no commit comes.
    bool leaves_point = false;
  };
  /// Gives or fetches the state as `begin` says, exchanges the updates, and says how to vote.
  Ballot attempt(Wire& wire, const coordinator::Begin& begin, const kernels::OuterStep& step,
                 const Guard* guard);
  /// Applies the last attempt's result, if it has one, and writes the shared model to the tensors.
  void commit(bool counted);
  /// The two halves of that. After a freeze(), the first leaves the tensors alone.
  void advance(bool counted);
  void land(kernels::Landing how);
  /// With topk: a round has committed, and this peer may have brought an update to it.
  void settle_feedback(const coordinator::Record& record);
  /// Gives the tensors the bits that they had before Zeno scored, unless a commit has come since.
  void put_back();
  /// Lets the caller reset its optimizer.
  void repair() const { tensors_.repair(); }

  /// Puts the shared buffers back if the caller's are no longer finite.
  void mend_buffers();

  // For guests.
  std::size_t fragments() const { return fragments_; }
  Flat form(std::int64_t round) const { return {fragment_of(round).views, compression_}; }
  /// The fingerprint, the frozen tensors' hashes and the shared buffers.
  std::vector<std::byte> summary();
  std::size_t summary_bytes();
  /// Takes a host's summary, and says whether this is now a copy of its model.
  bool adopt(std::span<const std::byte> summary, const Frozen::Fetch& fetch);

  // For checkpoints.
  Tensors& tensors() { return tensors_; }
  kernels::Replica& replica() { return *replica_; }
  Buffers& buffers() { return buffers_; }
  Frozen& frozen() { return frozen_; }

  void swap_in();
  void swap_out();

 private:
  void bind();
  void donate(Wire& wire, std::span<const std::size_t> fetchers);
  void fetch(Wire& wire, std::size_t donor);
  bool transfer_state(Wire& wire, const coordinator::Begin& begin);
  std::size_t index_of(std::int64_t round) const { return (round - 1) % fragments_; }
  kernels::Fragment fragment_of(std::int64_t round) const;
  ReadValues shared_values(std::int64_t round);
  void keep_result(bool wanted);
  bool is_followed() const;
  void rewind();
  std::vector<double> defend(Wire& wire, const kernels::OuterStep& step, bool contribute,
                             const Guard& guard, Ballot& ballot);

  Session& session_;
  DeviceLinks& links_;
  const Compression compression_;
  const std::size_t fragments_;
  Tensors tensors_;
  std::vector<TensorView> trained_;
  std::unique_ptr<kernels::Replica> replica_;
  Buffers buffers_;
  Frozen frozen_;
  bool usable_ = false;
  bool aside_ = false;                             // The replica holds the tensors' own bits.
  bool fetched_ = false;                           // The state is no longer this peer's own.
  Applied::Kind result_ = Applied::Kind::nothing;  // Of the last attempt.
  Applied applied_;
  std::int64_t round_ = 1;  // That is selected.
  std::optional<std::int64_t> frozen_round_;
  Attend attend_;
  bool stepped_ = false;  // advance() has applied a result that land() has yet to follow.
};

}  // namespace libatoll::training
