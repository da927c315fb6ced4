#pragma once

// What a run needs, beside a rule of robust.h, to train through faulty peers.

#include <functional>
#include <optional>
#include <span>

#include "atoll/checkpoint.h"
#include "atoll/robust.h"

namespace libatoll {

/// How an owner scores updates for Zeno. The callbacks run on the training thread, within a round,
/// and must not call the group.
struct Validation {
  /// The loss of the model's tensors as they are now, on the round's batch. Atoll writes each point
  /// that it wants scored to them, and afterwards restores them and the buffers.
  std::function<double()> loss;
  /// Optional. Once all updates have arrived, one owner's `save` draws the round's batch, and the
  /// others' `allocate` and `load` get it.
  Tracked batch;
  /// How much of an update the scored step takes. Data parallel needs the optimizer's rate here.
  /// DiLoCo's default is 0.2.
  std::function<double()> rate;
};

/// All owners must agree on the rule. With none, or Mean, a run takes the weighted mean of the
/// finite updates, and admits no guest.
struct DefenseOptions {
  std::optional<robust::Rule> rule;
  Validation validation;
};

/// Changes this peer's update before it is sent: all trained values, end to end, as float32.
using Transform = std::function<void(std::span<float> update)>;

}  // namespace libatoll
