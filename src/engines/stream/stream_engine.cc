#include "engines/stream/stream_engine.h"

#include <algorithm>
#include <set>

#include "engines/stream/network_link.h"

namespace libatoll::engines {
namespace {

using coordinator::Member;
using coordinator::PeerId;

// Beyond one for each member of the view.
constexpr std::size_t kMostStrangers = 1024;
// In a large group the links themselves run side by side, and descriptors are scarce.
constexpr std::size_t kStreamsToShare = 64;
constexpr std::size_t kMostTunnelsOfAPeer = 128;
constexpr net::Duration kReviewDelay = std::chrono::milliseconds(50);

}  // namespace

StreamEngine::StreamEngine(net::Env& env, net::Identity identity, const net::Address& listen,
                           std::unique_ptr<LocalPort> local, Report report, bool tunnels)
    : env_(env),
      context_{env, std::move(identity), tunnels ? env.relay() : nullptr,
               [this] { return carriers(); }},
      local_(std::move(local)),
      report_(std::move(report)),
      relay_(env, kMostTunnelsOfAPeer,
             [this](const std::string& from, const std::string& to) {
               return by_fingerprint_.contains(from) && by_fingerprint_.contains(to);
             }),
      listener_(
          env.listen(listen, context_.identity, std::bind_front(&StreamEngine::accept, this))) {
  if (local_) {
    local_->set_handlers({std::bind_front(&StreamEngine::on_linked, this),
                          std::bind_front(&StreamEngine::on_closed, this)});
  }
}

coordinator::Contact StreamEngine::contact(const std::optional<net::Address>& advertise) const {
  coordinator::Contact contact{.host = env_.host_id()};
  for (const net::Address& address : listener_->advertised(advertise))
    contact.addresses.push_back(address.to_string());
  if (local_) local_->describe(contact);
  return contact;
}

void StreamEngine::observe(const coordinator::ToPeer& message) {
  if (const auto* welcome = std::get_if<coordinator::Welcome>(&message)) {
    context_.self = welcome->id;
    context_.silence = net::from_seconds(welcome->silence);
    outage_ = false;
    for (const auto& [call, stranger] : strangers_) expect_name(call);
  } else if (std::holds_alternative<coordinator::Outage>(message)) {
    outage_ = true;
  } else if (const auto* view = std::get_if<coordinator::View>(&message)) {
    if (!draining_) on_view(*view);
  } else if (const auto* news = std::get_if<coordinator::Introduction>(&message)) {
    if (draining_) return;
    by_fingerprint_[news->member.contact.fingerprint] = news->member.id;
    meet(news->member, 1);
    identify_strangers();
  } else if (const auto* guests = std::get_if<coordinator::Guests>(&message)) {
    if (!draining_) on_guests(guests->members);
  } else if (const auto* lodging = std::get_if<coordinator::Lodging>(&message)) {
    if (!draining_ && lodging->host.id != 0) on_guests({lodging->host});
  } else if (const auto* halt = std::get_if<coordinator::Halt>(&message)) {
    const auto lost = neighbors_.find(halt->peer);
    if (halt->cause != coordinator::Cause::died || lost == neighbors_.end()) return;
    if (lost->second.pathfinder) lost->second.pathfinder->on_peer_lost();
  }
}

// A guest that is no longer listed has no claim to its last frames.
void StreamEngine::on_guests(const std::vector<Member>& guests) {
  std::map<std::string, PeerId> next;
  for (const Member& guest : guests) next[guest.contact.fingerprint] = guest.id;
  for (const auto& [fingerprint, id] : std::exchange(across_, next)) {
    if (next.contains(fingerprint) && next.at(fingerprint) == id) continue;
    if (const auto conduit = neighbors_[id].conduit) conduit->close("it is no longer a guest");
    neighbors_.erase(id);
    const std::lock_guard lock(mutex_);
    links_.erase(id);
  }
  for (const Member& guest : guests) meet(guest, 1);
  identify_strangers();
}

void StreamEngine::on_view(const coordinator::View& view) {
  std::set<PeerId> members;
  by_fingerprint_.clear();
  std::vector<Member> all = view.members;
  all.insert(all.end(), view.visitors.begin(), view.visitors.end());
  for (const Member& member : all) {
    members.insert(member.id);
    by_fingerprint_[member.contact.fingerprint] = member.id;
  }
  for (const auto& [fingerprint, id] : across_) members.insert(id);
  {
    // An open link outlives the view: a peer that left may still be delivering its last frames.
    const std::lock_guard lock(mutex_);
    std::erase_if(links_,
                  [&](auto& one) { return !members.contains(one.first) && one.second->closed(); });
    std::erase_if(neighbors_, [&](auto& one) {
      return !members.contains(one.first) && !links_.contains(one.first);
    });
  }

  const std::string host = env_.host_id();
  const auto here =
      std::ranges::count_if(view.members, [&](auto& m) { return m.contact.host == host; });
  for (const Member& member : all) meet(member, std::max<std::ptrdiff_t>(here - 1, 1));
  identify_strangers();
}

void StreamEngine::meet(const Member& peer, std::size_t neighbors) {
  if (peer.id == context_.self || neighbors_.contains(peer.id)) return;
  Neighbor& neighbor = neighbors_[peer.id];
  if (peer.id < context_.self && local_ && !peer.contact.local_socket.empty() &&
      local_->dial(context_.self, peer, neighbors)) {
    return;
  }

  std::vector<net::Address> addresses;
  try {
    for (const std::string& text : peer.contact.addresses) {
      addresses.push_back(net::Address::parse(text, "its address"));
    }
  } catch (const std::invalid_argument& error) {
    return report_({peer.id, error.what()});
  }
  // Another host's loopback address means nothing here, unless it is all that the peer offers, as
  // at the end of a forwarded port.
  if (addresses.size() > 1 && peer.contact.host != env_.host_id()) {
    std::erase_if(addresses, [](const net::Address& address) { return address.is_loopback(); });
  }
  neighbor.destination = {std::move(addresses), peer.contact.fingerprint};
  neighbor.pathfinder = std::make_unique<Pathfinder>(
      context_, peer, neighbor.destination,
      Pathfinder::Handlers{std::bind_front(&StreamEngine::on_direct, this, peer.id),
                           std::bind_front(&StreamEngine::adopt, this, peer.id),
                           std::bind_front(&StreamEngine::on_closed, this, peer.id)});
}

// A call that fails only leaves the link narrower.
void StreamEngine::dial_further(PeerId peer) {
  const std::size_t others = std::max<std::size_t>(by_fingerprint_.size(), 2) - 1;
  const std::size_t streams = std::min(net::Bundle::kMostChannels, kStreamsToShare / others);
  const auto answered = [this, peer](net::Dialed dialed) {
    if (!dialed.stream) return;
    const auto channel = context_.open(std::move(dialed.stream));
    Pathfinder::greet(*channel, Greeting::further);
    neighbors_.at(peer).bundle->offer(channel);
  };
  Neighbor& neighbor = neighbors_.at(peer);
  const auto& [addresses, fingerprint] = neighbor.destination;
  for (std::size_t i = 1; i < streams; ++i) {
    neighbor.dialing_further.push_back(
        env_.dial(addresses, context_.identity, fingerprint, context_.silence, answered));
  }
}

void StreamEngine::accept(std::unique_ptr<net::Stream> stream) {
  if (strangers_.size() >= kMostStrangers + by_fingerprint_.size())
    strangers_.erase(strangers_.begin());
  const std::uint64_t call = calls_++;
  const auto greeted = [this, call](const net::Frame& frame) {
    if (frame.header().kind == net::Kind::tunnel) {
      return relay_.serve(strangers_.extract(call).mapped().channel, frame, context_.silence);
    }
    strangers_.at(call).greeting = frame.header();
    strangers_.at(call).channel->pause();
    identify_strangers();
  };
  strangers_[call].channel = net::Channel::open(
      env_, std::move(stream), {net::kMaxTunnelRequest, context_.silence},
      {greeted, [this, call](const std::string&) { forget(call); }}, context_.pool);
  expect_name(call);
}

// The coordinator may have died after it sent a view to the caller, and before it did to this peer.
// The time is enough to notice that, and for one that is back to send the view again.
void StreamEngine::expect_name(std::uint64_t call) {
  strangers_.at(call).deadline = env_.after(3 * context_.silence / 2, [this, call] {
    if (!outage_ || !strangers_.at(call).greeting) forget(call);
  });
}

void StreamEngine::forget(std::uint64_t call) {
  strangers_.at(call).channel->close();
  strangers_.erase(call);
}

// A further stream may have overtaken the first, so it gets a second look.
void StreamEngine::identify_strangers() {
  while (std::erase_if(strangers_, [this](auto& entry) { return identify(entry.second); }) > 0) {
  }
}

// Says whether it is done with the stranger.
bool StreamEngine::identify(const Stranger& stranger) {
  const std::string& fingerprint = stranger.channel->fingerprint();
  const bool across = across_.contains(fingerprint);
  const auto& known = across ? across_ : by_fingerprint_;
  const auto member = known.find(fingerprint);
  if (!stranger.greeting || member == known.end()) return false;
  const auto found = neighbors_.find(member->second);
  if (found == neighbors_.end()) return false;
  const Neighbor& neighbor = found->second;
  const bool further = static_cast<Greeting>(stranger.greeting->part) == Greeting::further;
  if (further && neighbor.pathfinder) return false;

  stranger.channel->set_limits({net::kMaxPayload, context_.silence});
  if (neighbor.pathfinder) {
    neighbor.pathfinder->on_call(stranger.channel, *stranger.greeting);
  } else if (further && neighbor.bundle && !across) {
    neighbor.bundle->accept(stranger.channel);
  } else {
    stranger.channel->close();
  }
  return true;
}

void StreamEngine::on_direct(PeerId peer, const std::shared_ptr<net::Channel>& channel,
                             bool dialed) {
  Neighbor& neighbor = neighbors_.at(peer);
  neighbor.pathfinder.reset();
  neighbor.bundle = std::make_shared<net::Bundle>(env_, channel, context_.pool);
  adopt(peer, neighbor.bundle);
  if (across_.contains(neighbor.destination.fingerprint)) return;
  if (dialed && neighbor.bundle->meter().round_trip() >= net::kLongRoundTrip) dial_further(peer);
  context_.last_direct_link = env_.now();
  review_carriers();
}

void StreamEngine::adopt(PeerId peer, const std::shared_ptr<net::Conduit>& conduit) {
  neighbors_.at(peer).conduit = conduit;
  on_linked(peer, NetworkLink::open(env_, conduit, context_.pool,
                                    std::bind_front(&StreamEngine::on_closed, this, peer)));
}

void StreamEngine::on_linked(PeerId peer, std::shared_ptr<Link> link) {
  if (Neighbor& neighbor = neighbors_[peer]; !neighbor.conduit) neighbor = {};  // Shared memory.
  {
    const std::lock_guard lock(mutex_);
    links_[peer] = std::move(link);
  }
  env_.bell().ring();
}

void StreamEngine::on_closed(PeerId peer, const std::string& reason) {
  const bool silent = neighbors_[peer].bundle && neighbors_[peer].bundle->fell_silent();
  neighbors_[peer] = {};
  review_carriers();
  if (draining_) return check_drained();
  report_({peer, reason, link(peer) != nullptr, silent});
}

Pathfinder::Carriers StreamEngine::carriers() const {
  Pathfinder::Carriers carriers;
  for (const auto& [id, neighbor] : neighbors_) {
    if (neighbor.bundle && !across_.contains(neighbor.destination.fingerprint))
      carriers[id] = &neighbor.destination;
  }
  return carriers;
}

// Links come and go in bursts, and one review serves a whole burst.
void StreamEngine::review_carriers() {
  if (reviewing_ || context_.relay == nullptr) return;
  reviewing_ = env_.after(kReviewDelay, [this] {
    reviewing_.reset();
    for (const auto& [id, neighbor] : neighbors_) {
      if (neighbor.pathfinder) neighbor.pathfinder->on_carriers_changed();
    }
  });
}

std::shared_ptr<Link> StreamEngine::link(PeerId peer) {
  const std::lock_guard lock(mutex_);
  const auto found = links_.find(peer);
  return found == links_.end() ? nullptr : found->second;
}

// What is in shared memory stays readable after this process is gone.
void StreamEngine::drain() {
  env_.post([this] {
    draining_ = true;
    listener_.reset();
    strangers_.clear();
    relay_.close_all();
    on_guests({});
    for (auto& [id, neighbor] : neighbors_) {
      if (!neighbor.conduit) neighbor.pathfinder.reset();
      neighbor.dialing_further.clear();
      if (neighbor.conduit) neighbor.conduit->finish();
    }
    check_drained();
  });
}

void StreamEngine::check_drained() {
  drained_ =
      std::ranges::none_of(neighbors_, [](auto& one) { return one.second.conduit != nullptr; });
  env_.bell().ring();
}

}  // namespace libatoll::engines
