#include "islands/crossing.h"

#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/log.h"
#include "group/transfer.h"

namespace libatoll::islands {
namespace {

using State = Bridge::State;

// A link that takes longer serves from a later round on.
constexpr net::Duration kTimeToBridge = std::chrono::seconds(2);
// For the coordinator to say that the other end was lost.
constexpr net::Duration kTimeForNews = std::chrono::milliseconds(500);
constexpr int kMostBuilds = 3;
constexpr std::uint64_t kLongestRoster = 16 << 20;

Request with_text(Op op, const std::string& text, std::uint64_t at = 0) {
  return request(op, 0, at, 0, std::as_bytes(std::span{text}));
}

// Each rank's bytes go to all. `of(rank)` has their size already.
template <class Of>
void share(Wire& wire, Of of) {
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    if (rank == wire.rank()) continue;
    outgoing.push_back(Outgoing::of(rank, of(wire.rank())));
    incoming.push_back(Incoming::of(rank, of(rank)));
  }
  transfer(wire, outgoing, incoming);
}

template <class T>
std::vector<T> share_value(Wire& wire, const T& own) {
  std::vector<T> all(wire.size(), own);
  share(wire, [&](std::size_t rank) { return std::as_writable_bytes(std::span{&all[rank], 1}); });
  return all;
}

// Until `done` or for so long, while the attempt stands.
template <class Done>
void linger(Wire& wire, net::Duration limit, Done done) {
  const net::Duration deadline = wire.now() + limit;
  wire.drive([&] {
    if (done() || wire.now() >= deadline) return Wire::Progress::done;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    return Wire::Progress::polling;
  });
}

}  // namespace

State Crossing::state() {
  return static_cast<State>(std::ranges::max(intercom_.call_all(request(Op::bridge_state))));
}

void Crossing::build(Wire& wire) {
  const SessionOptions& options = session_.options();
  const std::string where =
      Note::array({options.invite ? options.listen.host : "127.0.0.1",
                   options.advertise ? options.advertise->host : "", !!options.local_port})
          .dump();
  Note own = Note::array();
  for (std::size_t rank = 0; rank < intercom_.size(); ++rank) {
    std::string contact(Bridge::kContactBytes, ' ');
    intercom_.call(rank, with_text(Op::open_bridge, where),
                   std::as_writable_bytes(std::span{contact}));
    own.push_back(Note::parse(contact));
  }

  std::vector<std::string> texts;
  for (const std::uint64_t bytes : share_value<std::uint64_t>(wire, own.dump().size())) {
    wire.require(bytes <= kLongestRoster, texts.size());
    texts.push_back(texts.size() == wire.rank() ? own.dump() : std::string(bytes, ' '));
  }
  share(wire, [&](std::size_t rank) { return std::as_writable_bytes(std::span{texts[rank]}); });
  Note islands = Note::array();
  for (const std::string& text : texts) {
    Note ranks = Note::parse(text, nullptr, false);
    wire.require(ranks.is_array() && !ranks.empty(), islands.size());
    islands.push_back(std::move(ranks));
  }
  intercom_.call_all(with_text(Op::meet, islands.dump(), wire.rank()));
  linger(wire, kTimeToBridge, [this] { return state() != State::coming; });
}

bool Crossing::agree(Wire& wire, coordinator::Epoch epoch) {
  struct Standing {
    coordinator::Epoch built;  // 0 asks for new links.
    std::uint32_t up;
    std::uint32_t ranks;
  };
  if (std::exchange(participants_, wire.participants()) != wire.participants())
    built_ = builds_ = 0;
  const auto standings = [&] {
    const State now = built_ != 0 ? state() : State::coming;
    const bool renew = now == State::broken && builds_ < kMostBuilds;
    return share_value(wire, Standing{renew ? 0 : built_, now == State::up ? 1U : 0U,
                                      static_cast<std::uint32_t>(intercom_.size())});
  };
  std::vector<Standing> all = standings();
  if (std::ranges::all_of(all, [](const Standing& one) { return one.ranks == 1; })) return false;
  if (std::ranges::any_of(all, [&](auto& one) { return one.built == 0 || one.built != built_; })) {
    built_ = 0;
    build(wire);
    built_ = epoch;
    ++builds_;
    all = standings();
  }
  const bool direct = std::ranges::all_of(all, &Standing::up);
  if (wire.size() > 1 && std::exchange(was_direct_, direct) != direct) {
    log::info("{}", direct
                        ? "the islands' ranks exchange over links of their own"
                        : "the islands' ranks cannot all reach each other, so updates go through "
                          "each island's first rank");
  }
  return direct;
}

bool Crossing::exchange(Wire& wire, coordinator::Epoch epoch, std::size_t fragment,
                        const std::vector<bool>& contributes, std::span<const float> shares) {
  if (!agree(wire, epoch)) return false;
  {
    const std::lock_guard lock(mutex_);
    epoch_ = epoch;
    ended_ = outcome_ = bytes_sent_ = 0;
  }
  const Note attempt =
      Note::array({epoch, fragment, contributes, std::vector(shares.begin(), shares.end())});
  intercom_.call_all(with_text(Op::exchange, attempt.dump()));
  try {
    await_ends(wire);
  } catch (...) {
    intercom_.call_all(request(Op::halt));
    throw;
  }
  builds_ = 0;
  return true;
}

void Crossing::await_ends(Wire& wire) {
  std::uint64_t outcome = 0;
  wire.drive([&] {
    intercom_.check();
    const std::lock_guard lock(mutex_);
    wire.count_sent(std::exchange(bytes_sent_, 0));
    outcome = outcome_;
    if (outcome != 0 || ended_ == intercom_.size()) return Wire::Progress::done;
    return std::exchange(moved_, false) ? Wire::Progress::some : Wire::Progress::none;
  });
  if (outcome == 0) return;
  if (outcome != Bridge::kBroke) throw static_cast<kernels::Verdict>(outcome);
  linger(wire, kTimeForNews, [] { return false; });
  throw DeviceLinks::Failed(
      "a link between two islands' ranks broke, so this round goes through their first ranks");
}

void Crossing::take_report(Bytes said) {
  std::array<std::uint64_t, 3> values{};
  copy_bytes(reinterpret_cast<std::byte*>(values.data()), said.first(sizeof(values)));
  const auto [epoch, outcome, bytes] = values;
  const std::lock_guard lock(mutex_);
  if (epoch != epoch_) return;
  bytes_sent_ += bytes;
  moved_ = true;
  if (outcome == Bridge::kGoesOn) return;
  ++ended_;
  if (outcome_ == 0) outcome_ = outcome;
  session_.env().bell().ring();
}

}  // namespace libatoll::islands
