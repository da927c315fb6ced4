#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "engines/engine.h"
#include "engines/stream/local_port.h"
#include "engines/stream/pathfinder.h"
#include "net/bundle.h"
#include "net/relay.h"

namespace libatoll::engines {

/// Links every pair of peers in the view: through shared memory where that works, else over TLS.
/// Each knows the other's key from the view, and a Pathfinder finds the way. If that is direct and
/// long, whichever dialed calls again for further streams. It is also a relay for the others.
class StreamEngine final : public Engine {
 public:
  using Report = std::function<void(const coordinator::Broken&)>;

  /// `local` may be null. Throws Error if it cannot listen.
  StreamEngine(net::Env& env, net::Identity identity, const net::Address& listen,
               std::unique_ptr<LocalPort> local, Report report, bool tunnels = true);

  std::string_view name() const override { return "stream"; }
  coordinator::Contact contact(const std::optional<net::Address>& advertise) const override;
  void observe(const coordinator::ToPeer& message) override;
  std::shared_ptr<Link> link(coordinator::PeerId peer) override;
  void drain() override;
  bool drained() const override { return drained_; }

 private:
  // A peer with which a link is up, on its way, or has failed.
  struct Neighbor {
    net::Destination destination;
    std::unique_ptr<Pathfinder> pathfinder;  // It stays for as long as there is a tether.
    std::vector<std::unique_ptr<net::Pending>> dialing_further;
    std::shared_ptr<net::Bundle> bundle;
    std::shared_ptr<net::Conduit> conduit;  // The bundle, or a tether.
  };
  // A caller that the view has yet to name.
  struct Stranger {
    std::shared_ptr<net::Channel> channel;
    std::unique_ptr<net::Pending> deadline;
    std::optional<net::Header> greeting;
  };

  void on_guests(const std::vector<coordinator::Member>& guests);
  void on_view(const coordinator::View& view);
  void meet(const coordinator::Member& peer, std::size_t neighbors);
  void dial_further(coordinator::PeerId peer);
  void accept(std::unique_ptr<net::Stream> stream);
  void expect_name(std::uint64_t call);
  void forget(std::uint64_t call);
  void identify_strangers();
  bool identify(const Stranger& stranger);

  void on_direct(coordinator::PeerId peer, const std::shared_ptr<net::Channel>& channel,
                 bool dialed);
  void adopt(coordinator::PeerId peer, const std::shared_ptr<net::Conduit>& conduit);
  void on_linked(coordinator::PeerId peer, std::shared_ptr<Link> link);
  void on_closed(coordinator::PeerId peer, const std::string& reason);
  Pathfinder::Carriers carriers() const;
  void review_carriers();
  void check_drained();

  net::Env& env_;
  Pathfinder::Context context_;
  std::unique_ptr<LocalPort> local_;
  Report report_;

  std::map<std::string, coordinator::PeerId> by_fingerprint_;  // The view's members and visitors.
  // The other ends of links between a guest and its host. They relay nothing, and have one stream.
  std::map<std::string, coordinator::PeerId> across_;
  std::map<coordinator::PeerId, Neighbor> neighbors_;
  std::map<std::uint64_t, Stranger> strangers_;  // Oldest first.
  std::uint64_t calls_ = 0;
  net::Relay relay_;
  std::unique_ptr<net::Pending> reviewing_;
  bool outage_ = false;
  bool draining_ = false;
  std::atomic<bool> drained_ = false;
  std::unique_ptr<net::Listener> listener_;

  std::mutex mutex_;  // Guards links_.
  std::map<coordinator::PeerId, std::shared_ptr<Link>> links_;
};

}  // namespace libatoll::engines
