#include "atoll/group.h"

#include <algorithm>

#include "group/collectives.h"
#include "group/device_collectives.h"
#include "group/session.h"

namespace libatoll {
namespace {

using coordinator::Outcome;
using coordinator::Purpose;

// Tries `on_device(out)`, and else runs `collective(in, out, pace)` on host memory. Either gets
// arrays that are the same or apart.
template <class OnDevice, class Collective>
void write_result(Group& group, const TensorView& in, void* out, OnDevice on_device,
                  Collective collective) {
  Staging& staging = group.session().staging();
  const Session::Turn turn(group.session());
  auto* to = static_cast<std::byte*>(out);
  const auto* from = static_cast<const std::byte*>(in.data);
  const std::size_t bytes = in.bytes();
  const bool overlaps = std::less<>{}(from, to + bytes) && std::less<>{}(to, from + bytes);

  // Inside an atomic block, a result that would overwrite its input waits for the commit.
  if (overlaps && (to != from || group.in_atomic())) {
    std::vector<std::byte> result(bytes);
    if (in.place.on_host()) {
      collective(in, result.data(), Pace::none());
    } else {
      collective(staging.input(in), result.data(), staging);
    }
    auto write = [result = std::move(result), to, place = in.place] {
      kernels::copy(place, to, result.data(), result.size());
    };
    group.on_commit(std::move(write));
  } else if (in.place.on_host()) {
    collective(in, to, Pace::none());
  } else if (!on_device(to)) {
    const TensorView host = staging.input(in);
    collective(host, staging.output_in_place(to), staging);
  }
}

// Runs the block once, and gives what it threw.
std::exception_ptr attempt(Session& session, coordinator::Epoch epoch,
                           const std::function<void()>& block) {
  session.deferred.emplace();
  try {
    block();
  } catch (const PeerLost&) {
    session.vote(epoch, Outcome::retry);
    return std::current_exception();
  } catch (...) {
    session.vote(epoch, Outcome::failed);
    return std::current_exception();
  }
  session.vote(epoch, Outcome::ok);
  return nullptr;
}

}  // namespace

int Group::rank() const { return session_->standing().rank; }
int Group::size() const { return session_->standing().size; }
int Group::local_rank() const { return session_->standing().local_rank; }
int Group::local_size() const { return session_->standing().local_size; }
const std::string& Group::name() const { return session_->self().name; }
int Group::slot() const { return session_->self().slot; }
std::string_view Group::engine() const { return session_->engine_name(); }

void Group::allreduce(const TensorView& in, void* out, Op op) {
  write_result(
      *this, in, out,
      [&](std::byte* to) { return collectives::on_device::allreduce(*session_, in, to, op); },
      [&](const TensorView& from, std::byte* to, Pace& pace) {
        collectives::allreduce(*session_, from, to, op, pace);
      });
}

void Group::broadcast(const TensorView& in, void* out, int root) {
  write_result(
      *this, in, out,
      [&](std::byte* to) { return collectives::on_device::broadcast(*session_, in, to, root); },
      [&](const TensorView& from, std::byte* to, Pace& pace) {
        collectives::broadcast(*session_, from, to, root, pace);
      });
}

void Group::allgather(const TensorView& in, const std::function<void*(const Shape&)>& allocate) {
  const Session::Turn turn(*session_);
  if (in.place.on_host()) return collectives::allgather(*session_, in, allocate, Pace::none());
  if (collectives::on_device::allgather(*session_, in, allocate)) return;

  Staging& staging = session_->staging();
  const auto allocate_both = [&](const Shape& shape) {
    return staging.output(allocate(shape), TensorView(nullptr, in.dtype, shape).bytes());
  };
  collectives::allgather(*session_, staging.input(in), allocate_both, staging);
}

void Group::barrier() {
  const Session::Turn turn(*session_);
  collectives::barrier(*session_);
}

bool Group::in_atomic() const { return session_->deferred.has_value(); }

void Group::on_commit(std::function<void()> action) {
  const Session::Turn turn(*session_);
  if (!in_atomic()) return action();
  session_->deferred->push_back(std::move(action));
}

void Group::run_atomic(const std::function<void()>& block) {
  Session& session = *session_;
  const Session::Turn turn(session);
  if (in_atomic()) return block();

  session.require_view();
  session.enter(Purpose::atomic);
  try {
    std::exception_ptr thrown;
    while (true) {
      const Session::Decision decision = session.await_decision();
      if (std::holds_alternative<coordinator::Commit>(decision)) break;
      if (const auto* dismissal = std::get_if<coordinator::Dismissal>(&decision)) {
        if (thrown) std::rethrow_exception(thrown);
        Session::raise(*dismissal);
      }
      thrown = attempt(session, std::get<coordinator::Begin>(decision).epoch, block);
    }
  } catch (...) {
    session.deferred.reset();
    session.withdraw();
    throw;
  }
  const auto actions = *std::exchange(session.deferred, std::nullopt);
  for (const auto& action : actions) action();
}

void Group::heal() {
  const Session::Turn turn(*session_);
  if (in_atomic())
    throw Error("heal() cannot be called inside an atomic block, which heals by itself");
  session_->poll();
  if (session_->adopt_view() && session_->view().epoch != 0) return;
  session_->enter(Purpose::heal);
  try {
    session_->await_view();
  } catch (...) {
    session_->withdraw();
    throw;
  }
}

void Group::close() { session_->close(); }
bool Group::closed() const { return session_->closed(); }

}  // namespace libatoll
