#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "coordinator/messages.h"
#include "engines/engine.h"

namespace libatoll {

/// What the peers of an operation all know of their network, so that all choose one algorithm.
struct Terrain {
  Terrain() = default;
  Terrain(const coordinator::View& view, const std::vector<coordinator::PeerId>& members);

  std::vector<std::size_t> host;  ///< By rank. Hosts are numbered as they first appear.
  std::size_t hosts = 0;
  /// The worst figures among their links, as of the last collective.
  engines::LinkFigures links;
};

engines::LinkFigures worse(const engines::LinkFigures& one, const engines::LinkFigures& other);

/// The peers of a group or subgroup that are in the current view. Only the thread that drives the
/// session uses it, but for the atomic members.
class Team {
 public:
  /// The whole view.
  Team() = default;
  /// `chosen` are in rank order, and `id` is the same on all of them, and not 0.
  Team(std::uint64_t id, std::vector<coordinator::PeerId> chosen)
      : id_(id), chosen_(std::move(chosen)) {}

  std::uint64_t id() const { return id_; }
  bool whole() const { return id_ == 0; }
  const std::vector<coordinator::PeerId>& members() const { return members_; }
  /// The view must hold `self`.
  void adopt(const coordinator::View& view, coordinator::PeerId self);

  Terrain terrain;
  std::atomic<int> rank = 0;
  std::atomic<int> size = 0;
  std::atomic<int> local_rank = 0;
  std::atomic<int> local_size = 0;
  std::atomic<bool> closed = false;

 private:
  std::uint64_t id_ = 0;
  std::vector<coordinator::PeerId> chosen_;
  std::vector<coordinator::PeerId> members_;
};

}  // namespace libatoll
