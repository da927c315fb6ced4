#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>

#include "net/channel.h"
#include "net/tunnel.h"

namespace libatoll::net {

/// The middle of tunnels: joins two callers that ask for each other, and copies their bytes. It
/// belongs to the loop.
///
/// It holds one small buffer for each direction, and reads only when that is empty, so a slow
/// receiver slows its sender. A busy tunnel yields the loop after every few buffers.
class Relay {
 public:
  /// Whether it serves the caller with one fingerprint who asks for the other.
  using Policy = std::function<bool(const std::string& from, const std::string& to)>;

  Relay(Env& env, std::size_t most_tunnels, Policy serves);
  ~Relay();

  /// Takes over a channel whose first frame was `request`. A caller may wait twice `silence` for
  /// the other, and a tunnel may be silent for as long.
  void serve(std::shared_ptr<Channel> channel, const Frame& request, Duration silence);
  /// Sends away those who wait and whom the policy no longer serves. Tunnels stay.
  void review();
  void close_all();

 private:
  class Splice;
  using Ends = std::pair<std::string, std::string>;  // From and to.

  void refuse(std::shared_ptr<Channel> channel, Verdict verdict);

  Env& env_;
  std::size_t most_tunnels_;
  Policy serves_;
  std::map<Ends, std::shared_ptr<Channel>> waiting_;
  std::map<std::uint64_t, std::shared_ptr<Channel>> refused_;  // Oldest first.
  std::uint64_t refusals_ = 0;
  std::list<std::unique_ptr<Splice>> splices_;
};

}  // namespace libatoll::net
