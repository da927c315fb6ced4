#include "group/session.h"

#include <algorithm>

#include "atoll/error.h"
#include "base/log.h"
#include "base/overloaded.h"
#include "coordinator/client.h"
#include "engines/open_engine.h"
#include "engines/stream/local_port.h"

namespace libatoll {

using namespace coordinator;
using namespace std::chrono_literals;

namespace {

constexpr net::Duration kInterruptPeriod = 100ms;
constexpr net::Duration kBusyPolling = 20ms;
constexpr net::Duration kWithdrawalTime = 500ms;
constexpr net::Duration kFirstComplaint = 30s;

}  // namespace

void Session::check_process() const {
  if (options_.forked()) {
    throw Error("this group belongs to the parent process, and a forked child cannot use it");
  }
}

Session::Turn::Turn(Session& session) {
  session.check_process();
  lock_ = std::unique_lock(session.turn_, std::try_to_lock);
  if (!lock_ || session.interrupting_) {
    throw Error("the group is in the middle of another call; make one call at a time");
  }
}

std::shared_ptr<Session> Session::open(std::shared_ptr<net::Env> env, SessionOptions options,
                                       std::unique_ptr<engines::LocalPort> local) {
  // A forked child has none of the threads that the destructor would wait for.
  std::shared_ptr<Session> session(new Session(std::move(env), std::move(options)),
                                   [](Session* made) {
                                     if (!made->options_.forked()) delete made;
                                   });
  session->start(std::move(local));
  return session;
}

void Session::start(std::unique_ptr<engines::LocalPort> local) {
  if (options_.invite) {
    const net::Identity identity = env_->make_identity();
    engine_ = engines::open_engine(options_.engine,
                                   {*env_, identity, options_.listen, std::move(local),
                                    [this](const Broken& broken) { line_->send(broken); }});
    engine_name_ = engine_->name();
    Hello hello{.name = options_.name, .contact = engine_->contact(options_.advertise)};
    hello.contact.engine = engine_name_;
    line_ = std::make_unique<Client>(*env_, identity, *options_.invite, std::move(hello),
                                     options_.patience,
                                     std::bind_front(&engines::Engine::observe, engine_.get()));
    env_->start();
  } else {
    line_ = make_private_line(env_->random_hex(8), options_.name);
  }
  await_view();
  const std::size_t share = std::max<std::size_t>(usable_cores() / standing_.local_size, 1);
  pool_ = std::make_unique<ThreadPool>(options_.threads > 0 ? options_.threads : share);
}

Session::~Session() { close(); }

void Session::close() {
  if (options_.forked()) return;
  closing_ = true;
  env_->bell().ring();
  const std::lock_guard turn(turn_);
  if (!line_) return;

  // Goodbye comes first, so that the links' closing is not taken for a fault. Both waits are
  // bounded by the silence of the other end.
  if (welcome_.id != 0 && !line_->closed()) {
    line_->send(Bye{position()});
    const bool owes_frames = engine_ && sequence_ > 0;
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
  links_.clear();
  line_.reset();
  engine_.reset();
}

std::string Session::name_of(PeerId id) const {
  const auto found = std::ranges::find(view_.members, id, &Member::id);
  return found != view_.members.end() ? found->name : "a peer that has left";
}

engines::Link* Session::link(PeerId id) {
  std::shared_ptr<engines::Link>& cached = links_[id];
  if (!cached) cached = engine_->link(id);
  return cached.get();
}

void Session::poll() {
  if (closing_) throw Error("the group is closed");
  for (ToPeer& message : line_->receive()) take(std::move(message));
  if (removal_) raise(*removal_);
}

void Session::take(ToPeer message) {
  std::visit(Overloaded{
                 [&](Welcome& welcome) { welcome_ = std::move(welcome); },
                 [&](View& view) { next_view_ = std::move(view); },
                 [&](Halt& halt) { halts_.push_back(std::move(halt)); },
                 [&](Dismissal& dismissal) {
                   if (dismissal.ticket == 0) removal_ = dismissal;
                   decide(dismissal.ticket, dismissal);
                 },
                 [&](Probe&) {},
                 [&](auto& decision) { decide(decision.ticket, decision); },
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

void Session::drive(const std::function<Progress()>& step,
                    const std::function<std::string()>& awaited) {
  net::Bell& bell = env_->bell();
  net::Duration checked = env_->now();
  net::Duration moved = checked;
  net::Duration complaint = kFirstComplaint;
  while (true) {
    const std::uint32_t seen = bell.count();
    poll();
    const Progress progress = step();
    if (progress == Progress::done) return;
    if (progress == Progress::none) wait(seen, kInterruptPeriod);

    const net::Duration now = env_->now();
    // Naps grow with the wait, so that they add at most a small share to it.
    if (progress == Progress::polling && now - moved > kBusyPolling) {
      bell.wait(seen, std::min((now - moved) / 64, kInterruptPeriod));
    }
    if (progress == Progress::some) moved = now;
    if (now - checked < kInterruptPeriod) continue;
    checked = now;
    if (now - moved >= complaint) {
      log::warning("{} has waited {:.0f} s for {}", welcome_.id != 0 ? welcome_.name : "this peer",
                   net::seconds(now - moved), awaited());
      complaint *= 2;
    }
    if (options_.check_interrupt) {
      interrupting_ = true;
      const std::unique_ptr<bool, void (*)(bool*)> reset(&interrupting_,
                                                         [](bool* flag) { *flag = false; });
      options_.check_interrupt();
    }
  }
}

bool Session::adopt_view() {
  if (!next_view_) return false;
  view_ = *std::exchange(next_view_, std::nullopt);
  sequence_ = 0;
  abandoned_ = false;
  was_in_view_ |= view_.epoch != 0;
  links_.clear();
  std::erase_if(halts_, [this](const Halt& halt) { return halt.from.view < view_.epoch; });

  const auto& members = view_.members;
  const auto own = std::ranges::find(members, welcome_.id, &Member::id);
  if (own == members.end()) throw Error("the coordinator sent a view without this peer");
  const auto on_this_host = [&](const Member& one) {
    return one.contact.host == own->contact.host;
  };
  standing_.rank = static_cast<int>(own - members.begin());
  standing_.size = static_cast<int>(members.size());
  standing_.local_rank = static_cast<int>(std::count_if(members.begin(), own, on_this_host));
  standing_.local_size = static_cast<int>(std::ranges::count_if(members, on_this_host));
  standing_.slots = view_.slots;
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

void Session::vote(Epoch epoch, Outcome outcome, std::string reason) {
  poll();
  line_->send(Vote{epoch, outcome, std::move(reason), position()});
}

void Session::withdraw(int run) {
  const std::lock_guard turn(turn_);
  withdrawal_ = ++ticket_;
  if (!line_) return;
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
    default:
      throw Error(reason);
  }
}

}  // namespace libatoll
