#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <optional>

#include "atoll/error.h"
#include "engines/device_engine.h"
#include "engines/nccl/library.h"
#include "kernels/cuda/runtime.h"

namespace libatoll::engines::nccl {
namespace {

static_assert(sizeof(ncclUniqueId) == DeviceEngine::kIdBytes);

// NCCL binds a communicator to the thread's device, and takes a null stream to be that device's.
using kernels::cuda::OnGpu;
using kernels::cuda::stream_of;

// NCCL sums 16-bit floats in 16 bits, and has no int16 or bool.
std::optional<ncclDataType_t> type_of(DType dtype) {
  switch (dtype) {
    case DType::float32:
      return ncclFloat32;
    case DType::float64:
      return ncclFloat64;
    case DType::int8:
      return ncclInt8;
    case DType::uint8:
      return ncclUint8;
    case DType::int32:
      return ncclInt32;
    case DType::int64:
      return ncclInt64;
    default:
      return std::nullopt;
  }
}

class NcclCommunicator final : public Communicator {
 public:
  NcclCommunicator(const Library& nccl, const ncclUniqueId& id, int rank, int size, int gpu)
      : nccl_(nccl) {
    const OnGpu device(gpu);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    nccl_.check(nccl_.init_rank(&comm_, size, id, rank, &config), "its set-up");
  }
  ~NcclCommunicator() override { nccl_.abort(comm_); }
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;

  bool queued() override {
    ncclResult_t state = ncclSuccess;
    nccl_.check(nccl_.async_error(comm_, &state), last_call_);
    nccl_.check(state, last_call_);
    return state == ncclSuccess;
  }

  // Its mean scales before it adds, which loses tiny values, and its min and max drop NaN.
  bool reduces(DType dtype, Op op) const override {
    return type_of(dtype) && (op == Op::sum || op == Op::prod || !is_floating(dtype));
  }

  void allreduce(const TensorView& in, std::byte* out, Op op) override {
    const ncclRedOp_t reduction = op == Op::sum    ? ncclSum
                                  : op == Op::prod ? ncclProd
                                  : op == Op::min  ? ncclMin
                                                   : ncclMax;
    call(in.place, "an all-reduce", [&] {
      return nccl_.allreduce(in.data, out, in.count(), *type_of(in.dtype), reduction, comm_,
                             stream_of(in.place));
    });
  }

  void broadcast(const TensorView& in, std::byte* out, int root) override {
    call(in.place, "a broadcast", [&] {
      return nccl_.broadcast(in.data, out, in.bytes(), ncclUint8, root, comm_, stream_of(in.place));
    });
  }

  void allgather(const TensorView& in, std::byte* out) override {
    call(in.place, "an all-gather", [&] {
      return nccl_.allgather(in.data, out, in.bytes(), ncclUint8, comm_, stream_of(in.place));
    });
  }

  void exchange(const Place& place, std::span<const Transfer> sends,
                std::span<const Transfer> receives) override {
    // The group must be closed whatever happens in it, and its end reports any call that failed.
    call(place, "an exchange", [&] {
      nccl_.group_start();
      for (const auto& [peer, data, bytes] : sends) {
        if (bytes > 0)
          nccl_.send(data, bytes, ncclUint8, static_cast<int>(peer), comm_, stream_of(place));
      }
      for (const auto& [peer, data, bytes] : receives) {
        if (bytes > 0)
          nccl_.receive(data, bytes, ncclUint8, static_cast<int>(peer), comm_, stream_of(place));
      }
      return nccl_.group_end();
    });
  }

 private:
  template <class Call>
  void call(const Place& place, const char* what, Call make) {
    const OnGpu device(place.gpu);
    last_call_ = what;
    nccl_.check(make(), what);
  }

  const Library& nccl_;
  ncclComm_t comm_ = nullptr;
  const char* last_call_ = "its set-up";
};

class NcclEngine final : public DeviceEngine {
 public:
  // NCCL takes peers with different values of NCCL_HOSTID to be on different machines.
  std::string device_key(int gpu) const override {
    cudaDeviceProp properties{};
    kernels::cuda::check(cudaGetDeviceProperties(&properties, gpu), "identify the GPU");
    const char* host = std::getenv("NCCL_HOSTID");
    return std::string(properties.uuid.bytes, sizeof(properties.uuid)) +
           (host != nullptr ? host : "");
  }

  void make_id(std::span<std::byte, kIdBytes> id) const override {
    ncclUniqueId made;
    nccl_.check(nccl_.get_unique_id(&made), "making an id");
    std::memcpy(id.data(), &made, id.size());
  }

  std::unique_ptr<Communicator> connect(std::span<const std::byte, kIdBytes> id, int rank, int size,
                                        int gpu) const override {
    ncclUniqueId given;
    std::memcpy(&given, id.data(), id.size());
    return std::make_unique<NcclCommunicator>(nccl_, given, rank, size, gpu);
  }

 private:
  Library nccl_;
};

}  // namespace
}  // namespace libatoll::engines::nccl

extern "C" [[gnu::visibility("default")]] const void* atoll_nccl_module(const char* version) {
  if (std::strcmp(version, ATOLL_VERSION) != 0) return nullptr;
  static const libatoll::engines::nccl::NcclEngine engine;
  return static_cast<const libatoll::engines::DeviceEngine*>(&engine);
}
