#include "engines/stream/network_link.h"

#include "base/bytes.h"

namespace libatoll::engines {
namespace {

// These only bridge the two threads. The kernel's socket buffers cover the delay of the network.
constexpr std::size_t kMostUnsent = 512 << 10;
constexpr std::size_t kMostUnread = 1 << 20;

}  // namespace

std::shared_ptr<NetworkLink> NetworkLink::open(net::Env& env,
                                               const std::shared_ptr<net::Conduit>& conduit,
                                               std::shared_ptr<net::FramePool> pool,
                                               std::function<void(const std::string&)> closed) {
  auto link = std::make_shared<NetworkLink>(env, conduit, std::move(pool));
  conduit->set_handlers({
      .frame = [link](net::Frame frame) { link->on_frame(std::move(frame)); },
      .closed =
          [link, closed = std::move(closed)](const std::string& reason) {
            link->closed_ = true;
            closed(reason);
            link->env_.bell().ring();
          },
      .taken = [link](std::size_t footprint) { link->on_taken(footprint); },
      .measured = [link](const net::Meter& meter) { link->on_measured(meter); },
  });
  link->on_measured(conduit->meter());
  return link;
}

std::byte* NetworkLink::reserve(std::size_t bytes) {
  if (closed_ || unsent_ >= kMostUnsent) return nullptr;
  reserved_ = pool_->take(bytes);
  return reserved_.payload().data();
}

void NetworkLink::send(const net::Header& header, const std::byte* payload) {
  reserved_.header() = header;
  std::byte* const room = reserved_.payload().data();
  if (payload != room) copy_bytes(room, {payload, header.bytes});
  unsent_ += reserved_.footprint();
  const std::lock_guard lock(mutex_);
  if (outgoing_.empty()) env_.post([self = shared_from_this()] { self->flush(); });
  outgoing_.push_back(std::exchange(reserved_, {}));
}

void NetworkLink::flush() {
  std::vector<net::Frame> frames;
  {
    const std::lock_guard lock(mutex_);
    frames.swap(outgoing_);
  }
  if (const auto conduit = conduit_.lock()) conduit->send(std::move(frames));
}

void NetworkLink::on_taken(std::size_t footprint) {
  if (unsent_.fetch_sub(footprint) >= kMostUnsent) env_.bell().ring();
}

void NetworkLink::on_measured(const net::Meter& meter) {
  round_trip_ = net::seconds(meter.round_trip());
  bytes_per_second_ = meter.bytes_per_second();
}

void NetworkLink::on_frame(net::Frame frame) {
  {
    const std::lock_guard lock(mutex_);
    unread_ += frame.footprint();
    incoming_.push_back(std::move(frame));
    paused_ |= unread_ >= kMostUnread;
    if (paused_) conduit_.lock()->pause();
  }
  env_.bell().ring();
}

const net::Header* NetworkLink::peek(const std::byte** payload) {
  const std::lock_guard lock(mutex_);
  if (incoming_.empty()) return nullptr;
  *payload = incoming_.front().payload().data();
  return &incoming_.front().header();
}

void NetworkLink::release() {
  const std::lock_guard lock(mutex_);
  unread_ -= incoming_.front().footprint();
  pool_->give(std::move(incoming_.front()));
  incoming_.pop_front();
  if (paused_ && unread_ <= kMostUnread / 2) {
    paused_ = false;
    env_.post([weak = conduit_] {
      if (const auto conduit = weak.lock()) conduit->resume();
    });
  }
}

}  // namespace libatoll::engines
