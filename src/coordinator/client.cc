#include "coordinator/client.h"

#include "atoll/error.h"
#include "base/log.h"
#include "base/overloaded.h"

namespace libatoll::coordinator {
namespace {

using namespace std::chrono_literals;
constexpr net::Duration kWelcomeTime = 10s;
constexpr net::Duration kFirstPause = 50ms;
constexpr net::Duration kLongestPause = 1s;

void note_said(Recap& recap, FromPeer message) {
  std::visit(Overloaded{
                 [&](Enter& request) {
                   if (!request.report.spec.empty()) recap.spec = std::move(request.report.spec);
                   request.report = {};
                   recap.request = std::move(request);
                   recap.attempt = 0;
                   recap.vote.reset();
                 },
                 [&](Vote& vote) { recap.vote = std::move(vote); },
                 [&](Withdraw& withdraw) {
                   if (recap.request) recap.abandon = Abandon{withdraw.at};
                   recap.request.reset();
                   recap.withdraw = std::move(withdraw);
                 },
                 [&](Abandon& abandon) { recap.abandon = std::move(abandon); },
                 [&](Follow& follow) {
                   std::ranges::copy(follow.peers, std::back_inserter(recap.follow.peers));
                 },
                 [&](Broken& broken) { recap.broken.push_back(std::move(broken)); },
                 [](auto&) {},
             },
             message);
}

void note_heard(Recap& recap, const ToPeer& message) {
  const auto close = [&](Ticket ticket) {
    if (recap.request && recap.request->ticket == ticket) recap.request.reset();
    if (recap.withdraw && recap.withdraw->ticket == ticket) recap.withdraw.reset();
  };
  std::visit(Overloaded{
                 [&](const View& view) {
                   if (view.epoch == 0) return;
                   recap.view = view.epoch;
                   recap.abandon.reset();
                   if (recap.request && recap.request->purpose == Purpose::heal)
                     recap.request.reset();
                   const auto gone = [&](PeerId id) {
                     return std::ranges::count(view.members, id, &Member::id) == 0;
                   };
                   std::erase_if(recap.follow.peers, gone);
                   std::erase_if(recap.broken, [&](const Broken& one) { return gone(one.peer); });
                 },
                 [&](const Begin& begin) { recap.attempt = begin.epoch; },
                 [&](const Commit& commit) {
                   close(commit.ticket);
                   if (commit.run >= 0) recap.commit = commit;
                 },
                 [&](const Dismissal& dismissal) { close(dismissal.ticket); },
                 [&](const Behind& behind) { close(behind.ticket); },
                 [](const auto&) {},
             },
             message);
}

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
  const net::Duration limit = std::clamp<net::Duration>(silence_ / 2, 1s, 5s);
  dialing_ =
      env_.dial(invite_.addresses, identity_, invite_.fingerprint, std::min(limit, patience_),
                [this](net::Dialed dialed) { on_dialed(std::move(dialed)); });
}

void Client::on_dialed(net::Dialed dialed) {
  if (!dialed.stream && dialed.wrong_identity && hello_.resumes == 0 && !hello_.former_slot) {
    return fail(Failure::refused,
                fmt::format("this invite is for another run than the one at its address ({}). Ask "
                            "for the current one",
                            dialed.error));
  }
  if (!dialed.stream) return retry(dialed.error);

  channel_ = net::Channel::open(env_, std::move(dialed.stream), {kMaxMessageBytes, kWelcomeTime},
                                {.frame = [this](const net::Frame& frame) { on_frame(frame); },
                                 .closed = [this](const std::string& why) { on_closed(why); }});
  channel_->send(net::Frame::of_text(encode(FromPeer{hello_})));
}

void Client::on_closed(const std::string& reason) {
  if (leaving_) return fail(Failure::timeout, "lost the coordinator: " + reason);
  hello_.repeated = true;
  observe_(Outage{reason});
  if (welcomed_.exchange(false)) {
    start_ = env_.now();
    pause_ = kFirstPause;
    warned_ = false;
  }
  retry(reason);
}

void Client::retry(const std::string& error) {
  const char* trouble = hello_.resumes != 0 ? "lost" : "cannot reach";
  if (env_.now() - start_ + pause_ > patience_) {
    return fail(Failure::timeout,
                fmt::format("{} the coordinator ({}). Is it running, and is its port open?",
                            trouble, error));
  }
  if (!std::exchange(warned_, true)) {
    log::warning("{} the coordinator ({}); trying for {:.0f} s", trouble, error,
                 net::seconds(patience_));
  }
  dialing_ = env_.after(pause_, [this] { dial(); });
  pause_ = std::min({2 * pause_, kLongestPause, silence_ / 8});
}

void Client::on_frame(const net::Frame& frame) {
  ToPeer message;
  try {
    message = decode_to_peer(frame.text());
    stamp(message, frame.header().sequence);
    if (const auto* news = std::get_if<Addresses>(&message)) {
      for (const std::string& text : news->addresses) {
        const net::Address address = net::Address::parse(text, "a coordinator's address");
        if (std::ranges::count(invite_.addresses, text, &net::Address::to_string) == 0)
          invite_.addresses.push_back(address);
      }
      return;
    }
  } catch (const std::exception& error) {
    return fail(Failure::error, std::string("cannot understand the coordinator: ") + error.what());
  }
  if (const auto* probe = std::get_if<Probe>(&message)) return send(*probe);
  if (const auto* last = std::get_if<Dismissal>(&message); last != nullptr && last->ticket == 0) {
    return fail(last->failure, last->reason);
  }
  if (const auto* welcome = std::get_if<Welcome>(&message)) return on_welcome(*welcome);
  note_heard(recap_, message);
  deliver(std::move(message));
}

void Client::on_welcome(const Welcome& welcome) {
  welcomed_ = true;
  silence_ = net::from_seconds(welcome.silence);
  channel_->set_limits({kMaxMessageBytes, silence_});
  if (welcome.guest) hello_.name = welcome.name;
  std::exchange(hello_.resumes, welcome.id) == 0 ? deliver(welcome) : observe_(welcome);
  if (!welcome.resumed) return;
  log::info("{} has its coordinator back", welcome.name);
  channel_->send(net::Frame::of_text(encode(FromPeer{recap_})));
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
  dialing_.reset();
  welcomed_ = false;
  deliver(Dismissal{0, failure, reason});
  closed_ = true;
  env_.bell().ring();
}

void Client::send(FromPeer message) {
  std::string text = encode(message);
  env_.post([this, text = std::move(text), message = std::move(message)]() mutable {
    leaving_ |= std::holds_alternative<Bye>(message);
    note_said(recap_, std::move(message));
    if (welcomed_) {
      channel_->send(net::Frame::of_text(text));
    } else if (leaving_ && !closed_) {
      fail(Failure::timeout, "lost the coordinator");
    }
  });
}

std::vector<ToPeer> Client::receive() {
  if (!any_) return {};
  const std::lock_guard lock(mutex_);
  any_ = false;
  return std::exchange(arrived_, {});
}

}  // namespace libatoll::coordinator
