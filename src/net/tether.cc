#include "net/tether.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"

namespace libatoll::net {
namespace {

// The most that may have no receipt. It fills 400 Mbit/s over two hops of 80 ms.
constexpr std::size_t kWindow = 8 << 20;
constexpr std::size_t kBytesPerReceipt = 64 << 10;
constexpr std::size_t kMostInCarrier = 256 << 10;

}  // namespace

// Each handler keeps the tether alive, since the owner's may drop it.
void Tether::attach(std::shared_ptr<Channel> channel) {
  if (ended_) return channel->close();
  if (carrier_) carrier_->close();
  carrier_ = std::move(channel);
  carrier_->set_handlers({
      .frame = [this](Frame frame) { shared_from_this()->on_frame(std::move(frame)); },
      .closed =
          [this](const std::string& reason) {
            const auto keep_alive = shared_from_this();
            carrier_.reset();
            next_.reset();
            ended_ ? close(reason) : keeper_.adrift(reason);
          },
      .sent =
          [this](Frame frame) {
            pool_->give(std::move(frame));
            dispatch();
          },
  });
  carrier_->resume();
  attached_ = env_.now();
  next_.reset();
  held_.clear();
  held_bytes_ = 0;
  send_receipt();
}

void Tether::note(Frame frame) {
  if (carrier_) carrier_->send(std::move(frame));
}

void Tether::close(const std::string& reason) {
  if (std::exchange(closed_, true)) return;
  const auto keep_alive = shared_from_this();
  ended_ = true;
  deadline_.reset();
  if (carrier_) std::exchange(carrier_, nullptr)->close();
  handlers_.closed(reason);
}

void Tether::send(std::vector<Frame> frames) {
  for (Frame& frame : frames) outgoing_.push_back(std::move(frame));
  dispatch();
}

void Tether::dispatch() {
  // Nobody would read them, and the sender must not wait for that.
  for (; ended_ && !outgoing_.empty(); outgoing_.pop_front()) {
    if (!finishing_) handlers_.taken(outgoing_.front().footprint());
  }
  while (!ended_ && next_ && carrier_->queued() < kMostInCarrier) {
    if (*next_ < kept_.size()) {
      carrier_->send(copy_of(kept_[*next_]));
    } else if (!outgoing_.empty() && kept_bytes_ < kWindow) {
      Frame frame = std::move(outgoing_.front());
      outgoing_.pop_front();
      kept_.push_back(copy_of(frame));
      kept_bytes_ += frame.whole().size();
      if (!finishing_) handlers_.taken(frame.footprint());
      carrier_->send(std::move(frame));
    } else {
      return;
    }
    ++*next_;
  }
}

Frame Tether::copy_of(const Frame& frame) const {
  Frame copy = pool_->take(frame.header().bytes);
  copy.header() = frame.header();
  copy_bytes(copy.payload().data(), frame.payload());
  return copy;
}

void Tether::on_frame(Frame frame) {
  expect_progress();
  switch (frame.header().kind) {
    case Kind::receipt:
      return on_receipt(frame.header().sequence);
    case Kind::text:
      return keeper_.noted(frame);
    case Kind::end:
      return on_end();
    default:
      if (held_bytes_ >= kWindow) return close("it sent more than it had receipts for");
      held_bytes_ += frame.whole().size();
      held_.push_back(std::move(frame));
      deliver();
  }
}

void Tether::on_receipt(std::uint64_t count) {
  if (count < confirmed_ || count - confirmed_ > next_.value_or(kept_.size())) {
    return close("it sent a receipt that fits no frame");
  }
  for (; confirmed_ < count; ++confirmed_, kept_.pop_front()) {
    kept_bytes_ -= kept_.front().whole().size();
    confirmed_bytes_ += kept_.front().whole().size();
    pool_->give(std::move(kept_.front()));
    if (next_) --*next_;
  }
  if (!next_) {
    next_ = 0;
    // The stream knows only its own hop. The end that attached first has waited for both.
    round_trip_ = std::max(env_.now() - attached_, carrier_->traffic().least_round_trip);
  }
  const std::size_t waiting = outgoing_.empty() ? 0 : outgoing_.front().whole().size();
  meter_.read(env_.now(), {.least_round_trip = round_trip_,
                           .delivered = confirmed_bytes_,
                           .unsent = waiting + carrier_->queued() + carrier_->traffic().unsent});
  handlers_.measured(meter_);
  dispatch();
}

// The answer tells a finishing end that all has arrived, and that the carrier's end is no fault.
void Tether::on_end() {
  ended_ = true;
  deliver();
  dispatch();
  carrier_->send(Frame::of_kind(Kind::end));
  carrier_->finish();
}

void Tether::resume() {
  paused_ = false;
  deliver();
}

void Tether::deliver() {
  while (!closed_ && !held_.empty() && (!paused_ || finishing_ || ended_)) {
    Frame frame = std::move(held_.front());
    held_.pop_front();
    held_bytes_ -= frame.whole().size();
    owed_bytes_ += frame.whole().size();
    ++delivered_;
    if (!finishing_) handlers_.frame(std::move(frame));
  }
  if (carrier_ && owed_bytes_ >= kBytesPerReceipt) send_receipt();
}

void Tether::send_receipt() {
  Frame receipt = Frame::of_kind(Kind::receipt);
  receipt.header().sequence = delivered_;
  carrier_->send(std::move(receipt));
  owed_bytes_ = 0;
}

void Tether::finish() {
  finishing_ = true;
  outgoing_.push_back(Frame::of_kind(Kind::end));
  expect_progress();
  deliver();
  dispatch();
}

// Heartbeats would keep a finishing end waiting for ever on one that does not read. The time is
// enough to notice a silent carrier and to find another.
void Tether::expect_progress() {
  if (!finishing_) return;
  deadline_ = env_.after(2 * silence_, [this] { close("it did not take the last frames"); });
}

}  // namespace libatoll::net
