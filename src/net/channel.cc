#include "net/channel.h"

#include <fmt/core.h>

#include <utility>

namespace libatoll::net {
namespace {

constexpr int kTicksInSilence = 10;
constexpr int kTicksBetweenHeartbeats = 2;
// A busy channel yields after this many frames, so that it starves no other of heartbeats.
constexpr int kFramesAtOnce = 8;

}  // namespace

Channel::Channel(Env& env, std::unique_ptr<Stream> stream, Limits limits,
                 std::shared_ptr<FramePool> pool)
    : env_(env),
      stream_(std::move(stream)),
      fingerprint_(stream_->fingerprint()),
      limits_(limits),
      pool_(std::move(pool)) {}

std::shared_ptr<Channel> Channel::open(Env& env, std::unique_ptr<Stream> stream, Limits limits,
                                       Handlers handlers, std::shared_ptr<FramePool> pool) {
  std::shared_ptr<Channel> channel(new Channel(env, std::move(stream), limits, std::move(pool)));
  channel->set_handlers(std::move(handlers));
  channel->stream_->watch([self = channel.get()] { self->pump(); });
  channel->set_limits(limits);
  channel->schedule();
  return channel;
}

void Channel::set_limits(Limits limits) {
  limits_ = limits;
  if (stream_) timer_ = env_.after(limits_.silence / kTicksInSilence, [this] { tick(); });
}

void Channel::send(Frame frame) {
  if (!stream_ || finishing_) return;
  enqueue(std::move(frame));
  if (!blocked_) schedule();
}

void Channel::enqueue(Frame frame) {
  queued_ += frame.whole().size();
  outgoing_.push_back(std::move(frame));
}

void Channel::drop_outgoing() {
  outgoing_.clear();
  written_ = queued_ = 0;
  blocked_ = false;
}

void Channel::resume() {
  paused_ = false;
  schedule();
}

void Channel::finish() {
  finishing_ = true;
  ticks_unspoken_ = 0;
  resume();
}

void Channel::close() {
  stream_.reset();
  timer_.reset();
  drop_outgoing();
}

std::unique_ptr<Stream> Channel::release() {
  stream_->watch({});
  auto stream = std::move(stream_);
  close();
  return stream;
}

void Channel::schedule() {
  if (std::exchange(scheduled_, true)) return;
  env_.post([weak = weak_from_this()] {
    if (const auto self = weak.lock()) {
      self->scheduled_ = false;
      self->pump();
    }
  });
}

void Channel::pump() {
  const auto keep_alive = shared_from_this();
  try {
    write_some();
    read_some();
  } catch (const StreamClosed& closed) {
    fail(closed.what());
  }
}

void Channel::write_some() {
  for (int frames = 0; stream_ && !outgoing_.empty();) {
    if (frames == kFramesAtOnce) return schedule();
    const auto bytes = outgoing_.front().whole();
    std::size_t moved = 0;
    try {
      moved = stream_->write(bytes.subspan(written_));
    } catch (const StreamClosed&) {
      // What the other end sent before it closed may still be there to read, and reading will
      // report the end.
      return drop_outgoing();
    }
    blocked_ = moved == 0;
    if (blocked_) return;
    ticks_unspoken_ = 0;
    written_ += moved;
    queued_ -= moved;
    if (written_ < bytes.size()) continue;

    Frame frame = std::move(outgoing_.front());
    outgoing_.pop_front();
    written_ = 0;
    ++frames;
    const auto handlers = handlers_;
    if (handlers->sent && frame.header().kind != Kind::heartbeat) handlers->sent(std::move(frame));
  }
  if (stream_ && finishing_ && !std::exchange(writing_ended_, true)) stream_->end_writing();
}

bool Channel::fill(std::span<std::byte> into) {
  while (filled_ < into.size()) {
    const std::size_t moved = stream_->read(into.subspan(filled_));
    if (moved == 0) return false;
    ticks_unheard_ = 0;
    filled_ += moved;
  }
  filled_ = 0;
  return true;
}

void Channel::read_some() {
  for (int frames = 0; stream_ && !paused_; ++frames) {
    if (frames == kFramesAtOnce) return schedule();
    if (!incoming_) {
      if (!fill(std::as_writable_bytes(std::span{&header_, 1}))) return;
      if (header_.bytes > limits_.payload) {
        return fail(fmt::format("it sent a frame of {} bytes, and the limit is {}", header_.bytes,
                                limits_.payload));
      }
      incoming_ = pool_ ? pool_->take(header_.bytes) : Frame(header_.bytes);
      incoming_->header() = header_;
    }
    if (!fill(incoming_->payload())) return;

    Frame frame = std::move(*incoming_);
    incoming_.reset();
    const auto handlers = handlers_;
    if (header_.kind != Kind::heartbeat && !finishing_) handlers->frame(std::move(frame));
  }
}

bool Channel::fell_silent() const { return ticks_unheard_ > kTicksInSilence; }

void Channel::tick() {
  const auto keep_alive = shared_from_this();
  ticks_unheard_ = paused_ ? 0 : ticks_unheard_ + 1;
  ++ticks_unspoken_;
  if (fell_silent() || (finishing_ && ticks_unspoken_ > kTicksInSilence)) {
    const std::string reason = fmt::format("it was silent for {:g} s", seconds(limits_.silence));
    if (handlers_->farewell && !finishing_) {
      enqueue(handlers_->farewell(reason));
      write_some();
    }
    return fail(reason);
  }
  if (limits_.heartbeats && ticks_unspoken_ >= kTicksBetweenHeartbeats && outgoing_.empty()) {
    send(Frame(0));
  }
  set_limits(limits_);
}

void Channel::fail(const std::string& reason) {
  close();
  const auto handlers = handlers_;
  handlers->closed(reason);
}

}  // namespace libatoll::net
