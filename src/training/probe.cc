#include "training/probe.h"

#include <limits>
#include <utility>

#include "kernels/device.h"

namespace libatoll::training {

std::byte* Room::fit(std::size_t bytes) {
  if (!pages_ || bytes > bytes_) {
    pages_ = std::make_unique<kernels::cpu::Pages>(bytes);
    bytes_ = bytes;
  }
  return data();
}

Probe::Probe(const Subject& subject, Compression codec, const std::function<double()>& loss,
             Room& room)
    : subject_(subject), loss_(loss), tensors_(subject.locate(), codec) {
  if (subject.start) return;
  std::vector<TensorView> copies;
  std::byte* next = room.fit(tensors_.layout().parameter_bytes());
  for (const kernels::Segment& tensor : tensors_.layout().segments()) {
    kernels::copy(tensors_.layout().place(), next, tensor.data, tensor.bytes());
    copies.emplace_back(next, tensor.dtype, Shape{static_cast<std::int64_t>(tensor.count)});
    next += tensor.bytes();
  }
  aside_.emplace(copies, codec);
}

double Probe::loss_at_start() {
  aside_ ? restore() : subject_.rewind();
  return loss_();
}

double Probe::loss_after(const ReadUpdate& update, double factor) {
  tensors_.bind(subject_.locate());
  changed_ = true;
  for (std::size_t chunk = 0; chunk < tensors_.chunks(); ++chunk) {
    aside_ ? aside_->read(chunk, start_.data()) : subject_.start(chunk, start_.data());
    if (!tensors_.write_sum(chunk, update(chunk, wire_.data()), -factor, start_.data()))
      return std::numeric_limits<double>::quiet_NaN();
  }
  subject_.written();
  return loss_();
}

// The caller keeps its tensors in place from locate() to written(), and the round goes on.
void Probe::restore() {
  if (!aside_ || !std::exchange(changed_, false)) return;
  tensors_.bind(subject_.locate());
  const kernels::Segment* copy = aside_->layout().segments().data();
  for (const kernels::Segment& tensor : tensors_.layout().segments())
    kernels::copy(tensors_.layout().place(), tensor.data, copy++->data, tensor.bytes());
  subject_.written();
  subject_.locate();
}

}  // namespace libatoll::training
