#include "net/real/tcp_socket.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>

namespace libatoll::net {
namespace {

constexpr std::uint32_t kFirstWindow = 10;  // In segments.

std::string control_of(int fd) {
  std::array<char, 17> name{};
  socklen_t length = name.size() - 1;
  ::getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name.data(), &length);
  return name.data();
}

bool set_control(int fd, std::string_view name) {
  return ::setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

bool has_usual_control(int fd) {
  const std::string control = control_of(fd);
  return control == "cubic" || control == "reno";
}

// The kernel halves the window for each timeout that a pause has lasted, but only at the next
// write.
std::uint32_t window_at_next_write(int fd, const tcp_info& info) {
  const std::uint64_t timeouts =
      std::uint64_t{info.tcpi_last_data_sent} * 1000 / std::max(info.tcpi_rto, 1U);
  if (timeouts == 0 || info.tcpi_unacked > 0 || !has_usual_control(fd)) return info.tcpi_snd_cwnd;
  return std::max(info.tcpi_snd_cwnd >> std::min<std::uint64_t>(timeouts, 31),
                  std::min(info.tcpi_snd_cwnd, kFirstWindow));
}

}  // namespace

// The usual controls take each lost packet for a full path, and start again from their first window
// after a pause. BBR does neither, but it all but stops for 200 ms in every 10 s, which holds up a
// whole collective. That is a good trade only on a long link.
void choose_congestion_control(int fd) {
  if (traffic_of(fd).least_round_trip >= kLongRoundTrip) {
    if (has_usual_control(fd)) set_control(fd, "bbr");
  } else if (control_of(fd) == "bbr" && !set_control(fd, "cubic")) {
    set_control(fd, "reno");
  }
}

// An older kernel fills fewer fields, and leaves the rest 0.
Traffic traffic_of(int fd) {
  using std::chrono::microseconds;
  tcp_info info{};
  socklen_t length = sizeof(info);
  if (::getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &length) != 0) return {};

  const std::size_t segment = info.tcpi_snd_mss;
  const std::size_t window = window_at_next_write(fd, info) * segment;
  return {
      // Before its first sample, the least is the largest number.
      .least_round_trip = microseconds(
          info.tcpi_min_rtt == 0 ? info.tcpi_rtt : std::min(info.tcpi_min_rtt, info.tcpi_rtt)),
      .round_trip = microseconds(info.tcpi_rtt),
      .delivered = info.tcpi_bytes_acked + info.tcpi_sacked * segment,
      .unsent = info.tcpi_notsent_bytes,
      .in_flight = (info.tcpi_unacked - std::min(info.tcpi_unacked, info.tcpi_sacked)) * segment,
      .window = info.tcpi_snd_wnd == 0 ? window : std::min<std::size_t>(window, info.tcpi_snd_wnd),
      .pace = static_cast<double>(info.tcpi_pacing_rate),
  };
}

}  // namespace libatoll::net
