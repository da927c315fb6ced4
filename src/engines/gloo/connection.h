#pragma once

#include <gloo/transport/context.h>
#include <gloo/transport/device.h>
#include <gloo/transport/unbound_buffer.h>

#include <atomic>

#include "engines/gloo/module.h"

namespace libatoll::engines::gloo {

using Buffer = ::gloo::transport::UnboundBuffer;

/// Gloo's waits all take a limit, and close the pair when it passes.
inline constexpr std::chrono::milliseconds kForEver = std::chrono::years(100);

class GlooDevice final : public Device {
 public:
  explicit GlooDevice(const std::string& host);
  std::shared_ptr<Connection> listen(net::Duration patience) override;

 private:
  std::shared_ptr<::gloo::transport::Device> device_;
};

class GlooConnection final : public Connection {
 public:
  /// Ranks matter only within a context, so both ends take themselves for 0 and the other for this.
  static constexpr int kOther = 1;

  GlooConnection(::gloo::transport::Device& device, net::Duration patience);
  ~GlooConnection() override;

  std::string address() const override { return address_; }
  void aim(std::string other) override { other_ = std::move(other); }

  /// Blocks until it is connected, and throws if it cannot be.
  void connect();
  /// Makes connect() return, if it has yet to. Safe on any thread.
  void interrupt();
  std::unique_ptr<Buffer> wrap(void* data, std::size_t bytes) const {
    return context_->createUnboundBuffer(data, bytes);
  }
  std::unique_ptr<::gloo::transport::Pair>& pair() const { return context_->getPair(kOther); }

 private:
  std::shared_ptr<::gloo::transport::Context> context_;
  std::string address_;
  std::string other_;
  bool called_ = false;
  std::atomic<bool> connected_ = false;
  std::atomic<bool> interrupted_ = false;
};

}  // namespace libatoll::engines::gloo
