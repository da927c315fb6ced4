#include "engines/mpi/pipe.h"

#include <cmath>

#include "engines/pipe_memory.h"

namespace libatoll::engines::mpi {
namespace {

// By then the oldest is complete, and asking costs no round of MPI's progress.
constexpr std::size_t kSendsKept = 16;

// The tag keeps what was sent to or by a group that has closed from one that was opened later.
int tag_for(unsigned from, unsigned to) {
  int* largest = nullptr;
  int known = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&largest), &known);
  const auto serials = static_cast<unsigned>(std::sqrt(*largest - Job::kFirstFreeTag));
  return Job::kFirstFreeTag + static_cast<int>(from % serials * serials + to % serials);
}

}  // namespace

MpiPipe::MpiPipe(Job& job, unsigned own_serial, Endpoint other, std::size_t bytes)
    : job_(job),
      rank_(other.rank),
      tag_out_(tag_for(own_serial, other.serial)),
      tag_in_(tag_for(other.serial, own_serial)),
      memory_(make_pipe_memory(bytes)) {}

MpiPipe::~MpiPipe() {
  if (job_.finalized()) return;
  std::vector<MPI_Request> open(sends_.begin(), sends_.end());
  for (MPI_Request& request : receives_) {
    if (request != MPI_REQUEST_NULL) MPI_Cancel(&request);
    open.push_back(request);
  }
  job_.retire(std::move(open), std::move(memory_));
}

void MpiPipe::post(const void* message, std::size_t bytes) {
  if (!usable()) return;
  failed_ = MPI_Isend(message, static_cast<int>(bytes), MPI_BYTE, rank_, tag_out_,
                      job_.communicator(), &sends_.emplace_back(MPI_REQUEST_NULL)) != MPI_SUCCESS;
  while (sends_.size() > kSendsKept && is_done(sends_.front())) sends_.pop_front();
  job_.stir();
}

void MpiPipe::end() {
  if (!std::exchange(ended_, true)) post(&kEnd, sizeof(kEnd));
}

void MpiPipe::expect(std::size_t offset, std::size_t most) {
  if (!usable()) return;
  failed_ =
      MPI_Irecv(memory() + offset, static_cast<int>(most), MPI_BYTE, rank_, tag_in_,
                job_.communicator(), &receives_.emplace_back(MPI_REQUEST_NULL)) != MPI_SUCCESS;
}

bool MpiPipe::take_arrival() {
  if (!usable()) return false;
  int arrived = 0;
  failed_ = MPI_Test(&receives_.front(), &arrived, MPI_STATUS_IGNORE) != MPI_SUCCESS;
  if (failed_ || arrived == 0) return false;
  receives_.pop_front();
  return true;
}

}  // namespace libatoll::engines::mpi
