#include "group/staging.h"

#include <utility>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll {

Staging::~Staging() {
  try {
    if (uploaded_) uploaded_->wait();
  } catch (const Error& error) {
    log::write(log::Level::debug, error.what());  // CUDA may have shut down with the process.
  }
}

std::byte* Staging::room(const Place& place, std::size_t bytes) {
  if (uploaded_) std::exchange(uploaded_, nullptr)->wait();
  if (bytes > size_) {
    // Growing by half keeps a run of rising sizes from pinning memory again each time.
    const std::size_t size = std::max(bytes, size_ + size_ / 2);
    memory_.reset();
    size_ = 0;
    memory_ = kernels::allocate_pinned(place, size);
    size_ = size;
  }
  return memory_.get();
}

TensorView Staging::download(const TensorView& tensor) {
  std::byte* host = room(tensor.place, tensor.bytes());
  kernels::copy(tensor.place, host, static_cast<const std::byte*>(tensor.data), tensor.bytes());
  return {host, tensor.dtype, tensor.shape};
}

void Staging::upload(const Place& place, std::byte* to, std::size_t bytes) {
  uploaded_ = kernels::copy_async(place, to, memory_.get(), bytes);
}

}  // namespace libatoll
