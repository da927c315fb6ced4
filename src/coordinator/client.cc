#include "coordinator/client.h"

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll::coordinator {
namespace {

using namespace std::chrono_literals;
constexpr net::Duration kDialTime = 5s;
constexpr net::Duration kWelcomeTime = 10s;
constexpr net::Duration kFirstPause = 50ms;
constexpr net::Duration kLongestPause = 1s;

}  // namespace

Client::Client(net::Env& env, net::Identity identity, Invite invite, Hello hello,
               net::Duration patience, std::function<void(const ToPeer&)> observe)
    : env_(env),
      identity_(std::move(identity)),
      invite_(std::move(invite)),
      hello_(std::move(hello)),
      start_(env.now()),
      patience_(patience),
      observe_(std::move(observe)),
      pause_(kFirstPause) {
  hello_.secret = invite_.secret;
  dial();
}

void Client::dial() {
  dialing_ =
      env_.dial(invite_.addresses, identity_, invite_.fingerprint, std::min(kDialTime, patience_),
                [this](net::Dialed dialed) { on_dialed(std::move(dialed)); });
}

void Client::on_dialed(net::Dialed dialed) {
  if (!dialed.stream && dialed.wrong_identity) {
    return fail(Failure::refused,
                fmt::format("this invite is for another run than the one at its address ({}). Ask "
                            "for the current one",
                            dialed.error));
  }
  if (!dialed.stream) return retry(dialed.error);

  const auto closed = [this](const std::string& reason) {
    if (!welcomed_) return retry(reason);
    fail(Failure::timeout, "lost the coordinator: " + reason);
  };
  channel_ = net::Channel::open(
      env_, std::move(dialed.stream), {kMaxMessageBytes, kWelcomeTime},
      {.frame = [this](const net::Frame& frame) { on_frame(frame); }, .closed = closed});
  channel_->send(net::Frame::of_text(encode(FromPeer{hello_})));
}

void Client::retry(const std::string& error) {
  if (env_.now() - start_ + pause_ > patience_) {
    return fail(Failure::timeout, fmt::format("cannot reach the coordinator ({}). Is it running, "
                                              "and is its port open?",
                                              error));
  }
  if (!std::exchange(warned_, true)) {
    log::warning("cannot reach the coordinator ({}); trying for {:.0f} s", error,
                 net::seconds(patience_));
  }
  dialing_ = env_.after(pause_, [this] { dial(); });
  pause_ = std::min(2 * pause_, kLongestPause);
}

void Client::on_frame(const net::Frame& frame) {
  ToPeer message;
  try {
    message = decode_to_peer(frame.text());
  } catch (const Error& error) {
    return fail(Failure::error, std::string("cannot understand the coordinator: ") + error.what());
  }
  if (const auto* probe = std::get_if<Probe>(&message)) return send(*probe);
  if (const auto* last = std::get_if<Dismissal>(&message); last != nullptr && last->ticket == 0) {
    return fail(last->failure, last->reason);
  }
  if (const auto* welcome = std::get_if<Welcome>(&message)) {
    welcomed_ = true;
    channel_->set_limits({kMaxMessageBytes, net::from_seconds(welcome->silence)});
  }
  deliver(std::move(message));
}

void Client::deliver(ToPeer message) {
  observe_(message);
  {
    const std::lock_guard lock(mutex_);
    arrived_.push_back(std::move(message));
    any_ = true;
  }
  env_.bell().ring();
}

void Client::fail(Failure failure, const std::string& reason) {
  if (channel_) channel_->close();
  closed_ = true;
  deliver(Dismissal{0, failure, reason});
}

void Client::send(FromPeer message) {
  env_.post([this, text = encode(message)] {
    if (channel_) channel_->send(net::Frame::of_text(text));
  });
}

std::vector<ToPeer> Client::receive() {
  if (!any_) return {};
  const std::lock_guard lock(mutex_);
  any_ = false;
  return std::exchange(arrived_, {});
}

}  // namespace libatoll::coordinator
