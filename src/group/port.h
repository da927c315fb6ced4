#pragma once

#include <deque>
#include <memory>

#include "engines/engine.h"

namespace libatoll {

class Mailbox;

/// A link, with the frames of messages told apart from those of collectives and rounds. The two
/// keep their own orders, and neither need wait for the other.
class Port {
 public:
  Port(Mailbox& mailbox, coordinator::PeerId peer, std::shared_ptr<engines::Link> link)
      : mailbox_(mailbox), peer_(peer), link_(std::move(link)) {}

  engines::Link& link() const { return *link_; }

  /// As Link::peek. Messages that are in the way go to the mailbox.
  const net::Header* peek(const std::byte** payload);
  void release();
  /// What peek() would give, or null if a message is in the way.
  const net::Header* front();

  /// Gives the mailbox the next frame of a message, and says if there was one. Frames in the way
  /// are dropped if they are of collectives before `view`. With `dig` the rest are set aside, which
  /// moves what peek() gave.
  bool deliver(coordinator::Epoch view, bool dig);
  /// Whether a frame of a collective of that view, or a later one, has been set aside.
  bool holds_collective(coordinator::Epoch view) const;

 private:
  Mailbox& mailbox_;
  coordinator::PeerId peer_;
  std::shared_ptr<engines::Link> link_;
  std::deque<net::Frame> aside_;
};

/// A frame that outlives its place in a link.
net::Frame copy_of(const net::Header& header, const std::byte* payload);

}  // namespace libatoll
