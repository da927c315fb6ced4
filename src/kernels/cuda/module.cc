#include "kernels/gpu/module.h"

#include <chrono>
#include <string>
#include <string_view>

#include "atoll/error.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/runtime.h"

namespace libatoll::kernels::cuda {
namespace {

// Releasing fails once the runtime has shut down, and in a forked child. Nothing is lost then.
template <class Release>
void release_on(int gpu, Release release) noexcept {
  try {
    const OnGpu on(gpu);
    check(release(), "release a resource");
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(int gpu) : gpu_(gpu) {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming | cudaEventBlockingSync),
          "create an event");
  }
  ~CudaEvent() override {
    release_on(gpu_, [this] { return cudaEventDestroy(event_); });
  }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  cudaEvent_t get() const { return event_; }

  bool done() override {
    const OnGpu on(gpu_);
    const cudaError_t status = cudaEventQuery(event_);
    if (status != cudaErrorNotReady) check(status, "finish queued work");
    return status == cudaSuccess;
  }

  // Most waits are for one short copy, which takes less time than being woken does.
  void wait() override {
    const OnGpu on(gpu_);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
    while (std::chrono::steady_clock::now() < deadline) {
      if (done()) return;
    }
    check(cudaEventSynchronize(event_), "finish queued work");
  }

 private:
  int gpu_;
  cudaEvent_t event_ = nullptr;
};

template <class Launch, class... Arguments>
void queue(const Place& place, Launch launch, const Arguments&... arguments) {
  const OnGpu on(place.gpu);
  launch(stream_of(place), arguments...);
  check(cudaGetLastError(), "launch a kernel");
}

std::string allocating(std::size_t bytes, const char* kind) {
  return "allocate " + std::to_string(bytes >> 20) + " MiB of " + kind + " memory";
}

class CudaModule final : public gpu::Module {
 public:
  int count_gpus() const override {
    int count = 0;
    check(cudaGetDeviceCount(&count), "find a GPU");
    return count;
  }

  std::size_t free_bytes(const Place& place) const override {
    const OnGpu on(place.gpu);
    std::size_t free = 0;
    std::size_t total = 0;
    check(cudaMemGetInfo(&free, &total), "measure free memory");
    return free;
  }

  Buffer allocate_pinned(const Place& place, std::size_t bytes) const override {
    const OnGpu on(place.gpu);
    void* data = nullptr;
    check(cudaHostAlloc(&data, std::max<std::size_t>(bytes, 1), cudaHostAllocMapped),
          allocating(bytes, "pinned").c_str());
    return {static_cast<std::byte*>(data), [gpu = place.gpu](std::byte* memory) {
              release_on(gpu, [=] { return cudaFreeHost(memory); });
            }};
  }

  Buffer allocate_scratch(const Place& place, std::size_t bytes) const override {
    const OnGpu on(place.gpu);
    void* data = nullptr;
    check(cudaMalloc(&data, std::max<std::size_t>(bytes, 1)), allocating(bytes, "GPU").c_str());
    return {static_cast<std::byte*>(data), [gpu = place.gpu](std::byte* memory) {
              release_on(gpu, [=] { return cudaFree(memory); });
            }};
  }

  std::unique_ptr<Event> record(const Place& place) const override {
    const OnGpu on(place.gpu);
    auto event = std::make_unique<CudaEvent>(place.gpu);
    check(cudaEventRecord(event->get(), stream_of(place)), "record an event");
    return event;
  }

  void follow(const Place& place, Event& event) const override {
    const OnGpu on(place.gpu);
    check(cudaStreamWaitEvent(stream_of(place), static_cast<CudaEvent&>(event).get()),
          "order two streams");
  }

  void copy(const Place& place, void* to, const void* from, std::size_t bytes) const override {
    if (bytes == 0) return;
    const OnGpu on(place.gpu);
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_of(place)), "copy memory");
  }

  void clear(const Place& place, void* to, std::size_t bytes) const override {
    const OnGpu on(place.gpu);
    check(cudaMemsetAsync(to, 0, bytes, stream_of(place)), "clear memory");
  }

  void reduce(const Place& place, DType dtype, Op op, std::span<const std::byte* const> inputs,
              std::byte* out, std::size_t count) const override {
    if (count > 0) queue(place, cuda::reduce, dtype, op, inputs, out, count);
  }
  void blend(const Place& place, const Recipe& recipe, std::byte* out,
             std::uint32_t* flawed) const override {
    queue(place, cuda::blend, recipe, out, flawed);
  }
  void multiply(const Place& place, const gpu::Products& products) const override {
    queue(place, cuda::multiply, products);
  }

  void capture(const Place& place, const Model& model) const override {
    queue(place, cuda::capture, model);
  }
  void restore(const Place& place, const Model& model) const override {
    queue(place, cuda::restore, model);
  }
  void compare(const Place& place, const Model& model, std::uint32_t* differs) const override {
    queue(place, cuda::compare, model, differs);
  }
  void digest(const Place& place, const Model& model, Digests* digests) const override {
    queue(place, cuda::digest, model, digests);
  }
  void encode(const Place& place, const Model& model, std::size_t first, std::size_t end,
              std::byte* wire, Magnitude* peaks) const override {
    queue(place, cuda::encode, model, first, end, wire, peaks);
  }
  void combine(const Place& place, const Model& model, const gpu::Terms& terms, std::size_t first,
               std::size_t end, std::byte* wire, Magnitude* peaks) const override {
    queue(place, cuda::combine, model, terms, first, end, wire, peaks);
  }
  void apply(const Place& place, const Model& model, const OuterStep& step, const std::byte* wire,
             Digests* digests) const override {
    queue(place, cuda::apply, model, step, wire, digests);
  }
};

}  // namespace
}  // namespace libatoll::kernels::cuda

extern "C" [[gnu::visibility("default")]] const libatoll::kernels::gpu::Module* atoll_gpu_module(
    const char* version) {
  static const libatoll::kernels::cuda::CudaModule instance;
  return std::string_view(version) == ATOLL_VERSION ? &instance : nullptr;
}
