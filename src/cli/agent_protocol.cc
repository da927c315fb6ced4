#include "cli/agent_protocol.h"

#include <fmt/format.h>

#include "atoll/error.h"

namespace libatoll::cli {

std::string Orders::encode() const {
  std::string bytes;
  const auto put = [&](const auto&... fields) { ((bytes += fmt::to_string(fields) + '\0'), ...); };
  put(ATOLL_VERSION, peers.invite, peers.family, peers.guest_invite, peers.first_guest, peers.first,
      peers.count, peers.host, peers.prefix_output, folder, silence, stop_timeout,
      check_coordinator);
  put(peers.restarts.size());
  for (const auto& [number, left] : peers.restarts) put(number, left);
  put(peers.command.size());
  for (const std::string& word : peers.command) put(word);
  put(environment.size());
  for (const auto& [name, value] : environment) put(name, value);
  return bytes;
}

Orders Orders::decode(const std::function<char()>& next_byte) {
  const auto text = [&] {
    std::string field;
    while (const char byte = next_byte()) field += byte;
    return field;
  };
  const auto number = [&] { return std::stoi(text()); };
  // If a login script has read from the input, this field could be the invite. So it is not quoted.
  if (text() != ATOLL_VERSION)
    throw Error("it has Atoll " ATOLL_VERSION "; install the same version on all hosts");
  Orders orders{.peers = {.invite = text(),
                          .family = text(),
                          .guest_invite = text(),
                          .first_guest = number(),
                          .first = number(),
                          .count = number(),
                          .host = text(),
                          .prefix_output = text() == "true"},
                .folder = text(),
                .silence = number(),
                .stop_timeout = std::stod(text()),
                .check_coordinator = text() == "true"};
  for (int left = number(); left > 0; --left) {
    const int peer = number();
    orders.peers.restarts[peer] = number();
  }
  for (int left = number(); left > 0; --left) orders.peers.command.push_back(text());
  for (int left = number(); left > 0; --left) {
    const std::string name = text();
    orders.environment[name] = text();
  }
  return orders;
}

}  // namespace libatoll::cli
