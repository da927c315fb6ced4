#pragma once

#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "net/channel.h"
#include "net/conduit.h"
#include "net/spread.h"

namespace libatoll::net {

/// A conduit over one or more channels at once.
///
/// The sender numbers its frames, cuts them up if that helps, and puts each where Spread says. The
/// receiver follows the numbers, so the two ends never have to agree on which channels to use. When
/// any channel breaks or falls silent, the whole bundle closes.
class Bundle final : public Conduit, public std::enable_shared_from_this<Bundle> {
 public:
  static constexpr std::size_t kMostChannels = 8;

  /// It takes over the handlers of each channel that it is given, and resumes it.
  Bundle(Env& env, std::shared_ptr<Channel> first, std::shared_ptr<FramePool> pool);

  /// One end offers a further channel, and the other accepts it or closes it. The first sends
  /// nothing on it, and does not mind its loss, until it has heard which.
  void offer(std::shared_ptr<Channel> channel) { add(std::move(channel), false); }
  void accept(const std::shared_ptr<Channel>& channel);

  void send(std::vector<Frame> frames) override;
  void resume() override;
  void finish() override;
  void close(const std::string& reason) override;
  /// Whether it closed because nothing arrived on a channel.
  bool fell_silent() const { return fell_silent_; }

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

  Env& env_;
  std::shared_ptr<FramePool> pool_;
  std::list<Lane> lanes_;
  std::vector<Channel*> writable_;  // The accepted lanes, until the bundle finishes or closes.
  Spread spread_;
  std::unique_ptr<Pending> retry_;
  std::unique_ptr<Pending> next_reading_;

  std::deque<Frame> outgoing_;
  std::size_t cut_ = 0;  // From the first outgoing frame.
  std::uint32_t next_out_ = 0;
  std::uint32_t next_in_ = 0;
  std::optional<Frame> assembled_;
  bool finishing_ = false;
  bool closed_ = false;
  bool fell_silent_ = false;
};

}  // namespace libatoll::net
