#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "engines/engine.h"
#include "net/channel.h"

namespace libatoll::engines {

/// A link over a channel. The loop moves frames between the channel and two bounded queues.
class NetworkLink final : public Link, public std::enable_shared_from_this<NetworkLink> {
 public:
  /// On the loop. Takes over the channel's handlers; `closed` runs when the channel's would.
  static std::shared_ptr<NetworkLink> open(net::Env& env,
                                           const std::shared_ptr<net::Channel>& channel,
                                           std::shared_ptr<net::FramePool> pool,
                                           std::function<void(const std::string&)> closed);
  NetworkLink(net::Env& env, const std::shared_ptr<net::Channel>& channel,
              std::shared_ptr<net::FramePool> pool)
      : env_(env), channel_(channel), pool_(std::move(pool)) {}

  std::byte* reserve(std::size_t bytes) override;
  void send(const net::Header& header, const std::byte* payload) override;
  const net::Header* peek(const std::byte** payload) override;
  void release() override;
  bool closed() const override { return closed_; }

 private:
  void on_frame(net::Frame frame);
  void on_sent(net::Frame frame);
  void flush();

  net::Env& env_;
  std::weak_ptr<net::Channel> channel_;  // Only the loop touches a channel, or destroys it.
  std::shared_ptr<net::FramePool> pool_;
  net::Frame reserved_;
  std::atomic<std::size_t> unsent_ = 0;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;  // Guards the rest.
  std::vector<net::Frame> outgoing_;
  std::deque<net::Frame> incoming_;
  std::size_t unread_ = 0;
  bool paused_ = false;
};

}  // namespace libatoll::engines
