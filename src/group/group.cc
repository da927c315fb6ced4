// Who is in a group, and how that changes.

#include "atoll/group.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "base/hash.h"
#include "group/session.h"

namespace libatoll {
namespace {

using coordinator::Outcome;
using coordinator::Purpose;

// Runs the block once, and gives what it threw. Its calls are done before it votes.
std::exception_ptr attempt(Session& session, coordinator::Epoch epoch,
                           const std::function<void()>& block) {
  session.block.thread = std::this_thread::get_id();
  session.block.on_commit.clear();
  session.block.started.clear();
  std::exception_ptr thrown;
  Outcome outcome = Outcome::ok;
  try {
    block();
    for (const auto& job : session.block.started) {
      session.dispatcher().wait(*job, true);
      if (job->error && !job->heeded) std::rethrow_exception(job->error);
    }
  } catch (const PeerLost&) {
    thrown = std::current_exception();
    outcome = Outcome::retry;
  } catch (...) {
    thrown = std::current_exception();
    outcome = Outcome::failed;
  }
  const Session::Turn turn(session, !thrown);
  session.vote(epoch, outcome);
  return thrown;
}

std::vector<std::function<void()>> leave_block(Session& session) {
  session.block.thread = std::thread::id();
  session.block.started.clear();
  return std::exchange(session.block.on_commit, {});
}

// Messages of a failed attempt must not pass for those of the next.
Session::Decision await_decision(Session& session, bool first) {
  const Session::Turn turn(session);
  Session::Decision decision = session.await_decision();
  if (!first && !std::holds_alternative<coordinator::Commit>(decision)) session.mailbox().restart();
  return decision;
}

void await_healing(Session& session) {
  session.enter(Purpose::heal);
  try {
    do {
      session.await_view();
    } while (session.view().epoch == 0);
  } catch (...) {
    session.withdraw();
    throw;
  }
}

}  // namespace

Group::Group(std::shared_ptr<Session> session, std::shared_ptr<Team> team)
    : session_(std::move(session)), team_(std::move(team)) {
  if (!team_) team_ = session_->everyone();
}

int Group::rank() const { return is_guest() ? -1 : team_->rank.load(); }
int Group::size() const { return is_guest() ? 0 : team_->size.load(); }
bool Group::is_guest() const { return session_->is_guest(); }
int Group::local_rank() const { return team_->local_rank; }
int Group::local_size() const { return team_->local_size; }
const std::string& Group::name() const { return session_->self().name; }
int Group::slot() const { return session_->self().slot; }
std::string_view Group::engine() const { return session_->engine_name(); }

void Group::require_open() const {
  if (team_->closed) throw Error("the subgroup is closed");
}

void Group::require_whole(std::string_view what) const {
  if (!team_->whole()) {
    throw Error(fmt::format("a subgroup cannot {}; use the group that connect() gave", what));
  }
}

std::optional<Group> Group::split(std::optional<std::int64_t> color, std::int64_t key,
                                  const CallOptions& options) {
  struct Wish {
    std::int64_t joins;
    std::int64_t color;
    std::int64_t key;
    std::int64_t rank;
    std::uint64_t peer;
    std::uint64_t number;  // Makes the subgroup's id a new one.
  };
  const Session::Turn turn(*session_);
  Wish own{color ? 1 : 0, color.value_or(0),   key,
           rank(),        session_->self().id, session_->next_number()};
  std::vector<Wish> wishes;
  call({.kind = Call::Kind::allgather,
        .in = {{&own, DType::uint8, {1, sizeof(Wish)}}},
        .allocate =
            [&](const Arrival& arrival) {
              wishes.resize(arrival.arrays[0].shape[0]);
              arrival.arrays[0].data = wishes.data();
            },
        .form = "split()",
        .options = options});
  if (!color) return std::nullopt;

  std::erase_if(wishes, [&](const Wish& wish) { return wish.joins == 0 || wish.color != color; });
  std::ranges::sort(wishes, {}, [](const Wish& wish) { return std::pair{wish.key, wish.rank}; });
  std::vector<coordinator::PeerId> members(wishes.size());
  std::ranges::transform(wishes, members.begin(), &Wish::peer);
  const std::uint64_t id = hash(std::as_bytes(std::span{wishes})) | 1;
  return Group(session_, session_->make_team(id, std::move(members)));
}

Group Group::subgroup(std::span<const int> ranks, std::string_view label) {
  require_open();
  session_->require_owner();
  const Session::Turn turn(*session_);
  const std::vector<coordinator::PeerId>& all = team_->members();
  std::vector<coordinator::PeerId> members;
  for (const int chosen : ranks) {
    if (chosen < 0 || chosen >= std::ssize(all) || std::ranges::count(ranks, chosen) > 1) {
      throw std::invalid_argument(fmt::format(
          "a subgroup takes ranks from 0 to {}, each once, and got {}", all.size() - 1, chosen));
    }
    members.push_back(all[chosen]);
  }
  if (std::ranges::count(ranks, rank()) == 0)
    throw std::invalid_argument(fmt::format("rank {} is not among the subgroup's ranks", rank()));
  const std::uint64_t seed = hash(std::as_bytes(std::span{label}));
  const std::uint64_t id = hash(std::as_bytes(std::span{members}), seed) | 1;
  return Group(session_, session_->make_team(id, std::move(members)));
}

bool Group::in_atomic() const { return session_->block.thread == std::this_thread::get_id(); }

void Group::on_commit(std::function<void()> action) {
  session_->check_process();
  if (!in_atomic()) return action();
  session_->block.on_commit.push_back(std::move(action));
}

// Between its steps this thread does not drive, so that the block's async calls can run.
void Group::run_atomic(const std::function<void()>& block) {
  require_whole("run an atomic block");
  Session& session = *session_;
  const Session::Floor floor(session);
  if (in_atomic()) return block();
  {
    const Session::Turn turn(session);
    session.require_view();
    session.enter(Purpose::atomic);
  }
  try {
    std::exception_ptr thrown;
    for (bool first = true;; first = false) {
      const Session::Decision decision = await_decision(session, first);
      if (std::holds_alternative<coordinator::Commit>(decision)) break;
      if (const auto* dismissal = std::get_if<coordinator::Dismissal>(&decision)) {
        if (thrown) std::rethrow_exception(thrown);
        Session::raise(*dismissal);
      }
      thrown = attempt(session, std::get<coordinator::Begin>(decision).epoch, block);
    }
  } catch (...) {
    session.withdraw();
    leave_block(session);
    throw;
  }
  for (const auto& action : leave_block(session)) action();
}

void Group::heal() {
  require_whole("heal");
  session_->require_owner();
  const Session::Turn turn(*session_);
  if (in_atomic())
    throw Error("heal() cannot be called inside an atomic block, which heals by itself");
  for (bool healed = false; !healed;) {
    try {
      session_->poll();
      if (!session_->adopt_view() || session_->view().epoch == 0) await_healing(*session_);
      healed = true;
    } catch (const Removed&) {
      session_->rejoin();
      healed = session_->view().epoch != 0;
    }
  }
  session_->mailbox().restart();
}

void Group::close() {
  if (team_->whole()) return session_->close();
  team_->closed = true;
  session_->env().bell().ring();
}

bool Group::closed() const { return session_->closed() || team_->closed; }

}  // namespace libatoll
