#include "cli/hosted_coordinator.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "atoll/error.h"
#include "base/descriptors.h"
#include "base/log.h"
#include "launchers/bootstrap.h"

namespace libatoll::cli {
namespace {

// Long enough for the peers to be told why.
constexpr auto kTimeToFail = std::chrono::milliseconds(500);
constexpr std::size_t kMostDescriptors = 1 << 17;

}  // namespace

net::Fd lock_folder(const std::string& folder) {
  if (folder.empty()) return {};
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw Error(fmt::format("cannot create the folder {}: {}", folder, error.message()));
  net::Fd fd([&] { return ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  if (!fd) throw Error(fmt::format("cannot open the folder {}: {}", folder, net::last_error()));
  if (::flock(fd.get(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    throw Error(fmt::format("another coordinator is running in {}", folder));
  }
  return fd;
}

std::string describe(const std::vector<net::Address>& addresses) {
  std::vector<std::string> texts(addresses.size());
  std::ranges::transform(addresses, texts.begin(), &net::Address::to_string);
  return fmt::format("{}", fmt::join(texts, ", "));
}

void explain_joining(const std::string& invite_path) {
  log::info("to join, copy the invite to a machine and run: ATOLL_INVITE={} python train.py",
            invite_path);
}

coordinator::ServerOptions options_for_serve(const CoordinatorOptions& options) {
  coordinator::ServerOptions server{.folder = options.out,
                                    .settings = {options.peers, options.slots, options.silence}};
  if (!options.listen.empty()) server.listen = net::Address::parse(options.listen, "--listen");
  if (!options.advertise.empty()) {
    server.advertise = net::Address::parse(options.advertise, "--advertise");
    if (server.advertise->is_wildcard())
      throw std::invalid_argument("--advertise needs a host that peers can dial");
  }
  return server;
}

coordinator::ServerOptions options_for_launch(const CoordinatorOptions& options) {
  coordinator::ServerOptions server = options_for_serve(options);
  server.settings.launched = true;
  server.settings.peers -= options.guests;
  for (int slot = 0; slot < options.peers; ++slot) {
    server.names.push_back(launchers::peer_name(slot));
    if (slot >= server.settings.peers) server.settings.guests.insert(server.names.back());
  }
  return server;
}

HostedCoordinator::HostedCoordinator(coordinator::ServerOptions options,
                                     const std::vector<net::Address>& standbys)
    : lock_(options.shelf ? net::Fd{} : lock_folder(options.folder)) {
  allow_descriptors(kMostDescriptors);
  options.on_failure = [this](const std::string& reason) {
    log::write(log::Level::error, reason);
    failed_ = true;
    stopping_ = env_.after(kTimeToFail, [] { ::kill(::getpid(), SIGTERM); });
  };
  const char* place = options.shelf ? "etcd" : "this folder";
  server_ = std::make_unique<coordinator::Server>(env_, std::move(options));
  if (!standbys.empty()) server_->set_standbys(standbys);
  for (const coordinator::Progress& run : server_->ledger().runs) {
    if (!run.begun()) continue;
    log::info("{} holds a run that {} round {}", place, run.finished ? "finished with" : "reached",
              run.round);
  }
  env_.start();
}

}  // namespace libatoll::cli
