#pragma once

#include <cstddef>
#include <vector>

#include "atoll/tensor.h"
#include "group/team.h"

namespace libatoll {

/// One peer's place in a tree that spans all ranks.
struct Branch {
  std::size_t parent;  ///< The peer itself, at the root.
  std::vector<std::size_t> children;
};

/// An algorithm is a list of trees, over which chunks are dealt in turn. These give `self`'s place
/// in each of the first `most`.
///
/// In an all-reduce each rank is the root of one tree. A chain makes the ring, a binomial tree
/// makes recursive halving and doubling (for any number of peers), and a tree that crosses once
/// from each host makes two levels.
std::vector<Branch> reduction_trees(Algorithm algorithm, const Terrain& terrain, std::size_t self,
                                    std::size_t most);
std::vector<Branch> broadcast_trees(Algorithm algorithm, const Terrain& terrain, std::size_t root,
                                    std::size_t self, std::size_t most);

}  // namespace libatoll
