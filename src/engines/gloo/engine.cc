#include "engines/gloo/engine.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>
#include <set>

#include "engines/gloo/rendezvous.h"
#include "engines/stream/local_port.h"
#include "engines/window_link.h"
#include "kernels/reduce.h"

namespace libatoll::engines::gloo {
namespace {

using namespace std::chrono_literals;
using coordinator::PeerId;

constexpr std::size_t kLeastNativeBytes = 512 << 10;
constexpr net::Duration kFirstLook = 1ms;
constexpr net::Duration kSlowestLook = 100ms;

// Links every pair of peers through a Gloo pair. Gloo has neither rendezvous nor heartbeats, and a
// forked child keeps its sockets open. So a stream engine runs beside it, which carries the
// addresses and says when a peer is gone. It takes no tunnel, since Gloo could not follow it there.
//
// Gloo's collectives have a second pair, since one that is given up leaves its pairs unusable.
// The other end may not know of that, so the link's generation says which pair is the current one.
class GlooEngine final : public Engine {
 public:
  explicit GlooEngine(EngineSetup setup)
      : env_(setup.env),
        report_(std::move(setup.report)),
        side_(open_engine("stream", {env_, std::move(setup.identity), setup.listen, nullptr,
                                     std::bind_front(&GlooEngine::on_side_closed, this), false})),
        rendezvous_(module_, *side_, setup.listen.is_wildcard() ? "" : setup.listen.host,
                    env_.host_id()) {}

  std::string_view name() const override { return "gloo"; }

  coordinator::Contact contact(const std::optional<net::Address>& advertise) const override {
    return side_->contact(advertise);
  }

  void observe(const coordinator::ToPeer& message) override {
    side_->observe(message);
    if (const auto* welcome = std::get_if<coordinator::Welcome>(&message);
        welcome && !welcome->resumed) {
      self_ = welcome->id;
      silence_ = net::from_seconds(welcome->silence);
      rendezvous_.set_patience(silence_);
    } else if (const auto* view = std::get_if<coordinator::View>(&message)) {
      if (view->epoch != 0) on_view(*view);
    }
  }

  std::shared_ptr<Link> link(PeerId peer) override { return window_link(peer); }

  bool offers(const NativeCall& call) const override { return module_.offers(call); }

  bool prefers(const NativeCall& call) const override {
    return call.largest >= kLeastNativeBytes && offers(call);
  }

  void run(const NativeCall& call, const Await& await) override {
    try {
      run_on(connect(call, await), call, await);
    } catch (...) {
      for (const PeerId id : call.peers) {
        rendezvous_.drop(id);
        if (const auto link = window_link(id)) link->next_generation();
      }
      throw;
    }
  }

  void drain() override {
    const std::lock_guard lock(mutex_);
    for (auto& [id, peer] : peers_) {
      if (peer.link) peer.link->end();
      peer.owed = peer.link != nullptr;
    }
  }

  bool drained() const override {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(peers_, [](const auto& entry) {
      const Peer& peer = entry.second;
      return !peer.owed || peer.lost || peer.pipe->finished();
    });
  }

 private:
  using Connections = std::vector<std::shared_ptr<Connection>>;

  struct Peer {
    std::shared_ptr<ThreadedPipe> pipe;  // Once the addresses are traded.
    std::shared_ptr<WindowLink> link;    // Once the pipe is connected.
    bool lost = false;
    bool owed = false;  // The engine is draining, and may have sent it something.
  };

  std::shared_ptr<WindowLink> window_link(PeerId peer) const {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(peer);
    return found == peers_.end() ? nullptr : found->second.link;
  }

  void on_view(const coordinator::View& view) {
    std::set<PeerId> members;
    std::vector<Peer> closing;  // Takes a while, so not under the lock.
    {
      const std::lock_guard lock(mutex_);
      for (const coordinator::Member& member : view.members) {
        members.insert(member.id);
        if (member.id != self_ && peers_.try_emplace(member.id).second) rendezvous_.add(member);
      }
      // An open link outlives the view: a peer that left may still be delivering its last frames.
      std::erase_if(peers_, [&](auto& entry) {
        auto& [id, peer] = entry;
        if (members.contains(id) || (peer.link && !peer.lost)) return false;
        closing.push_back(peer);
        rendezvous_.remove(id);
        return true;
      });
    }
    look_for_addresses(kFirstLook);
  }

  // The side's links wake only the thread that is in a call, and there may be none.
  void look_for_addresses(net::Duration pause) {
    const std::lock_guard lock(mutex_);
    bool missing = false;
    for (auto& [id, peer] : peers_) {
      if (peer.pipe || peer.lost) continue;
      try {
        if (auto connection = rendezvous_.meet(id, 0))
          peer.pipe = open_pipe(id, std::move(connection));
        missing |= !peer.pipe;
      } catch (const std::exception& error) {
        peer.lost = true;
        report_({id, error.what()});
      }
    }
    if (!missing) return;
    looking_ = env_.after(
        pause, [this, pause] { look_for_addresses(std::min(pause * 9 / 8, kSlowestLook)); });
  }

  std::shared_ptr<ThreadedPipe> open_pipe(PeerId id, std::shared_ptr<Connection> connection) {
    const auto broken = [this, id](const std::string& reason) {
      env_.post([this, id, reason] { report_({id, "Gloo: " + reason}); });
      env_.bell().ring();
    };
    return module_.open_pipe(
        std::move(connection), WindowLink::pipe_bytes(),
        {.connected = [this, id] { env_.post([this, id] { on_connected(id); }); },
         .arrived = [&bell = env_.bell()] { bell.ring(); },
         .broken = broken});
  }

  void on_connected(PeerId id) {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(id);
    if (found == peers_.end()) return;
    Peer& peer = found->second;
    peer.link = std::make_shared<WindowLink>(peer.pipe);
    if (peer.lost) peer.link->mark_lost();
    env_.bell().ring();
  }

  // A peer that leaves in good order closes the side only after its frames have arrived.
  void on_side_closed(const coordinator::Broken& broken) {
    report_(broken);
    const std::lock_guard lock(mutex_);
    Peer& peer = peers_[broken.peer];
    peer.lost = true;
    if (peer.link) peer.link->mark_lost();
    env_.bell().ring();
  }

  // Most often a peer has died or given up, and the coordinator is about to say so, which makes
  // `await` throw. Only if it does not is the connection itself at fault.
  void fail(PeerId peer, const std::string& reason, const Await& await) {
    const net::Duration deadline = env_.now() + silence_;
    await([&] { return env_.now() >= deadline; });
    report_({peer, "Gloo: " + reason});
    await([] { return false; });
  }

  Connections connect(const NativeCall& call, const Await& await) {
    Connections connections(call.peers.size());
    await([&] {
      bool all = true;
      for (std::size_t rank = 0; rank < connections.size(); ++rank) {
        if (rank == call.rank || connections[rank]) continue;
        if (const auto link = window_link(call.peers[rank])) {
          connections[rank] = rendezvous_.meet(call.peers[rank], link->generation() + 1);
        }
        all &= connections[rank] != nullptr;
      }
      return all;
    });
    return connections;
  }

  void run_on(Connections connections, const NativeCall& call, const Await& await) {
    const auto reduce = [&](void* out, const void* a, const void* b, std::size_t count) {
      const std::array inputs{static_cast<const std::byte*>(a), static_cast<const std::byte*>(b)};
      kernels::reduce(call.dtype, call.op, inputs, static_cast<std::byte*>(out), count, pool_);
    };
    const auto collective =
        module_.start(call, std::move(connections), reduce, [this] { env_.bell().ring(); });
    await([&] { return collective->state() != Collective::State::running; });
    if (collective->state() == Collective::State::done) return;
    const auto [rank, reason] = collective->failure();
    fail(call.peers[rank], reason, await);
  }

  const Module& module_ = load();
  net::Env& env_;
  std::function<void(const coordinator::Broken&)> report_;
  std::unique_ptr<Engine> side_;
  Rendezvous rendezvous_;
  ThreadPool pool_{1};
  PeerId self_ = 0;
  net::Duration silence_{};
  std::unique_ptr<net::Pending> looking_;

  mutable std::mutex mutex_;  // Guards peers_.
  std::map<PeerId, Peer> peers_;
};

}  // namespace

std::unique_ptr<Engine> open(EngineSetup setup) {
  return std::make_unique<GlooEngine>(std::move(setup));
}

}  // namespace libatoll::engines::gloo
