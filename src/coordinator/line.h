#pragma once

#include <memory>
#include <vector>

#include "coordinator/messages.h"

namespace libatoll::coordinator {

/// A peer's line to its coordinator, as the thread that calls Atoll sees it. Arrivals ring the
/// Env's bell. If the line fails, the last message is a Dismissal with ticket 0.
class Line {
 public:
  virtual ~Line() = default;

  virtual void send(FromPeer message) = 0;
  /// What has arrived since the last call. Very cheap when there is nothing.
  virtual std::vector<ToPeer> receive() = 0;
  /// Whether nothing more will arrive.
  virtual bool closed() const = 0;
  /// Whether a coordinator is at the other end just now.
  virtual bool connected() const { return true; }
};

/// For a peer that runs alone: the same coordinator, called directly, with no socket or file.
std::unique_ptr<Line> make_private_line(std::string run_id, std::string name);

}  // namespace libatoll::coordinator
