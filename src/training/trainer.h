#pragma once

#include <atomic>
#include <mutex>

#include "atoll/diloco.h"
#include "group/session.h"
#include "training/shared_model.h"

namespace libatoll {

/// Counts a peer's steps, and takes it through each round: enter, attempt, vote, apply.
class DiLoCo::Trainer {
 public:
  Trainer(DiLoCo& run, Group group, Model model, DiLoCoOptions options);

  void join();
  void step();
  void finish();
  void abandon();
  std::optional<std::int64_t> next_step(std::int64_t total);
  void log(const std::string& key, double value);
  void swap_shared(bool in);

 private:
  friend class DiLoCo;

  struct Mean {
    double value = 0;
    std::int64_t count = 0;
  };
  struct Result {
    coordinator::Commit commit;
    std::uint64_t bytes_sent = 0;
    bool own_update_bad = false;
  };

  coordinator::Spec spec() const;
  coordinator::Report report(bool leaving);
  void round(bool leaving);
  Result agree(coordinator::Report report);
  void conclude(const Result& result, double seconds);
  void require_own_turn(std::string_view what) const;

  DiLoCo& run_;
  Group group_;
  Session& session_;
  DiLoCoOptions options_;
  std::int64_t warmup_;
  std::optional<training::SharedModel> model_;  // Freed on leaving.

  coordinator::Record record_;
  int empty_rounds_ = 0;
  std::int64_t steps_ = 0;  // Since the last commit.
  std::int64_t cursor_ = 0;
  std::int64_t idle_passes_ = 0;  // Of the loop, since the last step.
  bool stepped_ = false;
  bool has_loop_ = false;
  bool looping_ = false;
  bool left_once_ = false;

  // Other threads may watch the run, and log to it.
  std::atomic<int> index_ = -1;  // Of the run, among the coordinator's.
  std::atomic<bool> leader_ = false;
  std::atomic<std::uint64_t> fingerprint_ = 0;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> finished_ = false;
  std::mutex mutex_;  // Guards the next two.
  std::optional<Round> last_round_;
  std::map<std::string, Mean> metrics_;

  enum class State { joining, member, too_late, left } state_ = State::joining;
  bool swapped_ = false;
  bool in_callback_ = false;
};

}  // namespace libatoll
