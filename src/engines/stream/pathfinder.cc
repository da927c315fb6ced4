#include "engines/stream/pathfinder.h"

#include <algorithm>
#include <utility>

#include "base/bytes.h"
#include "base/hash.h"
#include "base/log.h"

namespace libatoll::engines {
namespace {

using namespace std::chrono_literals;

// Time for the older peer's call to get through over 300 ms, after a quarter of it for the newer's.
constexpr net::Duration kLongestHeadStart = 1500ms;
constexpr net::Duration kShortestRelayPause = 50ms;
constexpr net::Duration kLongestRelayPause = 1s;
// As long as a peer waits for its coordinator, without which it could not report a link anyway.
constexpr net::Duration kLongestAdrift = 10min;
constexpr net::Duration kLongestDialPause = 1h;
// One failure may be only that the two ends changed their minds at different times.
constexpr int kChancesOfAnOwner = 2;
constexpr std::size_t kMostOwnersNamed = 1024;

}  // namespace

std::shared_ptr<net::Channel> Pathfinder::Context::open(std::unique_ptr<net::Stream> stream) const {
  return net::Channel::open(env, std::move(stream), {net::kMaxPayload, silence}, {}, pool);
}

void Pathfinder::greet(net::Channel& channel, Greeting greeting, std::uint64_t sequence) {
  net::Frame frame = net::Frame::of_kind(net::Kind::text);
  frame.header().part = static_cast<std::uint64_t>(greeting);
  frame.header().sequence = sequence;
  channel.send(std::move(frame));
}

Pathfinder::Pathfinder(const Context& context, const coordinator::Member& peer,
                       net::Destination destination, Handlers handlers)
    : context_(context),
      peer_(peer.id),
      name_(peer.name),
      destination_(std::move(destination)),
      handlers_(std::move(handlers)),
      adrift_since_(context.env.now()),
      dial_pause_(3 * context.silence) {
  const net::Duration head_start = std::min(kLongestHeadStart, context.silence / 3);
  leads() ? dial() : after_lull(kDirect, head_start / 4, &Pathfinder::dial);
  if (context.relay) {
    after_lull(kCoordinator, head_start, &Pathfinder::fall_back);
  } else if (leads()) {
    attempts_[kCoordinator].pending =
        context.env.after(context.silence, [this] { fail(dial_error_); });
  }
}

// While other links are still coming up, this one is more likely behind them than blocked, and
// further calls would only add to the load.
void Pathfinder::after_lull(Route route, net::Duration lull, void (Pathfinder::*step)()) {
  const net::Duration busy = std::max(adrift_since_, context_.last_direct_link.value_or(0s));
  const net::Duration due = std::min(busy + lull, adrift_since_ + context_.silence / 2);
  const net::Duration now = context_.env.now();
  if (now >= due) return (this->*step)();
  attempts_[route].pending =
      context_.env.after(due - now, [=, this] { after_lull(route, lull, step); });
}

void Pathfinder::dial() {
  const auto answered = [this](net::Dialed dialed) {
    if (dialed.stream) return on_stream(kDirect, std::move(dialed.stream));
    on_failed(kDirect, net::Verdict::failed, dialed.error);
    if (context_.relay) fall_back();
  };
  attempts_[kDirect].pending =
      context_.env.dial(destination_.addresses, context_.identity, destination_.fingerprint,
                        context_.silence, answered);
}

void Pathfinder::fall_back() {
  if (!std::exchange(fell_back_, true)) call_relay(kCoordinator, *context_.relay);
}

void Pathfinder::call_relay(Route route, const net::Destination& relay) {
  const auto answered = [this, route](net::Tunneled tunneled) {
    if (tunneled.stream) return on_stream(route, std::move(tunneled.stream));
    on_failed(route, tunneled.verdict, tunneled.error);
  };
  // The server's handshake ends last, so the newer peer chooses among tunnels that both ends have.
  const net::Side side = leads() ? net::Side::server : net::Side::client;
  attempts_[route] = {net::dial_tunnel(context_.env, relay, context_.identity,
                                       destination_.fingerprint, side, context_.silence, answered)};
}

void Pathfinder::on_stream(Route route, std::unique_ptr<net::Stream> stream) {
  const auto channel = context_.open(std::move(stream));
  attempts_[route] = {};
  if (leads()) return choose(route, channel, true);

  if (route == kDirect) greet(*channel, Greeting::offer);
  attempts_[route].channel = channel;
  channel->set_handlers({
      .frame =
          [this, route](const net::Frame& frame) {
            follow(route, std::exchange(attempts_[route], {}).channel, frame.header(), true);
          },
      .closed = std::bind_front(&Pathfinder::on_failed, this, route, net::Verdict::failed),
  });
}

void Pathfinder::on_failed(Route route, net::Verdict verdict, const std::string& error) {
  attempts_[route] = {};
  if (route == kDirect) {
    dial_error_ = error;
    attempts_[kDirect].pending = context_.env.after(dial_pause_, [this] { dial(); });
    dial_pause_ = std::min(2 * dial_pause_, kLongestDialPause);
  } else if (route == kOwner) {
    log::debug("no tunnel to {} through a peer: {}", name_, error);
    ++failures_[std::exchange(owner_, 0)];
    on_carriers_changed();
  } else if (verdict == net::Verdict::absent || verdict == net::Verdict::full ||
             (tether_ && tether_->finishing()) ||
             context_.env.now() - adrift_since_ > kLongestAdrift) {
    fail(fmt::format("{}; the coordinator's relay: {}", dial_error_, error));
  } else {
    // A coordinator that restarts is away at first, and then does not know this peer yet.
    call_coordinator_again();
  }
}

void Pathfinder::call_coordinator_again() {
  attempts_[kCoordinator] = {
      context_.env.after(relay_pause_, [this] { call_relay(kCoordinator, *context_.relay); })};
  relay_pause_ = std::clamp(2 * relay_pause_, kShortestRelayPause, kLongestRelayPause);
}

void Pathfinder::on_call(const std::shared_ptr<net::Channel>& channel,
                         const net::Header& greeting) {
  if (!leads()) return follow(kDirect, channel, greeting, false);
  if (static_cast<Greeting>(greeting.part) != Greeting::offer) return channel->close();
  choose(kDirect, channel, false);
}

void Pathfinder::choose(Route route, const std::shared_ptr<net::Channel>& channel, bool dialed) {
  if (route == kDirect && !tether_) {
    greet(*channel, Greeting::first);
    return std::exchange(handlers_, {}).direct(channel, dialed);
  }
  if (carried() && route <= route_) return channel->close();
  greet(*channel, Greeting::carrier, ++carriers_);
  attach(route, channel);
}

void Pathfinder::follow(Route route, const std::shared_ptr<net::Channel>& channel,
                        const net::Header& greeting, bool dialed) {
  const auto choice = static_cast<Greeting>(greeting.part);
  if (choice == Greeting::first && route == kDirect && !tether_) {
    return std::exchange(handlers_, {}).direct(channel, dialed);
  }
  if (choice == Greeting::carrier && greeting.sequence > carriers_ && context_.relay) {
    carriers_ = greeting.sequence;
    return attach(route, channel);
  }
  channel->close();
  if (dialed) on_failed(route, net::Verdict::failed, "it chose another stream");
}

void Pathfinder::attach(Route route, const std::shared_ptr<net::Channel>& channel) {
  constexpr std::array kWays{"through the coordinator", "through another peer", "directly"};
  log::info("linked to {} {}", name_, kWays[route]);
  for (int worse = kCoordinator; worse <= route; ++worse) attempts_[worse] = {};
  route_ = route;
  if (route == kDirect) owner_ = 0;
  fell_back_ = true;
  relay_pause_ = {};
  if (!tether_) {
    tether_ = std::make_shared<net::Tether>(
        context_.env, context_.pool, context_.silence,
        net::Tether::Keeper{std::bind_front(&Pathfinder::on_adrift, this),
                            std::bind_front(&Pathfinder::on_note, this)});
    handlers_.tethered(tether_);
  }
  tether_->attach(channel);
  ours_.clear();
  theirs_.clear();
  on_carriers_changed();
}

void Pathfinder::on_adrift(const std::string& reason) {
  if (peer_lost_) return fail(reason);
  log::debug("the link to {} lost its carrier: {}", name_, reason);
  adrift_since_ = context_.env.now();
  if (route_ == kOwner) ++failures_[std::exchange(owner_, 0)];
  if (route_ == kDirect) on_failed(kDirect, net::Verdict::failed, reason);
  call_coordinator_again();
}

void Pathfinder::on_peer_lost() {
  peer_lost_ = true;
  if (!carried()) fail("the coordinator lost it");
}

// By value, since it destroys the pathfinder.
// NOLINTNEXTLINE(performance-unnecessary-value-param)
void Pathfinder::fail(std::string reason) {
  tether_ ? tether_->close(reason) : std::exchange(handlers_, {}).failed(reason);
}

void Pathfinder::on_carriers_changed() {
  if (!carried() || route_ != kCoordinator) return;
  std::vector<coordinator::PeerId> owners;
  for (const auto& [id, destination] : context_.carriers()) {
    const auto failed = failures_.find(id);
    if (failed != failures_.end() && failed->second >= kChancesOfAnOwner) continue;
    if (owners.size() < kMostOwnersNamed) owners.push_back(id);
  }
  if (owners != ours_) {
    ours_ = std::move(owners);
    const auto bytes = std::as_bytes(std::span{ours_});
    tether_->note(net::Frame::of_text({reinterpret_cast<const char*>(bytes.data()), bytes.size()}));
  }
  call_best_owner();
}

void Pathfinder::on_note(const net::Frame& note) {
  theirs_.resize(note.payload().size() / sizeof(coordinator::PeerId));
  const auto room = std::as_writable_bytes(std::span{theirs_});
  copy_bytes(room.data(), note.payload().first(room.size()));
  on_carriers_changed();
}

// Both ends rank the owners by the same hash, which spreads the pairs of a run over all of them.
void Pathfinder::call_best_owner() {
  std::vector<coordinator::PeerId> common;
  std::ranges::set_intersection(ours_, theirs_, std::back_inserter(common));
  if (common.empty()) return;
  const coordinator::PeerId best = std::ranges::min(common, {}, [this](coordinator::PeerId owner) {
    const std::array ids{std::min(context_.self, peer_), std::max(context_.self, peer_), owner};
    return hash(std::as_bytes(std::span{ids}));
  });
  if (std::exchange(owner_, best) != best) call_relay(kOwner, *context_.carriers().at(best));
}

}  // namespace libatoll::engines
