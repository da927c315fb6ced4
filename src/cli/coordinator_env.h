#pragma once

#include <map>

#include "launchers/forwarding_env.h"

namespace libatoll::cli {

/// The machine as a coordinator sees it. It counts the connections, and can keep the files in
/// memory, where they go with the process however that ends. It belongs to the loop.
class CoordinatorEnv final : public launchers::ForwardingEnv {
 public:
  explicit CoordinatorEnv(bool in_memory) : in_memory_(in_memory) {}

  /// Runs `task` as soon as there is no connection.
  void when_idle(net::Task task);

  std::unique_ptr<net::Listener> listen(
      const net::Address& address, const net::Identity& identity,
      std::function<void(std::unique_ptr<net::Stream>)> accept) override;
  std::optional<std::string> read_file(const std::string& path, std::size_t limit) override;
  void write_file(const std::string& path, const std::string& content) override;

 private:
  class CountedStream;

  bool in_memory_;
  std::map<std::string, std::string> files_;
  int connections_ = 0;
  net::Task on_idle_;
};

}  // namespace libatoll::cli
