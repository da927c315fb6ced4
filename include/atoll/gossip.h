#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

#include "atoll/diloco.h"
#include "atoll/topology.h"

namespace libatoll {

class Gossip;

/// With x a peer's parameters, u what its optimizer has added to them since the last exchange, and
/// W the topology's weights:
enum class GossipMethod : std::uint8_t {
  /// x = Wx + u. The exchange runs beside the steps. With sync_every over 1, W is (I + W) / 2.
  adapt_while_combine,
  /// x = W(x + u).
  adapt_then_combine,
  /// Exact diffusion (Yuan et al., arXiv 1702.05122) has no bias from differing data.
  exact_diffusion,
  /// Nor has this, which tracks the peers' mean u (Nedic et al., arXiv 1607.03218).
  gradient_tracking,
  /// Asynchronous: no peer waits for another (Assran et al., arXiv 1811.10792).
  push_sum,
  /// DiLoCo's outer step, whose result and momentum are mixed with the neighbors' alone.
  diloco,
};

/// Names have hyphens. Throws std::invalid_argument with the list of valid ones.
GossipMethod parse_gossip_method(std::string_view name);
std::string_view to_string(GossipMethod method);

/// All peers must agree on all but the callbacks and the checkpoints.
struct GossipOptions {
  /// Doubly stochastic, unless the method is push_sum. Exact diffusion and gradient tracking need a
  /// symmetric one. One of a fixed size goes by the peers' slots.
  topology::Topology topology = topology::one_peer();
  /// By default adapt_while_combine, or adapt_then_combine if sync_every is over 1.
  std::optional<GossipMethod> method;
  /// Steps between exchanges. By default 1, and 100 for diloco.
  std::optional<std::int64_t> sync_every;
  /// Steps between means over all peers.
  std::optional<std::int64_t> average_every;
  /// Of the exchanges. Means over all peers are not compressed.
  Compression compression = Compression::none;

  /// Only for diloco, as in DiLoCoOptions.
  std::optional<double> outer_lr;
  std::optional<double> outer_momentum;
  std::optional<std::int64_t> outer_warmup;
  /// Only for push_sum: how long a mean over all peers waits for the slow ones.
  std::optional<int> quorum;
  std::optional<Grace> grace;

  /// After each mean over all peers.
  std::function<void(Gossip&)> on_round;
  CheckpointOptions checkpoint;
  /// CenteredClip or Zeno, with which each peer screens its neighbors.
  DefenseOptions defense;
  Transform transform;
};

/// Decentralized training: after its own step, each peer mixes its parameters with a few
/// neighbors'. No step needs the coordinator.
///
/// A round is a mean over all peers. There is one when a peer comes, goes or saves, so the graph is
/// always that of the peers who are there, and leaving gives all of them the same model.
class Gossip final : public Run {
 public:
  /// Waits for the other founders, or for a round, and writes the run's model to the tensors.
  /// Throws Mismatch if the model or the options differ from the run's.
  Gossip(Group group, Model model, GossipOptions options = {});
  Gossip(Group group, const TensorView& parameters, GossipOptions options = {})
      : Gossip(std::move(group), Model{.tensors = {{"parameters", parameters}}},
               std::move(options)) {}
  ~Gossip() noexcept(false) override;  // NOLINT(bugprone-exception-escape)

  /// Call it after each step of the optimizer. Nothing touches the tensors between the calls.
  void step();

  /// What this peer made of its neighbors' parameters last. `number` counts its exchanges.
  std::optional<Round> last_exchange() const;

  /// Names the bits of the last mean over all peers.
  std::uint64_t fingerprint() const;

 private:
  class Peer;
  Peer& peer() const;
};

}  // namespace libatoll
