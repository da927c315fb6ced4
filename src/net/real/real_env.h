#pragma once

#include <map>

#include "net/env.h"
#include "net/real/loop.h"
#include "net/real/shared_memory.h"
#include "net/real/tls.h"

namespace libatoll::net {

/// The machine itself: TLS 1.3 over TCP, the steady clock and the file system.
class RealEnv final : public Env {
 public:
  /// A launcher may run several of its nodes on one machine. Each `node` counts as a host.
  explicit RealEnv(std::string node = {}) : node_(std::move(node)) {}

  Loop& loop() { return loop_; }

  void start() override { loop_.start(); }
  void stop() override { loop_.stop(); }

  Duration now() const override { return std::chrono::steady_clock::now().time_since_epoch(); }
  void post(Task task) override { loop_.post(std::move(task)); }
  std::unique_ptr<Pending> after(Duration delay, Task task) override {
    return loop_.after(delay, std::move(task));
  }
  SharedBell& bell() override { return bell_; }

  std::unique_ptr<Listener> listen(const Address& address, const Identity& identity,
                                   std::function<void(std::unique_ptr<Stream>)> accept) override;
  std::unique_ptr<Pending> dial(const std::vector<Address>& addresses, const Identity& identity,
                                const std::string& fingerprint, Duration limit,
                                std::function<void(Dialed)> done) override;

  Identity make_identity() override { return make_tls_identity(); }
  std::string random_hex(std::size_t bytes) override;
  std::string host_id() const override;

  std::optional<std::string> read_file(const std::string& path, std::size_t limit) override;
  void write_file(const std::string& path, const std::string& content) override;

 private:
  const TlsContext& context_for(const Identity& identity);

  std::string node_;
  SharedBell bell_;
  std::map<std::string, TlsContext> contexts_;  // By fingerprint.
  Loop loop_;
};

}  // namespace libatoll::net
