#pragma once

#include "training/defense.h"
#include "training/gossip_mixer.h"

namespace libatoll::training {

/// A defense in gossip: each peer decides for itself how far it follows each neighbor.
class Screen {
 public:
  struct Judgment {
    double factor = 1;  ///< For the neighbor's weight.
    double score = 0;
  };

  /// Gives nothing for the plain mean. Throws std::invalid_argument for options that cannot work.
  static std::optional<Screen> of(const GossipOptions& options);

  /// By voice. The tensors hold this peer's own step.
  std::vector<Judgment> judge(Mixer& mixer, const Rumor& own, std::span<const Mixer::Voice> voices,
                              const Subject& subject, Session& session) const;
  /// For a round among so many models.
  Defense for_round(std::size_t models) const;

 private:
  explicit Screen(DefenseOptions options) : options_(std::move(options)) {}

  const robust::Rule::Step& rule() const { return options_.rule->steps().back(); }

  DefenseOptions options_;
};

}  // namespace libatoll::training
