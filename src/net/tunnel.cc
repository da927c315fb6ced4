#include "net/tunnel.h"

#include <utility>

#include "net/channel.h"

namespace libatoll::net {
namespace {

class TunnelDial final : public Pending {
 public:
  TunnelDial(Env& env, const Destination& relay, const Identity& identity, std::string fingerprint,
             Side side, Duration silence, std::function<void(Tunneled)> done)
      : env_(env),
        fingerprint_(std::move(fingerprint)),
        side_(side),
        silence_(silence),
        done_(std::move(done)),
        pending_(env.dial(relay.addresses, identity, relay.fingerprint, silence,
                          std::bind_front(&TunnelDial::ask, this))) {}

 private:
  // It sends no heartbeats, since one that crossed the verdict would land inside the tunnel.
  void ask(Dialed dialed) {
    if (!dialed.stream) return fail(Verdict::failed, dialed.error);
    channel_ = Channel::open(env_, std::move(dialed.stream),
                             {.payload = 0, .silence = silence_, .heartbeats = false},
                             {.frame = std::bind_front(&TunnelDial::on_verdict, this),
                              .closed = std::bind_front(&TunnelDial::fail, this, Verdict::failed)});
    Frame request = Frame::of_text(fingerprint_);
    request.header().kind = Kind::tunnel;
    channel_->send(std::move(request));
  }

  void on_verdict(const Frame& frame) {
    const bool is_verdict = frame.header().kind == Kind::tunnel;
    switch (is_verdict ? static_cast<Verdict>(frame.header().part) : Verdict::failed) {
      case Verdict::joined:
        stream_ = channel_->release();
        stream_->watch([this] { shake_hands(false); });
        pending_ = env_.after(silence_, [this] { fail(Verdict::failed, "the tunnel was silent"); });
        return shake_hands(true);
      case Verdict::absent:
        return fail(Verdict::absent, "the other end did not come");
      case Verdict::full:
        return fail(Verdict::full, "it carries as many tunnels as it can");
      case Verdict::unknown:
        return fail(Verdict::unknown, "it does not serve this peer");
      default:
        return fail(Verdict::failed, "it gave no verdict");
    }
  }

  void shake_hands(bool first) {
    try {
      if (first) stream_->nest(side_);
      if (!stream_->handshake()) return;
    } catch (const StreamClosed& closed) {
      return fail(Verdict::failed, closed.what());
    }
    if (stream_->fingerprint() != fingerprint_) {
      return fail(Verdict::failed, "the other end has another key");
    }
    stream_->watch({});
    finish({Verdict::joined, std::move(stream_)});
  }

  void fail(Verdict verdict, const std::string& error) { finish({verdict, nullptr, error}); }

  void finish(Tunneled outcome) {
    pending_.reset();
    stream_.reset();
    if (channel_) channel_->close();
    std::exchange(done_, nullptr)(std::move(outcome));
  }

  Env& env_;
  std::string fingerprint_;
  Side side_;
  Duration silence_;
  std::function<void(Tunneled)> done_;
  std::unique_ptr<Pending> pending_;  // The call, and later the deadline of the handshake.
  std::shared_ptr<Channel> channel_;
  std::unique_ptr<Stream> stream_;
};

}  // namespace

std::unique_ptr<Pending> dial_tunnel(Env& env, const Destination& relay, const Identity& identity,
                                     std::string fingerprint, Side side, Duration silence,
                                     std::function<void(Tunneled)> done) {
  return std::make_unique<TunnelDial>(env, relay, identity, std::move(fingerprint), side, silence,
                                      std::move(done));
}

}  // namespace libatoll::net
