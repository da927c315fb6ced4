#pragma once

#include <nccl.h>

namespace libatoll::engines::nccl {

/// NCCL's functions. They are looked up at run time, since a second copy of NCCL beside the
/// framework's would clash with it.
struct Library {
  /// Throws Error.
  Library();

  /// Throws Error unless the call worked, or is still under way.
  void check(ncclResult_t result, const char* what) const;

  decltype(&ncclGetErrorString) error_string;
  decltype(&ncclGetLastError) last_error;
  decltype(&ncclGetUniqueId) get_unique_id;
  decltype(&ncclCommInitRankConfig) init_rank;
  decltype(&ncclCommGetAsyncError) async_error;
  decltype(&ncclCommAbort) abort;
  decltype(&ncclAllReduce) allreduce;
  decltype(&ncclBroadcast) broadcast;
  decltype(&ncclAllGather) allgather;
  decltype(&ncclSend) send;
  decltype(&ncclRecv) receive;
  decltype(&ncclGroupStart) group_start;
  decltype(&ncclGroupEnd) group_end;
};

}  // namespace libatoll::engines::nccl
