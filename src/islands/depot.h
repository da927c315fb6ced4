#pragma once

#include "islands/atlas.h"
#include "islands/requests.h"
#include "kernels/cpu/pages.h"
#include "kernels/layout.h"

namespace libatoll::islands {

/// How a fragment is divided among the ranks, in whole chunks. Each list says where every rank's
/// part starts, and then where the last ends.
struct Spread {
  static std::size_t holder(std::size_t chunk, std::size_t chunks, std::size_t ranks) {
    return chunk * ranks / chunks;
  }

  kernels::Layout layout;  ///< Of the fragment.
  std::vector<std::size_t> chunks;
  std::vector<std::size_t> blocks;  ///< Of the model.
  std::vector<std::size_t> addresses;
};

/// One rank's parts of the shared model and the momentum. Their replicas work on the **mirror**, a
/// copy of those parts of the parameters in host memory, and never on the caller's tensors. So any
/// thread may call it, while the rank trains.
class Depot {
 public:
  Depot(const Atlas& atlas, const Intercom& intercom);

  Answer handle(const Request& request, std::span<std::byte> room);

  /// By fragment. They do not change once the model has been divided.
  const std::vector<Spread>& spreads() const { return spreads_; }
  template <class Use>
  auto with(std::size_t fragment, Use use) {
    const std::lock_guard lock(mutex_);
    return use(*parts_.at(fragment));
  }
  /// Frees the parts and the mirror.
  void clear();
  bool is_clear() const { return !mirror_; }

 private:
  void divide(Compression codec, const kernels::Division& division);
  void make_copy(bool with_feedback);
  Answer move(const Request& request, std::span<std::byte> room);
  void read_shared(const Atlas::Entry& entry, std::size_t index, std::size_t count, std::byte* to);

  const Atlas& atlas_;
  const std::size_t rank_;
  const std::size_t ranks_;
  std::vector<Spread> spreads_;

  std::mutex mutex_;  // Guards the rest.
  ThreadPool pool_;
  std::optional<kernels::cpu::Pages> mirror_;  // At the atlas's addresses, so mostly untouched.
  std::vector<std::unique_ptr<kernels::Replica>> parts_;
  std::deque<kernels::cpu::Pages> copies_;
  std::vector<float> values_;
};

}  // namespace libatoll::islands
