#include "engines/mpi/pipe.h"

#include <cmath>

#include "engines/pipe_memory.h"

namespace libatoll::engines::mpi {
namespace {

// By then the oldest is complete, and asking costs no round of MPI's progress.
constexpr std::size_t kSendsKept = 16;

// The tag keeps what was sent to or by a group that has closed from one that was opened later.
int tag_for(const Job& job, unsigned from, unsigned to) {
  const auto serials = static_cast<unsigned>(std::sqrt(job.largest_tag() - Job::kFirstFreeTag));
  return Job::kFirstFreeTag + static_cast<int>(from % serials * serials + to % serials);
}

}  // namespace

MpiPipe::MpiPipe(Job& job, unsigned own_serial, Endpoint other, std::size_t bytes)
    : job_(job),
      rank_(other.rank),
      tag_out_(tag_for(job, own_serial, other.serial)),
      tag_in_(tag_for(job, other.serial, own_serial)),
      requests_(job.open(make_pipe_memory(bytes))) {}

void MpiPipe::post(const void* message, std::size_t bytes) {
  {
    const std::lock_guard lock(requests_.mutex);
    if (requests_.over) return;
    auto& sends = requests_.sends;
    note(MPI_Isend(message, static_cast<int>(bytes), MPI_BYTE, rank_, tag_out_, job_.communicator(),
                   &sends.emplace_back(MPI_REQUEST_NULL)));
    while (sends.size() > kSendsKept && is_done(sends.front())) sends.pop_front();
  }
  job_.stir();
}

void MpiPipe::end() {
  if (!std::exchange(ended_, true)) post(&kEnd, sizeof(kEnd));
}

void MpiPipe::expect(std::size_t offset, std::size_t most) {
  const std::lock_guard lock(requests_.mutex);
  if (requests_.over) return;
  note(MPI_Irecv(memory() + offset, static_cast<int>(most), MPI_BYTE, rank_, tag_in_,
                 job_.communicator(), &requests_.receives.emplace_back(MPI_REQUEST_NULL)));
}

bool MpiPipe::take_arrival() {
  const std::lock_guard lock(requests_.mutex);
  if (requests_.over) return false;
  int arrived = 0;
  note(MPI_Test(&requests_.receives.front(), &arrived, MPI_STATUS_IGNORE));
  if (requests_.over || arrived == 0) return false;
  requests_.receives.pop_front();
  return true;
}

void MpiPipe::note(int code) {
  if (code != MPI_SUCCESS) requests_.over = true;
}

}  // namespace libatoll::engines::mpi
