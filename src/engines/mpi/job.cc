#include "engines/mpi/job.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <random>

#include "atoll/error.h"
#include "base/thread.h"

namespace libatoll::engines::mpi {
namespace {

using namespace std::chrono_literals;
using Clock = Job::Clock;

constexpr Clock::duration kJoiningTime = 10min;
// How long a process that failed lets the others notice and say so, before it ends them.
constexpr Clock::duration kTimeToFollow = 3s;
// MPICH's launcher drops the output that it has not read when the job ends.
constexpr Clock::duration kTimeToRelay = 300ms;
constexpr Clock::duration kTimeToAnswer = 2s;
constexpr Clock::duration kShortestTick = 1ms;
constexpr Clock::duration kBusyTick = 4ms;
constexpr Clock::duration kLongestTick = 100ms;
constexpr Clock::duration kQuietCall = 200ms;
// For the last barrier, for the callbacks of other libraries, and for MPI's own end.
constexpr int kSilencesToFinalize = 3;

// Naps grow with the wait, so that they add only a small share to it.
template <class Done>
bool poll_for(Clock::duration limit, Done done) {
  const auto start = Clock::now();
  while (!done()) {
    const auto waited = Clock::now() - start;
    if (waited > limit) return false;
    std::this_thread::sleep_for(std::min<Clock::duration>(waited / 16, 20ms));
  }
  return true;
}

bool is_finalized() {
  int finalized = 0;
  MPI_Finalized(&finalized);
  return finalized != 0;
}

void announce_end(const std::string& reason) {
  std::fflush(nullptr);
  std::fputs(fmt::format("atoll: {}, so the MPI job ends\n", reason).c_str(), stderr);
  std::this_thread::sleep_for(kTimeToRelay);
}

}  // namespace

void check(int code, const char* doing) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  throw Error(fmt::format("MPI failed in {}: {}", doing, text.data()));
}

bool is_done(MPI_Request& request) {
  int done = 0;
  return MPI_Test(&request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS || done != 0;
}

Job& Job::join() {
  if (is_finalized()) throw Error("the program has finalized MPI, which cannot be started again");
  static Job& job = *new Job;  // MPI calls back into it while the process exits.
  job.require_usable();
  return job;
}

Job::Job() : process_(::getpid()) {
  int started = 0;
  int level = 0;
  MPI_Initialized(&started);
  // The program may yet call MPI itself, beside Atoll's threads.
  check(started != 0 ? MPI_Query_thread(&level)
                     : MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level),
        "starting");

  // MPI cannot take back a collective, so one that does not finish ends the job.
  MPI_Request request = MPI_REQUEST_NULL;
  const auto complete = [&](int code) {
    check(code, "joining the job");
    if (!poll_for(kJoiningTime, [&] { return is_done(request); })) {
      abort("not every process of the MPI job has connected, after ten minutes");
    }
  };
  MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
  complete(MPI_Comm_idup(MPI_COMM_WORLD, &communicator_, &request));
  MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN);
  int size = 0;
  MPI_Comm_size(communicator_, &size);
  ranks_ = std::vector<Rank>(size);
  int* largest = nullptr;
  int known = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest), &known);
  largest_tag_ = *largest;

  std::random_device random;
  std::array<std::uint64_t, 2> sums{std::uint64_t{random()} << 32 | random(),
                                    level < MPI_THREAD_MULTIPLE ? 1U : 0U};
  complete(MPI_Iallreduce(MPI_IN_PLACE, sums.data(), sums.size(), MPI_UINT64_T, MPI_SUM,
                          communicator_, &request));
  id_ = sums[0];
  threaded_ = sums[1] == 0;
  listen();

  // MPI_Finalize deletes these attributes before anything else, whoever calls it.
  int key = 0;
  const auto on_finalize = [](MPI_Comm, int, void* job, void*) {
    static_cast<Job*>(job)->finish();
    return MPI_SUCCESS;
  };
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_finalize, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, this);
  MPI_Comm_free_keyval(&key);

  // MPICH stops locking before that callback, and later fails on the lock of any thread that was in
  // a call. So Atoll finishes first where it can. Such a failure exits from inside MPI_Finalize,
  // which would deadlock if it were called again here.
  const auto at_exit = [](int status, void* self) {
    Job& job = *static_cast<Job*>(self);
    if (::getpid() != job.process_ || job.leaving_) return;
    job.exit_status_ = status;
    job.exiting_ = true;
    job.finish();
    MPI_Finalize();
    job.exiting_ = false;
  };
  if (started == 0) ::on_exit(at_exit, this);
  if (threaded_) thread_ = start_thread("atoll-mpi", [this] { run_thread(); });
}

void Job::require_usable() const {
  if (::getpid() != process_) throw Error("a forked child cannot use its parent's MPI job");
}

std::string Job::broadcast(const std::string& text) {
  const auto share = [this](void* data, std::size_t bytes) {
    MPI_Request request = MPI_REQUEST_NULL;
    check(MPI_Ibcast(data, static_cast<int>(bytes), MPI_BYTE, 0, communicator_, &request),
          "a broadcast");
    if (!poll_for(kJoiningTime, [&] { return is_done(request); })) {
      abort("rank 0 of the MPI job has not connected, after ten minutes");
    }
  };
  std::string shared = text;
  std::uint64_t bytes = text.size();
  share(&bytes, sizeof(bytes));
  shared.resize(bytes);
  share(shared.data(), bytes);
  stir();
  return shared;
}

void Job::stir() {
  if (stirred_.load(std::memory_order_relaxed)) return;
  stirred_ = true;
  if (!dozing_.exchange(false)) return;
  const std::lock_guard lock(mutex_);
  wake_.notify_one();
}

bool Job::is_gone(int rank) const {
  return ranks_[rank].has_ended() && Clock::now() - ranks_[rank].ended.load() > silence_.load();
}

// Ticks are rare while the program keeps sending, since it then calls MPI itself. They are frequent
// just after its last send, and thin out from there.
void Job::run_thread() {
  std::unique_lock lock(mutex_);
  Clock::time_point stirred = Clock::now();
  while (!finishing_) {
    read_notes();
    guard_blocked_call();
    Clock::duration tick = kBusyTick;
    if (stirred_.exchange(false)) {
      stirred = Clock::now();
    } else {
      tick = std::clamp((Clock::now() - stirred) / 8, kShortestTick, kLongestTick);
    }
    dozing_ = tick > kBusyTick;
    if (!dozing_ || !stirred_) wake_.wait_for(lock, tick);
  }
}

void Job::tell(int rank, Note note) {
  Retired& sent = retired_.emplace_back(Retired{{MPI_REQUEST_NULL}, std::make_shared<Note>(note)});
  MPI_Isend(sent.memory.get(), sizeof(Note), MPI_BYTE, rank, kNoteTag, communicator_,
            sent.requests.data());
}

Job::Requests& Job::open(std::shared_ptr<std::byte> memory) {
  const std::lock_guard lock(mutex_);
  Requests& requests = open_.emplace_back();
  requests.memory = std::move(memory);
  requests.over = leaving_.load();
  return requests;
}

void Job::close(Requests& requests) {
  const std::lock_guard lock(mutex_);
  retire(requests);
  open_.remove_if([&](const Requests& one) { return &one == &requests; });
}

void Job::retire(Requests& requests) {
  const std::lock_guard lock(requests.mutex);
  requests.over = true;
  std::vector<MPI_Request> open(requests.sends.begin(), requests.sends.end());
  for (MPI_Request& request : requests.receives) {
    if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    open.push_back(request);
  }
  requests.sends.clear();
  requests.receives.clear();
  if (!open.empty()) retired_.push_back({std::move(open), requests.memory});
}

void Job::listen() {
  MPI_Irecv(&incoming_, sizeof(Note), MPI_BYTE, MPI_ANY_SOURCE, kNoteTag, communicator_,
            &listening_);
}

void Job::read_notes() {
  retired_.remove_if([](Retired& one) { return std::ranges::all_of(one.requests, is_done); });
  while (listening_ != MPI_REQUEST_NULL) {
    int arrived = 0;
    MPI_Status status;
    if (MPI_Test(&listening_, &arrived, &status) != MPI_SUCCESS || arrived == 0) return;
    const Note note = incoming_;
    const int from = status.MPI_SOURCE;
    listen();
    ranks_[from].unanswered.reset();
    if (note == Note::ping && !finishing_) tell(from, Note::pong);
    if (note == Note::ready) ranks_[from].ready = true;
    if (note == Note::cancel) {
      tell(from, std::exchange(ranks_[from].ready, false) ? Note::cancelled : Note::too_late);
    }
    if (note == Note::cancelled || note == Note::too_late) --ranks_[from].cancelling;
    if (note == Note::too_late) {
      if (!backing_out_)
        abort(fmt::format("MPI rank {} is in a collective that was given up", from));
      ranks_[from].too_late = true;
    }
    if (note == Note::goodbye) ranks_[from].ended = Clock::now();
  }
}

bool Job::is_silent(int rank, Clock::time_point now) {
  Rank& other = ranks_[rank];
  if (rank == rank_ || other.has_ended() || !threaded_) return false;
  // A long gap means that this process was suspended, perhaps with the whole job.
  const Clock::duration passed = std::min(now - std::exchange(other.checked, now), 2 * kQuietCall);
  if (!other.unanswered) tell(rank, Note::ping);
  other.unanswered = other.unanswered ? *other.unanswered + passed : 0s;
  return *other.unanswered > silence_.load();
}

void Job::guard_blocked_call() {
  if (!blocked_) return;
  const auto now = Clock::now();
  if (now - blocked_->since < kQuietCall) return;
  for (const int rank : blocked_->ranks) {
    if (is_silent(rank, now)) abort(fmt::format("MPI rank {} fell silent in a collective", rank));
  }
}

// A peer can send its opening and then give up, so that is not enough to go by. No rank is more
// than one call ahead of another that it shares the call with, so a flag for each will do.
void Job::together(std::span<const int> ranks, const Engine::Await& await,
                   const std::function<void()>& call) {
  ++callers_;
  const std::unique_ptr<Job, void (*)(Job*)> done(this, [](Job* self) { --self->callers_; });
  const auto require_mpi = [this] {
    if (leaving_) throw Error("the program has finalized MPI before this call was done");
  };
  require_mpi();
  std::unique_lock lock(mutex_);
  for (const int rank : ranks) {
    if (rank != rank_) tell(rank, Note::ready);
  }
  lock.unlock();
  stir();
  std::exception_ptr interruption;
  try {
    await([&] {
      require_mpi();
      return try_to_block(ranks);
    });
  } catch (...) {
    if (back_out(ranks)) throw;
    interruption = std::current_exception();
    if (!poll_for(silence_, [&] { return try_to_block(ranks); })) {
      abort("an MPI rank fell silent as a collective began");
    }
  }
  try {
    call();
  } catch (const Error& error) {
    abort(error.what());
  }
  lock.lock();
  blocked_.reset();
  if (interruption) std::rethrow_exception(interruption);
}

bool Job::try_to_block(std::span<const int> ranks) {
  const std::lock_guard lock(mutex_);
  read_notes();
  const auto is_ready = [this](int rank) { return rank == rank_ || ranks_[rank].ready; };
  if (!std::ranges::all_of(ranks, is_ready)) return false;
  for (const int rank : ranks) ranks_[rank].ready = false;
  blocked_ = {ranks, Clock::now()};
  return true;
}

// Takes this rank's word back from all the others, so that none can begin. If one already has, it
// gives its word again, and so does every other that tries the same.
bool Job::back_out(std::span<const int> ranks) {
  std::unique_lock lock(mutex_);
  backing_out_ = true;
  for (const int rank : ranks) {
    if (rank == rank_) continue;
    ++ranks_[rank].cancelling;
    tell(rank, Note::cancel);
  }
  lock.unlock();
  const auto answered = [this](int rank) { return ranks_[rank].cancelling == 0; };
  poll_for(kTimeToAnswer, [&] {
    const std::lock_guard reading(mutex_);
    read_notes();
    return std::ranges::all_of(ranks, answered);
  });

  lock.lock();
  backing_out_ = false;
  if (std::ranges::none_of(ranks, [this](int rank) { return ranks_[rank].too_late; })) return true;
  for (const int rank : ranks) {
    if (rank != rank_ && !std::exchange(ranks_[rank].too_late, false)) tell(rank, Note::ready);
  }
  return false;
}

void Job::finish() {
  if (::getpid() != process_ || leaving_.exchange(true)) return;
  finalize_guard_ = start_thread("atoll-mpi-end", [this] { guard_finalize(); });
  stop_other_threads();
  patient_ = true;
  await_goodbyes();
  patient_ = false;
  settle_requests();
  // MPICH over UCX's TCP flushes each link in MPI_Finalize, and then answers no more. A rank that
  // still polled here would let another finish its flush before it had begun its own, and hang.
  std::this_thread::sleep_for(50ms);
}

// The program's groups may still be open, with calls in flight. MPICH has stopped locking by now,
// so this thread makes no call of MPI's until no other can.
void Job::stop_other_threads() {
  std::unique_lock lock(mutex_);
  for (Requests& requests : open_) {
    const std::lock_guard in_no_call(requests.mutex);
    requests.over = true;
  }
  finishing_ = true;
  wake_.notify_one();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
  poll_for(Clock::duration::max(), [this] { return callers_ == 0; });  // The guard bounds it.
}

// MPI_Finalize waits for all processes. This waits first, in a way that can give up: for a process
// that is frozen, once all the others have done their work, and for any if this one has failed.
void Job::await_goodbyes() {
  {
    const std::lock_guard lock(mutex_);
    for (int rank = 0; rank < size(); ++rank) {
      if (rank != rank_) tell(rank, Note::goodbye);
    }
  }
  ranks_[rank_].ended = Clock::now();
  int silent = -1;
  Clock::time_point checked = Clock::now();
  const auto all_ended_or_silent = [&] {
    const std::lock_guard lock(mutex_);
    read_notes();
    if (std::ranges::all_of(ranks_, &Rank::has_ended)) return silent = -1, true;
    const auto now = Clock::now();
    if (now - checked < kQuietCall) return false;
    checked = now;
    bool all = true;
    for (int rank = 0; rank < size(); ++rank) {
      if (is_silent(rank, now)) {
        silent = rank;
      } else {
        all &= ranks_[rank].has_ended();
      }
    }
    return all;
  };
  if (!poll_for(exit_status_ != 0 ? kTimeToFollow : Clock::duration::max(), all_ended_or_silent)) {
    abort(fmt::format("MPI rank {} has failed", rank_));
  }
  if (silent >= 0) abort(fmt::format("MPI rank {} is silent", silent));
}

// MPI_Finalize may do anything with a request that is still open. A rank enters the barrier once it
// has none, and until the end of that takes in what the others have sent.
void Job::settle_requests() {
  const std::lock_guard lock(mutex_);
  for (Requests& requests : open_) retire(requests);
  MPI_Cancel(&listening_);
  retired_.push_back({{std::exchange(listening_, MPI_REQUEST_NULL)}, nullptr});
  std::optional<MPI_Request> barrier;
  const auto all_settled = [&] {
    drop_unread();
    read_notes();
    if (!barrier && retired_.empty()) MPI_Ibarrier(communicator_, &barrier.emplace());
    return barrier && is_done(*barrier);
  };
  if (!poll_for(silence_, all_settled)) abort("an MPI rank is silent");
  drop_unread();
}

// MPI's own end waits for ever for a rank that freezes in it, and MPICH's can deadlock. Open MPI
// says too early that it has finalized, so there only a call of Atoll's is watched to its end.
void Job::guard_finalize() const {
  constexpr Clock::duration kTick = 20ms;
  // Ticks are counted, since the whole job may be suspended.
  for (int ticks = 0; ticks * kTick < kSilencesToFinalize * silence_.load(); ++ticks) {
    std::this_thread::sleep_for(kTick);
    if (patient_) ticks = 0;
    if (!exiting_ && is_finalized()) return;
  }
  announce_end(fmt::format("MPI_Finalize is stuck on MPI rank {}", rank_));
  std::_Exit(exit_status_ != 0 ? exit_status_ : 1);  // It is too late for MPI_Abort.
}

// What was sent to a group that had closed. MPI wants every message received before it ends.
void Job::drop_unread() {
  while (true) {
    int found = 0;
    int bytes = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Status status;
    MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &found, &message, &status);
    if (found == 0) return;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    std::vector<std::byte> unread(bytes);
    MPI_Mrecv(unread.data(), bytes, MPI_BYTE, &message, MPI_STATUS_IGNORE);
  }
}

void Job::abort(const std::string& reason) const {
  announce_end(reason);
  MPI_Abort(MPI_COMM_WORLD, exit_status_ != 0 ? exit_status_ : 1);
  std::_Exit(1);
}

}  // namespace libatoll::engines::mpi
