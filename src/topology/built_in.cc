// The graphs that fit any number of peers. Each gives one rank's edges without making the others'.

#include <algorithm>
#include <bit>

#include "topology/graph.h"

namespace libatoll::topology {
namespace {

int floor_log2(int number) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(number))) - 1;
}

// Each rank takes equal shares from itself and from those that are some distances before it.
class Circulant : public Graph {
 public:
  bool is_circulant() const final { return true; }
  Neighborhood at(int rank, int peers, std::int64_t step) const final {
    if (peers == 1) return {};
    const std::vector<int> back = distances(peers, step);
    Neighborhood made{.self = 1 / static_cast<double>(back.size() + 1)};
    for (const int distance : back) {
      made.in.push_back({rank - distance + (rank < distance ? peers : 0), made.self});
      made.out.push_back(
          {rank - (peers - distance) + (rank < peers - distance ? peers : 0), made.self});
    }
    std::ranges::sort(made.in, {}, &Edge::rank);
    std::ranges::sort(made.out, {}, &Edge::rank);
    return made;
  }

 private:
  // They differ, and are from 1 to peers - 1.
  virtual std::vector<int> distances(int peers, std::int64_t step) const = 0;
};

class Ring final : public Circulant {
 public:
  explicit Ring(bool directed) : directed_(directed) {}
  std::string description() const override { return directed_ ? "ring(directed=True)" : "ring()"; }

 private:
  std::vector<int> distances(int peers, std::int64_t) const override {
    if (directed_ || peers == 2) return {1};
    return {1, peers - 1};
  }

  bool directed_;
};

class Exponential final : public Circulant {
 public:
  explicit Exponential(bool one_peer) : one_peer_(one_peer) {}
  std::string description() const override {
    return one_peer_ ? "exponential(one_peer=True)" : "exponential()";
  }
  bool varies() const override { return one_peer_; }
  std::int64_t period(int peers) const override {
    return one_peer_ && peers > 1 ? floor_log2(peers - 1) + 1 : 1;
  }

 private:
  std::vector<int> distances(int peers, std::int64_t step) const override {
    if (one_peer_) return {1 << step};
    std::vector<int> powers;
    for (int bit = 0; bit <= floor_log2(peers - 1); ++bit) powers.push_back(1 << bit);
    return powers;
  }

  bool one_peer_;
};

class Full final : public Circulant {
 public:
  std::string description() const override { return "full()"; }

 private:
  std::vector<int> distances(int peers, std::int64_t) const override {
    std::vector<int> all(peers - 1);
    for (int i = 1; i < peers; ++i) all[i - 1] = i;
    return all;
  }
};

// An undirected graph whose edges weigh 1 / (1 + the larger degree of their ends).
class Metropolis : public Graph {
 public:
  Neighborhood at(int rank, int peers, std::int64_t) const final {
    Neighborhood made;
    const std::vector<int> others = neighbors(rank, peers);
    for (const int other : others) {
      const int most = std::max(static_cast<int>(others.size()), degree(other, peers));
      made.in.push_back({other, 1.0 / (1 + most)});
      made.self -= made.in.back().weight;
    }
    made.out = made.in;
    return made;
  }

 private:
  virtual std::vector<int> neighbors(int rank, int peers) const = 0;
  virtual int degree(int rank, int peers) const {
    return static_cast<int>(neighbors(rank, peers).size());
  }
};

class Mesh final : public Metropolis {
 public:
  std::string description() const override { return "mesh()"; }

 private:
  std::vector<int> neighbors(int rank, int peers) const override {
    int columns = peers;
    for (int rows = 2; rows <= peers / rows; ++rows) {
      if (peers % rows == 0) columns = peers / rows;
    }
    std::vector<int> found;
    if (rank >= columns) found.push_back(rank - columns);
    if (rank % columns > 0) found.push_back(rank - 1);
    if (rank % columns < columns - 1) found.push_back(rank + 1);
    if (rank < peers - columns) found.push_back(rank + columns);
    return found;
  }
};

class Star final : public Metropolis {
 public:
  std::string description() const override { return "star()"; }

 private:
  std::vector<int> neighbors(int rank, int peers) const override {
    if (rank > 0) return {0};
    std::vector<int> leaves(peers - 1);
    for (int i = 1; i < peers; ++i) leaves[i - 1] = i;
    return leaves;
  }
  int degree(int rank, int peers) const override { return rank > 0 ? 1 : peers - 1; }
};

// The peers form 2^k rows of an odd length. Each row finds its mean, and then each column.
class BaseTwo final : public Graph {
 public:
  std::string description() const override { return "one_peer()"; }
  bool varies() const override { return true; }
  std::int64_t period(int peers) const override {
    const int row = odd_part(peers);
    return std::max(1, row_steps(row) + floor_log2(peers / row));
  }
  Neighborhood at(int rank, int peers, std::int64_t step) const override {
    if (peers == 1) return {};
    const int row = odd_part(peers);
    const int column = rank % row;
    const int in_columns = static_cast<int>(step) - row_steps(row);
    Edge partner{((rank / row) ^ (1 << std::max(in_columns, 0))) * row + column, 0.5};
    if (in_columns < 0) {
      partner = in_row(column, row, static_cast<int>(step));
      partner.rank += rank - column;
    }
    if (partner.rank == rank) return {};
    return {1 - partner.weight, {partner}, {partner}};
  }

 private:
  static int odd_part(int peers) { return peers >> std::countr_zero(static_cast<unsigned>(peers)); }
  static int row_steps(int row) { return row == 1 ? 0 : 2 * floor_log2(row) + 1; }

  // A row is cut into hypercubes, the largest first, and each finds its own mean. Then each in turn
  // trades with all the later ones, so that its mean is the row's, and evens itself out again.
  static Edge in_row(int rank, int row, int step) {
    const int first_trade = floor_log2(row);
    for (int start = 0, turn = first_trade;; ++turn) {
      const int dimensions = floor_log2(row - start);
      const int end = start + (1 << dimensions);
      const int later = row - end;
      if (step == turn && later > 0) {
        const double share = static_cast<double>(end - start) / (row - start);
        if (rank >= end - later) return {end - 1 - (rank - end), share};
        // Those who have no trade pair up, which costs no time and mixes what training added.
        return {(rank ^ 1) < end - later ? rank ^ 1 : rank, 0.5};
      }
      if (rank < end) {
        if (dimensions == 0) return {rank, 0};
        return {rank ^ (1 << ((step < turn ? step : step - turn - 1) % dimensions)), 0.5};
      }
      start = end;
    }
  }
};

}  // namespace

Topology ring(RingOptions options) { return Topology(std::make_shared<Ring>(options.directed)); }
Topology exponential(ExponentialOptions options) {
  return Topology(std::make_shared<Exponential>(options.one_peer));
}
Topology one_peer() { return Topology(std::make_shared<BaseTwo>()); }
Topology mesh() { return Topology(std::make_shared<Mesh>()); }
Topology star() { return Topology(std::make_shared<Star>()); }
Topology full() { return Topology(std::make_shared<Full>()); }

}  // namespace libatoll::topology
