#pragma once

#include <optional>
#include <span>
#include <vector>

#include "atoll/data_parallel.h"
#include "group/operations.h"
#include "kernels/cpu/pages.h"
#include "training/tensors.h"

namespace libatoll::training {

/// A step's gradients in buckets, and the means that wait for its commit.
class Buckets {
 public:
  /// They start in the reverse order of the model, as most backward passes go.
  Buckets(const Tensors& tensors, const DataParallelOptions& options);

  std::size_t bucket_bytes() const { return bucket_bytes_; }
  std::size_t total_bytes() const { return total_bytes_; }
  const Place& place() const { return place_; }
  const std::vector<std::uint32_t>& order() const { return order_; }
  /// Takes another order of the dense tensors, between steps. Nothing changes unless it is one.
  void arrange(const std::vector<std::uint32_t>& order);

  /// Gives false if its bucket has gone out with other values.
  bool add(std::size_t index, Gradient gradient);
  bool any_given() const { return !arrivals_.empty(); }
  /// Throws std::invalid_argument unless all are given.
  void require_all() const;
  /// The call for the next bucket, if it is whole. One with a gradient that has ever been given
  /// twice in a step waits for the `end` of it.
  std::optional<Call> next(bool end);
  bool all_out() const { return next_ == buckets_.size(); }
  /// Starts over from the first bucket, with the same gradients.
  void rewind() { next_ = 0; }

  std::vector<std::uint32_t> unused() const;
  /// The dense tensors, as their gradients came.
  std::vector<std::uint32_t> order_seen() const;
  /// Waits for the streams that write the gradients.
  void await_gradients() const;
  /// The dense gradients in the model's order, and the places of their means.
  std::vector<TensorView> dense() const;
  std::vector<TensorView> dense_means();
  /// The sparse gradients: the rows and the values of each. Without any rows, unless `contributes`.
  std::vector<TensorView> sparse(bool contributes) const;

  /// Overwrites the dense gradients with their means.
  void apply(ThreadPool& pool) const;
  /// Starts the next step.
  void clear();

 private:
  struct Slot {
    TensorView like;
    bool sparse = false;
    bool repeats = false;
    std::size_t bucket = 0;
    std::size_t offset = 0;  // Of its mean.
    std::optional<Gradient> gradient;
  };
  struct Bucket {
    std::vector<std::uint32_t> tensors;
    std::size_t given = 0;
  };

  void check(std::size_t index, const Gradient& gradient) const;
  std::byte* means();
  TensorView mean_of(const Slot& slot);

  const Tensors& tensors_;
  const Compression compression_;
  const std::vector<std::size_t> sparse_;
  Place place_;
  std::vector<Slot> slots_;
  std::size_t bucket_bytes_ = 0;
  std::size_t total_bytes_ = 0;
  std::vector<std::uint32_t> order_;
  std::vector<Bucket> buckets_;
  std::vector<std::uint32_t> arrivals_;
  std::size_t next_ = 0;
  std::byte* means_ = nullptr;  // In one of the next two.
  std::optional<kernels::cpu::Pages> pages_;
  kernels::Buffer device_memory_;
};

}  // namespace libatoll::training
