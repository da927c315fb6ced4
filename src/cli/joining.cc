#include "cli/joining.h"

#include <fmt/core.h>
#include <unistd.h>

#include <array>
#include <thread>

#include "atoll/error.h"
#include "base/log.h"
#include "cli/supervisor.h"
#include "coordinator/invite.h"
#include "net/real/real_env.h"

namespace libatoll::cli {
namespace {

constexpr auto kTimeForInvite = std::chrono::minutes(10);
// A peer's name has at most 128 bytes, with its number.
constexpr std::size_t kLongestFamily = 120;

}  // namespace

std::string read_invite(const std::string& path) {
  using coordinator::Invite;
  const bool awaited = path.ends_with(".invite");
  if (::access(path.c_str(), F_OK) != 0 && !awaited &&
      (Invite::looks_like(path) || path.find("atoll1-") != std::string::npos)) {
    throw Refused(
        "--invite takes the name of a file, and not the invite itself, which every user of this "
        "machine could read in the list of processes");
  }
  net::RealEnv env;
  const net::Duration deadline = env.now() + kTimeForInvite;
  for (bool first = true;; first = false) {
    if (const auto text = env.read_file(path, coordinator::kMaxInviteBytes))
      return Invite::decode(*text, path).encode();
    const std::string missing = "there is no invite at " + log::printable(path);
    if (!awaited || env.now() >= deadline) throw Error(missing);
    if (first) say(missing + "; waiting for `atoll serve` to write it");
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
}

std::string family_name(const std::string& given) {
  if (given.size() > kLongestFamily || log::printable(given) != given) {
    throw std::invalid_argument(
        fmt::format("--name may have at most {} bytes, and no control character", kLongestFamily));
  }
  if (!given.empty()) return given;
  // Containers and cloned machines share host names, so that part is only for people to read.
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  const std::string name = host.data();
  return fmt::format("{}-{}", log::printable(name.substr(0, name.find('.'))).substr(0, 32),
                     net::RealEnv().random_hex(4));
}

}  // namespace libatoll::cli
