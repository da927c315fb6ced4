#include "training/follower.h"

#include <fmt/format.h>

#include <numeric>

#include "base/log.h"
#include "kernels/sparse.h"
#include "training/pieces.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kNarrowestWindow = 2;  // In pieces.
constexpr std::size_t kWidestWindow = 128;
constexpr net::Duration kHarmlessQueue = std::chrono::milliseconds(50);
// Before it has a round wait instead; before it fails; and the same if its link seems fast enough.
constexpr int kSetbacksToGiveUp = 3;
constexpr int kSetbacksToFail = 8;
constexpr int kSetbacksOfBadLuck = 64;
constexpr auto kRefuses = [](const auto& source) { return source.second.refuses; };

}  // namespace

void Follower::Parts::reset(std::size_t count) {
  here.assign(count, false);
  unasked.resize(count);
  std::iota(unasked.begin(), unasked.end(), 0);
  missing = count;
}

bool Follower::Parts::arrive(std::size_t index) {
  if (index >= here.size() || here[index]) return false;
  here[index] = true;
  --missing;
  return true;
}

// The window is to fill the link and no queue: news of a round must not wait behind old answers.
void Follower::Source::note_answer(net::Duration now) {
  heard = now;
  if (unanswered.empty()) return;
  const net::Duration wait = now - unanswered.front();
  unanswered.pop_front();
  quickest = std::min(quickest, wait);
  window = std::clamp(wait <= 2 * quickest + kHarmlessQueue ? window + 1 : window - 1,
                      kNarrowestWindow, kWidestWindow);
}

Follower::Follower(Session& session, SharedModel& model, kernels::OuterStep step, std::int64_t held)
    : session_(session),
      model_(model),
      replica_(model.replica()),
      step_(step),
      round_(held),
      start_(session.env().now()) {
  if (held < 0) pieces_.reset(count_pieces(replica_));
  fewest_missing_ = count_pieces(replica_) + 1;
}

void Follower::catch_up(const coordinator::Behind& behind) {
  if (const auto earlier = std::exchange(generation_, behind.generation); earlier < 0) {
    first_round_ = behind.round;
    log::write(session_.is_guest() ? log::Level::debug : log::Level::info,
               fmt::format("{} catches up with round {}, from {} peers", session_.self().name,
                           behind.round, behind.donors.size()));
  } else if (earlier != generation_) {
    round_ = newest_ = -1;
    pieces_.reset(count_pieces(replica_));
    wants_result_ = false;
  }
  newest_ = std::max(newest_, behind.round);
  for (auto& [id, source] : sources_) take_back(source);
  sources_.clear();
  for (const coordinator::PeerId id : behind.donors) sources_[id].heard = session_.env().now();

  const Listening listening(session_.mailbox(), this);
  net::Duration last = session_.env().now();
  session_.drive(
      [&] {
        busy_ += session_.env().now() - std::exchange(last, session_.env().now());
        return step();
      },
      [] { return "the run's model"; });
}

Session::Progress Follower::step() {
  bool any = false;
  for (auto& [id, source] : sources_) {
    Port* const port = session_.port(id);
    for (std::size_t i = 0; port != nullptr && i < kWidestWindow; ++i) {
      if (!port->deliver(session_.view().epoch, true)) break;
      any = true;
    }
  }
  choose_phase();
  if (gave_up_ || (!wants_result_ && pieces_.missing == 0)) return Session::Progress::done;

  // A donor that has left the run answers no more.
  const net::Duration now = session_.env().now();
  for (auto one = sources_.begin(); one != sources_.end();) {
    auto& [id, source] = *one;
    Port* const port = session_.port(id);
    if (port != nullptr && source.unanswered.empty()) source.heard = now;
    if ((port != nullptr && port->link().closed()) ||
        net::seconds(now - source.heard) > session_.self().silence) {
      take_back(source);
      one = sources_.erase(one);
      any = true;
      continue;
    }
    if (port != nullptr) any |= ask(port->link(), source);
    ++one;
  }
  if (!wants_result_ && std::ranges::all_of(sources_, kRefuses)) sources_.clear();
  if (sources_.empty()) return Session::Progress::done;
  return any ? Session::Progress::some : Session::Progress::none;
}

void Follower::choose_phase() {
  const bool applied = wants_result_ && result_.missing == 0;
  const bool lost = !applied && (newest_ > round_ + 1 ||
                                 (wants_result_ && std::ranges::all_of(sources_, kRefuses)));
  if (!applied && !lost && (wants_result_ || newest_ <= round_)) return;

  for (auto& [id, source] : sources_) {
    take_back(source);
    source.refuses = false;
  }
  if (applied) {
    model_.spoil();
    if (result_begun_) replica_.apply();
    ++round_;
  }
  const bool holds_none = pieces_.missing == count_pieces(replica_);
  if (newest_ > round_ && round_ >= 0) note_setback();
  if (lost || holds_none || newest_ > round_ + 1) {
    round_ = newest_;
    pieces_.reset(count_pieces(replica_));
  }
  wants_result_ = newest_ > round_;
  result_begun_ = false;
  if (!wants_result_) return;
  model_.select(round_ + 1);
  result_.reset(replica_.chunks());
  if (result_.missing == 0) choose_phase();
}

// A round has gone by. That is no setback if it has more pieces than it ever had.
void Follower::note_setback() {
  if (pieces_.missing < fewest_missing_) {
    fewest_missing_ = pieces_.missing;
    setbacks_ = 0;
  }
  if (++setbacks_ <= kSetbacksToGiveUp) return;

  const double rate = bytes_ / std::max(net::seconds(busy_), 1e-9);
  gave_up_ =
      bytes_ == 0 || static_cast<double>(replica_.state_bytes()) / rate <= session_.self().silence;
  if (gave_up_) return;
  double result_bytes = 0;
  for (std::size_t i = 0; i < replica_.chunks(); ++i)
    result_bytes += static_cast<double>(replica_.chunk_bytes(i)) * result_share_;
  const double round_seconds =
      net::seconds(session_.env().now() - start_) /
      static_cast<double>(std::max<std::int64_t>(newest_ - first_round_, 1));
  const double needed = 2 * result_bytes / round_seconds;
  if (setbacks_ < (rate < needed ? kSetbacksToFail : kSetbacksOfBadLuck)) return;
  throw Error(fmt::format(
      "this peer cannot catch up with the run: it gets {:.3g} Mbit/s, and a round of {:.3g} MB "
      "comes every {:.3g} s. It needs a link of about {:.3g} Mbit/s, or the run a larger "
      "sync_every",
      rate * 8e-6, result_bytes * 1e-6, round_seconds, std::max(needed, 2 * rate) * 8e-6));
}

void Follower::take_back(Source& source) {
  Parts& parts = wants_result_ ? result_ : pieces_;
  for (const std::size_t index : std::exchange(source.asked, {})) parts.unasked.push_front(index);
}

bool Follower::ask(engines::Link& link, Source& source) {
  Parts& parts = wants_result_ ? result_ : pieces_;
  bool any = false;
  while (!parts.unasked.empty() && source.unanswered.size() < source.window && !source.refuses) {
    const std::size_t index = parts.unasked.front();
    if (!parts.here[index]) {
      std::byte* const room = link.reserve(0);
      if (room == nullptr) break;
      link.send(state_header(wants_result_ ? Says::wants_result : Says::wants_piece, round_, index),
                room);
      source.asked.insert(index);
      source.unanswered.push_back(session_.env().now());
      any = true;
    }
    parts.unasked.pop_front();
  }
  return any;
}

void Follower::take(coordinator::PeerId from, const net::Header& header,
                    std::span<const std::byte> payload) {
  const auto found = sources_.find(from);
  const auto what = static_cast<Says>(header.sequence);
  if (found == sources_.end() || what < Says::piece) return;
  Source& source = found->second;
  source.note_answer(session_.env().now());
  bytes_ += static_cast<double>(payload.size());
  const bool current = static_cast<std::int64_t>(header.epoch) == round_;

  if (what >= Says::piece_gone) {
    newest_ = std::max(newest_, static_cast<std::int64_t>(header.part));
    if (!current || (what == Says::result_gone) != wants_result_) return;
    take_back(source);
    source.refuses = true;
    return;
  }
  if (!current) return;
  if ((what != Says::piece) == wants_result_) source.asked.erase(header.part);
  if (what != Says::piece) return take_result(header, payload);

  if (!pieces_.arrive(header.part)) return;
  const Piece piece(replica_, header.part);
  const std::vector<std::byte> zeros(payload.size() == piece.bytes ? piece.bytes : 0);
  if (payload.size() + zeros.size() != 2 * piece.bytes)
    throw Error(session_.name_of(from) + " sent a piece that does not fit the model");
  model_.spoil();
  replica_.write_state(piece.shared, payload.first(piece.bytes));
  replica_.write_state(piece.momentum, zeros.empty() ? payload.last(piece.bytes) : zeros);
}

void Follower::take_result(const net::Header& header, std::span<const std::byte> payload) {
  const auto what = static_cast<Says>(header.sequence);
  if (!wants_result_ || !result_.arrive(header.part)) return;
  if (what == Says::no_result) return result_.reset(0);
  if (!kernels::is_whole(model_.codec(), payload, replica_.chunk_bytes(header.part)))
    throw Error("a donor sent a result that does not fit the model");
  if (!std::exchange(result_begun_, true)) {
    step_.plain = what == Says::plain_result;
    replica_.begin(step_, false);
  }
  result_share_ =
      static_cast<double>(payload.size()) / static_cast<double>(replica_.chunk_bytes(header.part));
  replica_.receive(header.part, payload.data());
}

}  // namespace libatoll::training
