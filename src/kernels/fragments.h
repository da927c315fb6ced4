#pragma once

// Streaming DiLoCo (Douillard et al., arXiv 2501.18512) syncs a model one fragment at a time.

#include <vector>

#include "kernels/layout.h"

namespace libatoll::kernels {

/// The parts of the parameters that lie in blocks `first` to `end`, with one dimension each.
std::vector<TensorView> slice(std::span<const TensorView> parameters, std::size_t first,
                              std::size_t end);

/// Fragments are runs of blocks of equal length, give or take one. A tiny model has empty ones.
struct Fragment {
  Fragment(std::span<const TensorView> parameters, std::size_t index, std::size_t count);

  std::size_t first = 0;  ///< Its first block.
  std::vector<TensorView> views;
};

/// Memory for a replica's result, which it has to itself from begin() until another's begin().
struct Lent {
  std::byte* host = nullptr;
  std::byte* device = nullptr;
};

/// A replica of each fragment, behind one. Their results share the memory of the largest.
std::unique_ptr<Replica> make_fragments(std::span<const TensorView> parameters,
                                        Compression compression, ThreadPool& pool,
                                        Residence residence, const Division& division);

}  // namespace libatoll::kernels
