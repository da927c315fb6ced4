#pragma once

#include <span>
#include <vector>

#include "group/exchange.h"

namespace libatoll {

/// What is reduced, in chunks of at most net::kChunkBytes that are the same on every peer.
class Reduction {
 public:
  virtual ~Reduction() = default;

  virtual std::size_t chunks() const = 0;
  virtual std::size_t bytes(std::size_t chunk) const = 0;
  /// With topk, those sizes are only the most, and each chunk says its own.
  virtual Compression codec() const { return Compression::none; }

  /// This peer's contribution, made in `room` or from where it lies. With no room, it need last
  /// only until the next call.
  virtual const std::byte* contribution(std::size_t chunk, std::byte* room) = 0;

  /// Makes the result from the contributions, which are in rank order.
  virtual void combine(std::size_t chunk, std::span<const std::byte* const> contributions) = 0;
  /// Gives that, in `room` or from where it lies, until it is forgotten.
  virtual const std::byte* result(std::size_t chunk, std::byte* room) const = 0;
  virtual void forget(std::size_t /*chunk*/) {}
  /// Takes a result that another peer made.
  virtual void receive(std::size_t chunk, std::span<const std::byte> result) = 0;
};

/// What a frame of a reduction is a part of.
constexpr std::uint64_t contribution_part(std::size_t chunk) { return 2 * chunk; }
constexpr std::uint64_t result_part(std::size_t chunk) { return 2 * chunk + 1; }

/// Each peer sends its contributions straight to those who combine them, and they send the results
/// straight to those who want them: at most two hops, pipelined.
class DirectReduce final : public Exchange {
 public:
  struct Role {
    /// The chunks that it combines. Peers may share some only if none wants results.
    std::size_t first = 0;
    std::size_t end = 0;
    std::size_t step = 1;
    bool contributes = true;  ///< At least one must.
    bool wants_results = false;
  };

  /// `roles` are by rank.
  DirectReduce(Wire& wire, Reduction& reduction, const std::vector<Role>& roles);

  bool send() override;
  bool receive() override;
  bool done() const override;

 private:
  // The next chunk of each kind.
  struct Peer : Role {
    std::size_t contribution_out;
    std::size_t result_out;
    std::size_t result_in;
    const std::byte* held = nullptr;  // Its contribution to next_own_, within a step.
  };

  template <class Visit>
  void for_others(Visit visit);
  bool receive(std::size_t from);
  bool combine();
  bool send(std::size_t to);

  Wire& wire_;
  Reduction& reduction_;
  const std::size_t self_;
  const Role own_;
  std::size_t next_own_;
  std::size_t next_forgotten_;
  std::vector<Peer> peers_;
  std::vector<const std::byte*> inputs_;
};

/// Reduce-scatter and all-gather, in which each peer sends 2(n-1)/n of the data. Chunk c is
/// combined by rank c mod n. Every peer gets the result, whether it contributes or not.
void reduce_directly(Wire& wire, Reduction& reduction, const std::vector<bool>& contributes);

}  // namespace libatoll
