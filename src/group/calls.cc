// How a group's calls are checked, and get to the collectives or the mailbox.

#include <fmt/core.h>

#include <algorithm>

#include "atoll/group.h"
#include "base/scope.h"
#include "group/arrays.h"
#include "group/collectives.h"
#include "kernels/sparse.h"

namespace libatoll {
namespace {

using Kind = Call::Kind;

bool is_message(Kind kind) { return kind == Kind::send || kind == Kind::recv; }
bool is_elementwise(Kind kind) {
  return kind == Kind::allreduce || kind == Kind::reduce || kind == Kind::broadcast ||
         kind == Kind::neighbor_allreduce;
}

void require(bool valid, const char* rule) {
  if (!valid) throw std::invalid_argument(rule);
}

// What can be told without the other peers.
void check(const Call& call) {
  const Place place = place_of(call.in);
  for (const TensorView& array : call.in) {
    require(array.place.on_host() || array.place.gpu == place.gpu,
            "the arrays of one call may be on the host and on one GPU, not on several");
    require(std::ranges::all_of(array.shape, [](std::int64_t length) { return length >= 0; }),
            "a shape has a negative length");
  }
  const bool has_data = call.kind != Kind::barrier && call.kind != Kind::recv;
  require(has_data || call.in.empty(), "barrier and recv take no input");
  require(has_data || call.options.compression == Compression::none,
          "barrier and recv take no compression");
  kernels::refuse_topk(call.options.compression);
  require(call.out.empty() || is_elementwise(call.kind) || call.kind == Kind::recv,
          "out is only for allreduce, neighbor_allreduce, reduce, broadcast and recv");
  const auto alike = [](const TensorView& a, const TensorView& b) {
    return a.dtype == b.dtype && a.shape == b.shape && a.place.gpu == b.place.gpu;
  };
  require(
      call.out.empty() || call.kind == Kind::recv || std::ranges::equal(call.in, call.out, alike),
      "out must have the input's shape, dtype and device");
  require(call.allocate || !call.out.empty() || call.in.empty() || call.kind == Kind::send,
          "the call needs out or an allocator");
}

std::optional<net::Duration> deadline_of(const Call& call, const Session& session) {
  if (!call.options.timeout) return std::nullopt;
  const auto timeout = *call.options.timeout;
  require(timeout.count() >= 0, "timeout must be at least 0 seconds");
  if (timeout > std::chrono::years(100)) return std::nullopt;
  return session.env().now() + net::from_seconds(timeout.count());
}

// Whether writing the result as it comes could change an input that is still needed. Inside an
// atomic block, all are needed until the commit.
bool would_clobber(const Call& call, bool in_atomic) {
  if (call.out.empty() || !is_elementwise(call.kind)) return false;
  struct Range {
    std::uintptr_t start;
    std::uintptr_t end;
    bool written;
  };
  const auto range_of = [](const TensorView& array, bool written) {
    const auto start = reinterpret_cast<std::uintptr_t>(array.data);
    return Range{start, start + array.bytes(), written};
  };
  if (call.in.size() == 1 && call.in[0].data == call.out[0].data) return in_atomic;

  std::vector<Range> ranges;
  for (std::size_t i = 0; i < call.in.size(); ++i) {
    if (call.in[i].count() == 0) continue;
    ranges.push_back(range_of(call.out[i], true));
    if (in_atomic || call.in[i].data != call.out[i].data)
      ranges.push_back(range_of(call.in[i], false));
  }
  std::ranges::sort(ranges, {}, &Range::start);
  std::uintptr_t any_end = 0;
  std::uintptr_t written_end = 0;
  for (const Range& range : ranges) {
    if (range.start < (range.written ? any_end : written_end)) return true;
    any_end = std::max(any_end, range.end);
    if (range.written) written_end = std::max(written_end, range.end);
  }
  return false;
}

// A result that waits in host memory before it goes to the call's `out`.
class Detour {
 public:
  explicit Detour(Call call) : call_(std::move(call)), out_(call_.out), copies_(out_.size()) {
    for (std::size_t i = 0; i < out_.size(); ++i) {
      copies_[i] = std::make_unique_for_overwrite<std::byte[]>(out_[i].bytes());
      call_.out[i].data = copies_[i].get();
      call_.out[i].place = {};
    }
  }

  void run(Session& session, Team& team) {
    collectives::run(session, team,
                     [this](Wire& wire) { return collectives::perform(wire, call_); });
    has_result_ = call_.kind != Kind::reduce || team.rank == call_.peer;
  }
  void write() const {
    for (std::size_t i = 0; has_result_ && i < out_.size(); ++i) {
      kernels::copy(out_[i].place, static_cast<std::byte*>(out_[i].data), copies_[i].get(),
                    out_[i].bytes());
    }
  }

 private:
  Call call_;
  std::vector<TensorView> out_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;
  bool has_result_ = false;
};

void run(Session& session, Team& team, const Call& call) {
  collectives::run(session, team, [&](Wire& wire) { return collectives::perform(wire, call); });
}

// The work of a call that would clobber its input.
std::function<void()> by_detour(Group& group, Team& team, const Call& call) {
  const auto detour = std::make_shared<Detour>(call);
  const bool deferred = group.in_atomic();
  if (deferred) group.on_commit([detour] { detour->write(); });
  return [detour, deferred, &session = group.session(), &team] {
    detour->run(session, team);
    if (!deferred) detour->write();
  };
}

Call in_place(Kind kind, const TensorView& values, Op op, int peer, const CallOptions& options) {
  return {
      .kind = kind, .in = {values}, .out = {values}, .op = op, .peer = peer, .options = options};
}

Call mixing(const TensorView& values, const Neighbors& neighbors, const CallOptions& options) {
  Call call = in_place(Kind::neighbor_allreduce, values, Op::sum, 0, options);
  call.neighbors = neighbors;
  return call;
}

Call sending(const TensorView& values, int to, std::int64_t tag, const CallOptions& options) {
  return {.kind = Kind::send, .in = {values}, .peer = to, .tag = tag, .options = options};
}

}  // namespace

void Group::call(const Call& call) {
  // Only a queued call can time out behind another.
  if (is_message(call.kind) || (call.options.timeout && session_->dispatcher().busy())) {
    return submit(call, true).wait();
  }
  require_open();
  check(call);
  const std::optional<net::Duration> deadline = deadline_of(call, *session_);
  const Session::Turn turn(*session_);
  const ScopedValue bounds(session_->bounds, {deadline});
  would_clobber(call, in_atomic()) ? by_detour(*this, *team_, call)()
                                   : run(*session_, *team_, call);
}

Handle Group::start(Call call) { return submit(std::move(call), false); }

Handle Group::submit(Call call, bool will_wait) {
  require_open();
  session_->check_process();
  Dispatcher::refuse_in_handler();
  check(call);
  const auto job = std::make_shared<Job>();
  job->deadline = deadline_of(call, *session_);
  job->team = team_;
  job->call = std::move(call);
  if (!is_message(job->call.kind)) {
    auto detour =
        would_clobber(job->call, in_atomic()) ? by_detour(*this, *team_, job->call) : nullptr;
    job->work = [&session = *session_, &job = *job, detour = std::move(detour)] {
      until_complete(place_of(job.call.in),
                     [&] { detour ? detour() : run(session, *job.team, job.call); });
    };
    if (in_atomic()) session_->block.started.push_back(job);
  }
  session_->dispatcher().submit(job, will_wait);
  return {session_, job};
}

void Group::allreduce(const TensorView& values, Op op, const CallOptions& options) {
  call(in_place(Kind::allreduce, values, op, 0, options));
}
void Group::reduce(const TensorView& values, int root, Op op, const CallOptions& options) {
  call(in_place(Kind::reduce, values, op, root, options));
}
void Group::broadcast(const TensorView& values, int root, const CallOptions& options) {
  call(in_place(Kind::broadcast, values, Op::sum, root, options));
}
void Group::barrier(const CallOptions& options) { call({.options = options}); }
void Group::send(const TensorView& values, int to, std::int64_t tag, const CallOptions& options) {
  call(sending(values, to, tag, options));
}

Handle Group::allreduce_async(const TensorView& values, Op op, const CallOptions& options) {
  return start(in_place(Kind::allreduce, values, op, 0, options));
}
Handle Group::reduce_async(const TensorView& values, int root, Op op, const CallOptions& options) {
  return start(in_place(Kind::reduce, values, op, root, options));
}
Handle Group::broadcast_async(const TensorView& values, int root, const CallOptions& options) {
  return start(in_place(Kind::broadcast, values, Op::sum, root, options));
}
Handle Group::barrier_async(const CallOptions& options) { return start({.options = options}); }
Handle Group::send_async(const TensorView& values, int to, std::int64_t tag,
                         const CallOptions& options) {
  return start(sending(values, to, tag, options));
}

void Group::neighbor_allreduce(const TensorView& values, const Neighbors& neighbors,
                               const CallOptions& options) {
  call(mixing(values, neighbors, options));
}
Handle Group::neighbor_allreduce_async(const TensorView& values, const Neighbors& neighbors,
                                       const CallOptions& options) {
  return start(mixing(values, neighbors, options));
}
Call Group::gathering(const TensorView& values, const Neighbors& neighbors,
                      const CallOptions& options) {
  return {
      .kind = Kind::neighbor_allgather, .in = {values}, .neighbors = neighbors, .options = options};
}

}  // namespace libatoll
