#pragma once

#include <memory>

#include "group/opening.h"

namespace libatoll {

/// What training adds to a mean.
struct Terms {
  /// By rank, and 0 for a peer that only receives. If it is empty, all count alike.
  std::vector<double> weights;
  /// Is raised to this peer's largest value. The caller then answers for overflow.
  double* peak = nullptr;
  /// Lets that be the largest of the results that it makes, which are fewer and in the cache. One
  /// value that is not finite then still shows on some peer.
  bool peak_of_results = false;
  bool cold = false;  ///< The result will have left the cache before it is read.

  std::vector<bool> contributes(std::size_t peers) const;
  /// Whether all who contribute weigh the same.
  bool even() const;
};

/// Each takes a call in which description::fault_in finds nothing.
std::unique_ptr<Operation> make_reducing(Wire& wire, const Call& call, const Terms& terms);
std::unique_ptr<Operation> make_broadcasting(Wire& wire, const Call& call);
/// For allgather and alltoall.
std::unique_ptr<Operation> make_gathering(Wire& wire, const Call& call);

}  // namespace libatoll
