#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "atoll/tensor.h"
#include "engines/device_engine.h"
#include "kernels/device.h"

namespace libatoll {

class Opening;
class Session;
class Wire;
struct Call;

/// The plain collectives on GPU tensors, through NCCL. Openings still go over the links, so that
/// mismatches and losses are handled as for any collective. The host then waits for the GPU, since
/// only so can the call that failed be the one that throws.
///
/// Each call gives false, having written nothing, if the tensor must go through host memory
/// instead: NCCL is not to be used, or some peer's tensor is not on a GPU.
class DeviceCollectives {
 public:
  enum class Use { never, if_possible, always };

  DeviceCollectives(Session& session, Use use) : session_(session), use_(use) {}

  /// Whether NCCL was asked for, or has been used.
  bool in_use() const { return use_ == Use::always || used_; }

  bool allreduce(const TensorView& in, std::byte* out, Op op);
  bool broadcast(const TensorView& in, std::byte* out, int root);
  bool allgather(const TensorView& in, const std::function<void*(const Shape&)>& allocate);

  /// Aborts what NCCL is doing, and forgets the communicator.
  void reset() { communicator_.reset(); }

 private:
  bool wanted(const Place& place);
  bool run(const Place& place, Call call, const std::function<void(Wire&, const Opening&)>& queue);
  bool connect(Wire& wire, int gpu);
  void await(Wire& wire, const std::function<bool()>& done);
  void await_queued(Wire& wire);
  void reduce_in_two_hops(Wire& wire, const TensorView& in, std::byte* out, Op op);

  Session& session_;
  Use use_;
  std::atomic<bool> used_ = false;
  std::unique_ptr<engines::Communicator> communicator_;
  std::uint64_t view_ = 0;  // Of the communicator.
  int gpu_ = -1;
  std::uint64_t declined_view_ = 0;  // In this one, peers share a GPU.
  kernels::Buffer scratch_;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace libatoll
