#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "atoll/tensor.h"
#include "group/wire.h"

namespace libatoll::training {

/// Weights as parts of one. At least one is positive.
std::vector<double> shares_of(std::vector<double> weights);

/// A model's buffers, such as running statistics, and their shared copy.
///
/// They travel as values, exact, and only in rounds in which some peer changed them. As compressed
/// differences, or with momentum, a variance could turn negative.
class Buffers {
 public:
  using Bytes = std::vector<std::byte>;

  void bind(std::vector<TensorView> views) { views_ = std::move(views); }

  /// The same for the buffers that were captured. Throws std::invalid_argument if they are others.
  void rebind(std::vector<TensorView> views);

  void capture();
  void restore() { write(shared_); }
  /// The same for those that have not changed since collect(). The rest go to the next round.
  void restore_untouched();
  void set_aside() { read(aside_); }
  void swap_in();
  void swap_out() { write(std::exchange(aside_, {})); }

  /// Gives the buffers the values that collect() or a later set_aside() read.
  void put_back() {
    if (!local_.empty()) write(aside_.empty() ? local_ : aside_);
  }

  /// Reads the buffers for a round, and gives those that differ from the shared copy.
  std::vector<std::uint32_t> collect();
  /// Whether the values that changed are finite. One that always was infinite is a constant.
  bool changes_are_finite() const;
  /// Agrees on the new values of the `changed` buffers. Those that are not floating come from rank
  /// `source`. `shares` sum to 1, by rank.
  void exchange(Wire& wire, std::span<const std::uint32_t> changed, std::size_t source,
                std::span<const double> shares);
  void forget_result() { result_.clear(); }
  /// Makes what was exchanged the shared copy.
  void adopt_result();
  /// That, and writes it to the buffers.
  void apply();

  std::uint64_t fingerprint() const;
  /// The shared copy, to send or to overwrite.
  std::span<std::byte> state() { return shared_; }

 private:
  std::span<std::byte> part(Bytes& all, std::size_t index) const {
    return std::span{all}.subspan(offsets_[index], views_[index].bytes());
  }
  void read(Bytes& into) const;
  void write(const Bytes& from) const;
  void average(Wire& wire, std::span<const std::uint32_t> indices, std::span<const double> weights);
  void copy_from(Wire& wire, std::span<const std::uint32_t> indices, std::size_t source);

  std::vector<TensorView> views_;
  std::vector<std::size_t> offsets_;
  // Each holds all buffers, one after another.
  Bytes shared_;
  Bytes local_;
  Bytes aside_;
  Bytes result_;
};

}  // namespace libatoll::training
