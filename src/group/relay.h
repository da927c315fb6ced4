#pragma once

#include <deque>
#include <map>

#include "group/array_reduction.h"
#include "group/trees.h"

namespace libatoll {

/// Passes chunks along trees, pipelined: partial results up to the root, and the result down again.
/// A broadcast is the second half alone.
///
/// It cannot deadlock, since a frame can always be taken. Its queues are bounded because leaves
/// stay only a window ahead of the results.
class Relay final : public Exchange {
 public:
  /// Chunk c takes tree c mod their number. There are at least two peers.
  Relay(Wire& wire, ArrayReduction& reduction, std::vector<Branch> trees, bool reduces);

  bool send() override;
  bool receive() override;
  bool done() const override;

 private:
  using Buffer = ChunkBuffers::Buffer;
  struct Ready {
    std::size_t chunk;
    Buffer partial;  // Null for the result.
  };
  struct Neighbor {
    std::deque<Ready> ready;
    std::deque<std::size_t> own;  // Chunks that start here.
    std::size_t expected = 0;
  };

  const Branch& branch(std::size_t chunk) const { return trees_[chunk % trees_.size()]; }
  bool send_ready(std::size_t to, Neighbor& neighbor);
  bool send_own(std::size_t to, Neighbor& neighbor);
  void take_partial(std::size_t from, std::size_t chunk, std::span<const std::byte> partial);
  void take_result(std::size_t from, std::size_t chunk, std::span<const std::byte> result);
  void pass_down(std::size_t chunk);

  Wire& wire_;
  ArrayReduction& reduction_;
  const std::vector<Branch> trees_;
  const bool reduces_;
  std::map<std::size_t, Neighbor> neighbors_;
  std::map<std::size_t, std::vector<Buffer>> early_;  // By chunk, and then by child.
  std::vector<std::size_t> unsent_;  // By chunk: how many children need its result.
  std::size_t results_ = 0;
  ChunkBuffers buffers_;
  std::vector<const std::byte*> inputs_;
};

}  // namespace libatoll
