#pragma once

#include <mpi.h>
#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "engines/engine.h"
#include "engines/mpi_job.h"

namespace libatoll::engines::mpi {

/// Throws an Error unless `code` is MPI_SUCCESS.
void check(int code, const char* doing);

/// Also true of a request that failed.
bool is_done(MPI_Request& request);

/// This process's part in the MPI job, from the first connect to MPI_Finalize.
///
/// MPI moves data only inside its own calls, and its blocking calls wait for ever for a process
/// that is frozen. So a thread calls it while the program computes, answers for this process when
/// others ask whether it is alive, and ends the job where a blocking call would never return.
class Job final : public MpiJob {
 public:
  using Clock = std::chrono::steady_clock;

  /// The tags on its communicator: for its own notes, for making communicators, and for pipes.
  static constexpr int kNoteTag = 0;
  static constexpr int kGroupTag = 1;
  static constexpr int kFirstFreeTag = 2;

  /// What a pipe has asked of MPI. The job holds it, since the program may finalize MPI under a
  /// pipe that another thread is using, and no request may be open then.
  struct Requests {
    std::shared_ptr<std::byte> memory;
    std::mutex mutex;  // Guards the rest, and is taken after the job's.
    std::deque<MPI_Request> sends;
    std::deque<MPI_Request> receives;
    std::atomic<bool> over = false;  // After this, the pipe may not call MPI.
  };

  static Job& join();

  int rank() const override { return rank_; }
  int size() const override { return static_cast<int>(ranks_.size()); }
  bool threaded() const override { return threaded_; }
  std::string broadcast(const std::string& text) override;

  /// The same in all processes of the job, and in no other.
  std::uint64_t id() const { return id_; }
  MPI_Comm communicator() const { return communicator_; }
  int largest_tag() const { return largest_tag_; }
  void set_silence(Clock::duration silence) { silence_ = silence; }
  /// Makes the thread help along what was just sent.
  void stir();
  /// Whether that rank reached its end so long ago that nothing it sent can still be on its way.
  bool is_gone(int rank) const;

  Requests& open(std::shared_ptr<std::byte> memory);
  /// Frees the memory once the requests that use it are complete, which they may never be.
  void close(Requests& requests);

  /// Runs `call`, which blocks in MPI, once all `ranks` have come to it. Until then it waits in
  /// `await`. If that throws when another rank has already begun, the call is run first. A rank
  /// that falls silent in it ends the job.
  void together(std::span<const int> ranks, const Engine::Await& await,
                const std::function<void()>& call);

 private:
  enum class Note : std::uint8_t { ping, pong, ready, cancel, cancelled, too_late, goodbye };
  struct Retired {
    std::vector<MPI_Request> requests;
    std::shared_ptr<void> memory;
  };
  struct Rank {
    std::optional<Clock::duration> unanswered;  // For how long a ping has been.
    Clock::time_point checked;
    bool ready = false;     // It waits for this process in together().
    int cancelling = 0;     // Cancels that it has yet to answer.
    bool too_late = false;  // It answered that it has begun the call.
    std::atomic<Clock::time_point> ended = Clock::time_point::max();

    bool has_ended() const { return ended.load() != Clock::time_point::max(); }
  };
  struct Blocked {
    std::span<const int> ranks;
    Clock::time_point since;
  };

  Job();
  void require_usable() const;
  void run_thread();
  bool try_to_block(std::span<const int> ranks);
  bool back_out(std::span<const int> ranks);
  void finish();
  void stop_other_threads();
  void await_goodbyes();
  void settle_requests();
  void guard_finalize() const;
  [[noreturn]] void abort(const std::string& reason) const;

  // These need the mutex.
  void tell(int rank, Note note);
  void listen();
  void retire(Requests& requests);
  void read_notes();
  bool is_silent(int rank, Clock::time_point now);
  void guard_blocked_call();
  void drop_unread();

  const pid_t process_;
  MPI_Comm communicator_ = MPI_COMM_NULL;
  int rank_ = 0;
  int largest_tag_ = 0;
  std::uint64_t id_ = 0;
  bool threaded_ = false;
  int exit_status_ = 0;
  std::atomic<bool> exiting_ = false;  // While Atoll's own call of MPI_Finalize lasts.
  std::atomic<bool> leaving_ = false;  // From the start of anyone's.
  std::atomic<bool> patient_ = false;  // While that waits for the others to call it too.
  std::atomic<int> callers_ = 0;       // In together().
  std::atomic<Clock::duration> silence_{std::chrono::seconds(10)};
  std::atomic<bool> stirred_ = false;
  std::atomic<bool> dozing_ = false;
  std::thread thread_;
  std::thread finalize_guard_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable wake_;
  bool finishing_ = false;
  std::vector<Rank> ranks_;
  Note incoming_{};
  MPI_Request listening_ = MPI_REQUEST_NULL;
  std::list<Requests> open_;
  std::list<Retired> retired_;
  std::optional<Blocked> blocked_;
  bool backing_out_ = false;
};

}  // namespace libatoll::engines::mpi
