#pragma once

#include "cli/options.h"
#include "cli/process.h"

namespace libatoll::cli {

/// What a coordinator's folder holds in place of the run, when that is in etcd.
inline constexpr const char* kStandbyFile = "standby.port";

/// Leads a run that is kept in etcd whenever no other coordinator does, until a signal comes. Gives
/// the program's exit status. Throws if the settings are wrong, or etcd does not answer at first.
int stand_by(const CoordinatorOptions& options, const EtcdOptions& etcd, const Signals& signals);

}  // namespace libatoll::cli
