#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "engines/engine.h"
#include "net/conduit.h"

namespace libatoll::engines {

/// A link over a conduit. The loop moves frames between it and two bounded queues.
class NetworkLink final : public Link, public std::enable_shared_from_this<NetworkLink> {
 public:
  /// On the loop. Takes over the conduit's handlers; `closed` runs when the conduit's would.
  static std::shared_ptr<NetworkLink> open(net::Env& env,
                                           const std::shared_ptr<net::Conduit>& conduit,
                                           std::shared_ptr<net::FramePool> pool,
                                           std::function<void(const std::string&)> closed);
  NetworkLink(net::Env& env, const std::shared_ptr<net::Conduit>& conduit,
              std::shared_ptr<net::FramePool> pool)
      : env_(env), conduit_(conduit), pool_(std::move(pool)) {}

  std::byte* reserve(std::size_t bytes) override;
  void send(const net::Header& header, const std::byte* payload) override;
  const net::Header* peek(const std::byte** payload) override;
  void release() override;
  bool closed() const override { return closed_; }
  /// The bandwidth is what this link got outwards, beside whatever else shared the wire.
  LinkFigures figures() const override { return {round_trip_, bytes_per_second_}; }

 private:
  void on_frame(net::Frame frame);
  void on_taken(std::size_t footprint);
  void on_measured(const net::Meter& meter);
  void flush();

  net::Env& env_;
  std::weak_ptr<net::Conduit> conduit_;  // Only the loop touches a conduit, or destroys it.
  std::shared_ptr<net::FramePool> pool_;
  net::Frame reserved_;
  std::atomic<std::size_t> unsent_ = 0;
  std::atomic<bool> closed_ = false;
  std::atomic<double> round_trip_ = 0;
  std::atomic<double> bytes_per_second_ = 0;

  std::mutex mutex_;  // Guards the rest.
  std::vector<net::Frame> outgoing_;
  std::deque<net::Frame> incoming_;
  std::size_t unread_ = 0;
  bool paused_ = false;
};

}  // namespace libatoll::engines
