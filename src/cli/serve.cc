#include <fmt/format.h>
#include <unistd.h>

#include <csignal>

#include "base/log.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "cli/standby.h"

namespace libatoll::cli {

int serve(const CoordinatorOptions& options, const EtcdOptions& etcd) {
  log::configure(log::Level::info);
  if (options.slots > 0 && options.peers > options.slots) {
    throw std::invalid_argument(fmt::format("--peers {} could never connect with --slots {}",
                                            options.peers, options.slots));
  }
  if (options.out.empty()) throw std::invalid_argument("--out needs the name of a folder");

  const Signals signals({SIGINT, SIGTERM});
  if (!etcd.urls.empty()) return stand_by(options, etcd, signals);
  if (::access(fmt::format("{}/{}", options.out, kStandbyFile).c_str(), F_OK) == 0)
    throw Error(options.out +
                " belongs to a run that is in etcd; give --etcd, or use a new folder");
  const HostedCoordinator coordinator(options_for_serve(options));
  log::info("the coordinator is at {}", describe(coordinator.invite().addresses));
  explain_joining(coordinator.invite_path());
  signals.next();
  return coordinator.failed() ? 1 : 0;
}

}  // namespace libatoll::cli
