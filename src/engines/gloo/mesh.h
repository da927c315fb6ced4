#pragma once

#include <gloo/context.h>

#include <mutex>

#include "engines/gloo/connection.h"

namespace libatoll::engines::gloo {

/// Shows Gloo's algorithms some connections as one context. So any peers, in any order, need no
/// connections of their own, and a wait can be stopped. One thread uses it, but for stop().
class Mesh final : public ::gloo::transport::Context {
 public:
  /// The connections are by rank, with null for `own`.
  Mesh(int own, std::vector<std::shared_ptr<Connection>> connections);

  /// Connects, and gives what the algorithms take.
  static std::shared_ptr<::gloo::Context> open(const std::shared_ptr<Mesh>& mesh);
  /// Makes the wait that is under way throw, and all later ones.
  void stop();
  /// The rank that it last dealt with.
  int busy_with() const { return busy_with_; }

  std::unique_ptr<::gloo::transport::Pair>& getPair(int other) override {
    return connection(other).pair();
  }
  std::unique_ptr<::gloo::transport::Pair>& createPair(int other) override {
    return getPair(other);
  }
  std::unique_ptr<Buffer> createUnboundBuffer(void* data, std::size_t bytes) override;

 private:
  class MeshBuffer;

  GlooConnection& connection(int other);
  void set_awaited(Buffer* buffer);

  std::vector<std::shared_ptr<Connection>> connections_;
  int busy_with_ = 0;

  std::mutex stopping_;  // Guards the rest.
  Buffer* awaited_ = nullptr;
  bool stopped_ = false;
};

}  // namespace libatoll::engines::gloo
