// delay_line DEVICE MICROSECONDS: gives each packet of a tun device back to it that much later.
// hosts.py builds and starts it. It prints a line once it is attached, and ends with its parent.

#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <thread>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

// Waking for each packet would cost more than the packet does.
constexpr auto kTick = std::chrono::microseconds(200);

struct Packet {
  Clock::time_point due;
  std::vector<char> bytes;
};

// With offloads, what TCP sends as one burst passes as one packet.
int attach(const char* name) {
  ifreq request{};
  std::strncpy(request.ifr_name, name, IFNAMSIZ - 1);
  request.ifr_flags = IFF_TUN | IFF_NO_PI | IFF_VNET_HDR;
  const int device = ::open("/dev/net/tun", O_RDWR | O_NONBLOCK);
  if (device < 0 || ::ioctl(device, TUNSETIFF, &request) != 0 ||
      ::ioctl(device, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4 | TUN_F_TSO_ECN) != 0) {
    std::perror("cannot make a tun device");
    std::exit(1);
  }
  return device;
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) return 2;
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // Where this is permitted, busy peers cannot stretch the delay.
  const sched_param urgent{.sched_priority = 2};
  ::sched_setscheduler(0, SCHED_FIFO, &urgent);

  const int device = attach(arguments[1]);
  const std::chrono::microseconds delay(std::atol(arguments[2]));
  std::puts("attached");
  std::fflush(stdout);

  std::deque<Packet> line;
  std::array<char, 1 << 17> buffer{};
  for (;;) {
    for (ssize_t bytes = 0; (bytes = ::read(device, buffer.data(), buffer.size())) > 0;) {
      line.push_back({Clock::now() + delay, {buffer.data(), buffer.data() + bytes}});
    }
    for (const auto now = Clock::now(); !line.empty() && line.front().due <= now + kTick / 2;) {
      if (::write(device, line.front().bytes.data(), line.front().bytes.size()) < 0) {
        std::perror("dropped a packet");
      }
      line.pop_front();
    }
    if (line.empty()) {
      pollfd readable{.fd = device, .events = POLLIN};
      ::poll(&readable, 1, -1);
    } else {
      std::this_thread::sleep_for(kTick);
    }
  }
}
