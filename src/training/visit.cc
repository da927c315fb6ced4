#include "training/visit.h"

#include <fmt/core.h>

#include "base/bytes.h"
#include "base/log.h"
#include "kernels/sparse.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kExtrasInFlight = 32;
constexpr int kMostWrongStates = 3;

}  // namespace

Visit::Visit(Session& session) : session_(session) {
  const Session::Turn turn(session);
  while (host_ == 0 && !latest_.released) {
    try {
      lodge();
    } catch (const Removed&) {
      rejoin();
    }
  }
}

void Visit::rejoin() {
  host_ = 0;
  latest_.released = false;
  session_.rejoin();
}

// At first it waits for the founders, as they do for each other. Later the run may be gone.
void Visit::lodge() {
  using namespace coordinator;
  const net::Duration start = session_.env().now();
  session_.enter(Purpose::train, {.run = latest_.run, .passed = session_.runs_passed});
  session_.drive(
      [&] {
        if (session_.has_decision()) return Session::Progress::done;
        if (latest_.run < 0 || session_.env().now() - start < session_.options().patience)
          return Session::Progress::none;
        throw Timeout("the run has had no owner for as long as this guest waits");
      },
      [] { return "the run's owners"; });
  Session::Decision decision = session_.await_decision();
  if (const auto* dismissal = std::get_if<Dismissal>(&decision)) Session::raise(*dismissal);
  auto& lodging = std::get<Lodging>(decision);
  if (lodging.commit.epoch == 0 && latest_.run >= 0) {
    if (settled_ && lodging.commit.record.number == reached_.record.number &&
        lodging.commit.generation == reached_.generation) {
      latest_ = reached_;
      latest_.released = true;
      return;
    }
    throw Error(fmt::format("the run finished with round {} while this guest was away",
                            lodging.commit.record.number));
  }
  host_ = lodging.host.id;
  spec_ = std::move(lodging.spec);
  latest_ = std::move(lodging.commit);
}

const coordinator::Commit& Visit::latest() {
  session_.poll();
  if (auto commit = session_.take_bulletin()) latest_ = *std::move(commit);
  return latest_;
}

void Visit::await_round_after(std::int64_t round) {
  session_.drive(
      [&] {
        return latest().record.number > round || latest_.released ? Session::Progress::done
                                                                  : Session::Progress::none;
      },
      [] { return "the owners' next round"; });
}

// The coordinator hears of a link that has closed, and sends this guest away to connect anew.
void Visit::drive(const std::function<Session::Progress(engines::Link&)>& step) {
  session_.drive(
      [&] {
        Port* const port = session_.port(host_);
        const bool closed = port == nullptr || port->link().closed();
        while (port != nullptr && port->deliver(0, true)) {
        }
        const auto progress = port != nullptr ? step(port->link()) : Session::Progress::none;
        if (progress == Session::Progress::none && closed && session_.is_over())
          throw Error("the owners left the run before this guest had its last round");
        return progress;
      },
      [] { return "its host"; });
}

void Visit::say(Says what, std::int64_t round) {
  drive([&](engines::Link& link) {
    std::byte* const room = link.reserve(0);
    if (room != nullptr) link.send(state_header(what, round, 0), room);
    return room != nullptr || link.closed() ? Session::Progress::done : Session::Progress::none;
  });
}

// Gives false if the update is bad. It stops when the round has gone by.
bool Visit::upload(SharedModel& model, std::int64_t round) {
  kernels::Replica& replica = model.replica();
  model.select(round + 1);
  replica.begin({}, true);
  bool good = true;
  std::size_t chunk = 0;
  drive([&](engines::Link& link) {
    if (chunk == replica.chunks() || latest().record.number != round || latest_.released)
      return Session::Progress::done;
    const std::size_t bytes = replica.chunk_bytes(chunk);
    std::byte* const room = link.reserve(bytes);
    if (room == nullptr) return Session::Progress::none;
    good = replica.encode(chunk, room) == kernels::Verdict::ok;
    if (!good) return Session::Progress::done;
    const std::size_t used = kernels::filled(model.codec(), {room, bytes}).size();
    link.send(state_header(Says::update, round, chunk++, used), room);
    bytes_sent_ += sizeof(net::Header) + used;
    return Session::Progress::some;
  });
  if (!good) say(Says::bad_update, round);
  return good;
}

void Visit::take(coordinator::PeerId /*from*/, const net::Header& header,
                 std::span<const std::byte> payload) {
  const auto what = static_cast<Says>(header.sequence);
  if (what < Says::summary || what > Says::summary_gone) return;
  ++answers_;
  refused_ |= what == Says::summary_gone;
  if (refused_) return;
  const ExtraPiece piece = ExtraPiece::of(header.part);
  if (piece.offset() >= into_.size() || payload.size() != piece.bytes(into_.size()))
    throw Error("this guest's host sent a piece that does not fit the model");
  copy_bytes(into_.data() + piece.offset(), payload);
}

// Gives false if the host is no longer at that round.
bool Visit::fetch(Says what, std::int64_t round, std::size_t tensor, std::span<std::byte> into) {
  const Listening listening(session_.mailbox(), this);
  const std::size_t pieces = ExtraPiece::count(into.size());
  std::size_t asked = 0;
  into_ = into;
  answers_ = 0;
  refused_ = false;
  drive([&](engines::Link& link) {
    while (asked < std::min(pieces, answers_ + kExtrasInFlight)) {
      std::byte* const room = link.reserve(0);
      if (room == nullptr) break;
      link.send(state_header(what, round, ExtraPiece{tensor, asked++}.part()), room);
    }
    return answers_ == pieces ? Session::Progress::done : Session::Progress::none;
  });
  return !refused_;
}

void Visit::catch_up(SharedModel& model, std::int64_t held, const kernels::OuterStep& step) {
  for (int wrong = 0;;) {
    if (!follower_) follower_.emplace(session_, model, step, std::exchange(held, -1));
    drive([](engines::Link& link) {
      return link.closed() ? Session::Progress::none : Session::Progress::done;
    });
    follower_->catch_up({0, latest().generation, latest_.record.number, {host_}});
    const std::int64_t round = follower_->complete_at();
    if (follower_->gave_up()) follower_.reset();
    if (round < 0) continue;
    await_round_after(round - 1);
    std::vector<std::byte> summary(model.summary_bytes());
    if (round != latest_.record.number || !fetch(Says::wants_summary, round, 0, summary)) {
      await_round_after(round);
      continue;
    }
    const bool right = model.adopt(summary, [&](std::size_t tensor, std::span<std::byte> into) {
      fetch(Says::wants_frozen, round, tensor, into);
    });
    follower_.reset();
    if (right) return say(Says::holds, round);
    if (++wrong == kMostWrongStates)
      throw Error("this guest's copy of the model keeps differing from its host's");
    log::warning("this guest's copy of the model differs from its host's; fetching it again");
  }
}

coordinator::Commit Visit::attend(SharedModel& model, const coordinator::Standing& holds,
                                  bool has_work, const kernels::OuterStep& step, bool& bad) {
  while (true) {
    try {
      const bool is_new = host_ == 0 && !latest_.released;
      if (is_new) lodge();
      if (latest().epoch == 0) return reached_ = latest_;
      const bool same_history = !model.spoiled() && holds.run == latest_.id &&
                                holds.generation == latest_.generation &&
                                holds.round <= latest_.record.number;
      if (same_history && holds.round == latest_.record.number && settled_) {
        if (is_new && !latest_.released) say(Says::holds, holds.round);
        if (!has_work || latest_.released) return reached_ = latest_;
        bad |= !upload(model, holds.round);
        await_round_after(holds.round);
        if (latest_.record.number == holds.round) return reached_ = latest_;
        model.settle_feedback(latest_.record);
      }
      settled_ = false;
      catch_up(model, same_history ? holds.round : -1, step);
      settled_ = true;
      session_.note_admission();
      return reached_ = latest_;
    } catch (const Removed&) {
      rejoin();
    }
  }
}

}  // namespace libatoll::training
