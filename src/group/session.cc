#include "group/session.h"

#include <algorithm>

#include "atoll/error.h"
#include "base/log.h"
#include "base/overloaded.h"
#include "group/wire.h"

namespace libatoll {

using namespace coordinator;
using namespace std::chrono_literals;

namespace {

constexpr net::Duration kBusyPolling = 20ms;
constexpr net::Duration kWithdrawalTime = 500ms;
constexpr net::Duration kFirstComplaint = 30s;

}  // namespace

void Session::check_process() const {
  if (options_.forked()) {
    throw Error("this group belongs to the parent process, and a forked child cannot use it");
  }
}

Session::Floor::Floor(Session& session) {
  session.check_process();
  Dispatcher::refuse_in_handler();
  lock_ = std::unique_lock(session.floor_, std::try_to_lock);
  if (!lock_) throw Error("the group is in the middle of another call; make one call at a time");
}

Session::Turn::Turn(Session& session, bool orderly) : floor_(session), session_(session) {
  session.dispatcher_.take(orderly);
  session.mailbox_.admit();
}

std::shared_ptr<Session> Session::open(std::shared_ptr<net::Env> env, SessionOptions options) {
  // A forked child has none of the threads that the destructor would wait for.
  std::shared_ptr<Session> session(new Session(std::move(env), std::move(options)),
                                   [](Session* made) {
                                     if (!made->options_.forked()) delete made;
                                   });
  session->start();
  return session;
}

void Session::start() {
  if (options_.invite) {
    connect(std::nullopt);
  } else {
    line_ = make_private_line(env_->random_hex(8), options_.name);
  }
  try {
    await_view();
  } catch (const Removed&) {
    rejoin();
  }
  if (!options_.invite) welcome_.slot = options_.slot;
  const std::size_t share = std::max<std::size_t>(usable_cores() / everyone_->local_size, 1);
  pool_ = std::make_unique<ThreadPool>(options_.threads > 0 ? options_.threads : share);
}

Session::~Session() {
  close();
  disconnect();
}

void Session::close() {
  if (options_.forked()) return;
  closing_ = true;
  env_->bell().ring();
  const std::lock_guard floor(floor_);
  if (!line_ || left_.exchange(true)) return;
  dispatcher_.stop();

  // Goodbye comes first, so that the links' closing is not taken for a fault. Both waits are
  // bounded by the silence of the other end.
  if (welcome_.id != 0 && !line_->closed()) {
    line_->send(Bye{position()});
    const bool owes_frames = engine_ && (sequence_ > 0 || !dealings_.empty());
    if (owes_frames) engine_->drain();
    while (true) {
      const std::uint32_t seen = env_->bell().count();
      if (line_->closed() && (!owes_frames || engine_->drained())) break;
      wait(seen, kInterruptPeriod);
    }
  }
  env_->stop();
  devices_.reset();
  options_.claim.reset();
  if (!Dispatcher::in_handler())
    disconnect();  // Or else the interrupted call may be in the engine.
}

void Session::disconnect() {
  ports_.clear();
  engine_.reset();
  line_.reset();
}

std::string Session::name_of(PeerId id) const {
  const auto found = std::ranges::find(view_.members, id, &Member::id);
  return found != view_.members.end() ? found->name : "a peer that has left";
}

Port* Session::port(PeerId id) {
  if (const auto found = ports_.find(id); found != ports_.end()) return &found->second;
  std::shared_ptr<engines::Link> link = engine_->link(id);
  return link ? &ports_.try_emplace(id, mailbox_, id, std::move(link)).first->second : nullptr;
}

std::shared_ptr<Team> Session::make_team(std::uint64_t id, std::vector<PeerId> members) {
  auto team = std::make_shared<Team>(id, std::move(members));
  team->adopt(view_, welcome_.id);
  std::erase_if(teams_, [](const auto& one) { return one.expired(); });
  teams_.push_back(team);
  return team;
}

void Session::poll() {
  if (closing_) throw Error("the group is closed");
  for (ToPeer& message : line_->receive()) take(std::move(message));
  if (removal_) raise(*removal_);
}

void Session::take(ToPeer message) {
  std::visit(Overloaded{
                 [&](Welcome& welcome) {
                   // Other threads may be reading a name that stays.
                   if (welcome.name == welcome_.name && welcome.slot == welcome_.slot) {
                     welcome_.id = welcome.id;
                   } else {
                     welcome_ = std::move(welcome);
                   }
                 },
                 [&](View& view) { next_view_ = std::move(view); },
                 [&](Halt& halt) {
                   // A coordinator that has restarted tells of losses again.
                   const auto same = [&](const Halt& one) {
                     return one.peer == halt.peer && one.cause <= Cause::left;
                   };
                   if (halt.cause > Cause::left || std::ranges::none_of(halts_, same))
                     halts_.push_back(std::move(halt));
                 },
                 [&](Followers& followers) { followers_ = std::move(followers.peers); },
                 [&](Guests& guests) {
                   guests_ = std::move(guests.members);
                   ++guests_version_;
                 },
                 [&](Bulletin& news) {
                   over_ = news.commit.released;
                   bulletin_ = std::move(news.commit);
                   slots_ = news.slots;
                 },
                 [&](Lodging& lodging) {
                   slots_ = lodging.slots;
                   decide(lodging.ticket, lodging);
                 },
                 [](Notice& notice) { log::warning("{}", notice.text); },
                 [&](Dismissal& dismissal) {
                   if (dismissal.ticket == 0) removal_ = dismissal;
                   decide(dismissal.ticket, dismissal);
                 },
                 [&](auto& other) {
                   if constexpr (requires { other.ticket; }) decide(other.ticket, other);
                 },
             },
             message);
}

// The coordinator calls a peer in again after each decision, if others still wait for it.
void Session::decide(Ticket ticket, Decision decision) {
  std::erase_if(halts_, [](const Halt& halt) { return halt.cause == Cause::entered; });
  if (ticket == withdrawal_) withdrawal_ = 0;
  if (ticket == ticket_) decision_ = std::move(decision);
}

void Session::wait(std::uint32_t seen, net::Duration limit) {
  engine_ ? engine_->wait(env_->bell(), seen, limit) : env_->bell().wait(seen, limit);
}

void Session::check_bounds(net::Duration now, const std::function<std::string()>& awaited) const {
  if (bounds.cancelled != nullptr && *bounds.cancelled) throw Error("the call was cancelled");
  if (bounds.check != nullptr) (*bounds.check)();
  if (bounds.deadline && now >= *bounds.deadline) {
    throw Timeout(log::printable(fmt::format(
        "the call timed out waiting for {}; call heal() on every peer to go on", awaited())));
  }
}

void Session::drive(const std::function<Progress()>& step,
                    const std::function<std::string()>& awaited, bool exchanging) {
  net::Bell& bell = env_->bell();
  net::Duration now = env_->now();
  net::Duration checked = now;
  net::Duration moved = now;
  net::Duration complaint = kFirstComplaint;
  while (true) {
    const std::uint32_t seen = bell.count();
    poll();
    if (strays.due && now >= *strays.due) {
      strays.due = now + kInterruptPeriod;
      Wire::turn_away(*this);
    }
    const Progress progress = step();
    if (progress == Progress::done) return;
    check_bounds(now, awaited);

    // A message may need the GPU, and must not wait for it behind what is being polled.
    const bool stalled = progress == Progress::none && now - moved >= kInterruptPeriod;
    const bool carried = progress != Progress::polling && mailbox_.pump(exchanging, stalled);
    net::Duration limit = kInterruptPeriod;
    for (const auto& deadline : {bounds.deadline, mailbox_.deadline()}) {
      if (deadline) limit = std::clamp(*deadline - now, {}, limit);
    }
    if (progress == Progress::none && !carried) wait(seen, limit);

    now = env_->now();
    // Naps grow with the wait, so that they add at most a small share to it.
    if (progress == Progress::polling && now - moved > kBusyPolling) {
      bell.wait(seen, std::min((now - moved) / 64, limit));
    }
    if (progress == Progress::some) moved = now;
    if (now - checked < kInterruptPeriod) continue;
    checked = now;
    if (now - moved >= complaint && !carried) {
      if (const std::string whom = awaited(); !whom.empty()) {
        log::warning("{} has waited {:.0f} s for {}",
                     welcome_.id != 0 ? welcome_.name : "this peer", net::seconds(now - moved),
                     whom);
      }
      complaint *= 2;
    }
    dispatcher_.check_interrupt();
  }
}

bool Session::adopt_view() {
  if (!next_view_) return false;
  std::set<PeerId> members;
  for (const Member& member : next_view_->members) members.insert(member.id);
  if (!members.contains(welcome_.id)) throw Error("the coordinator sent a view without this peer");
  for (const Member& member : view_.members) {
    if (members.contains(member.id)) continue;
    mailbox_.forget(member.id);
    ports_.erase(member.id);
    dealings_.erase(member.id);
    followed_.erase(member.id);
  }

  std::erase_if(ports_, [&](const auto& one) {
    return !members.contains(one.first) && one.second.link().closed();
  });

  view_ = *std::exchange(next_view_, std::nullopt);
  if (view_.epoch != 0) outside_since_.reset();
  sequence_ = 0;
  for (auto& [id, dealings] : dealings_) dealings.collectives = 0;
  abandoned_ = false;
  was_in_view_ |= view_.epoch != 0;
  std::erase_if(halts_, [this](const Halt& halt) { return halt.from.view < view_.epoch; });

  slots_ = view_.slots;
  everyone_->adopt(view_, welcome_.id);
  for (const auto& weak : teams_) {
    if (const auto team = weak.lock()) team->adopt(view_, welcome_.id);
  }
  mailbox_.follow_view();
  return true;
}

void Session::await_view() {
  drive([this] { return adopt_view() ? Progress::done : Progress::none; },
        [this] {
          return welcome_.id != 0 ? "the other peers to connect or heal" : "the coordinator";
        });
}

void Session::enter(Purpose purpose, Report report) {
  poll();
  decision_.reset();
  line_->send(Enter{++ticket_, purpose, position(), std::move(report)});
}

Session::Decision Session::await_decision() {
  drive([this] { return decision_ ? Progress::done : Progress::none; },
        [] { return "the other peers to reach the same round"; });
  adopt_view();
  return *std::exchange(decision_, std::nullopt);
}

void Session::vote(Epoch epoch, Outcome outcome, std::string reason, Screening screening) {
  poll();
  line_->send(Vote{epoch, outcome, std::move(reason), position(), std::move(screening)});
}

void Session::withdraw(int run) {
  const std::lock_guard floor(floor_);
  dispatcher_.take(false);
  const std::unique_ptr<Dispatcher, void (*)(Dispatcher*)> give(
      &dispatcher_, [](Dispatcher* one) { one->give(); });
  withdrawal_ = ++ticket_;
  if (left_) return;
  line_->send(Withdraw{ticket_, run, position()});

  // What the caller does next should come after it for the other peers too. But this may be a
  // Ctrl-C, which a silent coordinator must not hold up.
  const net::Duration deadline = env_->now() + kWithdrawalTime;
  while (true) {
    const std::uint32_t seen = env_->bell().count();
    for (ToPeer& message : line_->receive()) take(std::move(message));
    const net::Duration left = deadline - env_->now();
    if (withdrawal_ == 0 || line_->closed() || left <= 0s) return;
    env_->bell().wait(seen, left);
  }
}

void Session::raise(const Dismissal& dismissal) {
  const std::string reason = log::printable(dismissal.reason);
  switch (dismissal.failure) {
    case Failure::mismatch:
      throw Mismatch(reason);
    case Failure::refused:
      throw Refused(reason);
    case Failure::timeout:
      throw Timeout(reason);
    case Failure::removed:
      throw Removed(reason);
    default:
      throw Error(reason);
  }
}

}  // namespace libatoll
