#include "engines/mpi/collectives.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <map>

#include "engines/mpi/job.h"

namespace libatoll::engines::mpi {
namespace {

using Kind = NativeCall::Kind;

// MPI counts in ints. And for a reduction it allocates room the size of the array, which beyond a
// few megabytes costs more in page faults than the reduction itself.
std::size_t piece_bytes(const NativeCall& call) {
  constexpr std::size_t kMost = 1 << 30;
  if (call.kind == Kind::broadcast) return kMost;
  return std::clamp<std::size_t>(call.peers.size() << 20, 4 << 20, kMost);
}

// MPI's min and max drop NaN, it has no mean and no 16-bit floats, and Open MPI's vector code
// saturates sums of 8 and 16 bits.
bool reduces_exactly(DType dtype, Op op) {
  if (dtype == DType::float32 || dtype == DType::float64) return op == Op::sum;
  return (dtype == DType::int32 || dtype == DType::int64) && op != Op::mean;
}

// Only unsigned sums and products are sure to wrap.
MPI_Datatype type_of(const NativeCall& call) {
  const bool ordered = call.op == Op::min || call.op == Op::max;
  if (call.dtype == DType::int32) return ordered ? MPI_INT32_T : MPI_UINT32_T;
  if (call.dtype == DType::int64) return ordered ? MPI_INT64_T : MPI_UINT64_T;
  return call.dtype == DType::float32 ? MPI_FLOAT : MPI_DOUBLE;
}

MPI_Op op_of(const NativeCall& call) {
  if (call.op == Op::min) return MPI_MIN;
  if (call.op == Op::max) return MPI_MAX;
  return call.op == Op::prod ? MPI_PROD : MPI_SUM;
}

// Making one is itself collective, so all its members keep it for good, and agree that they have
// it.
MPI_Comm communicator_of(std::span<const int> ranks) {
  static std::mutex mutex;
  static std::map<std::vector<int>, MPI_Comm> made;
  const std::lock_guard lock(mutex);
  const auto [entry, is_new] = made.try_emplace({ranks.begin(), ranks.end()}, MPI_COMM_NULL);
  if (!is_new) return entry->second;

  MPI_Comm whole = Job::join().communicator();
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  MPI_Comm_group(whole, &all);
  MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &chosen);
  check(MPI_Comm_create_group(whole, chosen, Job::kGroupTag, &entry->second),
        "making a communicator");
  MPI_Comm_set_errhandler(entry->second, MPI_ERRORS_RETURN);
  MPI_Group_free(&chosen);
  MPI_Group_free(&all);
  return entry->second;
}

struct Parts {
  explicit Parts(std::span<const std::size_t> offsets, std::size_t unit = 1) {
    for (std::size_t rank = 0; rank + 1 < offsets.size(); ++rank) {
      starts.push_back(static_cast<int>(offsets[rank] / unit));
      counts.push_back(static_cast<int>((offsets[rank + 1] - offsets[rank]) / unit));
    }
  }
  bool even() const { return std::ranges::count(counts, counts[0]) == std::ssize(counts); }

  std::vector<int> starts;
  std::vector<int> counts;
};

int run_piece(const NativeCall& call, MPI_Comm peers, std::size_t at, std::size_t bytes) {
  const int root = static_cast<int>(call.root);
  if (call.kind == Kind::broadcast) {
    // The root sends from its input, so that the others need not wait for its copy.
    const bool copies = call.rank == call.root && call.in != call.out;
    std::byte* data = copies ? const_cast<std::byte*>(call.in) : call.out;
    const int code = MPI_Bcast(data + at, static_cast<int>(bytes), MPI_BYTE, root, peers);
    if (copies) std::memcpy(call.out + at, call.in + at, bytes);
    return code;
  }
  const int count = static_cast<int>(bytes / size_of(call.dtype));
  const bool has_result = call.kind == Kind::allreduce || call.rank == call.root;
  const void* in = has_result && call.in == call.out ? MPI_IN_PLACE : call.in + at;
  void* out = has_result ? call.out + at : nullptr;
  return call.kind == Kind::allreduce
             ? MPI_Allreduce(in, out, count, type_of(call), op_of(call), peers)
             : MPI_Reduce(in, out, count, type_of(call), op_of(call), root, peers);
}

int run_whole(const NativeCall& call, MPI_Comm peers) {
  if (call.kind == Kind::reduce_scatter) {
    const Parts in(call.in_offsets, size_of(call.dtype));
    return MPI_Reduce_scatter(call.in, call.out, in.counts.data(), type_of(call), op_of(call),
                              peers);
  }
  const Parts out(call.out_offsets);
  if (call.kind == Kind::alltoall) {
    const Parts in(call.in_offsets);
    return MPI_Alltoallv(call.in, in.counts.data(), in.starts.data(), MPI_BYTE, call.out,
                         out.counts.data(), out.starts.data(), MPI_BYTE, peers);
  }
  const int own = out.counts[call.rank];
  return out.even() ? MPI_Allgather(call.in, own, MPI_BYTE, call.out, own, MPI_BYTE, peers)
                    : MPI_Allgatherv(call.in, own, MPI_BYTE, call.out, out.counts.data(),
                                     out.starts.data(), MPI_BYTE, peers);
}

bool goes_in_pieces(Kind kind) {
  return kind == Kind::allreduce || kind == Kind::reduce || kind == Kind::broadcast;
}

}  // namespace

bool offers(const NativeCall& call) {
  if (call.largest == 0 || (call.largest > INT_MAX && !goes_in_pieces(call.kind))) return false;
  const bool reduces = call.kind == Kind::allreduce || call.kind == Kind::reduce ||
                       call.kind == Kind::reduce_scatter;
  return !reduces || reduces_exactly(call.dtype, call.op);
}

void run_collective(const NativeCall& call, std::span<const int> ranks) {
  MPI_Comm peers = communicator_of(ranks);
  if (!goes_in_pieces(call.kind)) return check(run_whole(call, peers), "a collective");
  const std::size_t piece = piece_bytes(call);
  for (std::size_t at = 0; at < call.largest; at += piece) {
    check(run_piece(call, peers, at, std::min(piece, call.largest - at)), "a collective");
  }
}

}  // namespace libatoll::engines::mpi
