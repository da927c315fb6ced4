#include "engines/mpi/engine.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <set>
#include <sstream>
#include <thread>

#include "atoll/error.h"
#include "engines/mpi/module.h"
#include "engines/stream/local_port.h"
#include "engines/window_link.h"

namespace libatoll::engines::mpi {
namespace {

using namespace std::chrono_literals;
using coordinator::Member;
using coordinator::PeerId;

constexpr std::size_t kLeastNativeBytes = 64 << 10;
constexpr net::Duration kSpinTime = 1ms;
constexpr net::Duration kLongestNap = 20ms;

// Links the peers of one MPI job through MPI. Given a local port, it leaves the peers on this host
// to a stream engine, whose shared memory copies less than MPI's.
class MpiEngine final : public Engine {
 public:
  explicit MpiEngine(EngineSetup setup) : env_(setup.env), report_(setup.report) {
    if (!module_.join().threaded()) {
      throw Error(
          "the mpi engine needs MPI_THREAD_MULTIPLE, and MPI was started with less. Ask "
          "MPI_Init_thread for it, or let Atoll start MPI, or set ATOLL_ENGINE=stream");
    }
    static std::atomic<unsigned> serials = 0;
    own_ = {module_.join().rank(), serials++};
    if (!setup.local) return;
    setup.listen = {"127.0.0.1"};
    nearby_ = open_engine("stream", std::move(setup));
  }

  std::string_view name() const override { return "mpi"; }

  coordinator::Contact contact(const std::optional<net::Address>&) const override {
    auto contact = nearby_ ? nearby_->contact({}) : coordinator::Contact{.host = host_};
    contact.engine_note = fmt::format("{} {} {}", job_, own_.rank, own_.serial);
    return contact;
  }

  void observe(const coordinator::ToPeer& message) override {
    if (const auto* view = std::get_if<coordinator::View>(&message)) return on_view(*view);
    if (nearby_) nearby_->observe(message);
    if (const auto* welcome = std::get_if<coordinator::Welcome>(&message);
        welcome && !welcome->resumed) {
      self_ = welcome->id;

      module_.set_silence(net::from_seconds(welcome->silence));
    } else if (const auto* halt = std::get_if<coordinator::Halt>(&message)) {
      const std::lock_guard lock(mutex_);
      const auto found = peers_.find(halt->peer);
      if (halt->cause == coordinator::Cause::died && found != peers_.end() && found->second.link) {
        found->second.link->mark_lost();
      }
    }
  }

  std::shared_ptr<Link> link(PeerId peer) override {
    const std::lock_guard lock(mutex_);
    const auto found = peers_.find(peer);
    if (found != peers_.end() && found->second.link) return found->second.link;
    return nearby_ ? nearby_->link(peer) : nullptr;
  }

  // MPI rings no bell, so the caller has to look again and again. Naps grow with the wait, and add
  // at most a small share to it.
  void wait(net::Bell& bell, std::uint32_t seen, net::Duration limit) override {
    if (!polls_) return bell.wait(seen, limit);
    const net::Duration now = env_.now();
    const bool rung = std::exchange(rings_, seen) != seen;
    if (std::exchange(moved_, false) || rung || now - woke_ > kLongestNap) idle_since_ = now;
    if (now - idle_since_ < kSpinTime) {
      ::sched_yield();
      woke_ = now;
    } else if (bell.count() == seen) {
      std::this_thread::sleep_for(std::min({(now - idle_since_) / 32, kLongestNap, limit}));
      woke_ = env_.now();
    }
  }

  bool offers(const NativeCall& call) const override {
    if (!module_.offers(call)) return false;
    const std::vector<int> ranks = ranks_of(call);
    return std::set(ranks.begin(), ranks.end()).size() == call.peers.size();
  }

  // MPI's collectives work on the arrays themselves, where links copy twice more. But its
  // reduce-scatter first copies the whole input.
  bool prefers(const NativeCall& call) const override {
    return call.largest >= kLeastNativeBytes && call.kind != NativeCall::Kind::reduce_scatter &&
           !share_memory(call) && offers(call);
  }

  void run(const NativeCall& call, const Await& await) override {
    polls_ = moved_ = true;
    module_.run(call, ranks_of(call), await);
  }

  // The job goes on delivering after the engine is gone, and ends only when all its processes do.
  void drain() override {
    if (nearby_) nearby_->drain();
    const std::lock_guard lock(mutex_);
    for (auto& [id, peer] : peers_) {
      if (peer.link) peer.link->end();
    }
  }
  bool drained() const override { return !nearby_ || nearby_->drained(); }

 private:
  struct Peer {
    int rank = 0;
    std::string memory;  // The host on which it shares memory, if it does.
    std::shared_ptr<WindowLink> link;
  };

  bool is_nearby(const Member& member) const {
    return nearby_ && member.contact.host == host_ && !member.contact.local_socket.empty();
  }

  void on_view(const coordinator::View& view) {
    if (nearby_) {
      coordinator::View here = view;
      std::erase_if(here.members, [this](const Member& member) { return !is_nearby(member); });
      nearby_->observe(here);
    }
    if (view.epoch == 0) return;
    const std::lock_guard lock(mutex_);
    for (const Member& member : view.members) {
      if (peers_.contains(member.id)) continue;
      try {
        peers_[member.id] = meet(member);
      } catch (const std::exception& error) {
        report_({member.id, error.what()});
      }
    }
  }

  Peer meet(const Member& member) {
    std::uint64_t job = 0;
    Endpoint other;
    std::istringstream note(member.contact.engine_note);
    if (!(note >> job >> other.rank >> other.serial) || job != job_) {
      throw Error("the mpi engine links only the processes of one MPI job");
    }
    Peer peer{other.rank, member.contact.local_socket.empty() ? "" : member.contact.host};
    if (member.id == self_ || is_nearby(member)) return peer;
    peer.link = std::make_shared<WindowLink>(
        module_.open_pipe(own_.serial, other, WindowLink::pipe_bytes()), [this] { moved_ = true; },
        [this, id = member.id] { report_({id, "MPI has failed or was finalized at one end"}); });
    polls_ = true;
    return peer;
  }

  std::vector<int> ranks_of(const NativeCall& call) const {
    const std::lock_guard lock(mutex_);
    std::vector<int> ranks;
    for (const PeerId id : call.peers) ranks.push_back(peers_.at(id).rank);
    return ranks;
  }

  bool share_memory(const NativeCall& call) const {
    const std::lock_guard lock(mutex_);
    const std::string& first = peers_.at(call.peers[0]).memory;
    return !first.empty() && std::ranges::all_of(call.peers, [&](PeerId id) {
      return peers_.at(id).memory == first;
    });
  }

  const Module& module_ = load();
  net::Env& env_;
  const std::string host_ = env_.host_id();
  const std::uint64_t job_ = module_.job_id();
  std::function<void(const coordinator::Broken&)> report_;
  Endpoint own_;
  std::unique_ptr<Engine> nearby_;  // Null if it shares no memory.
  PeerId self_ = 0;

  std::atomic<bool> polls_ = false;
  bool moved_ = false;
  std::uint32_t rings_ = 0;
  net::Duration idle_since_{};
  net::Duration woke_{};

  mutable std::mutex mutex_;  // Guards peers_.
  std::map<PeerId, Peer> peers_;
};

}  // namespace

std::unique_ptr<Engine> open(EngineSetup setup) {
  return std::make_unique<MpiEngine>(std::move(setup));
}

}  // namespace libatoll::engines::mpi
