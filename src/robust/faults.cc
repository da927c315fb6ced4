#include "robust/faults.h"

#include <cmath>
#include <stdexcept>

#include "robust/call.h"

namespace libatoll::robust {
namespace {

void blend_alone(std::span<const TensorView> updates, const kernels::Blend& how,
                 const TensorView& out, std::size_t threads) {
  ThreadPool pool(threads_for(threads));
  kernels::Workspace workspace(pool);
  kernels::blend(rows_of(updates, out), how, static_cast<std::byte*>(out.data), workspace);
}

}  // namespace

void weighted_sum(std::span<const TensorView> updates, std::span<const double> weights,
                  const TensorView& out, std::size_t threads) {
  if (weights.size() != updates.size()) throw std::invalid_argument("each update needs a weight");
  blend_alone(updates, {.mix = {{weights.begin(), weights.end()}}}, out, threads);
}

void shifted_mean(std::span<const TensorView> updates, double deviations, const TensorView& out,
                  std::size_t threads) {
  blend_alone(updates, {.deviations = deviations}, out, threads);
}

double typical_size(const TensorView& update, std::size_t threads) {
  kernels::Rows rows = rows_of({}, update);
  if (rows.count == 0) return 0;
  rows.data.push_back(static_cast<const std::byte*>(update.data));
  ThreadPool pool(threads_for(threads));
  kernels::Workspace workspace(pool);
  return std::sqrt(kernels::squares(rows, nullptr, workspace)[0] / static_cast<double>(rows.count));
}

}  // namespace libatoll::robust
