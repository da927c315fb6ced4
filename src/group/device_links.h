#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "atoll/error.h"
#include "atoll/tensor.h"
#include "coordinator/messages.h"
#include "engines/device_engine.h"
#include "kernels/device.h"

namespace libatoll {

class Wire;

/// A peer's NCCL communicator: made when the participants of an operation first need one, aborted
/// when an operation fails, and made again for whoever is left.
///
/// Peers agree on everything over the links first, so mismatches and losses are handled as on any
/// engine. The host then waits for the GPU, since only so can the call that failed be the one that
/// throws. It never blocks in CUDA behind NCCL's work, which a lost peer could make endless.
class DeviceLinks {
 public:
  enum class Use { never, if_possible, always };

  /// NCCL failed with no peer lost. This peer will not ask for it again.
  class Failed : public Error {
   public:
    using Error::Error;
  };

  explicit DeviceLinks(Use use) : use_(use) {}

  /// Whether NCCL was asked for or has been used, and has not been given up.
  bool in_use() const { return used_; }
  /// Whether to ask for NCCL for a tensor there. Throws if it is required and missing.
  bool wanted(const Place& place);
  bool linked(const Wire& wire, const Place& place) const;

  /// Calls `queue`, which puts work on the place's stream, and waits for that on all peers. Gives
  /// false, before any work, if peers share a GPU or the set-up fails; or throws, if NCCL is
  /// required.
  bool run(Wire& wire, const Place& place, bool all_linked, const std::function<void()>& queue);
  /// The same, for peers that have not yet told each other whether they are linked.
  bool run(Wire& wire, const Place& place, const std::function<void()>& queue);

  /// For `queue`, among two peers or more.
  engines::Communicator& communicator() { return *communicator_; }

  /// For `queue`. Each peer gathers one part of `in` from the contributors, has `combine` queue the
  /// result for it at the same offset of `out`, and hands that out. Parts are multiples of `unit`.
  using Combine = std::function<void(std::size_t offset, std::size_t bytes,
                                     std::span<const std::byte* const> contributions)>;
  void reduce_in_two_hops(Wire& wire, const TensorView& in, std::byte* out, std::size_t unit,
                          const std::vector<bool>& contributes, const Combine& combine);

  /// For `queue`. The first of those hops, where rank r's share is the bytes from `offsets[r]` to
  /// the next. `combine` gets offsets within this peer's share.
  void reduce_shares(Wire& wire, const TensorView& in, std::span<const std::size_t> offsets,
                     const Combine& combine);
  /// For `queue`, between two calls on the communicator.
  void await_queued(Wire& wire);
  /// For `queue`. Device memory that is its own until the next call.
  std::byte* packing_room(Wire& wire, const Place& place, std::size_t bytes);

  double peak(const TensorView& values, ThreadPool& pool) {
    return kernels::peak(values, folded_, pool);
  }

  /// Aborts what NCCL is doing, and forgets the communicator.
  void reset() { communicator_.reset(); }

 private:
  using Transfer = engines::Communicator::Transfer;

  void give_up() {
    use_ = Use::never;
    used_ = false;
  }
  void gather_and_combine(Wire& wire, const TensorView& in, std::span<const Transfer> parts,
                          const std::vector<bool>& contributes, std::size_t offset,
                          const Combine& combine);
  void hop(Wire& wire, const Place& place, std::span<const Transfer> sends,
           std::span<const Transfer> receives);
  bool connect(Wire& wire, const Place& place);
  bool try_out(Wire& wire, const Place& place);
  static void await(Wire& wire, const std::function<bool()>& done);
  void await_stream(Wire& wire, const Place& place);

  Use use_;
  const bool required_ = use_ == Use::always;
  std::atomic<bool> used_ = required_;
  std::unique_ptr<engines::Communicator> communicator_;
  std::vector<coordinator::PeerId> members_;  // Of the communicator.
  int gpu_ = -1;
  kernels::Reusable scratch_{kernels::allocate_scratch};
  kernels::Reusable packed_{kernels::allocate_scratch};
  kernels::Reusable folded_{kernels::allocate_pinned};
};

}  // namespace libatoll
