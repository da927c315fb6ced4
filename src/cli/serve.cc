#include <fmt/format.h>

#include <csignal>

#include "base/log.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "cli/process.h"

namespace libatoll::cli {

int serve(const ServeOptions& options) {
  log::configure(log::Level::info);
  if (options.slots > 0 && options.peers > options.slots) {
    throw std::invalid_argument(fmt::format("--peers {} could never connect with --slots {}",
                                            options.peers, options.slots));
  }
  coordinator::ServerOptions server{.folder = options.out,
                                    .settings = {options.peers, options.slots, options.silence}};
  if (!options.listen.empty()) server.listen = net::Address::parse(options.listen, "--listen");
  if (!options.advertise.empty()) {
    server.advertise = net::Address::parse(options.advertise, "--advertise");
    if (server.advertise->is_wildcard())
      throw std::invalid_argument("--advertise needs a host that peers can dial");
  }

  const Signals signals({SIGINT, SIGTERM});
  const HostedCoordinator coordinator(std::move(server));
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
