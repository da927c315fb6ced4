#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>

#include "atoll/tensor.h"

namespace libatoll::engines {

/// Moves GPU memory among the peers of one view, with no stop on the host.
///
/// No call blocks. Each one, the making of the communicator included, is queued on its place's
/// stream only once queued() says so, and no other may be made before that. There are no tags, so
/// all peers must make matching calls in one order. Failures throw Error.
class Communicator {
 public:
  struct Transfer {
    std::size_t peer;
    std::byte* data;
    std::size_t bytes;
  };

  /// Aborts whatever is under way, and waits for no other peer.
  virtual ~Communicator() = default;

  /// Also throws if queued work has failed.
  virtual bool queued() = 0;

  /// Whether allreduce() keeps the promises of kernels::reduce, the order of a sum aside.
  virtual bool reduces(DType dtype, Op op) const = 0;
  virtual void allreduce(const TensorView& in, std::byte* out, Op op) = 0;
  virtual void broadcast(const TensorView& in, std::byte* out, int root) = 0;
  /// For parts of equal size.
  virtual void allgather(const TensorView& in, std::byte* out) = 0;
  virtual void exchange(const Place& place, std::span<const Transfer> sends,
                        std::span<const Transfer> receives) = 0;
};

/// A library that makes communicators. It neither authenticates nor encrypts.
class DeviceEngine {
 public:
  static constexpr std::size_t kIdBytes = 128;

  /// Peers with equal keys are on one device, and cannot be in one communicator.
  virtual std::string device_key(int gpu) const = 0;
  /// One peer makes an id, and all connect with it.
  virtual void make_id(std::span<std::byte, kIdBytes> id) const = 0;
  virtual std::unique_ptr<Communicator> connect(std::span<const std::byte, kIdBytes> id, int rank,
                                                int size, int gpu) const = 0;

 protected:
  ~DeviceEngine() = default;
};

/// The NCCL that the process has loaded, or else the system's. Throws an Error that says what to
/// install.
const DeviceEngine& load_nccl();

}  // namespace libatoll::engines
