#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "atoll/defense.h"
#include "atoll/run.h"

namespace libatoll {

class DataParallel;

/// All peers must agree on the first three. The callbacks are optional, and run on the training
/// thread.
struct DataParallelOptions {
  Compression compression = Compression::none;
  /// About how many bytes of gradients go out at once. By default an eighth, from 1 to 25 MiB.
  std::optional<std::size_t> bucket_bytes;
  /// The trained tensors, by their index among those, whose gradients have only some rows.
  std::vector<std::size_t> sparse;
  double weight = 1;
  /// After the first step() that follows a commit.
  std::function<void(DataParallel&)> on_round;

  /// A cudaStream_t on which GPU gradients travel beside the backward pass.
  void* stream = nullptr;
  /// What a replica holds beside its model. Newcomers and checkpoints get it.
  std::function<ExtraState()> save;
  /// Makes room for what another peer saved. `load` follows once all of it is there.
  std::function<void(const Arrival&)> allocate;
  std::function<void()> load;
  /// Asked when this peer's gradients are not finite. If its loss is scaled they are averaged all
  /// the same, so that every peer skips the step. Otherwise they are left out.
  std::function<bool()> loss_is_scaled;
  CheckpointOptions checkpoint;
  /// With either, no gradient is sparse, and none goes out before average().
  DefenseOptions defense;
  Transform transform;
};

struct Gradient {
  /// Like its parameter. For a sparse one: a row for each of `rows`.
  TensorView values;
  std::optional<TensorView> rows;  ///< Of int64.
  /// False says that it stands in, with zeros or no rows, for one that was not computed.
  bool used = true;
  /// Optional, for a dense one: room for its mean, which saves a copy. It is undefined unless the
  /// step commits.
  void* mean = nullptr;
};

/// What a committed step gave beside the means.
struct Averaged {
  /// False if every peer's gradients were left out. They are then as they were: skip the step.
  bool usable = false;
  /// Each gradient was its own mean, so no Gradient::mean was written.
  bool in_place = false;
  /// The trained tensors that no peer used.
  std::vector<std::uint32_t> unused;

  /// For each sparse one, in the order of the option: how many rows came from each peer. Its mean
  /// is the sum of all rows, each times its peer's share.
  std::vector<std::vector<std::int64_t>> rows;
  std::vector<double> shares;
};

/// Synchronous data parallel: every step is a round that averages the peers' gradients, and each
/// then takes the same optimizer step.
///
/// A peer whose data ends early waits in finish() for the final model, unless it was stopped.
class DataParallel final : public Run {
 public:
  /// Waits for the other founders, or for the run's next step, and writes the run's model to the
  /// tensors. Throws Mismatch if the model or the options differ from the run's.
  DataParallel(Group group, Model model, DataParallelOptions options = {});
  DataParallel(Group group, const TensorView& parameters, DataParallelOptions options = {})
      : DataParallel(std::move(group), Model{.tensors = {{"parameters", parameters}}},
                     std::move(options)) {}
  ~DataParallel() noexcept(false) override;  // NOLINT(bugprone-exception-escape)

  /// Optional, before a step's first gradient: says where the model's buffers are now.
  void locate_buffers(std::vector<TensorView> buffers);
  /// Gives the gradient of a trained tensor, by its index among those. Each bucket goes out on the
  /// communication thread once it is whole. The memory stays valid until average() returns. One
  /// that changes must be given again.
  void ready(std::size_t index, Gradient gradient);

  /// Once all are given: commits the step, and only then overwrites the dense gradients with their
  /// means, unless they gave room for those. `settings` says what else the step depends on, such as
  /// the learning rate; a peer whose text differs gets Mismatch. `sparse` makes room for the rows
  /// and the values of each sparse one in turn, anew in each attempt.
  Averaged average(const std::string& settings = {},
                   const std::function<void(const Arrival&)>& sparse = {});
  /// The same for a model of one dense tensor.
  Averaged average(const TensorView& gradient) {
    ready(0, {gradient});
    return average();
  }

  /// Call it after each step of the optimizer. Newcomers join only between steps.
  void step();
  /// Names the bits of the model now.
  std::uint64_t fingerprint();

 private:
  class Stepper;
  Stepper& stepper() const;
};

}  // namespace libatoll
