#include "net/bundle.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"

namespace libatoll::net {
namespace {

// Beyond this, what comes early on a lane stays in its stream.
constexpr std::size_t kMostEarly = 1 << 20;
// Less than this says nothing of the bandwidth, so it costs no timer.
constexpr std::size_t kWorthMeasuring = 32 << 10;

// On the wire a frame's number fills the upper three bytes of its kind. The numbers wrap around
// only after more frames than all the buffers on the way can hold.
constexpr std::uint32_t kNumberStep = 1 << 8;

std::uint32_t number_of(const Frame& frame) {
  return static_cast<std::uint32_t>(frame.header().kind) / kNumberStep * kNumberStep;
}

void set_number(Frame& frame, std::uint32_t number) {
  Kind& kind = frame.header().kind;
  kind = static_cast<Kind>(static_cast<std::uint32_t>(kind) % kNumberStep + number);
}

}  // namespace

Bundle::Bundle(Env& env, std::shared_ptr<Channel> first, std::shared_ptr<FramePool> pool)
    : env_(env), pool_(std::move(pool)) {
  meter_.read(env_.now(), first->traffic());
  add(std::move(first), true);
}

void Bundle::accept(const std::shared_ptr<Channel>& channel) {
  if (writable_.empty() || lanes_.size() == kMostChannels) return channel->close();
  channel->send(Frame::of_kind(Kind::text));
  add(channel, true);
}

// Each handler keeps the bundle alive, since the owner's may drop it.
void Bundle::add(std::shared_ptr<Channel> channel, bool accepted) {
  Lane& lane = lanes_.emplace_back(std::move(channel), accepted);
  if (accepted) writable_.push_back(lane.channel.get());
  lane.channel->set_handlers({
      .frame = [this, &lane](Frame frame) { shared_from_this()->on_frame(lane, std::move(frame)); },
      .closed = [this,
                 &lane](const std::string& reason) { shared_from_this()->on_closed(lane, reason); },
      .sent =
          [this](Frame frame) {
            pool_->give(std::move(frame));
            dispatch();
          },
  });
  lane.channel->resume();
}

void Bundle::send(std::vector<Frame> frames) {
  for (Frame& frame : frames) {
    if (!next_reading_ && frame.header().bytes >= kWorthMeasuring) {
      next_reading_ = env_.after(meter_.period() / 4, [this] { measure(); });
    }
    outgoing_.push_back(std::move(frame));
  }
  dispatch();
}

void Bundle::dispatch() {
  // Nobody would read them, and the sender must not wait for that.
  for (; writable_.empty() && !outgoing_.empty(); outgoing_.pop_front()) {
    handlers_.taken(outgoing_.front().footprint());
  }
  if (outgoing_.empty()) return;
  spread_.survey(env_.now(), writable_, meter_.round_trip());
  while (!outgoing_.empty()) {
    const auto choice = spread_.choose(outgoing_.front().header().bytes - cut_);
    if (!choice) break;
    put(*choice->channel, choice->bytes);
  }
  // No stream tells when its window opens.
  if (outgoing_.empty() || writable_.size() == 1 || retry_) return;
  retry_ = env_.after(spread_.tick(), [this] {
    retry_.reset();
    dispatch();
  });
}

// Sends the next bytes of the first frame. Its last piece bears its header.
void Bundle::put(Channel& channel, std::size_t bytes) {
  Frame& first = outgoing_.front();
  const std::size_t footprint = first.footprint();
  const bool is_last = cut_ + bytes == first.header().bytes;
  Frame piece;
  if (is_last && cut_ == 0) {
    piece = std::move(first);
  } else {
    piece = pool_->take(bytes);
    piece.header() = is_last ? first.header() : Header{.kind = Kind::piece};
    piece.header().bytes = static_cast<std::uint32_t>(bytes);
    copy_bytes(piece.payload().data(), first.payload().subspan(cut_, bytes));
    if (is_last) pool_->give(std::move(first));
  }
  set_number(piece, next_out_);
  next_out_ += kNumberStep;
  channel.send(std::move(piece));

  cut_ = is_last ? 0 : cut_ + bytes;
  if (!is_last) return;
  outgoing_.pop_front();
  handlers_.taken(footprint);
}

void Bundle::measure() {
  next_reading_.reset();
  if (writable_.empty()) return;
  Traffic all{.least_round_trip = writable_.front()->traffic().least_round_trip};
  for (const Channel* channel : writable_) {
    const Traffic one = channel->traffic();
    all.delivered += one.delivered;
    all.unsent += one.unsent + channel->queued();
  }
  for (const Frame& frame : outgoing_) all.unsent += frame.header().bytes;
  meter_.read(env_.now(), all);
  handlers_.measured(meter_);
  if (all.unsent > 0) next_reading_ = env_.after(meter_.period(), [this] { measure(); });
}

void Bundle::finish() {
  finishing_ = true;
  for (std::size_t turn = 0; !outgoing_.empty() && !writable_.empty(); ++turn) {
    put(*writable_[turn % writable_.size()], outgoing_.front().header().bytes - cut_);
  }
  writable_.clear();
  for (Lane& lane : lanes_) {
    lane.channel->send(Frame::of_kind(Kind::end));
    lane.channel->finish();
  }
}

void Bundle::resume() {
  paused_ = false;
  shared_from_this()->deliver();
}

void Bundle::on_frame(Lane& lane, Frame frame) {
  if (!std::exchange(lane.accepted, true)) {
    if (!writable_.empty()) writable_.push_back(lane.channel.get());
  } else if (frame.header().kind == Kind::end) {
    lane.ended = true;
    writable_.clear();  // It reads no more, either.
    dispatch();
  } else {
    lane.early_bytes += frame.footprint();
    lane.early.push_back(std::move(frame));
    deliver();
  }
}

void Bundle::deliver() {
  const auto is_next = [this](const Lane& lane) {
    return !lane.early.empty() && number_of(lane.early.front()) == next_in_;
  };
  while (!closed_ && !finishing_) {
    const auto lane = std::ranges::find_if(lanes_, is_next);
    if (lane == lanes_.end()) break;
    Frame frame = std::move(lane->early.front());
    lane->early.pop_front();
    lane->early_bytes -= frame.footprint();
    next_in_ += kNumberStep;
    set_number(frame, 0);
    assemble(std::move(frame));
  }
  for (Lane& lane : lanes_) {
    const bool pause = !finishing_ && (paused_ || lane.early_bytes >= kMostEarly);
    if (pause == std::exchange(lane.paused, pause)) continue;
    pause ? lane.channel->pause() : lane.channel->resume();
  }
}

void Bundle::assemble(Frame frame) {
  const bool is_last = frame.header().kind != Kind::piece;
  if (is_last && !assembled_) return handlers_.frame(std::move(frame));

  const std::uint32_t before = assembled_ ? assembled_->header().bytes : 0;
  if (before + frame.header().bytes > kMaxPayload) {
    return close("it sent a frame in pieces that is over the limit");
  }
  if (!assembled_) assembled_ = pool_->take(kMaxPayload);
  assembled_->header() = frame.header();
  assembled_->header().bytes += before;
  copy_bytes(assembled_->payload().data() + before, frame.payload());
  pool_->give(std::move(frame));
  if (!is_last) return;
  Frame whole = std::move(*assembled_);
  assembled_.reset();
  handlers_.frame(std::move(whole));
}

// When one end finishes, its lanes close one by one, while others may still carry its last frames.
void Bundle::on_closed(Lane& lane, const std::string& reason) {
  lane.closed = true;
  const bool broke = lane.accepted && !lane.ended && !finishing_;
  fell_silent_ |= broke && lane.channel->fell_silent();
  if (broke || std::ranges::all_of(lanes_, &Lane::closed)) close(reason);
}

void Bundle::close(const std::string& reason) {
  if (std::exchange(closed_, true)) return;
  writable_.clear();
  for (Lane& lane : lanes_) lane.channel->close();
  handlers_.closed(reason);
}

}  // namespace libatoll::net
