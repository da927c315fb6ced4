#pragma once

#include <functional>

#include "atoll/tensor.h"
#include "group/pace.h"
#include "group/session.h"

/// The plain collectives on host memory, as Group describes them. The caller holds a Turn.
namespace libatoll::collectives {

void allreduce(Session& session, const TensorView& in, std::byte* out, Op op, Pace& pace);
void broadcast(Session& session, const TensorView& in, std::byte* out, int root, Pace& pace);
void allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate, Pace& pace);
void barrier(Session& session);

}  // namespace libatoll::collectives
