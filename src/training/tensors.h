#pragma once

#include <vector>

#include "atoll/run.h"
#include "coordinator/messages.h"

namespace libatoll::training {

/// Runs what reads or writes the caller's tensors, where and when that is safe.
using Attend = std::function<void(const std::function<void()>& use)>;
inline void at_once(const std::function<void()>& use) { use(); }

/// The caller's model, as it was last located.
class Tensors {
 public:
  /// Throws std::invalid_argument.
  explicit Tensors(Model model);

  /// Asks the caller where they are now. Throws std::invalid_argument if more than that changed.
  void locate();
  std::vector<TensorView> all() const;
  std::vector<TensorView> with(Role role) const;
  /// Adds each one's name, role, dtype and shape.
  void describe(coordinator::Spec& spec) const;
  const std::string& name_of_trained(std::size_t index) const;

  void written() const;
  void repair() const;

 private:
  Model model_;
};

}  // namespace libatoll::training
