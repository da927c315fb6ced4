#pragma once

#include <string>
#include <vector>

#include "launchers/wait.h"
#include "net/real/fd.h"

namespace libatoll::launchers {

/// A job's coordinator: `atoll coordinate`, in a session of its own, with no file and none of this
/// process's descriptors. Until release() it ends with this object or this process. From then on it
/// ends when its last peer has left.
class CoordinatorProcess {
 public:
  /// Throws Error with what the program said.
  CoordinatorProcess(const std::vector<std::string>& arguments, Wait& wait);
  ~CoordinatorProcess();
  CoordinatorProcess(const CoordinatorProcess&) = delete;
  CoordinatorProcess& operator=(const CoordinatorProcess&) = delete;

  const std::string& invite() const { return invite_; }
  void release();
  /// Makes a successful exit of this process wait for the coordinator's.
  void outlive();

 private:
  net::Fd line_;
  std::string invite_;
  bool released_ = false;
};

}  // namespace libatoll::launchers
