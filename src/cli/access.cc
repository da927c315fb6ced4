// `atoll invite` and `atoll ban`.

#include <fmt/core.h>
#include <unistd.h>

#include <ctime>
#include <map>

#include "base/log.h"
#include "cli/hosted_coordinator.h"
#include "cli/options.h"
#include "cli/standby.h"
#include "coordinator/client.h"
#include "coordinator/grants.h"

namespace libatoll::cli {
namespace {

constexpr auto kTimeToBan = std::chrono::seconds(20);
constexpr double kLongestValidity = 100 * 365.25 * 86'400;

coordinator::Invite first_invite(const coordinator::Store& store, const std::string& folder) {
  if (const auto invite = store.load_invite()) return *invite;
  throw Error(fmt::format("{} holds no {}; give the folder of `atoll serve --out`", folder,
                          coordinator::kInviteFile));
}

void check_name(const std::string& name) {
  if (name.size() > coordinator::kLongestName) {
    throw std::invalid_argument(
        fmt::format("a name may have at most {} bytes", coordinator::kLongestName));
  }
}

std::int64_t expiry(const std::string& text) {
  if (text.empty()) return 0;
  const std::map<std::string, double> units{
      {"s", 1}, {"m", 60}, {"h", 3600}, {"d", 86'400}, {"w", 604'800}};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  const double seconds = units.contains(end) ? number * units.at(end) : 0;
  if (!(seconds >= 1 && seconds <= kLongestValidity)) {
    throw std::invalid_argument(
        "--expires takes a time from a second to 100 years, such as 90s, 30m, 12h, 7d or 2w");
  }
  return std::time(nullptr) + static_cast<std::int64_t>(seconds);
}

std::string ask_to_ban(net::RealEnv& env, const coordinator::Invite& invite,
                       const std::string& name) {
  coordinator::Client client(env, env.make_identity(), invite, {.bans = name}, kTimeToBan,
                             [](const coordinator::ToPeer&) {});
  env.start();
  for (std::uint32_t seen = env.bell().count(); !client.closed(); seen = env.bell().count())
    env.bell().wait(seen, std::chrono::milliseconds(100));
  env.stop();
  const auto answer = std::get<coordinator::Dismissal>(client.receive().back());
  if (answer.failure != coordinator::Failure::again) throw Error(answer.reason);
  return answer.reason;
}

// Gives nothing if a coordinator has the folder, or the run is in etcd.
net::Fd lock_if_idle(const std::string& folder) {
  if (::access(fmt::format("{}/{}", folder, kStandbyFile).c_str(), F_OK) == 0) return {};
  try {
    return lock_folder(folder);
  } catch (const Error&) {
    return {};
  }
}

}  // namespace

int invite(const InviteOptions& options) {
  check_name(options.name);
  net::RealEnv env;
  const coordinator::Store store(coordinator::folder_shelf(env, options.folder));
  const coordinator::Grant grant{
      .guest = options.role == "guest", .name = options.name, .expires = expiry(options.expires)};
  fmt::print("{}\n",
             derive_invite(first_invite(store, options.folder), grant, env.random_hex(8)).encode());
  return 0;
}

int ban(const std::string& folder, const std::string& name) {
  log::configure(log::Level::warning);
  check_name(name);
  net::RealEnv env;
  coordinator::Store store(coordinator::folder_shelf(env, folder));
  const coordinator::Invite invite = first_invite(store, folder);
  const net::Fd lock = lock_if_idle(folder);
  std::string outcome;
  if (auto ledger = lock ? store.load_ledger() : std::nullopt) {
    outcome = ban_name(*ledger, name);
    store.save(*ledger);
  } else {
    outcome = ask_to_ban(env, invite, name);
  }
  fmt::print("{}\n", log::printable(outcome));
  return 0;
}

}  // namespace libatoll::cli
