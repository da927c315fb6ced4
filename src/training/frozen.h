#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "atoll/tensor.h"
#include "group/wire.h"
#include "training/tensors.h"

namespace libatoll::training {

/// The tensors that training never changes. Atoll keeps no copy of them, only their hashes.
class Frozen {
 public:
  void bind(std::vector<TensorView> views) { views_ = std::move(views); }

  void capture();
  std::uint64_t fingerprint() const;

  const std::vector<TensorView>& views() const { return views_; }
  const std::vector<std::uint64_t>& hashes() const { return hashes_; }
  /// Writes a tensor's bytes.
  using Fetch = std::function<void(std::size_t tensor, std::span<std::byte> into)>;
  /// Overwrites those whose hashes are not the wanted ones.
  void adopt(std::span<const std::uint64_t> wanted, const Fetch& fetch);

  /// Gives each fetcher those of the donor's tensors that differ from its own.
  void donate(Wire& wire, std::span<const std::size_t> fetchers, const Attend& attend = at_once);
  void fetch(Wire& wire, std::size_t donor, const Attend& attend = at_once);

 private:
  std::vector<TensorView> views_;
  std::vector<std::uint64_t> hashes_;
};

}  // namespace libatoll::training
