#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "atoll/tensor.h"
#include "base/thread_pool.h"

namespace libatoll::kernels {

/// One outer step on the mean update d, which is start minus end:
///
///     with momentum:  m = momentum * m + d;  shared -= lr * (d + momentum * m)
///     plain:          shared -= gain * d, and m stays as it is
///
/// With topk the feedback takes the place of m, so a step with momentum is a plain one whose gain
/// is lr * (1 + momentum), as if m were zero.
struct OuterStep {
  bool plain = true;
  float lr = 1;
  float momentum = 0;
  /// Counts a step as safe only if the momentum that it leaves could also run out with no overflow.
  bool look_ahead = false;
  float gain = 1;
};

enum class Verdict : std::uint8_t {
  ok,
  non_finite,  ///< The update holds NaN or infinity.
  overflow,    ///< It is finite, but the step would leave float32 or the parameter's dtype.
};

/// The most bytes that a chunk takes on the wire.
inline constexpr std::size_t kMaxChunkBytes = 128 << 10;

/// The most updates that one combine() on a GPU takes.
inline constexpr std::size_t kMaxDeviceUpdates = 256;

/// An attempt at a round whose wire bytes stay on the GPU, for an engine that moves device memory.
/// It takes the place of a replica's begin(), encode(), combine() and receive(), with the same
/// bits.
class DeviceAttempt {
 public:
  /// Opens an attempt, encodes the whole update if there is one, and waits for the verdict.
  virtual Verdict begin_on_device(const OuterStep& step, bool contribute) = 0;
  /// All chunks end to end, as bytes: first of the update, and in the end of the result.
  virtual TensorView wire() const = 0;
  /// Queues the result for the whole chunks in a range of wire(). Each update starts at that range.
  virtual void combine_on_device(std::size_t offset, std::size_t bytes,
                                 std::span<const std::byte* const> updates,
                                 std::span<const float> weights) = 0;
  /// Once work on the stream has put the whole result in wire().
  virtual void take_result() = 0;

 protected:
  ~DeviceAttempt() = default;
};

/// How the shared model reaches the parameters at the end of a fragment's round.
enum class Landing : std::uint8_t {
  whole,
  fragment,
  blend,  ///< The fragment becomes the mean of itself and what apply() wrote to its frozen copy.
};

/// A peer's copy of the shared model and the outer momentum, both float32, and the two fused
/// passes of a round over them: encode() before the exchange, apply() after the commit.
///
/// An update travels in chunks. Their number and sizes depend only on the parameters' sizes and on
/// the compression, and every result has the same bits on every processor. With topk, a chunk may
/// fill only the start of its size; see filled() in sparse.h.
///
/// Pointers given to or taken from a replica are host memory, wherever the parameters live. One
/// thread calls it at a time.
class Replica {
 public:
  virtual ~Replica() = default;

  /// Says where the parameters are now. Their dtypes and sizes never change.
  virtual void bind(std::span<const TensorView> parameters) = 0;

  /// shared = parameters, momentum = 0. Returns false if a parameter is not finite in float32.
  virtual bool capture() = 0;
  /// parameters = shared.
  virtual void restore() = 0;
  /// Whether any parameter differs from what restore() would write.
  virtual bool moved() = 0;
  /// Sets the parameters' bits aside and restores the shared model; swap_out() undoes that. In an
  /// open attempt it is optional, and anything but apply() may come between. Otherwise only bind()
  /// may, and they are kept in the memory of the applied result, so result() ends here.
  virtual void swap_in() = 0;
  virtual void swap_out() = 0;

  /// Says which fragment land() and the calls from chunks() to apply() are about. Another one's
  /// result ends here.
  virtual void select(std::size_t /*fragment*/) {}
  /// Copies the fragment, if the Division `freezes`. Until land(), those calls read and write the
  /// copy, whatever is selected, so the parameters are free to train and to move.
  virtual void freeze() {}
  virtual void land(Landing /*how*/) { restore(); }

  virtual std::size_t chunks() const = 0;
  virtual std::size_t chunk_bytes(std::size_t chunk) const = 0;

  /// Opens an attempt at a round, and forgets any earlier one. Until apply(), the parameters, the
  /// shared model and the momentum stay untouched. `contribute` says whether encode() will follow.
  virtual void begin(const OuterStep& step, bool contribute) = 0;

  /// Writes a chunk of this peer's update: what restore() wrote, minus the parameters now. The
  /// verdict is on the step that this update would make alone; unless it is ok, `wire` is junk.
  virtual Verdict encode(std::size_t chunk, std::byte* wire) = 0;

  /// Makes a chunk of the result: the encoded sum of weights[i] * updates[i], in that order.
  virtual void combine(std::size_t chunk, std::span<const std::byte* const> updates,
                       std::span<const float> weights) = 0;
  /// A chunk that combine() made. Valid until the next begin().
  virtual const std::byte* result(std::size_t chunk) const = 0;
  /// Takes a chunk of the result that another peer made.
  virtual void receive(std::size_t chunk, const std::byte* wire) = 0;

  /// Null unless the parameters are on a GPU.
  virtual DeviceAttempt* on_device() { return nullptr; }

  /// Whether every chunk of the result is here, and apply() would leave everything finite.
  virtual bool result_is_safe() = 0;
  /// Makes the step and writes the new shared model to the parameters.
  virtual void apply() = 0;

  /// Names the bits of the shared model and the momentum. apply() computes it in its own pass.
  virtual std::uint64_t fingerprint() = 0;
  /// Computes that anew from memory, and says whether it is what it was.
  virtual bool verify() = 0;

  /// The shared model and the momentum as one run of bytes, the same on every peer.
  virtual std::size_t state_bytes() const = 0;
  virtual void read_state(std::size_t offset, std::span<std::byte> to) = 0;
  virtual void write_state(std::size_t offset, std::span<const std::byte> from) = 0;

  /// With topk, after a commit: this peer's update counted, and what it did not send is the new
  /// feedback; or it was rejected, and the old feedback only decays. Does nothing unless every
  /// chunk was encoded, and found ok, since the last such call or begin() that contributes.
  virtual void settle_feedback(bool /*counted*/) {}
  /// Only with topk: the feedback, laid out as the shared model is. It is no part of the state.
  virtual void read_feedback(std::size_t /*offset*/, std::span<std::byte> /*to*/) {}
  virtual void write_feedback(std::size_t /*offset*/, std::span<const std::byte> /*from*/) {}
};

/// Where a replica of GPU parameters keeps the shared model and the momentum.
enum class Residence : std::uint8_t {
  automatic,  ///< On the device if that leaves ample room for training, else on the host.
  device,
  host,  ///< In pinned memory: a round then moves them over the bus.
};

struct Division {
  std::size_t fragments = 1;
  bool freezes = false;
  /// The parameters' first block, if they are a part of a model. The parts' fingerprints add up.
  std::size_t origin = 0;
};

/// A replica for floating-point parameters that all live in one place, already bound to them.
/// There may be none, and some may be empty. The pool must outlive it.
std::unique_ptr<Replica> make_replica(std::span<const TensorView> parameters,
                                      Compression compression, ThreadPool& pool,
                                      Residence residence = Residence::automatic,
                                      const Division& division = {});

}  // namespace libatoll::kernels
