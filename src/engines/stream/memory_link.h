#pragma once

#include <atomic>
#include <memory>

#include "engines/engine.h"
#include "engines/stream/ring_copier.h"
#include "net/real/shared_memory.h"

namespace libatoll::engines {

/// A link through two rings in shared memory, one each way. The callers' own threads write and read
/// them in place, with no system call unless the other is asleep.
class MemoryLink final : public Link {
 public:
  /// The size of a link's memory, for a peer that has `neighbors` such links.
  static std::size_t bytes_for(std::size_t neighbors);

  /// The two ends pass opposite values of `first`.
  MemoryLink(std::unique_ptr<net::SharedMemory> memory, net::Fd their_bell, bool first);

  std::byte* reserve(std::size_t bytes) override;
  void send(const net::Header& header, const std::byte* payload) override;
  const net::Header* peek(const std::byte** payload) override;
  void release() override;
  bool closed() const override { return closed_; }

  /// Safe on any thread.
  void mark_closed() { closed_ = true; }

 private:
  struct Control;
  // Positions count bytes since the start, and never wrap.
  struct Ring {
    Control* control;
    std::byte* data;
    std::uint64_t own = 0;    // Where this end stands.
    std::uint64_t other = 0;  // Where the other end stood when last seen.
  };

  net::Header& header_at(const Ring& ring) const;
  bool has_room(std::uint64_t end);

  std::unique_ptr<net::SharedMemory> memory_;
  net::SharedBell their_bell_;
  std::size_t capacity_;
  Ring out_;
  Ring in_;
  RingCopier copier_;
  std::atomic<bool> closed_ = false;
};

}  // namespace libatoll::engines
