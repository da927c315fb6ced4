#pragma once

#include "engines/mpi/job.h"
#include "engines/mpi/module.h"

namespace libatoll::engines::mpi {

/// A pipe of MPI's non-blocking sends and receives, under a tag of its own each way.
class MpiPipe final : public Pipe {
 public:
  MpiPipe(Job& job, unsigned own_serial, Endpoint other, std::size_t bytes);
  ~MpiPipe() override { job_.close(requests_); }

  std::byte* memory() override { return requests_.memory.get(); }
  void send(std::size_t offset, std::size_t bytes) override { post(memory() + offset, bytes); }
  void end() override;
  void expect(std::size_t offset, std::size_t most) override;
  bool take_arrival() override;
  bool broken() const override { return requests_.over || job_.is_gone(rank_); }

 private:
  void post(const void* message, std::size_t bytes);
  void note(int code);

  Job& job_;
  int rank_;
  int tag_out_;
  int tag_in_;
  Job::Requests& requests_;
  bool ended_ = false;
};

}  // namespace libatoll::engines::mpi
