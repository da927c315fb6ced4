#include "group/trees.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <set>

#include "group/choice.h"

namespace libatoll {
namespace {

using enum Algorithm;
using Edges = std::multiset<std::pair<std::size_t, std::size_t>>;

// Ranks are dealt to the hosts in turn, so that neighbors in rank are not on one host.
Terrain terrain_of(std::size_t peers, std::size_t hosts, engines::LinkFigures links = {}) {
  Terrain terrain;
  for (std::size_t rank = 0; rank < peers; ++rank) terrain.host.push_back(rank % hosts);
  terrain.hosts = hosts;
  terrain.links = links;
  return terrain;
}

// Each tree's edges, child first, once both their ends are found to agree and to reach one root.
template <class Trees>
std::vector<Edges> edges_of(std::size_t peers, Trees trees_of) {
  std::vector<std::vector<Branch>> all(peers);
  for (std::size_t rank = 0; rank < peers; ++rank) all[rank] = trees_of(rank);
  std::vector<Edges> trees;
  for (std::size_t tree = 0; tree < all[0].size(); ++tree) {
    Edges up;
    Edges down;
    std::set<std::size_t> roots;
    for (std::size_t rank = 0; rank < peers; ++rank) {
      const Branch& branch = all[rank].at(tree);
      if (branch.parent != rank) up.emplace(rank, branch.parent);
      for (const std::size_t child : branch.children) down.emplace(child, rank);
      std::size_t top = rank;
      for (std::size_t hop = 0; hop < peers; ++hop) top = all[top][tree].parent;
      roots.insert(top);
    }
    EXPECT_EQ(up, down);
    EXPECT_EQ(roots.size(), 1);
    EXPECT_EQ(up.size(), peers - 1);
    trees.push_back(up);
  }
  return trees;
}

std::size_t crossings(const Edges& edges, const Terrain& terrain) {
  return std::ranges::count_if(
      edges, [&](auto edge) { return terrain.host[edge.first] != terrain.host[edge.second]; });
}

TEST(Trees, SpanEveryGroupAndUseTheLinksThatTheirAlgorithmShould) {
  for (std::size_t peers = 2; peers <= 20; ++peers) {
    for (std::size_t hosts = 1; hosts <= peers; ++hosts) {
      const Terrain terrain = terrain_of(peers, hosts);
      for (const Algorithm algorithm : {ring, halving, two_level}) {
        std::set<std::size_t> parents;  // Of rank 0.
        for (const Edges& edges : edges_of(peers, [&](std::size_t rank) {
               return reduction_trees(algorithm, terrain, rank, 100);
             })) {
          if (edges.begin()->first == 0) parents.insert(edges.begin()->second);
          if (algorithm == halving) continue;
          EXPECT_LE(crossings(edges, terrain), algorithm == ring ? hosts : hosts - 1);
        }
        if (algorithm == two_level) continue;
        EXPECT_EQ(parents.size(), algorithm == ring ? 1 : std::bit_width(peers - 1));
      }
      for (const Algorithm algorithm : {one_hop, direct, ring, tree, two_level}) {
        for (const Edges& edges : edges_of(peers, [&](std::size_t rank) {
               return broadcast_trees(algorithm, terrain, 1, rank, 100);
             })) {
          EXPECT_EQ(std::ranges::count(edges, 1, &Edges::value_type::first), 0);
          if (algorithm != two_level) continue;
          EXPECT_EQ(crossings(edges, terrain), hosts - 1);
        }
      }
    }
  }
}

TEST(Choice, FollowsSizePeersAndLinks) {
  const engines::LinkFigures far{0.08, 12e6};
  const engines::LinkFigures near{1e-4, 1e9};
  EXPECT_EQ(choice::for_allreduce(terrain_of(8, 1), 1 << 26, false), direct);
  EXPECT_EQ(choice::for_allreduce(terrain_of(8, 2, far), 1 << 26, true), two_level);
  EXPECT_EQ(choice::for_allreduce(terrain_of(2, 2, far), 1 << 26, false), one_hop);
  EXPECT_EQ(choice::for_allreduce(terrain_of(4, 4, far), 200'000, false), one_hop);
  EXPECT_EQ(choice::for_allreduce(terrain_of(4, 4, near), 200'000, false), direct);
  EXPECT_EQ(choice::for_allreduce(terrain_of(64, 64, far), 1 << 26, false), direct);
  EXPECT_EQ(choice::for_allreduce(terrain_of(64, 64, near), 1 << 26, false), ring);
  EXPECT_EQ(choice::for_allreduce(terrain_of(64, 64, near), 1 << 26, true), direct);
  EXPECT_EQ(choice::for_allreduce(terrain_of(64, 64, near), 1 << 18, false), halving);

  EXPECT_EQ(choice::for_broadcast(terrain_of(4, 4, far), 200'000), one_hop);
  EXPECT_EQ(choice::for_broadcast(terrain_of(4, 4, far), 1 << 26), direct);
  EXPECT_EQ(choice::for_broadcast(terrain_of(64, 64, near), 1 << 17), tree);
  EXPECT_EQ(choice::for_broadcast(terrain_of(64, 64, near), 1 << 26), ring);
}

}  // namespace
}  // namespace libatoll
