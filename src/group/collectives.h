#pragma once

#include <functional>

#include "atoll/tensor.h"
#include "group/session.h"

/// The plain collectives on host memory, as Group describes them. The caller holds a Turn.
namespace libatoll::collectives {

void allreduce(Session& session, const TensorView& in, std::byte* out, Op op);
void broadcast(Session& session, const TensorView& in, std::byte* out, int root);
void allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate);
void barrier(Session& session);

}  // namespace libatoll::collectives
