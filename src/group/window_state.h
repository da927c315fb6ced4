#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "atoll/topology.h"
#include "group/team.h"
#include "group/window_neighbor.h"

namespace libatoll {
class Port;
class Session;
}  // namespace libatoll

namespace libatoll::windows {

/// Who has opened a window.
struct Opener {
  coordinator::PeerId id;
  std::uint64_t number;
};

/// One peer's side of one window. `mutex` guards all that changes; the calls of the driver, which
/// are the last four, take it themselves.
class State {
 public:
  State(Session& session, std::shared_ptr<Team> team, const WindowArrays& x,
        topology::Topology topology, bool zero);

  const Values values;
  const bool zero;
  /// Random, so that no frame for a former process of this name can pass for this one's.
  const std::uint64_t number;

  std::mutex mutex;
  /// By rank at the opening, this peer included. They stay where they are.
  std::vector<Neighbor> members;
  /// Those that are heard or awaited, or all once it is closed.
  std::vector<Neighbor*> active;
  int rank = 0;
  double self_weight = 1;
  /// Why there are no neighbors in this view.
  std::exception_ptr unusable;
  bool closed = false;

  Block own;      ///< What a get is answered with.
  Load returned;  ///< What has come back, and the buffers of those who left the view.
  double weight = 1;
  std::uint64_t clock = 0;  ///< Gives serials and tickets.
  std::mutex push_mutex;    ///< Held for a step of push-sum, and taken first.

  /// Gives the buffers, and zeroes them.
  std::vector<Load> take_buffers();
  /// Takes the mutex itself. Until is_over(), it still delivers.
  void close();
  bool is_over() const;
  /// Safe on any thread.
  bool has_group() const { return !team_->closed; }

  void seat(std::span<const Opener> openers);
  /// Rebuilds the neighbors among the members who are in the view.
  void follow_view();
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload);
  bool pump(bool dig);

 private:
  void follow_members();
  void wire(const topology::Neighborhood& edges, std::span<const int> present);
  void note_losses();
  void list_active();

  Session& session_;
  std::shared_ptr<Team> team_;
  std::optional<topology::Topology> topology_;  // Until it closes.
  std::map<coordinator::PeerId, Neighbor*> by_id_;
  std::size_t self_ = 0;
  std::vector<Port*> ports_;  // Only within pump().
};

}  // namespace libatoll::windows
