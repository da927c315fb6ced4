#pragma once

#include <functional>
#include <memory>
#include <string>

#include "engines/engine.h"

namespace libatoll::engines {

class LocalPort;

/// What any engine is made from.
struct EngineSetup {
  net::Env& env;
  net::Identity identity;
  net::Address listen;
  std::unique_ptr<LocalPort> local;  ///< Null to share no memory.
  /// Tells the coordinator of a link that does not work. Safe on any thread.
  std::function<void(const coordinator::Broken&)> report;
  bool tunnels = true;  ///< Whether a stream may go through a relay.
};

/// The mpi engine, but for peers on one host, which share memory as in the stream engine.
inline constexpr const char* kMpiBetweenHosts = "mpi-between-hosts";

/// Throws std::invalid_argument for an unknown name, and for an engine that is missing an Error
/// that says what to install.
std::unique_ptr<Engine> open_engine(const std::string& name, EngineSetup setup);

}  // namespace libatoll::engines
