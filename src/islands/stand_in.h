#pragma once

#include "islands/depot.h"
#include "kernels/elsewhere.h"

namespace libatoll::islands {

/// The island's model, as its first rank shows it to a run: whole tensors that are in no memory.
/// Reading or writing one, or calling its replica, turns into requests to the ranks.
///
/// The ranks' trained values go to the mirror only once something reads them, a fragment at a time,
/// and come back only if something has written them.
class StandIn final : public kernels::Elsewhere {
 public:
  /// Each has all ranks' training threads call Shards, and waits for them.
  struct Orders {
    std::function<void()> locate;
    std::function<void(const std::vector<std::size_t>& fragments)> send_in;
    /// Shards::take_out(), and then written().
    std::function<void(const std::vector<std::size_t>& fragments)> take_out;
  };

  StandIn(const Atlas& atlas, const Depot& depot, Intercom& intercom, Orders orders);

  Model model();
  /// The ranks go back to their loops, and may change or move their tensors.
  void release();
  /// The ranks use their tensors, and may move them, but keep their values.
  void lend();
  std::size_t selected() const { return selected_; }

  void copy(std::byte* to, const std::byte* from, std::size_t bytes) override;
  std::unique_ptr<kernels::Replica> make_replica(Compression codec,
                                                 const kernels::Division& division) override;
  ReadCopy copy_state(bool with_feedback) override;

 private:
  class Replica;
  enum class Mirror : std::uint8_t { stale, fresh, ahead };

  template <class Span, class Visit>
  void for_each_holder(std::size_t offset, Span bytes, Visit visit) const;
  void read(Op op, std::size_t offset, std::span<std::byte> to) const;
  void write(Op op, std::size_t offset, Bytes from) const;
  void locate();
  void written();
  /// These take the fragments from `first` to `end`.
  void refresh(std::size_t first, std::size_t end);
  void note_writing(std::size_t first, std::size_t end);
  void copy_trained(std::size_t address, std::span<std::byte> host, bool writes);
  void copy_own(std::size_t address, std::span<std::byte> host, bool writes);

  const Atlas& atlas_;
  const std::vector<Spread>& spreads_;
  Intercom& intercom_;
  Orders orders_;
  kernels::cpu::Pages addresses_;  // Never touched.
  std::vector<Mirror> mirrors_;    // By fragment.
  bool located_ = false;
  bool written_ = false;
  std::size_t selected_ = 0;
};

}  // namespace libatoll::islands
