#pragma once

#include <array>
#include <vector>

#include "kernels/cpu/passes.h"
#include "kernels/device.h"
#include "kernels/fingerprint.h"
#include "kernels/replica.h"
#include "kernels/sparse.h"

namespace libatoll::kernels {

/// The part of a replica that does not depend on where its state lives: the verdicts, the
/// fingerprint, and the result, which is made on the host, where the updates arrive.
class ReplicaBase : public Replica {
 public:
  std::size_t chunks() const final { return layout_.chunks(); }
  std::size_t chunk_bytes(std::size_t chunk) const final { return layout_.chunk(chunk).bytes(); }
  std::size_t state_bytes() const final { return 2 * layout_.array_bytes(); }

  bool capture() final;
  void begin(const OuterStep& step, bool contribute) final;
  Verdict encode(std::size_t chunk, std::byte* wire) final;
  void combine(std::size_t chunk, std::span<const std::byte* const> updates,
               std::span<const float> weights) final;
  void receive(std::size_t chunk, const std::byte* wire) final;
  bool result_is_safe() final;
  std::uint64_t fingerprint() final;
  bool verify() final;
  void settle_feedback(bool counted) final;
  void read_feedback(std::size_t offset, std::span<std::byte> to) final;
  void write_feedback(std::size_t offset, std::span<const std::byte> from) final;

 protected:
  ReplicaBase(Layout layout, ThreadPool& pool);

  virtual void capture_parameters() = 0;
  virtual void on_begin(bool contribute) = 0;
  /// Returns the peak of the chunk's update before rounding.
  virtual Magnitude encode_chunk(std::size_t chunk, std::byte* wire) = 0;
  /// The memory behind result(), which is free to write until close_result().
  virtual std::byte* open_result(std::size_t chunk) = 0;
  virtual void close_result(std::size_t chunk) = 0;
  /// One for each chunk, up to date.
  virtual std::span<const Digests> digests() = 0;
  virtual void forget_digests() = 0;

  bool is_sparse() const { return layout_.codec() == Compression::topk; }
  /// With topk: two arrays for the feedback, the first of zeros, which outlive this.
  void keep_feedback_in(std::byte* one, std::byte* other);
  Feedback feedback() const { return {feedback_[0], fade_, feedback_[1]}; }

  /// Splits a chunk's tiles among the threads, and returns the largest result of visit(first, end).
  Magnitude peak_of_slices(const Chunk& chunk,
                           const std::function<Magnitude(std::size_t, std::size_t)>& visit);

  Layout layout_;
  ThreadPool& pool_;
  const cpu::Passes& passes_ = cpu::passes();
  OuterStep step_;

  /// Forgets any earlier attempt.
  void open_attempt(const OuterStep& step);
  /// `peak` is the update's before rounding. Its bytes are asked for only close to a limit.
  using Bytes = std::function<const std::byte*()>;
  Verdict judge(std::size_t chunk, Magnitude peak, const Bytes& wire);

  std::vector<Magnitude> result_peaks_;  ///< Bounds on the decoded values.

 private:
  bool is_safe(std::size_t chunk, Magnitude peak, const Bytes& bytes);
  std::byte* feedback_at(std::size_t offset, std::size_t bytes) const;

  std::array<float*, 2> feedback_{};
  float fade_ = 1;
  std::vector<bool> encoded_;  // The chunks that have their next feedback.
};

}  // namespace libatoll::kernels
