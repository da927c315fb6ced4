#pragma once

#include "simulation/world.h"

namespace libatoll::sim {

/// While it stands, its host can dial but cannot be dialed, as behind NAT. Streams that are open
/// stay so.
class Firewall {
 public:
  enum class Kind { refusing, dropping };

  Firewall(const Host& host, Kind kind);
  ~Firewall();
  Firewall(const Firewall&) = delete;
  Firewall& operator=(const Firewall&) = delete;

 private:
  const Host& host_;
};

}  // namespace libatoll::sim
