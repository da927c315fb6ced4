#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <future>
#include <thread>

#include "atoll/error.h"
#include "base/log.h"
#include "cli/agent_protocol.h"
#include "cli/options.h"
#include "coordinator/invite.h"
#include "net/real/real_env.h"

namespace libatoll::cli {
namespace {

constexpr int kTick = 50;  // In milliseconds.
constexpr int kTicksInASecond = 1000 / kTick;
constexpr int kSecondsForOrders = 30;
constexpr auto kDialTime = std::chrono::seconds(10);
constexpr int kNothing = -1;
constexpr int kClosed = -2;

int read_byte(int milliseconds) {
  pollfd input{STDIN_FILENO, POLLIN, 0};
  if (::poll(&input, 1, milliseconds) <= 0) return kNothing;
  unsigned char byte = 0;
  return ::read(STDIN_FILENO, &byte, 1) == 1 ? byte : kClosed;
}

void report(std::string_view event, const std::string& detail = {}) {
  std::fputs(fmt::format("{}{}\n", event, detail).c_str(), stderr);
}

Orders take_orders() {
  Orders orders = Orders::decode([] {
    const int byte = read_byte(kSecondsForOrders * 1000);
    if (byte < 0) throw Error("no orders came; this command is for `atoll launch --hosts`");
    return static_cast<char>(byte);
  });
  if (::chdir(orders.folder.c_str()) != 0) {
    throw Error(fmt::format("cannot enter {}: {}. Every host needs this folder at the same path",
                            orders.folder, net::last_error()));
  }
  orders.environment["PWD"] = orders.folder;
  for (const auto& [name, value] : orders.environment) ::setenv(name.c_str(), value.c_str(), 1);
  return orders;
}

// Peers would keep trying for ten minutes.
void check_coordinator(const coordinator::Invite& invite) {
  net::RealEnv env;
  std::promise<std::string> error;
  const auto dialing = env.dial(
      invite.addresses, env.make_identity(), invite.fingerprint, kDialTime,
      [&](const net::Dialed& dialed) { error.set_value(dialed.stream ? "" : dialed.error); });
  env.start();
  const std::string reason = error.get_future().get();
  env.stop();
  if (reason.empty()) return;
  throw Error(
      fmt::format("it cannot reach the coordinator ({}). Launch from a machine that all hosts can "
                  "reach, or give --listen and --advertise",
                  reason));
}

// On a thread of its own, since the main one blocks if the output cannot be delivered. Silence is
// counted in ticks, so that time during which this host was frozen does not count.
void obey(const std::stop_token& done, Supervisor& supervisor, int silence) {
  bool paused = false;
  for (int unheard = 0; !done.stop_requested();) {
    const int byte = read_byte(kTick);
    unheard = byte == kNothing && !paused ? unheard + 1 : 0;
    if (byte == kClosed || unheard > silence * kTicksInASecond) {
      supervisor.signal_all(SIGKILL);
      ::_exit(1);
    }
    if (byte <= kHeartbeat) continue;
    paused = byte == SIGSTOP;
    supervisor.signal_all(byte);
  }
}

}  // namespace

int agent() try {
  const Orders orders = take_orders();
  if (orders.check_coordinator)
    check_coordinator(coordinator::Invite::decode(orders.peers.invite, "the orders"));
  Supervisor supervisor(orders.stop_timeout);
  const LocalPeers peers(
      supervisor, orders.peers,
      [](int number, bool succeeded) {
        report(succeeded ? kSucceeded : kDied, std::to_string(number));
      },
      [](int number) { report(kRestarted, std::to_string(number)); });
  const std::jthread listener(obey, std::ref(supervisor), orders.silence);
  report(kStarted);
  return supervisor.run() != 0 ? 1 : 0;
} catch (const std::exception& error) {
  report(kFailed, log::printable(error.what()));
  return 1;
}

}  // namespace libatoll::cli
