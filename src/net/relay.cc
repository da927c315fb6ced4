#include "net/relay.h"

#include <array>
#include <utility>

#include "base/bytes.h"

namespace libatoll::net {
namespace {

constexpr std::size_t kBufferBytes = 16
                                     << 10;  // A TLS record, which is the most that a read gives.
constexpr int kBuffersAtOnce = 8;
constexpr int kIdleTicks = 4;
constexpr std::size_t kMostRefused = 64;

Frame frame_of(Verdict verdict) {
  Frame frame = Frame::of_kind(Kind::tunnel);
  frame.header().part = static_cast<std::uint64_t>(verdict);
  return frame;
}

}  // namespace

class Relay::Splice {
 public:
  /// `ended` must destroy it.
  Splice(Env& env, std::array<std::unique_ptr<Stream>, 2> streams, Duration silence, Task ended)
      : env_(env), streams_(std::move(streams)), silence_(silence), ended_(std::move(ended)) {
    const Frame joined = frame_of(Verdict::joined);
    for (Half& half : halves_) {
      copy_bytes(half.buffer.data(), joined.whole());
      half.unwritten = std::span{half.buffer}.first(joined.whole().size());
    }
    for (const auto& stream : streams_) stream->watch([this] { pump(); });
    yield();
    tick();
  }

 private:
  // What comes from the stream with the same index.
  struct Half {
    std::array<std::byte, kBufferBytes> buffer;
    std::span<const std::byte> unwritten;
    bool ended = false;
  };

  void pump() {
    try {
      for (const std::size_t from : {0, 1})
        copy(*streams_[from], halves_[from], *streams_[1 - from]);
    } catch (const StreamClosed&) {
      return end();
    }
    if (halves_[0].ended && halves_[1].ended) end();
  }

  void copy(Stream& from, Half& half, Stream& to) {
    for (int buffers = 0; !half.ended; ++buffers) {
      while (!half.unwritten.empty()) {
        const std::size_t moved = to.write(half.unwritten);
        if (moved == 0) return;
        half.unwritten = half.unwritten.subspan(moved);
      }
      if (buffers == kBuffersAtOnce) return yield();
      try {
        half.unwritten = std::span{half.buffer}.first(from.read(half.buffer));
      } catch (const StreamClosed&) {
        half.ended = true;
        to.end_writing();
      }
      if (half.unwritten.empty()) return;
      idle_ticks_ = 0;
    }
  }

  void yield() {
    turn_ = env_.after({}, [this] { pump(); });
  }

  // The ends send each other heartbeats. Ticks keep a freeze of this process from counting.
  void tick() {
    if (idle_ticks_++ > kIdleTicks) return end();
    timer_ = env_.after(2 * silence_ / kIdleTicks, [this] { tick(); });
  }

  void end() { std::exchange(ended_, nullptr)(); }

  Env& env_;
  std::array<std::unique_ptr<Stream>, 2> streams_;
  std::array<Half, 2> halves_;
  Duration silence_;
  Task ended_;
  std::unique_ptr<Pending> turn_;
  std::unique_ptr<Pending> timer_;
  int idle_ticks_ = 0;
};

Relay::Relay(Env& env, std::size_t most_tunnels, Policy serves)
    : env_(env), most_tunnels_(most_tunnels), serves_(std::move(serves)) {}

Relay::~Relay() = default;

void Relay::serve(std::shared_ptr<Channel> channel, const Frame& request, Duration silence) {
  const Ends ends{channel->fingerprint(), request.text()};
  if (!serves_(ends.first, ends.second)) return refuse(std::move(channel), Verdict::unknown);
  waiting_.erase(ends);  // It has given up its earlier call.

  if (const auto other = waiting_.extract({ends.second, ends.first})) {
    const auto splice = splices_.emplace(splices_.end());
    *splice =
        std::make_unique<Splice>(env_, std::array{channel->release(), other.mapped()->release()},
                                 silence, [this, splice] { splices_.erase(splice); });
  } else if (splices_.size() + waiting_.size() >= most_tunnels_) {
    refuse(std::move(channel), Verdict::full);
  } else {
    // A caller says nothing more, so the channel's silence is the time that it may wait.
    const auto leave = [this, ends](const auto&) { waiting_.extract(ends).mapped()->close(); };
    channel->set_handlers({.frame = leave, .closed = leave, .farewell = [](const std::string&) {
                             return frame_of(Verdict::absent);
                           }});
    channel->set_limits({0, 2 * silence});
    waiting_[ends] = std::move(channel);
  }
}

void Relay::review() {
  std::erase_if(waiting_, [this](const auto& entry) {
    const auto& [ends, channel] = entry;
    if (serves_(ends.first, ends.second)) return false;
    refuse(channel, Verdict::unknown);
    return true;
  });
}

void Relay::close_all() {
  waiting_.clear();
  refused_.clear();
  splices_.clear();
}

void Relay::refuse(std::shared_ptr<Channel> channel, Verdict verdict) {
  if (refused_.size() == kMostRefused) refused_.erase(refused_.begin());
  const std::uint64_t number = refusals_++;
  channel->set_handlers({.closed = [this, number](const std::string&) { refused_.erase(number); }});
  channel->send(frame_of(verdict));
  channel->finish();
  refused_[number] = std::move(channel);
}

}  // namespace libatoll::net
