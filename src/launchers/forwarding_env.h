#pragma once

#include "net/real/real_env.h"

namespace libatoll::launchers {

/// The machine itself, as a base for an Env that differs from it in a few calls.
class ForwardingEnv : public net::Env {
 public:
  net::RealEnv& real() { return real_; }

  void start() override { real_.start(); }
  void stop() override { real_.stop(); }
  net::Duration now() const override { return real_.now(); }
  void post(net::Task task) override { real_.post(std::move(task)); }
  std::unique_ptr<net::Pending> after(net::Duration delay, net::Task task) override {
    return real_.after(delay, std::move(task));
  }
  net::Bell& bell() override { return real_.bell(); }

  std::unique_ptr<net::Listener> listen(
      const net::Address& address, const net::Identity& identity,
      std::function<void(std::unique_ptr<net::Stream>)> accept) override {
    return real_.listen(address, identity, std::move(accept));
  }
  std::unique_ptr<net::Pending> dial(const std::vector<net::Address>& addresses,
                                     const net::Identity& identity, const std::string& fingerprint,
                                     net::Duration limit,
                                     std::function<void(net::Dialed)> done) override {
    return real_.dial(addresses, identity, fingerprint, limit, std::move(done));
  }

  net::Identity make_identity() override { return real_.make_identity(); }
  std::string random_hex(std::size_t bytes) override { return real_.random_hex(bytes); }
  std::string host_id() const override { return real_.host_id(); }
  std::optional<std::string> read_file(const std::string& path, std::size_t limit) override {
    return real_.read_file(path, limit);
  }
  void write_file(const std::string& path, const std::string& content) override {
    real_.write_file(path, content);
  }

 private:
  net::RealEnv real_;
};

}  // namespace libatoll::launchers
