#pragma once

#include <span>
#include <string>
#include <vector>

#include "atoll/tensor.h"
#include "group/wire.h"

namespace libatoll {

/// What one peer asked of a collective.
struct Call {
  enum class Kind : std::uint8_t { barrier, allreduce, broadcast, allgather };
  /// Through the links; or through the device engine, with or without a communicator for it yet.
  enum class Route : std::uint8_t { host, device, unlinked_device };

  Kind kind = Kind::barrier;
  DType dtype = DType::float32;
  Op op = Op::sum;
  std::int32_t root = 0;
  Shape shape;
  Route route = Route::host;  ///< Peers may differ in it.

  bool agrees_with(const Call& other) const;
  std::string describe() const;
};

/// The exchange that opens every collective: each peer sends its call to all the others, with its
/// data if that is small. The frames stay in the links until this is destroyed or released.
class Opening {
 public:
  /// `payload` is at most net::kChunkBytes, and stays valid.
  Opening(Wire& wire, const Call& call, std::span<const std::byte> payload);
  ~Opening() { release(); }
  Opening(const Opening&) = delete;
  Opening& operator=(const Opening&) = delete;

  const Call& call(std::size_t rank) const { return calls_[rank]; }
  std::span<const std::byte> payload(std::size_t rank) const { return payloads_[rank]; }
  /// The same on every peer, and empty if all calls agree.
  std::string disagreement() const;
  std::size_t count(Call::Route route) const;
  void release();

 private:
  Wire& wire_;
  std::vector<Call> calls_;
  std::vector<std::span<const std::byte>> payloads_;
  bool held_ = true;
};

}  // namespace libatoll
