#include <fmt/format.h>

#include <csignal>

#include "base/log.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "cli/process.h"

namespace libatoll::cli {

int serve(const CoordinatorOptions& options) {
  log::configure(log::Level::info);
  if (options.slots > 0 && options.peers > options.slots) {
    throw std::invalid_argument(fmt::format("--peers {} could never connect with --slots {}",
                                            options.peers, options.slots));
  }
  if (options.out.empty()) throw std::invalid_argument("--out needs the name of a folder");

  const Signals signals({SIGINT, SIGTERM});
  const HostedCoordinator coordinator(options_for_serve(options));
  std::vector<std::string> addresses;
  for (const net::Address& address : coordinator.invite().addresses)
    addresses.push_back(address.to_string());
  log::info("the coordinator is at {}", fmt::join(addresses, ", "));
  log::info("to join, copy the invite to a machine and run: ATOLL_INVITE={} python train.py",
            coordinator.invite_path());
  signals.next();
  return coordinator.failed() ? 1 : 0;
}

}  // namespace libatoll::cli
