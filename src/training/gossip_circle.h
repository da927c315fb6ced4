#pragma once

#include "training/gossip_screen.h"
#include "training/shared_model.h"

namespace libatoll::training {

/// A peer's exchanges with its neighbors, from one round to the next. Calls need the Turn, but for
/// has_lapsed() and post().meeting_step().
class Circle {
 public:
  using PeerId = coordinator::PeerId;

  /// All three must outlive it. Throws std::invalid_argument.
  Circle(Session& session, SharedModel& model, const GossipOptions& options);

  Post& post() { return post_; }
  const Mixer& mixer() const { return mixer_; }
  const std::optional<Screen>& screen() const { return screen_; }
  /// 0 unless this peer is among those who gossip.
  std::size_t size() const { return lineup_.size(); }

  /// Starts from a commit, which the tensors hold. `exchanges` is how many the run has had.
  void open(const coordinator::Commit& commit, std::int64_t exchanges);
  /// Gives nothing if `gives_way` says so before the neighbors have been heard. Throws Error once
  /// this peer and its neighbors have had no finite update for long.
  std::optional<Round> exchange(const std::function<bool()>& gives_way);
  /// Peers whose loops have fallen out of step stop exchanging, so that all get to the collective
  /// in which one waits. They are in step again by a round at the next step after it.
  bool has_lapsed() const { return post_.lapsed_until() != Post::kNever; }
  /// For each step of a lapse: says whether it is that one.
  bool ends_lapse();
  /// Makes the tensors fit for a round, and tells the others at which step it is.
  void close(std::int64_t step);
  /// For push-sum, in an attempt: takes in so many of what each peer has sent, and gives the
  /// weight.
  double drain(Wire& wire, std::span<const std::uint64_t> counts);

 private:
  struct Heard {
    std::vector<PeerId> from;
    std::vector<Mixer::Voice> voices;
  };

  bool overlaps() const { return options_.method == GossipMethod::adapt_while_combine; }
  topology::Neighborhood neighbors();
  void draw_graph();
  void locate();
  void transform();
  void prepare(bool outer_step);
  void repair();
  void look_ahead();
  void tell(const topology::Neighborhood& neighbors);
  bool listen(const topology::Neighborhood& neighbors, const std::function<bool()>& gives_way,
              Heard& heard);
  bool waits_elsewhere(PeerId id);
  void find_awake();
  void push();
  Heard gather();
  Round combine(Heard heard);
  void watch_for_divergence(const Heard& heard);

  Session& session_;
  SharedModel& model_;
  const GossipOptions& options_;
  std::optional<Screen> screen_;
  Mixer mixer_;
  Post post_;

  std::vector<PeerId> lineup_;
  std::vector<PeerId> peers_;                 // Those of the graph, by rank.
  std::map<PeerId, std::int64_t> pushed_at_;  // The last exchange that gave it a share.
  bool has_sleepers_ = false;
  int lapsed_steps_ = 0;
  std::map<PeerId, coordinator::Member> members_;
  topology::Topology graph_;
  std::int64_t exchanges_ = 0;
  std::shared_ptr<Rumor> own_;
  bool prepared_ = false;  // The rumor is of the tensors as they are.
  double weight_ = 1;      // Push-sum's.
  bool idle_ = false;      // The last update was dropped.
  std::uint64_t repairs_ = 0;
  int barren_exchanges_ = 0;
};

/// Throws std::invalid_argument unless the method can work on the topology, for so many peers.
void check_graph(const topology::Topology& graph, GossipMethod method, int peers);

}  // namespace libatoll::training
