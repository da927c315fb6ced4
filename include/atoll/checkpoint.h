#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "atoll/call.h"
#include "atoll/tensor.h"

namespace libatoll {

class Group;

/// What a peer holds beside its model, such as its optimizer's moments: any bytes, and arrays.
struct ExtraState {
  std::string form;
  std::vector<TensorView> arrays;
  /// Optional. It is let go once the arrays have been read.
  std::shared_ptr<void> owner;
};

/// Something of one peer's own that its checkpoints hold, such as its place in the data. The
/// callbacks run on the training thread.
struct Tracked {
  /// Saves these arrays, and restores them in place. They must outlive the run.
  static Tracked of(std::vector<TensorView> arrays);

  std::function<ExtraState()> save;
  /// Makes room for what was saved. The optional `load` follows once all of it is there.
  std::function<void(const Arrival&)> allocate;
  std::function<void()> load;
  /// It does not change between the optimizer's step and the end of the loop's pass. Any other is
  /// saved again at that end.
  bool settled = false;
  /// The file that it was restored from. Atoll sets it.
  std::string restored_from;
};

/// A tensor in the file that `atoll export` writes.
struct Exported {
  std::string name;
  std::string tensor;  ///< The name of the model's tensor that has its values.
  /// For bytes that stand for another type: its name in safetensors, and the shape that it has.
  std::string dtype;
  std::optional<Shape> shape;
};

struct CheckpointOptions {
  /// Where to save and resume from. Empty for no checkpoints. Peers may share it.
  std::string folder;
  /// With 0 every round is saved, and waits for the write of the one before.
  std::chrono::duration<double> every{600};
  int keep = 2;
  /// By name. They are restored as the peer joins. Run::track adds to them.
  std::map<std::string, Tracked> tracked;
  /// By default, every tensor under its own name.
  std::vector<Exported> exported;
  /// Tells apart the tracked objects of an island's ranks, which share a slot. A run sets it.
  std::string suffix;

  /// Adds to `tracked`, and restores it now, before the run, from this slot's newest checkpoint.
  /// Joining restores it again only if the run stands elsewhere.
  void track(Group& group, const std::string& name, Tracked object);
};

}  // namespace libatoll
