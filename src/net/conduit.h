#pragma once

#include <functional>
#include <string>
#include <vector>

#include "net/frame.h"
#include "net/meter.h"

namespace libatoll::net {

/// Frames in order to and from one peer, over whatever channels. It belongs to the loop, and to a
/// shared_ptr.
class Conduit {
 public:
  /// They run on the loop, and `taken` also from inside send() and finish().
  struct Handlers {
    std::function<void(Frame)> frame;
    std::function<void(const std::string& reason)> closed;
    /// A frame with this footprint no longer waits to be sent.
    std::function<void(std::size_t footprint)> taken;
    std::function<void(const Meter&)> measured;
  };

  virtual ~Conduit() = default;

  void set_handlers(Handlers handlers) { handlers_ = std::move(handlers); }
  const Meter& meter() const { return meter_; }

  virtual void send(std::vector<Frame> frames) = 0;
  /// These are as Channel's, but a few more frames may arrive after pause().
  void pause() { paused_ = true; }
  virtual void resume() = 0;
  virtual void finish() = 0;
  /// At once, whatever is unsent. The `closed` handler runs, unless it has.
  virtual void close(const std::string& reason) = 0;

 protected:
  Handlers handlers_;
  Meter meter_;
  bool paused_ = false;
};

}  // namespace libatoll::net
