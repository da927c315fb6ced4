#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "coordinator/messages.h"
#include "net/tether.h"
#include "net/tunnel.h"

namespace libatoll::engines {

/// The first frame on a data stream, as the part of an empty text. Several streams between two
/// peers may come about at once, and the newer peer says which of them counts.
enum class Greeting : std::uint8_t {
  first,    ///< From the newer: this is the first stream of a bundle.
  further,  ///< From whichever dialed the first: one more for the bundle.
  offer,    ///< From the older, which has dialed this stream and waits to hear.
  carrier,  ///< From the newer: this is the tether's carrier, which the sequence numbers.
};

/// Finds a way to one peer, at whose end another pathfinder does the same. It belongs to the loop.
///
/// The newer peer dials at once, and the older a little later. If one of them gets through, that is
/// the end of it. Otherwise both call the coordinator's relay and start a tether. Over that they
/// tell each other which peers they have direct links to, and move the tether to one that both
/// have. They also dial again now and then, and move it to a direct stream. Whenever it loses its
/// carrier, they meet again at the coordinator.
class Pathfinder {
 public:
  using Carriers = std::map<coordinator::PeerId, const net::Destination*>;

  /// What the pathfinders of one engine share.
  struct Context {
    net::Env& env;
    net::Identity identity;
    const net::Destination* relay;  ///< With none, only a direct stream will do.
    /// The peers to which this one has a direct link.
    std::function<Carriers()> carriers;
    std::shared_ptr<net::FramePool> pool = std::make_shared<net::FramePool>();
    coordinator::PeerId self = 0;
    net::Duration silence = std::chrono::seconds(10);
    std::optional<net::Duration> last_direct_link;

    std::shared_ptr<net::Channel> open(std::unique_ptr<net::Stream> stream) const;
  };

  /// The first and the last end its work, and must destroy it.
  struct Handlers {
    std::function<void(std::shared_ptr<net::Channel>, bool dialed)> direct;
    std::function<void(const std::shared_ptr<net::Tether>&)> tethered;
    /// There is no way. A tether is closed instead.
    std::function<void(const std::string& reason)> failed;
  };

  Pathfinder(const Context& context, const coordinator::Member& peer, net::Destination destination,
             Handlers handlers);

  /// The peer has dialed this one, and greeted it so.
  void on_call(const std::shared_ptr<net::Channel>& channel, const net::Header& greeting);
  void on_carriers_changed();
  /// The coordinator has lost the peer, so it will come to no relay.
  void on_peer_lost();

  static void greet(net::Channel& channel, Greeting greeting, std::uint64_t sequence = 0);

 private:
  enum Route : std::uint8_t { kCoordinator, kOwner, kDirect };  // The worst first.

  struct Attempt {
    std::unique_ptr<net::Pending> pending;  // A pause, and then a call.
    std::shared_ptr<net::Channel> channel;  // At the older end, until the newer has chosen.
  };

  bool leads() const { return context_.self > peer_; }
  bool carried() const { return tether_ && tether_->carried(); }

  void after_lull(Route route, net::Duration lull, void (Pathfinder::*step)());
  void dial();
  void fall_back();
  void call_relay(Route route, const net::Destination& relay);
  void on_stream(Route route, std::unique_ptr<net::Stream> stream);
  void on_failed(Route route, net::Verdict verdict, const std::string& error);
  void call_coordinator_again();

  void choose(Route route, const std::shared_ptr<net::Channel>& channel, bool dialed);
  void follow(Route route, const std::shared_ptr<net::Channel>& channel,
              const net::Header& greeting, bool dialed);
  void attach(Route route, const std::shared_ptr<net::Channel>& channel);
  void on_adrift(const std::string& reason);
  void fail(std::string reason);

  void on_note(const net::Frame& note);
  void call_best_owner();

  const Context& context_;
  coordinator::PeerId peer_;
  std::string name_;
  net::Destination destination_;
  Handlers handlers_;
  std::array<Attempt, kDirect + 1> attempts_;

  net::Duration adrift_since_;
  net::Duration relay_pause_{};
  net::Duration dial_pause_;
  std::string dial_error_ = "no answer";
  bool fell_back_ = false;
  bool peer_lost_ = false;

  std::shared_ptr<net::Tether> tether_;
  Route route_ = kCoordinator;  // Of its last carrier.
  std::uint64_t carriers_ = 0;  // How many it has had.

  // The owners that each end has named, in ascending order, and the one that is called or used.
  std::vector<coordinator::PeerId> ours_;
  std::vector<coordinator::PeerId> theirs_;
  coordinator::PeerId owner_ = 0;
  std::map<coordinator::PeerId, int> failures_;
};

}  // namespace libatoll::engines
