#pragma once

#include "atoll/data_parallel.h"
#include "group/wire.h"
#include "training/tensors.h"

namespace libatoll::training {

/// Names their bits.
std::uint64_t fingerprint_of(std::vector<TensorView> tensors);

/// The source saves the object, and the receivers, who are all the others, load it.
void pass_on(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
             const Tracked& object);

/// Makes the fetchers of a data-parallel attempt replicas of its donor. Only tensors that differ
/// travel. Says whether this peer fetched.
bool hand_over(Wire& wire, const coordinator::Begin& begin, const Tensors& tensors,
               const DataParallelOptions& options);
/// The same for bytes of which all have as many.
void hand_over(Wire& wire, const coordinator::Begin& begin, std::span<std::byte> bytes);

}  // namespace libatoll::training
