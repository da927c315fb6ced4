#pragma once

#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <vector>

#include "net/channel.h"
#include "net/meter.h"
#include "net/spread.h"

namespace libatoll::net {

/// Frames in order over one or more channels to the same peer. It belongs to the loop, and to a
/// shared_ptr.
///
/// The sender numbers its frames, cuts them up if that helps, and puts each where Spread says. The
/// receiver follows the numbers, so the two ends never have to agree on which channels to use. When
/// any channel breaks or falls silent, the whole bundle closes.
class Bundle : public std::enable_shared_from_this<Bundle> {
 public:
  static constexpr std::size_t kMostChannels = 8;

  /// They run on the loop, and `taken` also from inside send() and finish().
  struct Handlers {
    std::function<void(Frame)> frame;
    std::function<void(const std::string& reason)> closed;
    /// A frame with this footprint no longer waits in the bundle.
    std::function<void(std::size_t footprint)> taken;
    std::function<void(const Meter&)> measured;
  };

  /// It takes over the handlers of each channel that it is given, and resumes it.
  Bundle(Env& env, std::shared_ptr<Channel> first, std::shared_ptr<FramePool> pool);
  void set_handlers(Handlers handlers) { handlers_ = std::move(handlers); }

  /// One end offers a further channel, and the other accepts it or closes it. The first sends
  /// nothing on it, and does not mind its loss, until it has heard which.
  void offer(std::shared_ptr<Channel> channel) { add(std::move(channel), false); }
  void accept(const std::shared_ptr<Channel>& channel);

  const Meter& meter() const { return meter_; }

  void send(std::vector<Frame> frames);
  /// These are as Channel's, but a few more frames may arrive after pause().
  void pause() { paused_ = true; }
  void resume();
  void finish();

 private:
  struct Lane {
    std::shared_ptr<Channel> channel;
    bool accepted = false;
    bool ended = false;  // The other end has said that it sends no more.
    bool closed = false;
    bool paused = false;
    std::deque<Frame> early;  // Waiting for frames on other lanes.
    std::size_t early_bytes = 0;
  };

  void add(std::shared_ptr<Channel> channel, bool accepted);
  void dispatch();
  void put(Channel& channel, std::size_t bytes);
  void measure();

  void on_frame(Lane& lane, Frame frame);
  void deliver();
  void assemble(Frame frame);
  void on_closed(Lane& lane, const std::string& reason);
  void close(const std::string& reason);

  Env& env_;
  std::shared_ptr<FramePool> pool_;
  Handlers handlers_;
  std::list<Lane> lanes_;
  std::vector<Channel*> writable_;  // The accepted lanes, until the bundle finishes or closes.
  Spread spread_;
  Meter meter_;
  std::unique_ptr<Pending> retry_;
  std::unique_ptr<Pending> next_reading_;

  std::deque<Frame> outgoing_;
  std::size_t cut_ = 0;  // From the first outgoing frame.
  std::uint32_t next_out_ = 0;
  std::uint32_t next_in_ = 0;
  std::optional<Frame> assembled_;
  bool paused_ = false;
  bool finishing_ = false;
  bool closed_ = false;
};

}  // namespace libatoll::net
