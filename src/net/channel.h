#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "net/env.h"
#include "net/frame.h"

namespace libatoll::net {

/// Frames over a stream, with heartbeats both ways. It belongs to the loop.
///
/// It closes when nothing arrives for `silence`. Silence is counted in ticks of this process, so a
/// process that was itself frozen wakes to give the other end its full time.
class Channel : public std::enable_shared_from_this<Channel> {
 public:
  struct Handlers {
    std::function<void(Frame)> frame;
    /// The stream ended, broke or fell silent. Not called after close().
    std::function<void(const std::string& reason)> closed;
    /// Optional: a frame has been written.
    std::function<void(Frame)> sent;
    /// Optional: a last frame for a silent other end, to find if it wakes. It may not get there.
    std::function<Frame(const std::string& reason)> farewell;
  };

  struct Limits {
    std::size_t payload;
    Duration silence;
    bool heartbeats = true;  ///< Whether this end sends them.
  };

  /// Handlers never run from inside a call on the channel, and may make any call on it.
  static std::shared_ptr<Channel> open(Env& env, std::unique_ptr<Stream> stream, Limits limits,
                                       Handlers handlers, std::shared_ptr<FramePool> pool = {});

  void set_limits(Limits limits);
  void set_handlers(Handlers handlers) {
    handlers_ = std::make_shared<Handlers>(std::move(handlers));
  }
  const std::string& fingerprint() const { return fingerprint_; }
  Traffic traffic() const { return stream_ ? stream_->traffic() : Traffic{}; }
  /// The bytes that the stream has yet to take, and whether it has refused them.
  std::size_t queued() const { return queued_; }
  bool blocked() const { return blocked_; }
  /// Whether it closed because nothing arrived.
  bool fell_silent() const;

  void send(Frame frame);
  /// While paused it reads nothing, and the other end's silence does not count.
  void pause() { paused_ = true; }
  void resume();
  /// Sends what is queued, then waits for the other end to close, for as long as bytes still leave.
  /// Closing at once could reset the stream and lose them. Incoming frames are dropped.
  void finish();
  void close();
  /// Closes the channel, and gives its stream, of which no byte past the last frame has been read.
  std::unique_ptr<Stream> release();

 private:
  Channel(Env& env, std::unique_ptr<Stream> stream, Limits limits, std::shared_ptr<FramePool> pool);

  void enqueue(Frame frame);
  void drop_outgoing();
  void schedule();
  void pump();
  void write_some();
  void read_some();
  bool fill(std::span<std::byte> into);
  void tick();
  void fail(const std::string& reason);

  Env& env_;
  std::unique_ptr<Stream> stream_;  // Null once closed.
  std::string fingerprint_;
  Limits limits_;
  std::shared_ptr<Handlers> handlers_;
  std::shared_ptr<FramePool> pool_;
  std::unique_ptr<Pending> timer_;

  std::deque<Frame> outgoing_;
  std::size_t written_ = 0;  // Of the first outgoing frame.
  std::size_t queued_ = 0;
  Header header_;
  std::optional<Frame> incoming_;  // Set once its header is complete.
  std::size_t filled_ = 0;

  int ticks_unheard_ = 0;
  int ticks_unspoken_ = 0;
  bool scheduled_ = false;
  bool blocked_ = false;
  bool paused_ = false;
  bool finishing_ = false;
  bool writing_ended_ = false;
};

}  // namespace libatoll::net
