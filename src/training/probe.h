#pragma once

#include <functional>
#include <optional>

#include "kernels/columns.h"
#include "kernels/cpu/pages.h"
#include "training/flat.h"

namespace libatoll::training {

/// Gives a chunk of an update on the wire, in `room` or from where it lies.
using ReadUpdate = std::function<const std::byte*(std::size_t chunk, std::byte* room)>;
/// Writes a chunk's values.
using ReadValues = std::function<void(std::size_t chunk, float* values)>;

/// The caller's trained tensors, for whoever writes to them within a round.
struct Subject {
  std::function<std::vector<TensorView>()> locate;
  std::function<void()> written;
  /// The model that updates start from. By default it is the tensors.
  ReadValues start;
};

/// Takes the loss at steps along updates, by writing each point to the caller's tensors.
class Probe {
 public:
  /// Sets the tensors' bits aside. All arguments must outlive it.
  Probe(const Subject& subject, Compression codec, const std::function<double()>& loss,
        kernels::Workspace& workspace);

  double loss_at_start();
  /// At the start less `factor` times the update. NaN if that point is not finite.
  double loss_after(const ReadUpdate& update, double factor);
  /// Gives the tensors their bits back. Call it on every way out.
  void restore();

 private:
  void read_start(std::size_t chunk, float* values) const;

  const Subject& subject_;
  const std::function<double()>& loss_;
  kernels::Workspace& workspace_;
  Flat tensors_;
  kernels::cpu::Pages memory_;
  std::optional<Flat> aside_;
  bool changed_ = false;
};

/// out = the sum of two chunks of values, each times its weight. Says whether that is finite.
bool mix(std::size_t count, const float* one, double its_weight, const float* other, double weight,
         float* out, kernels::Workspace& workspace);

}  // namespace libatoll::training
