#include "group/trees.h"

#include <algorithm>
#include <bit>

namespace libatoll {
namespace {

// The ranks on each host. Unless peers are `together`, each counts as a host of its own.
class Hosts {
 public:
  Hosts(const Terrain& terrain, bool together) {
    for (std::size_t rank = 0; rank < terrain.host.size(); ++rank) {
      of_.push_back(together ? terrain.host[rank] : rank);
      if (of_.back() == ranks_.size()) ranks_.emplace_back();
      ranks_[of_.back()].push_back(rank);
    }
  }

  bool shared(std::size_t one, std::size_t other) const { return of_[one] == of_[other]; }
  /// Host by host.
  std::vector<std::size_t> ranks() const {
    std::vector<std::size_t> all;
    for (const auto& here : ranks_) all.insert(all.end(), here.begin(), here.end());
    return all;
  }
  /// In a tree that reaches each host through one of its peers, who take turns by `tree`.
  std::size_t parent(std::size_t tree, std::size_t root, std::size_t rank) const {
    const std::vector<std::size_t>& here = ranks_[of_[rank]];
    const std::size_t gate = shared(rank, root) ? root : here[tree % here.size()];
    return rank == gate ? root : gate;
  }

 private:
  std::vector<std::size_t> of_;
  std::vector<std::vector<std::size_t>> ranks_;
};

// For a chain or a binomial tree, over the ranks in `order` from `root` on. That order keeps each
// host's peers together, so that a ring leaves a host once.
std::vector<std::size_t> parents_in(Algorithm algorithm, const std::vector<std::size_t>& order,
                                    std::size_t root) {
  const std::size_t size = order.size();
  const std::size_t start = std::ranges::find(order, root) - order.begin();
  std::vector<std::size_t> parents(size, root);
  for (std::size_t place = 1; place < size; ++place) {
    const std::size_t step = algorithm == Algorithm::ring ? 1 : std::bit_floor(place);
    parents[order[(start + place) % size]] = order[(start + place - step) % size];
  }
  return parents;
}

template <class Parent>
Branch branch_of(std::size_t self, std::size_t size, Parent parent) {
  Branch branch{parent(self)};
  for (std::size_t i = 1; i < size; ++i) {
    if (parent((self + i) % size) == self) branch.children.push_back((self + i) % size);
  }
  return branch;
}

Branch branch_of(std::size_t self, const std::vector<std::size_t>& parents) {
  return branch_of(self, parents.size(), [&](std::size_t rank) { return parents[rank]; });
}

}  // namespace

std::vector<Branch> reduction_trees(Algorithm algorithm, const Terrain& terrain, std::size_t self,
                                    std::size_t most) {
  const Hosts hosts(terrain, true);
  const std::vector<std::size_t> order = hosts.ranks();
  std::vector<Branch> trees;
  for (std::size_t tree = 0; tree < std::min(order.size(), most); ++tree) {
    const auto parent = [&](std::size_t rank) { return hosts.parent(tree, order[tree], rank); };
    trees.push_back(algorithm == Algorithm::two_level
                        ? branch_of(self, order.size(), parent)
                        : branch_of(self, parents_in(algorithm, order, order[tree])));
  }
  return trees;
}

// In two hops, the root sends each chunk to one peer on another host, who passes it on.
std::vector<Branch> broadcast_trees(Algorithm algorithm, const Terrain& terrain, std::size_t root,
                                    std::size_t self, std::size_t most) {
  const Hosts hosts(terrain, algorithm != Algorithm::direct);
  std::vector<std::size_t> order = hosts.ranks();
  const std::size_t size = order.size();
  if (algorithm == Algorithm::ring || algorithm == Algorithm::tree) {
    return {branch_of(self, parents_in(algorithm, order, root))};
  }
  std::erase_if(order, [&](std::size_t rank) { return hosts.shared(rank, root); });
  if (algorithm == Algorithm::one_hop || order.empty()) {
    return {branch_of(self, std::vector(size, root))};
  }
  std::vector<Branch> trees;
  for (std::size_t tree = 0; tree < std::min(order.size(), most); ++tree) {
    trees.push_back(branch_of(self, size, [&](std::size_t rank) {
      return rank == order[tree] || hosts.shared(rank, root)
                 ? root
                 : hosts.parent(tree, order[tree], rank);
    }));
  }
  return trees;
}

}  // namespace libatoll
