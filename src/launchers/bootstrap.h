#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <string>

#include "coordinator/invite.h"
#include "launchers/coordinator_process.h"
#include "launchers/job.h"

namespace libatoll::launchers {

/// The name that gives a peer the slot with this number, in a run that was launched.
std::string peer_name(int slot);

/// Turns a job into a run: rank 0 starts a coordinator, and every process gets its invite.
class Bootstrap {
 public:
  /// Every process of the job makes one, even if it has met a `failure`, which this then throws. If
  /// rank 0 fails, all throw. `listen` and `advertise` are hosts for the coordinator, or empty.
  Bootstrap(const Job& job, const std::string& listen, const std::string& advertise,
            std::exception_ptr failure, Wait& wait);
  /// Call it when this peer has left the run.
  ~Bootstrap();

  const coordinator::Invite& invite() const { return invite_; }
  /// Until this is called, the coordinator ends with this object.
  void on_joined();

 private:
  std::optional<CoordinatorProcess> coordinator_;
  coordinator::Invite invite_;
  bool must_outlive_ = false;
  bool joined_ = false;
};

}  // namespace libatoll::launchers
