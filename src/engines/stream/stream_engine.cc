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

}  // namespace

StreamEngine::StreamEngine(net::Env& env, net::Identity identity, const net::Address& listen,
                           std::unique_ptr<LocalPort> local, Report report)
    : env_(env),
      identity_(std::move(identity)),
      local_(std::move(local)),
      report_(std::move(report)),
      listener_(env.listen(listen, identity_, std::bind_front(&StreamEngine::accept, this))) {
  if (local_) {
    local_->set_handlers({std::bind_front(&StreamEngine::on_linked, this),
                          std::bind_front(&StreamEngine::on_closed, this)});
  }
}

coordinator::Contact StreamEngine::contact(const std::optional<net::Address>& advertise) const {
  std::vector<net::Address> addresses = listener_->addresses();
  if (advertise) {
    addresses = {
        {advertise->host, advertise->port != 0 ? advertise->port : addresses.front().port}};
  }
  coordinator::Contact contact{.host = env_.host_id()};
  for (const net::Address& address : addresses) contact.addresses.push_back(address.to_string());
  if (local_) local_->describe(contact);
  return contact;
}

void StreamEngine::observe(const coordinator::ToPeer& message) {
  if (const auto* welcome = std::get_if<coordinator::Welcome>(&message)) {
    self_ = welcome->id;
    silence_ = net::from_seconds(welcome->silence);
  } else if (const auto* view = std::get_if<coordinator::View>(&message)) {
    if (!draining_) on_view(*view);
  } else if (const auto* news = std::get_if<coordinator::Introduction>(&message)) {
    if (draining_) return;
    by_fingerprint_[news->member.contact.fingerprint] = news->member.id;
    if (news->member.id < self_ && !neighbors_.contains(news->member.id)) dial(news->member, 1);
    identify_strangers();
  }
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
  {
    // An open link outlives the view: a peer that left may still be delivering its last frames.
    const std::lock_guard lock(mutex_);
    std::erase_if(links_,
                  [&](auto& one) { return !members.contains(one.first) && one.second->closed(); });
    std::erase_if(neighbors_, [&](auto& one) {
      return !members.contains(one.first) && !links_.contains(one.first) && !one.second.dialing;
    });
  }

  const std::string host = env_.host_id();
  const auto here =
      std::ranges::count_if(view.members, [&](auto& m) { return m.contact.host == host; });
  for (const Member& member : all) {
    if (member.id < self_ && !neighbors_.contains(member.id))
      dial(member, std::max<std::ptrdiff_t>(here - 1, 1));
  }
  identify_strangers();
}

void StreamEngine::dial(const Member& peer, std::size_t neighbors) {
  Neighbor& neighbor = neighbors_[peer.id];
  if (local_ && !peer.contact.local_socket.empty() && local_->dial(self_, peer, neighbors)) return;

  std::vector<net::Address> addresses;
  try {
    for (const std::string& text : peer.contact.addresses) {
      addresses.push_back(net::Address::parse(text, "its address"));
    }
  } catch (const std::invalid_argument& error) {
    return report_({peer.id, error.what()});
  }
  // Another host's loopback address means nothing here, unless it is all that the peer offers, as
  // at the end of a tunnel.
  if (addresses.size() > 1 && peer.contact.host != env_.host_id()) {
    std::erase_if(addresses, [](const net::Address& address) { return address.is_loopback(); });
  }
  const std::string& fingerprint = peer.contact.fingerprint;
  const auto answered = [this, id = peer.id, addresses, fingerprint](net::Dialed dialed) {
    if (!dialed.stream) return on_closed(id, dialed.error);
    const bool is_long = dialed.stream->traffic().least_round_trip >= net::kLongRoundTrip;
    adopt(id, greet(std::move(dialed.stream), Greeting::first));
    if (is_long) dial_further(id, addresses, fingerprint);
  };
  neighbor.dialing = env_.dial(addresses, identity_, fingerprint, silence_, answered);
}

// A call that fails only leaves the link narrower.
void StreamEngine::dial_further(PeerId peer, const std::vector<net::Address>& addresses,
                                const std::string& fingerprint) {
  const std::size_t others = std::max<std::size_t>(by_fingerprint_.size(), 2) - 1;
  const std::size_t streams = std::min(net::Bundle::kMostChannels, kStreamsToShare / others);
  const auto answered = [this, peer](net::Dialed dialed) {
    if (!dialed.stream) return;
    neighbors_.at(peer).bundle->offer(greet(std::move(dialed.stream), Greeting::further));
  };
  for (std::size_t i = 1; i < streams; ++i) {
    neighbors_.at(peer).dialing_further.push_back(
        env_.dial(addresses, identity_, fingerprint, silence_, answered));
  }
}

std::shared_ptr<net::Channel> StreamEngine::greet(std::unique_ptr<net::Stream> stream,
                                                  Greeting greeting) {
  auto channel = open(std::move(stream), {});
  net::Frame frame = net::Frame::of_text("");
  frame.header().part = static_cast<std::uint64_t>(greeting);
  channel->send(std::move(frame));
  channel->set_limits({net::kMaxPayload, silence_});
  return channel;
}

std::shared_ptr<net::Channel> StreamEngine::open(std::unique_ptr<net::Stream> stream,
                                                 net::Channel::Handlers handlers) {
  return net::Channel::open(env_, std::move(stream), {0, silence_}, std::move(handlers), pool_);
}

void StreamEngine::accept(std::unique_ptr<net::Stream> stream) {
  if (strangers_.size() >= kMostStrangers + by_fingerprint_.size())
    strangers_.erase(strangers_.begin());
  const std::uint64_t call = calls_++;
  const auto greeted = [this, call](const net::Frame& frame) {
    strangers_.at(call).greeting = frame.header().part == 0 ? Greeting::first : Greeting::further;
    strangers_.at(call).channel->pause();
    identify_strangers();
  };
  const auto forget = [this, call] {
    strangers_.at(call).channel->close();
    strangers_.erase(call);
  };
  strangers_[call] = {
      open(std::move(stream), {greeted, [forget](const std::string&) { forget(); }}),
      env_.after(silence_, forget)};
}

void StreamEngine::identify_strangers() {
  for (const Greeting greeting : {Greeting::first, Greeting::further}) {
    std::erase_if(strangers_, [this, greeting](auto& entry) {
      const auto& channel = entry.second.channel;
      const auto member = by_fingerprint_.find(channel->fingerprint());
      if (entry.second.greeting != greeting || member == by_fingerprint_.end()) return false;
      const auto neighbor = neighbors_.find(member->second);
      const bool known = neighbor != neighbors_.end();
      if (greeting == Greeting::further && !known) return false;  // It overtook the first.

      channel->set_limits({net::kMaxPayload, silence_});
      if (!known) {
        adopt(member->second, channel);
      } else if (greeting == Greeting::further && neighbor->second.bundle) {
        neighbor->second.bundle->accept(channel);
      }
      return true;
    });
  }
}

void StreamEngine::adopt(PeerId peer, const std::shared_ptr<net::Channel>& channel) {
  const auto bundle = std::make_shared<net::Bundle>(env_, channel, pool_);
  neighbors_[peer] = {.bundle = bundle};
  on_linked(peer, NetworkLink::open(env_, bundle, pool_,
                                    std::bind_front(&StreamEngine::on_closed, this, peer)));
}

void StreamEngine::on_linked(PeerId peer, std::shared_ptr<Link> link) {
  {
    const std::lock_guard lock(mutex_);
    links_[peer] = std::move(link);
  }
  env_.bell().ring();
}

void StreamEngine::on_closed(PeerId peer, const std::string& reason) {
  neighbors_[peer] = {};
  if (draining_) return check_drained();
  report_({peer, reason});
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
    for (auto& [id, neighbor] : neighbors_) {
      neighbor.dialing.reset();
      neighbor.dialing_further.clear();
      if (neighbor.bundle) neighbor.bundle->finish();
    }
    check_drained();
  });
}

void StreamEngine::check_drained() {
  drained_ =
      std::ranges::none_of(neighbors_, [](auto& one) { return one.second.bundle != nullptr; });
  env_.bell().ring();
}

}  // namespace libatoll::engines
