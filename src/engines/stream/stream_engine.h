#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>

#include "engines/engine.h"
#include "engines/stream/local_port.h"
#include "net/bundle.h"

namespace libatoll::engines {

/// Links every pair of peers in the view: through shared memory where that works, else over TLS.
/// The newer peer calls the older, and each knows the other's key from the view. If the round trip
/// is long, it then calls again for further streams.
class StreamEngine final : public Engine {
 public:
  using Report = std::function<void(const coordinator::Broken&)>;

  /// `local` may be null. Throws Error if it cannot listen.
  StreamEngine(net::Env& env, net::Identity identity, const net::Address& listen,
               std::unique_ptr<LocalPort> local, Report report);

  std::string_view name() const override { return "stream"; }
  coordinator::Contact contact(const std::optional<net::Address>& advertise) const override;
  void observe(const coordinator::ToPeer& message) override;
  std::shared_ptr<Link> link(coordinator::PeerId peer) override;
  void drain() override;
  bool drained() const override { return drained_; }

 private:
  // Several of a peer's addresses may answer a call. The greeting says which stream is the one.
  enum class Greeting : std::uint8_t { first, further };

  // A peer with which a link is up, on its way, or has failed.
  struct Neighbor {
    std::unique_ptr<net::Pending> dialing;
    std::vector<std::unique_ptr<net::Pending>> dialing_further;
    std::shared_ptr<net::Bundle> bundle;
  };
  // A caller that the view has yet to name.
  struct Stranger {
    std::shared_ptr<net::Channel> channel;
    std::unique_ptr<net::Pending> deadline;
    std::optional<Greeting> greeting;
  };

  void on_view(const coordinator::View& view);
  void dial(const coordinator::Member& peer, std::size_t neighbors);
  void dial_further(coordinator::PeerId peer, const std::vector<net::Address>& addresses,
                    const std::string& fingerprint);
  std::shared_ptr<net::Channel> greet(std::unique_ptr<net::Stream> stream, Greeting greeting);
  void accept(std::unique_ptr<net::Stream> stream);
  std::shared_ptr<net::Channel> open(std::unique_ptr<net::Stream> stream,
                                     net::Channel::Handlers handlers);
  void identify_strangers();
  void adopt(coordinator::PeerId peer, const std::shared_ptr<net::Channel>& channel);
  void on_linked(coordinator::PeerId peer, std::shared_ptr<Link> link);
  void on_closed(coordinator::PeerId peer, const std::string& reason);
  void check_drained();

  net::Env& env_;
  net::Identity identity_;
  std::unique_ptr<LocalPort> local_;
  Report report_;
  std::shared_ptr<net::FramePool> pool_ = std::make_shared<net::FramePool>();

  coordinator::PeerId self_ = 0;
  net::Duration silence_ = std::chrono::seconds(10);
  std::map<std::string, coordinator::PeerId> by_fingerprint_;  // The view's members.
  std::map<coordinator::PeerId, Neighbor> neighbors_;
  std::map<std::uint64_t, Stranger> strangers_;  // Oldest first.
  std::uint64_t calls_ = 0;
  bool draining_ = false;
  std::atomic<bool> drained_ = false;
  std::unique_ptr<net::Listener> listener_;

  std::mutex mutex_;  // Guards links_.
  std::map<coordinator::PeerId, std::shared_ptr<Link>> links_;
};

}  // namespace libatoll::engines
