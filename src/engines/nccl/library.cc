#include "engines/nccl/library.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include "atoll/error.h"

namespace libatoll::engines::nccl {
namespace {

// Atoll needs non-blocking communicators, which were new in 2.14, and the later fixes to them.
constexpr int kOldestVersion = NCCL_VERSION(2, 18, 0);

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(::dlsym(library, name));
  if (function == nullptr) throw Error(fmt::format("this NCCL has no {}; upgrade it", name));
}

}  // namespace

Library::Library() {
  // A library that is already loaded under this name wins over any on the search path.
  void* const library = ::dlopen("libnccl.so.2", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(
        fmt::format("cannot load NCCL ({}). Import PyTorch's CUDA build first, or install libnccl2",
                    ::dlerror()));
  }
  decltype(&ncclGetVersion) get_version = nullptr;
  find(library, "ncclGetVersion", get_version);
  int version = 0;
  if (get_version(&version) != ncclSuccess || version < kOldestVersion) {
    throw Error(
        fmt::format("NCCL is version {}, and Atoll needs {} or later", version, kOldestVersion));
  }
  find(library, "ncclGetErrorString", error_string);
  find(library, "ncclGetLastError", last_error);
  find(library, "ncclGetUniqueId", get_unique_id);
  find(library, "ncclCommInitRankConfig", init_rank);
  find(library, "ncclCommGetAsyncError", async_error);
  find(library, "ncclCommAbort", abort);
  find(library, "ncclAllReduce", allreduce);
  find(library, "ncclBroadcast", broadcast);
  find(library, "ncclAllGather", allgather);
  find(library, "ncclSend", send);
  find(library, "ncclRecv", receive);
  find(library, "ncclGroupStart", group_start);
  find(library, "ncclGroupEnd", group_end);
}

void Library::check(ncclResult_t result, const char* what) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw Error(fmt::format("NCCL failed in {}: {} ({}). ATOLL_ENGINE=stream works without it", what,
                          error_string(result), last_error(nullptr)));
}

}  // namespace libatoll::engines::nccl
