#pragma once

#include <map>

#include "atoll/run.h"
#include "islands/box.h"
#include "islands/intercom.h"

namespace libatoll::islands {

/// Which rank holds what of the model. It gives each whole tensor an address, as if all lay in one
/// memory: first the trained ones, in order.
class Atlas {
 public:
  struct Entry {
    Tensor whole;  ///< With no data.
    std::size_t address;
    std::size_t block;       ///< The first of a trained tensor, in the model's layout.
    std::vector<Box> boxes;  ///< By rank.

    std::size_t value_bytes() const { return size_of(whole.view.dtype); }
    /// Of the ranks that hold the same box as `rank`, the one from which `reader` takes it.
    std::size_t source(std::size_t rank, std::size_t reader) const;
  };

  /// A rank's own values of one tensor.
  struct Slice {
    std::uint32_t tensor;
    std::size_t first;
    std::size_t count;
  };

  /// A collective. Throws Mismatch unless the ranks' shards make up one model.
  Atlas(Intercom& intercom, const std::vector<Tensor>& own,
        const std::map<std::string, Shard>& shards);

  /// In the model's order.
  const std::vector<Entry>& entries() const { return entries_; }
  std::size_t trained_bytes() const { return trained_bytes_; }
  std::size_t bytes() const { return bytes_; }

  /// What a rank holds within a range of addresses.
  std::vector<Slice> slices(std::size_t rank, std::size_t from, std::size_t to) const;
  /// The whole tensors, or those with one role, in a memory that starts at `base`.
  std::vector<TensorView> views(std::byte* base, Place place, std::optional<Role> role = {}) const;

 private:
  std::span<const std::uint32_t> from_address(std::size_t address) const;

  std::vector<Entry> entries_;
  std::vector<std::uint32_t> by_address_;
  std::size_t trained_bytes_ = 0;
  std::size_t bytes_ = 0;
};

}  // namespace libatoll::islands
