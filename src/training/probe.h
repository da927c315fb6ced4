#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "kernels/cpu/pages.h"
#include "training/flat.h"
#include "training/tensors.h"

namespace libatoll::training {

/// Gives a chunk of an update on the wire, in `room` or from where it lies.
using ReadUpdate = std::function<const std::byte*(std::size_t chunk, std::byte* room)>;
/// Writes a chunk's values.
using ReadValues = std::function<void(std::size_t chunk, float* values)>;

/// Memory that stays from round to round, since touching fresh pages costs more than filling them.
class Room {
 public:
  /// It may forget what it held if it must grow.
  std::byte* fit(std::size_t bytes);
  std::byte* data() const { return pages_->data(); }

 private:
  std::unique_ptr<kernels::cpu::Pages> pages_;
  std::size_t bytes_ = 0;
};

/// The caller's trained tensors, for whoever writes to them within a round.
struct Subject {
  std::function<std::vector<TensorView>()> locate;
  std::function<void()> written;
  /// The model that updates start from, unless that is the tensors.
  ReadValues start;
  /// Comes with `start`, and writes it to the tensors. Their own bits are then the subject's to
  /// keep and to put back.
  std::function<void()> rewind;
  /// All use of the tensors goes through it, in one call.
  Attend attend = at_once;
};

/// Takes the loss at steps along updates, by writing each point to the caller's tensors.
class Probe {
 public:
  /// Sets the tensors' bits aside in `room`, unless the subject does that. All arguments must
  /// outlive it.
  Probe(const Subject& subject, Compression codec, const std::function<double()>& loss, Room& room);

  /// The first call must be this one.
  double loss_at_start();
  /// At the start less `factor` times the update. NaN if that point is not finite.
  double loss_after(const ReadUpdate& update, double factor);
  /// Gives the tensors the bits that it set aside. Call it on every way out.
  void restore();

 private:
  const Subject& subject_;
  const std::function<double()>& loss_;
  Flat tensors_;
  std::optional<Flat> aside_;
  std::vector<float> start_ = tensors_.room();
  std::vector<std::byte> wire_ = std::vector<std::byte>(kernels::kMaxChunkBytes);
  bool changed_ = false;
};

}  // namespace libatoll::training
