#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>

#include "engines/engine.h"
#include "engines/pipe.h"

namespace libatoll::engines::gloo {

/// One end of a Gloo pair, which listens until the other end calls. Each has a context to itself,
/// since Gloo closes all the pairs of a context when one of them fails.
class Connection {
 public:
  virtual ~Connection() = default;
  /// For the other end.
  virtual std::string address() const = 0;
  /// Where the other end is. The first use then connects.
  virtual void aim(std::string other) = 0;
};

/// A pipe whose own thread waits in Gloo. It answers the other's end with its own.
class ThreadedPipe : public Pipe {
 public:
  /// These run on that thread.
  struct Handlers {
    net::Task connected;  ///< The pipe may be used from then on.
    net::Task arrived;
    std::function<void(const std::string& reason)> broken;
  };

  /// Whether the other end has all that was sent, or will never take it. Safe on any thread.
  virtual bool finished() const = 0;
};

/// One of Gloo's collectives, on a thread of its own.
class Collective {
 public:
  /// out[i] = op(a[i], b[i])
  using Reduce = std::function<void(void* out, const void* a, const void* b, std::size_t count)>;
  enum class State { running, done, failed };

  /// Stops it. Unless it was done, its connections are of no further use.
  virtual ~Collective() = default;
  virtual State state() const = 0;
  /// Once it has failed: the rank with which it did, and why.
  virtual std::pair<std::size_t, std::string> failure() const = 0;
};

/// Gloo's thread and event loop for one address of this host.
class Device {
 public:
  virtual ~Device() = default;
  /// Connecting may take a few times `patience`. Nothing else ever times out.
  virtual std::shared_ptr<Connection> listen(net::Duration patience) = 0;
};

/// What the core gets from the Gloo module.
class Module {
 public:
  virtual std::unique_ptr<Device> open_device(const std::string& host) const = 0;

  /// A pipe with `bytes` of memory.
  virtual std::unique_ptr<ThreadedPipe> open_pipe(std::shared_ptr<Connection> connection,
                                                  std::size_t bytes,
                                                  ThreadedPipe::Handlers handlers) const = 0;

  virtual bool offers(const NativeCall& call) const = 0;
  /// `connections` are by rank, with null for this peer's. `finished` runs when the state changes.
  virtual std::unique_ptr<Collective> start(const NativeCall& call,
                                            std::vector<std::shared_ptr<Connection>> connections,
                                            Collective::Reduce reduce,
                                            net::Task finished) const = 0;

 protected:
  ~Module() = default;
};

/// Throws an Error that says what to install.
const Module& load();

}  // namespace libatoll::engines::gloo
