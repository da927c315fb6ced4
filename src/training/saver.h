#pragma once

#include <atomic>
#include <exception>
#include <optional>
#include <thread>

#include "atoll/checkpoint.h"
#include "checkpoints/folder.h"
#include "net/env.h"

namespace libatoll {
class Session;
struct DataParallelOptions;
}  // namespace libatoll

namespace libatoll::training {

class SharedModel;
class Tensors;

/// A peer's checkpoints. Calls are for the training thread, and load() and save() need its Turn.
/// With no folder, it loads and saves nothing and is never due.
class Saver {
 public:
  /// Throws std::invalid_argument, or Error if the folder cannot be written.
  Saver(Session& session, CheckpointOptions options);
  /// Waits for a write that is under way.
  ~Saver();
  Saver(const Saver&) = delete;
  Saver& operator=(const Saver&) = delete;

  /// Loads the newest checkpoint that verifies, and warns of newer ones. Throws Error if all are
  /// damaged, and Mismatch if it is of another model. The caller's trained tensors and buffers stay
  /// as they are until SharedModel::commit().
  std::optional<coordinator::Standing> load(SharedModel& model);
  /// This one writes all tensors and locates them again, and then calls `allocate` and `load`.
  std::optional<coordinator::Standing> load(Tensors& tensors, const DataParallelOptions& options);
  /// Restores each tracked object from this slot's newest file of the run that is not ahead of it.
  /// Likewise the model's error feedback. Only the first call counts. For a settled object,
  /// `choose` says which of those files' keys to start from, if any.
  using Choose = std::function<std::optional<checkpoints::Key>(const std::string& name,
                                                               std::vector<checkpoints::Key>)>;
  void restore_own(const coordinator::Standing& now, SharedModel* model = nullptr,
                   const Choose& choose = {});
  /// Adds a tracked object, and restores it likewise.
  void track(const std::string& name, Tracked object);

  bool has_folder() const { return !options_.folder.empty(); }
  bool due() const;
  /// Takes a snapshot, and writes it on another thread. A failure is only a warning, unless this is
  /// the `last`: that one waits for the disk and throws. A state that is saved already is skipped.
  void save(const coordinator::Standing& at, SharedModel& model, bool last);
  void save(const coordinator::Standing& at, Tensors& tensors, const DataParallelOptions& options,
            bool last);
  /// For an island, whose ranks each save their own tracked objects when its peer has saved.
  void save_own(const coordinator::Standing& at, bool last);
  std::optional<coordinator::Standing> take_news() { return std::exchange(news_, {}); }
  void await_writer();
  bool has_loaded() const { return loaded_.has_value(); }
  /// The loop's pass is over. If it saved, the tracked objects are saved again as they are now.
  /// Those that the loop updates after its optimizer, such as a moving average, were a step behind.
  void end_pass();

 private:
  /// Files by name, in the order of writing.
  using Batch = std::vector<std::pair<std::string, checkpoints::Snapshot>>;

  std::optional<coordinator::Standing> load(std::string_view strategy, const Tensors& tensors,
                                            const std::function<void(checkpoints::Reader&)>& use);
  std::optional<checkpoints::Reader> open_frozen(const checkpoints::Reader& shared,
                                                 const Tensors& tensors, std::uint64_t fingerprint);
  void save(const coordinator::Standing& at, bool last, const std::function<void(Batch&)>& shared);
  void add_tracked(Batch& batch, const coordinator::Standing& at, bool all);
  /// Adds the frozen tensors unless they are saved, and then the shared state with its manifest.
  void add_shared(Batch& batch, checkpoints::Snapshot shared, Tensors& tensors,
                  std::uint64_t frozen, const std::function<void()>& locate);
  void start(Batch batch, const coordinator::Standing& at, bool last);
  void write(Batch& batch, const coordinator::Standing& at, const std::vector<std::string>& parts);

  Session& session_;
  CheckpointOptions options_;
  std::function<bool()> forked_;
  net::Duration last_time_;
  bool has_feedback_ = false;
  std::optional<coordinator::Standing> loaded_;
  std::optional<coordinator::Standing> joined_;
  std::optional<coordinator::Standing> news_;
  std::optional<coordinator::Standing> unsettled_;  // Saved in this pass of the loop.

  std::unique_ptr<std::thread> writer_;  // Each first joins the one before it.
  std::atomic<int> writes_ = 0;
  // These are the writer's while there is one.
  std::optional<checkpoints::Folder> folder_;
  std::optional<coordinator::Standing> saved_;
  std::string failure_;
};

}  // namespace libatoll::training
