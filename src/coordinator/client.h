#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "coordinator/invite.h"
#include "coordinator/line.h"
#include "net/channel.h"

namespace libatoll::coordinator {

/// A line over the network, which outlives the coordinator: if the connection is lost, it dials
/// again and says what still holds. That, heartbeats and probes are the loop's work, whatever the
/// peer's own thread is doing. Made before the Env starts, and destroyed after it stops.
class Client final : public Line {
 public:
  /// Each time, it dials until a coordinator answers or `patience` runs out. `observe` sees each
  /// message on the loop, before receive() can.
  Client(net::Env& env, net::Identity identity, Invite invite, Hello hello, net::Duration patience,
         std::function<void(const ToPeer&)> observe);

  /// Safe on any thread.
  void send(FromPeer message) override;
  std::vector<ToPeer> receive() override;
  bool closed() const override { return closed_; }
  bool connected() const override { return welcomed_; }
  /// With every address that it has been told of. Only while the Env is stopped.
  const Invite& invite() const { return invite_; }

 private:
  void dial();
  void on_dialed(net::Dialed dialed);
  void retry(const std::string& error);
  void on_closed(const std::string& reason);
  void on_welcome(const Welcome& welcome);
  void on_frame(const net::Frame& frame);
  void deliver(ToPeer message);
  void fail(Failure failure, const std::string& reason);

  net::Env& env_;
  net::Identity identity_;
  Invite invite_;
  Hello hello_;
  net::Duration start_;
  net::Duration patience_;
  std::function<void(const ToPeer&)> observe_;

  // These belong to the loop.
  std::unique_ptr<net::Pending> dialing_;
  std::shared_ptr<net::Channel> channel_;
  net::Duration pause_;
  net::Duration silence_ = std::chrono::seconds(10);
  Recap recap_;
  bool leaving_ = false;
  bool warned_ = false;

  std::mutex mutex_;  // Guards arrived_.
  std::vector<ToPeer> arrived_;
  std::atomic<bool> any_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<bool> welcomed_ = false;  // On this connection.
};

}  // namespace libatoll::coordinator
