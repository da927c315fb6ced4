#pragma once

#include <deque>
#include <memory>

#include "net/channel.h"
#include "net/conduit.h"

namespace libatoll::net {

/// A conduit that outlives its channels. It has one at a time, its carrier. The sender keeps each
/// frame until it has a receipt, and on a new carrier goes on from where the receiver stands.
///
/// Receipts travel among the frames, so a carrier is never paused. What bounds the receiver's
/// memory is that it gives receipts only for the frames that it has passed on.
class Tether final : public Conduit, public std::enable_shared_from_this<Tether> {
 public:
  /// For whoever finds the carriers.
  struct Keeper {
    /// The carrier broke or fell silent. The tether waits for attach() or close().
    std::function<void(const std::string& reason)> adrift;
    std::function<void(const Frame&)> noted;
  };

  Tether(Env& env, std::shared_ptr<FramePool> pool, Duration silence, Keeper keeper)
      : env_(env), pool_(std::move(pool)), silence_(silence), keeper_(std::move(keeper)) {}

  /// Takes over the channel's handlers, resumes it, and closes the carrier before it. Both ends
  /// must attach the same channels in the same order, though either may skip some.
  void attach(std::shared_ptr<Channel> channel);
  bool carried() const { return carrier_ != nullptr; }
  /// Sends a text frame to the other keeper. It is lost if the carrier is.
  void note(Frame frame);
  void close(const std::string& reason) override;

  void send(std::vector<Frame> frames) override;
  void resume() override;
  void finish() override;
  bool finishing() const { return finishing_; }

 private:
  void dispatch();
  Frame copy_of(const Frame& frame) const;
  void on_frame(Frame frame);
  void on_receipt(std::uint64_t count);
  void on_end();
  void deliver();
  void send_receipt();
  void expect_progress();

  Env& env_;
  std::shared_ptr<FramePool> pool_;
  Duration silence_;
  Keeper keeper_;
  std::shared_ptr<Channel> carrier_;
  Duration attached_{};
  Duration round_trip_{};
  std::unique_ptr<Pending> deadline_;

  std::deque<Frame> outgoing_;
  std::deque<Frame> kept_;           // Sent, with no receipt yet.
  std::optional<std::size_t> next_;  // Of kept_, on this carrier. Its first receipt says.
  std::size_t kept_bytes_ = 0;
  std::uint64_t confirmed_ = 0;
  std::uint64_t confirmed_bytes_ = 0;

  std::deque<Frame> held_;  // Arrived during a pause.
  std::size_t held_bytes_ = 0;
  std::uint64_t delivered_ = 0;
  std::size_t owed_bytes_ = 0;  // Delivered since the last receipt.

  bool finishing_ = false;
  bool ended_ = false;  // The other end sends and reads no more.
  bool closed_ = false;
};

}  // namespace libatoll::net
