#pragma once

#include <functional>

#include "atoll/tensor.h"
#include "group/session.h"

/// The plain collectives on GPU tensors, with no stop on the host. Each gives false, having written
/// nothing, if the tensor must go through host memory instead: NCCL is not to be used, or some
/// peer's tensor is not on a GPU. The caller holds a Turn.
namespace libatoll::collectives::on_device {

bool allreduce(Session& session, const TensorView& in, std::byte* out, Op op);
bool broadcast(Session& session, const TensorView& in, std::byte* out, int root);
bool allgather(Session& session, const TensorView& in,
               const std::function<void*(const Shape&)>& allocate);

}  // namespace libatoll::collectives::on_device
