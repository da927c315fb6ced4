#pragma once

#include <deque>
#include <mutex>
#include <thread>

#include "engines/gloo/connection.h"

namespace libatoll::engines::gloo {

/// A pipe over one Gloo pair. Gloo cannot be asked whether a message has come, so a thread waits.
class GlooPipe final : public ThreadedPipe {
 public:
  GlooPipe(std::shared_ptr<GlooConnection> connection, std::size_t bytes, Handlers handlers);
  ~GlooPipe() override;

  std::byte* memory() override { return memory_.get(); }
  void send(std::size_t offset, std::size_t bytes) override;
  void end() override;
  void expect(std::size_t offset, std::size_t most) override;
  bool take_arrival() override;
  bool broken() const override { return broken_; }
  bool finished() const override { return broken_ || answered_; }

 private:
  template <class Call>
  void attempt(Call call);
  void receive();

  std::shared_ptr<std::byte> memory_;
  net::Header last_ = kEnd;
  std::shared_ptr<GlooConnection> connection_;
  std::unique_ptr<Buffer> buffer_;
  std::unique_ptr<Buffer> last_buffer_;
  Handlers handlers_;
  bool fears_sigpipe_;
  std::atomic<std::size_t> arrivals_ = 0;
  std::atomic<bool> ended_ = false;
  std::atomic<bool> answered_ = false;
  std::atomic<bool> broken_ = false;
  std::atomic<bool> closing_ = false;

  std::mutex mutex_;  // Guards expected_.
  std::deque<std::size_t> expected_;
  std::thread thread_;
};

}  // namespace libatoll::engines::gloo
