#pragma once

#include "atoll/gossip.h"
#include "kernels/device.h"
#include "training/gossip_post.h"

namespace libatoll::training {

/// The arithmetic of gossip, on the caller's trained tensors.
///
/// Every method moves them by the weighted differences between the neighbors' rumors and this
/// peer's own. With doubly stochastic weights that keeps the peers' mean, whatever a codec rounds
/// away.
class Mixer {
 public:
  /// A neighbor's rumor, and its weight.
  struct Voice {
    std::shared_ptr<Rumor> rumor;
    double weight = 0;
  };
  /// What prepare() makes of the update.
  struct Shaping {
    double scale = 1;         ///< For push-sum.
    bool outer_step = false;  ///< For diloco.
  };

  /// The options and the pool must outlive it.
  Mixer(std::span<const TensorView> tensors, const GossipOptions& options, ThreadPool& pool);

  const Flat& form() const { return tensors_; }
  /// How many a rumor has.
  std::size_t arrays() const;
  /// Diloco's outer momentum.
  TensorView momentum() const;

  void bind(std::span<const TensorView> tensors) { tensors_.bind(tensors); }
  /// Goes on from the tensors as they are, with no correction, and writes them to a rumor.
  void restart(Rumor& own);
  /// Runs the options' transform on the update.
  void transform();

  /// These give false if a value is not finite, or nearly so. The tensors are then undefined.
  /// The first makes this peer's rumor of its update.
  bool prepare(const Shaping& shaping, Rumor& own);
  /// The second mixes, and may also write the result to the `next` rumor.
  bool combine(const Rumor& own, std::span<const Voice> voices, Rumor* next);

  /// The same verdict, with nothing written.
  bool is_sound();

  /// After that or prepare() has failed: drops the update. `last` is the rumor before it.
  void drop_update(const Rumor& last);
  /// After combine() has: goes back to that rumor.
  void revert(const Rumor& own);

  /// A chunk of own less theirs, in `room`.
  void difference(const Rumor& own, const Rumor& theirs, std::size_t chunk, float* room);

 private:
  class Part;

  /// Calls `visit` for each chunk, and says whether each call gave true.
  template <class Visit>
  bool for_each_part(Visit visit);
  void mirror(bool down);
  void keep_start();

  const GossipOptions& options_;
  ThreadPool& pool_;
  Flat tensors_;
  kernels::Buffer pinned_;                    // For tensors on a GPU,
  std::optional<Flat> mirror_;                // which are worked on here.
  std::optional<kernels::cpu::Pages> start_;  // The parameters after the last exchange.
  std::optional<kernels::cpu::Pages> state_;  // The correction, or the momentum.
  std::optional<kernels::cpu::Pages> rest_;   // What 16-bit tensors could not hold.
  std::vector<std::vector<float>> scratch_;   // By thread.
};

}  // namespace libatoll::training
