#pragma once

#include <atomic>
#include <deque>
#include <memory>

#include "engines/engine.h"
#include "engines/pipe.h"

namespace libatoll::engines {

/// A link over a pipe. Each end keeps buffers ready for a window of frames, and the other sends no
/// more than that until it is told that some were released. So the library never queues or copies a
/// frame for want of a buffer, and delivers all that was sent whatever the receiver is busy with.
class WindowLink final : public Link {
 public:
  /// The memory that its pipe needs.
  static std::size_t pipe_bytes();

  /// `moved` runs whenever a frame comes or goes, and `broken` once if the pipe turns out to be.
  explicit WindowLink(
      std::shared_ptr<Pipe> pipe, net::Task moved = [] {}, net::Task broken = [] {});
  ~WindowLink() override { end(); }

  std::byte* reserve(std::size_t bytes) override;
  void send(const net::Header& header, const std::byte* payload) override;
  const net::Header* peek(const std::byte** payload) override;
  void release() override;
  bool closed() const override { return ended_ || lost_; }

  /// A number that either end may raise, and that travels with every frame. So two ends that have
  /// each had a frame from the other since then have the same.
  std::uint64_t generation() const { return generation_; }
  void next_generation() { ++generation_; }

  /// Tells the other end that no frame will follow.
  void end() { pipe_->end(); }
  /// The other end is known to be gone. Safe on any thread.
  void mark_lost() { lost_ = true; }

 private:
  struct Envelope;

  Envelope& envelope_in(std::size_t slot) const;
  void expect(std::size_t slot);
  bool take_arrival();

  std::shared_ptr<Pipe> pipe_;
  std::byte* memory_;
  net::Task moved_;
  net::Task broken_;
  std::deque<std::size_t> expected_;  // Slots, oldest first.
  std::deque<std::size_t> unread_;
  std::uint64_t sent_ = 0;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t released_ = 0;
  std::uint64_t generation_ = 0;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> lost_ = false;
};

}  // namespace libatoll::engines
