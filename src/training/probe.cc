#include "training/probe.h"

#include <limits>

namespace libatoll::training {

bool mix(std::size_t count, const float* one, double its_weight, const float* other, double weight,
         float* out, kernels::Workspace& workspace) {
  const kernels::Rows rows{
      .count = count,
      .data = {reinterpret_cast<const std::byte*>(one), reinterpret_cast<const std::byte*>(other)}};
  return kernels::blend(rows, {.mix = {{its_weight, weight}}}, reinterpret_cast<std::byte*>(out),
                        workspace);
}

Probe::Probe(const Subject& subject, Compression codec, const std::function<double()>& loss,
             kernels::Workspace& workspace)
    : subject_(subject),
      loss_(loss),
      workspace_(workspace),
      tensors_(subject.locate(), codec),
      memory_(tensors_.layout().parameter_bytes()) {
  std::vector<TensorView> copies;
  std::byte* next = memory_.data();
  for (const kernels::Segment& tensor : tensors_.layout().segments()) {
    kernels::copy(tensors_.layout().place(), next, tensor.data, tensor.bytes());
    copies.emplace_back(next, tensor.dtype, Shape{static_cast<std::int64_t>(tensor.count)});
    next += tensor.bytes();
  }
  aside_.emplace(copies, codec);
}

void Probe::read_start(std::size_t chunk, float* values) const {
  subject_.start ? subject_.start(chunk, values) : aside_->read(chunk, values);
}

double Probe::loss_at_start() {
  if (subject_.start || changed_) return loss_after({}, 0);
  return loss_();
}

double Probe::loss_after(const ReadUpdate& update, double factor) {
  tensors_.bind(subject_.locate());
  changed_ = true;
  std::vector<float> point = tensors_.room();
  std::vector<float> step = tensors_.room();
  std::vector<std::byte> wire(kernels::kMaxChunkBytes);
  for (std::size_t chunk = 0; chunk < tensors_.chunks(); ++chunk) {
    read_start(chunk, point.data());
    if (update) {
      tensors_.decode(chunk, update(chunk, wire.data()), step.data());
      if (!mix(tensors_.count(chunk), step.data(), -factor, point.data(), 1, point.data(),
               workspace_)) {
        return std::numeric_limits<double>::quiet_NaN();
      }
    }
    tensors_.write(chunk, point.data());
  }
  subject_.written();
  return loss_();
}

// The caller keeps its tensors in place from locate() to written(), and the round goes on.
void Probe::restore() {
  if (!std::exchange(changed_, false)) return;
  tensors_.bind(subject_.locate());
  const kernels::Segment* copy = aside_->layout().segments().data();
  for (const kernels::Segment& tensor : tensors_.layout().segments())
    kernels::copy(tensors_.layout().place(), tensor.data, copy++->data, tensor.bytes());
  subject_.written();
  subject_.locate();
}

}  // namespace libatoll::training
