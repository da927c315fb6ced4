#include "islands/bridge.h"

#include <nlohmann/json.hpp>
#include <set>

#include "base/bytes.h"
#include "base/log.h"
#include "base/thread.h"
#include "engines/stream/stream_engine.h"
#include "kernels/sparse.h"

namespace libatoll::islands {
namespace {

using coordinator::PeerId;

constexpr net::Duration kReportEvery = std::chrono::seconds(1);

PeerId id_of(std::size_t island, std::size_t rank) { return (island + 1) << 32 | rank; }
std::size_t island_of(PeerId id) { return (id >> 32) - 1; }

}  // namespace

// As in an exchange of plain peers, chunk c is combined by participant c mod n, in rank order. But
// the chunks on a link are any that its two ends share, so each frame is taken as it comes, and a
// contribution is kept until the others to its chunk are here.
class Bridge::Exchange {
 public:
  Exchange(Bridge& bridge, const Note& attempt)
      : bridge_(bridge),
        epoch_(attempt.at(0).get<std::uint64_t>()),
        fragment_(attempt.at(1).get<std::size_t>()),
        spread_(bridge.depot_.spreads().at(fragment_)),
        first_(spread_.chunks[bridge.intercom_.rank()]),
        contributes_(attempt.at(2).get<std::vector<bool>>()),
        shares_(attempt.at(3).get<std::vector<float>>()),
        awaited_(shares_.size() - (contributes_[bridge.own_] ? 1 : 0)) {
    for (const PeerId id : bridge.neighbors_) lanes_[id].link = bridge.engine_->link(id);
    for (std::size_t chunk = first_; chunk < spread_.chunks[bridge.intercom_.rank() + 1]; ++chunk) {
      missing_.insert(chunk);
      if (combiner(chunk) != bridge.own_) {
        if (contributes_[bridge.own_]) lane(combiner(chunk), chunk).updates.push_back(chunk);
      } else if (awaited_ == 0) {
        ready_.push_back(chunk);
      }
    }
  }

  void report(std::uint64_t outcome) {
    const std::array said{epoch_, outcome, std::exchange(bytes_sent_, 0)};
    bridge_.intercom_.notify(0, request(Op::exchanged, 0, 0, 0, std::as_bytes(std::span{said})));
  }

  /// Gives a kernels::Verdict, or kBroke.
  std::uint64_t run() try {
    net::Bell& bell = bridge_.env_->bell();
    net::Duration reported = bridge_.env_->now();
    while (!bridge_.halting_) {
      const std::uint32_t seen = bell.count();
      bool any = false;
      bool sent_all = true;
      bool closed = false;
      for (auto& [id, lane] : lanes_) {
        closed |= lane.link->closed();
        any |= receive(id, *lane.link);
      }
      any |= combine();
      for (auto& [id, lane] : lanes_) {
        any |= send(lane);
        sent_all &= lane.updates.empty() && lane.results.empty();
      }
      if (sent_all && missing_.empty()) return static_cast<std::uint64_t>(kernels::Verdict::ok);
      if (closed && !any) break;
      if (!any) bell.wait(seen, kReportEvery);
      if (!any || bridge_.env_->now() - reported < kReportEvery) continue;
      reported = bridge_.env_->now();
      report(kGoesOn);
    }
    return kBroke;
  } catch (const kernels::Verdict& verdict) {
    return static_cast<std::uint64_t>(verdict);
  }

 private:
  struct Lane {
    std::shared_ptr<engines::Link> link;
    std::deque<std::size_t> updates;
    std::deque<std::size_t> results;
  };

  std::size_t combiner(std::size_t chunk) const { return chunk % bridge_.sizes_.size(); }
  PeerId holder(std::size_t island, std::size_t chunk) const {
    return id_of(island, Spread::holder(chunk, spread_.chunks.back(), bridge_.sizes_[island]));
  }
  Lane& lane(std::size_t island, std::size_t chunk) { return lanes_.at(holder(island, chunk)); }
  Compression codec() const { return spread_.layout.codec(); }
  std::size_t bytes(std::size_t chunk) const { return spread_.layout.chunk(chunk).bytes(); }

  // Calls use(this rank's replica, the chunk's number in it).
  template <class Use>
  auto with(std::size_t chunk, Use use) {
    return bridge_.depot_.with(fragment_, [&](auto& part) { return use(part, chunk - first_); });
  }
  void encode(std::size_t chunk, std::byte* wire) {
    const auto verdict = with(chunk, [&](auto& part, auto own) { return part.encode(own, wire); });
    if (verdict != kernels::Verdict::ok) throw kernels::Verdict{verdict};
  }

  bool receive(PeerId from, engines::Link& link) {
    const std::byte* payload = nullptr;
    const net::Header* header = link.peek(&payload);
    if (header == nullptr || header->epoch > epoch_) return false;
    if (header->epoch == epoch_) take(from, *header, payload);
    link.release();
    return true;
  }

  void take(PeerId from, const net::Header& header, const std::byte* payload) {
    const std::size_t chunk = header.part / 2;
    const bool is_result = header.part % 2 == 1;
    const std::size_t island = island_of(from);
    if (!missing_.contains(chunk) ||
        !kernels::is_whole(codec(), {payload, header.bytes}, bytes(chunk)) ||
        holder(island, chunk) != from || combiner(chunk) != (is_result ? island : bridge_.own_) ||
        (!is_result && (!contributes_[island] || held_[chunk].contains(island)))) {
      throw Error("another island sent a frame that does not fit the round");
    }
    if (is_result) {
      with(chunk, [&](auto& part, auto own) { part.receive(own, payload); });
      missing_.erase(chunk);
      return;
    }
    copy_bytes(hold(chunk, island), {payload, header.bytes});
    if (held_[chunk].size() == awaited_) ready_.push_back(chunk);
  }

  std::byte* hold(std::size_t chunk, std::size_t island) {
    return (held_[chunk][island] = frames_.take(bytes(chunk))).payload().data();
  }

  bool combine() {
    if (ready_.empty()) return false;
    const std::size_t chunk = ready_.front();
    ready_.pop_front();
    if (contributes_[bridge_.own_]) encode(chunk, hold(chunk, bridge_.own_));
    auto frames = held_.extract(chunk);
    std::vector<const std::byte*> updates;
    for (const auto& [island, frame] : frames.mapped()) updates.push_back(frame.payload().data());
    with(chunk, [&](auto& part, auto own) { part.combine(own, updates, shares_); });
    for (auto& [island, frame] : frames.mapped()) frames_.give(std::move(frame));
    missing_.erase(chunk);
    for (std::size_t island = 0; island < bridge_.sizes_.size(); ++island) {
      if (island != bridge_.own_) lane(island, chunk).results.push_back(chunk);
    }
    return true;
  }

  bool send(Lane& lane) {
    const bool is_result = !lane.results.empty();
    std::deque<std::size_t>& queue = is_result ? lane.results : lane.updates;
    if (queue.empty()) return false;
    const std::size_t chunk = queue.front();
    std::byte* const room = lane.link->reserve(bytes(chunk));
    if (room == nullptr) return false;
    if (!is_result) encode(chunk, room);
    with(chunk, [&](auto& part, auto own) {
      const Bytes payload =
          kernels::filled(codec(), {is_result ? part.result(own) : room, bytes(chunk)});
      const net::Header header{static_cast<std::uint32_t>(payload.size()), net::Kind::round, epoch_,
                               0, 2 * chunk + (is_result ? 1 : 0)};
      lane.link->send(header, payload.data());
      bytes_sent_ += sizeof(header) + header.bytes;
    });
    queue.pop_front();
    return true;
  }

  Bridge& bridge_;
  const std::uint64_t epoch_;
  const std::size_t fragment_;
  const Spread& spread_;
  const std::size_t first_;
  const std::vector<bool> contributes_;
  const std::vector<float> shares_;
  const std::size_t awaited_;  // The other islands that contribute.
  std::map<PeerId, Lane> lanes_;
  std::set<std::size_t> missing_;
  std::map<std::size_t, std::map<std::size_t, net::Frame>> held_;
  std::deque<std::size_t> ready_;
  net::FramePool frames_;
  std::uint64_t bytes_sent_ = 0;
};

Answer Bridge::handle(const Request& request, std::span<std::byte> room) {
  const auto note = [&] {
    const auto* first = reinterpret_cast<const char*>(request.payload.data());
    return Note::parse(first, first + request.payload.size());
  };
  const auto op = static_cast<Op>(request.what);
  if (op == Op::bridge_state) return {static_cast<std::uint64_t>(state())};
  halt();
  if (op == Op::meet) meet(note(), request.at, intercom_.silence());
  if (op == Op::exchange) start(note());
  if (op != Op::open_bridge) return {};
  std::string contact = open(note());
  contact.resize(kContactBytes, ' ');
  copy_bytes(room.data(), std::as_bytes(std::span{contact}));
  return {.payload = room.first(kContactBytes)};
}

// The first rank's own addresses mean something only on its host.
std::string Bridge::open(const Note& where) {
  close();
  const bool beside = intercom_.hosts()[intercom_.rank()] == intercom_.hosts()[0];
  const auto listen = beside ? where.at(0).get<std::string>() : "";
  const auto advertise = beside ? where.at(1).get<std::string>() : "";
  env_ = std::make_unique<net::RealEnv>();
  fault_ = State::up;
  const net::Identity identity = env_->make_identity();
  engine_ = std::make_unique<engines::StreamEngine>(
      *env_, identity, net::Address{listen},
      where.at(2).get<bool>() ? std::make_unique<engines::LocalPort>(*env_) : nullptr,
      [this](const coordinator::Broken& broken) {
        log::debug("rank {} has no link to another island's rank: {}", intercom_.rank(),
                   broken.reason);
        fault_ = std::max<State>(fault_, broken.had_worked ? State::broken : State::unreachable);
      });
  const auto address = advertise.empty() ? std::nullopt : std::optional(net::Address{advertise});
  return note_of(engine_->contact(address), identity).dump();
}

void Bridge::meet(const Note& islands, std::size_t own, double silence) {
  own_ = own;
  sizes_.clear();
  for (const Note& ranks : islands) sizes_.push_back(ranks.size());
  const std::size_t rank = intercom_.rank();
  std::set<PeerId> ids;
  for (const Spread& spread : depot_.spreads()) {
    const std::vector<std::size_t>& bounds = spread.chunks;
    for (std::size_t island = 0; island < sizes_.size(); ++island) {
      for (std::size_t chunk = bounds[rank]; island != own && chunk < bounds[rank + 1]; ++chunk)
        ids.insert(id_of(island, Spread::holder(chunk, bounds.back(), sizes_[island])));
    }
  }
  neighbors_.assign(ids.begin(), ids.end());
  coordinator::View view{.epoch = 1};
  for (const PeerId id : ids) {
    const Note& contact = islands.at(island_of(id)).at(id & 0xffffffff);
    view.members.push_back({id, "another island's rank", 0, contact_of(contact)});
  }
  engine_->observe(coordinator::Welcome{.id = id_of(own, rank), .silence = silence});
  engine_->observe(view);
  env_->start();
}

Bridge::State Bridge::state() {
  const bool up =
      std::ranges::all_of(neighbors_, [this](PeerId id) { return !!engine_->link(id); });
  return std::max<State>(fault_, up ? State::up : State::coming);
}

void Bridge::start(const Note& attempt) {
  const auto exchange = std::make_shared<Exchange>(*this, attempt);
  thread_ = start_thread("atoll-bridge", [exchange] {
    std::uint64_t outcome = kBroke;
    try {
      outcome = exchange->run();
    } catch (const std::exception& error) {
      log::warning("{}", error.what());
    }
    try {
      exchange->report(outcome);
    } catch (const std::exception& error) {
      log::debug("{}", error.what());
    }
  });
}

void Bridge::halt() {
  if (!thread_.joinable()) return;
  halting_ = true;
  env_->bell().ring();
  thread_.join();
  halting_ = false;
}

void Bridge::close() {
  halt();
  if (env_) env_->stop();
  engine_.reset();
  env_.reset();
  neighbors_.clear();
}

}  // namespace libatoll::islands
