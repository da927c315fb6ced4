#pragma once

#include "islands/depot.h"
#include "training/tensors.h"

namespace libatoll::islands {

/// This rank's own tensors, and their way to and from the ranks' depots.
class Shards {
 public:
  /// All arguments but the first must outlive it.
  Shards(Model model, const Atlas& atlas, Depot& depot, Intercom& intercom);

  /// These are for the training thread. The first comes before any other call, and again after the
  /// second.
  void locate();
  void written() const { tensors_.written(); }
  void repair() const { tensors_.repair(); }
  /// Sends this rank's values of a fragment to the mirror, or takes them from it.
  void send_in(std::size_t fragment);
  void take_out(std::size_t fragment) { take(fragment, Op::get); }

  /// Writes the shared model to the tensors, and needs no other rank's training thread for that.
  /// `buffers` are the whole shared ones, end to end.
  void swap_in(Bytes buffers);
  void swap_out();

  /// Reads or writes a slice for the first rank, while the training thread waits for that rank.
  Answer handle(const Request& request, std::span<std::byte> room);

 private:
  void take(std::size_t fragment, Op op);
  template <class Visit>
  void for_each_batch(std::size_t fragment, Visit visit);

  training::Tensors tensors_;
  const Atlas& atlas_;
  Depot& depot_;
  Intercom& intercom_;
  std::vector<TensorView> views_;
  std::vector<std::byte> staging_;
  std::vector<std::vector<std::byte>> aside_;  // By tensor, while the shared model is in.
};

}  // namespace libatoll::islands
