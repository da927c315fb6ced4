#include "coordinator/relay.h"

#include <algorithm>

namespace libatoll::coordinator {
namespace {

constexpr std::size_t kMostTunnels = 2048;  // For every pair of 64 peers.
constexpr std::size_t kMostDeparted = 256;

}  // namespace

Relay::Relay(net::Env& env) : relay_(env, kMostTunnels, std::bind_front(&Relay::serves, this)) {}

void Relay::dismiss(const std::string& fingerprint) {
  if (guests_.extract(fingerprint)) return relay_.review();
  present_.extract(fingerprint);
  if (departed_.size() == kMostDeparted) departed_.pop_front();
  departed_.push_back(fingerprint);
  relay_.review();
}

bool Relay::serves(const std::string& from, const std::string& to) const {
  return present_.contains(from) ||
         (present_.contains(to) &&
          (guests_.contains(from) || std::ranges::count(departed_, from) > 0));
}

}  // namespace libatoll::coordinator
