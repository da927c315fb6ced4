#pragma once

#include <deque>

#include "engines/mpi/job.h"
#include "engines/mpi/module.h"

namespace libatoll::engines::mpi {

/// A pipe of MPI's non-blocking sends and receives, under a tag of its own each way.
class MpiPipe final : public Pipe {
 public:
  MpiPipe(Job& job, unsigned own_serial, Endpoint other, std::size_t bytes);
  ~MpiPipe() override;

  std::byte* memory() override { return memory_.get(); }
  void send(std::size_t offset, std::size_t bytes) override { post(memory() + offset, bytes); }
  void end() override;
  void expect(std::size_t offset, std::size_t most) override;
  bool take_arrival() override;
  bool broken() const override { return !usable() || job_.is_gone(rank_); }

 private:
  bool usable() const { return !failed_ && !job_.finalized(); }
  void post(const void* message, std::size_t bytes);

  Job& job_;
  int rank_;
  int tag_out_;
  int tag_in_;
  std::shared_ptr<std::byte> memory_;
  std::deque<MPI_Request> sends_;
  std::deque<MPI_Request> receives_;
  bool ended_ = false;
  bool failed_ = false;
};

}  // namespace libatoll::engines::mpi
