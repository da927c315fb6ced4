// How a peer gets into a run, and back into it.

#include <algorithm>

#include "base/log.h"
#include "coordinator/client.h"
#include "engines/open_engine.h"
#include "engines/stream/local_port.h"
#include "group/session.h"

namespace libatoll {

using namespace coordinator;

// A new key and id make it a new peer to all others, so no old link or frame can pass for its own.
void Session::connect(std::optional<int> former_slot) {
  const net::Identity identity = env_->make_identity();
  engine_ = engines::open_engine(
      options_.engine,
      {*env_, identity, options_.listen, options_.local_port ? options_.local_port() : nullptr,
       [this](const Broken& broken) {
         log::debug("{} lost its link to peer {}: {}", options_.name, broken.peer, broken.reason);
         line_->send(broken);
       }});
  engine_name_ = engine_->name();
  Hello hello{.name = options_.name,
              .contact = engine_->contact(options_.advertise),
              .former_slot = former_slot};
  hello.contact.engine = engine_name_;
  line_ = std::make_unique<Client>(*env_, identity, *options_.invite, std::move(hello),
                                   options_.patience, std::bind_front(&Session::observe, this));
  removal_.reset();
  env_->start();
}

// On the loop, for what cannot wait until this peer's own thread comes by.
void Session::observe(const ToPeer& message) {
  engine_->observe(message);
  if (const auto* call = std::get_if<CallIn>(&message)) {
    (call->patient ? asked_ : called_in_) = true;
    due_ = std::max<std::int64_t>(due_, call->round);
  }
  if (const auto* news = std::get_if<Bulletin>(&message)) {
    const std::int64_t round = news->commit.record.number;
    due_ = std::max<std::int64_t>(due_, news->commit.released ? round : round - 1);
  }
  if (std::holds_alternative<Commit>(message) && std::get<Commit>(message).run >= 0)
    called_in_ = asked_ = false;
  const auto* followers = std::get_if<Followers>(&message);
  const auto* guests = std::get_if<Guests>(&message);
  if (followers != nullptr) has_followers_ = !followers->peers.empty();
  if (guests != nullptr) has_guests_ = !guests->members.empty();
  if (followers == nullptr && guests == nullptr) return;
  mailbox_.errand_is_due = has_followers_ || has_guests_;
  if (mailbox_.busy()) dispatcher_.wake();
}

void Session::forget_all() {
  mailbox_.fail_all(std::make_exception_ptr(Removed(log::printable(removal_->reason))));
  for (const Member& member : view_.members) mailbox_.forget(member.id);
  for (const auto& weak : std::exchange(teams_, {})) {
    if (const auto team = weak.lock()) team->closed = true;
  }
  ports_.clear();
  engine_.reset();
  devices_.reset();
  view_.epoch = 0;
  next_view_.reset();
  dealings_.clear();
  followed_.clear();
  followers_.clear();
  halts_.clear();
  decision_.reset();
  withdrawal_ = 0;
  called_in_ = asked_ = false;
  guests_.clear();
  ++guests_version_;
  bulletin_.reset();
  over_ = false;
  due_ = -1;
  mailbox_.errand_is_due = has_followers_ = has_guests_ = false;
}

void Session::rejoin() {
  const std::optional<int> slot =
      view_.members.empty() ? std::nullopt : std::optional(welcome_.slot);
  while (true) {
    // MPI has no way to take a process back.
    if (engine_name_ == "mpi") raise(*removal_);
    if (!outside_since_ && !(is_guest() && removal_->reason.ends_with(kNextRun)))
      log::warning("{}; connecting again", removal_->reason);
    const net::Duration outside = env_->now() - outside_since_.value_or(env_->now());
    outside_since_ = env_->now() - outside;
    if (outside >= options_.patience) {
      throw Timeout(log::printable(fmt::format("{}, and has not got back in for {:.0f} s",
                                               removal_->reason, net::seconds(outside))));
    }
    const net::Duration pause =
        std::min(outside / 2, net::from_seconds(std::max(welcome_.silence, 1.0)));
    for (const net::Duration end = env_->now() + pause; env_->now() < end;) {
      env_->bell().wait(env_->bell().count(), std::min(end - env_->now(), kInterruptPeriod));
      dispatcher_.check_interrupt();
      if (closing_) throw Error("the group is closed");
    }

    env_->stop();
    options_.invite = static_cast<Client&>(*line_).invite();
    if (is_guest()) options_.name = welcome_.name;
    forget_all();
    removal_->failure = Failure::error;  // It stands for good if the next line throws.
    connect(slot);
    try {
      return await_view();
    } catch (const Removed& error) {
      log::debug("{}", error.what());
    }
  }
}

void Session::await_links() {
  if (view_.epoch != 0 || engine_name_ != "stream") return;
  const auto linked = [this](const Member& one) {
    return one.id == welcome_.id || port(one.id) != nullptr;
  };
  drive(
      [&] {
        adopt_view();
        const bool done = view_.epoch != 0 || std::ranges::all_of(view_.members, linked);
        return done ? Progress::done : Progress::none;
      },
      [] { return "its links to the other peers"; });
}

}  // namespace libatoll
