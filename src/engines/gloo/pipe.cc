#include "engines/gloo/pipe.h"

#include <gloo/transport/pair.h>

#include "base/thread.h"
#include "engines/pipe_memory.h"

namespace libatoll::engines::gloo {
namespace {

constexpr std::uint64_t kSlot = 0;

// Gloo writes to its socket on the calling thread, and in a way that raises SIGPIPE.
class NoSigpipe {
 public:
  ~NoSigpipe() {
    sigset_t pipe;
    sigemptyset(&pipe);
    sigaddset(&pipe, SIGPIPE);
    const timespec at_once{};
    sigtimedwait(&pipe, nullptr, &at_once);
  }

 private:
  SignalsBlocked blocked_;
};

bool ignores_sigpipe() {
  struct sigaction action{};
  sigaction(SIGPIPE, nullptr, &action);
  return action.sa_handler == SIG_IGN;
}

}  // namespace

GlooPipe::GlooPipe(std::shared_ptr<GlooConnection> connection, std::size_t bytes, Handlers handlers)
    : memory_(make_pipe_memory(bytes)),
      connection_(std::move(connection)),
      buffer_(connection_->wrap(memory(), bytes)),
      last_buffer_(connection_->wrap(&last_, sizeof(last_))),
      handlers_(std::move(handlers)),
      fears_sigpipe_(!ignores_sigpipe()),
      thread_(start_thread("atoll-gloo", [this] { receive(); })) {}

GlooPipe::~GlooPipe() {
  closing_ = true;
  connection_->interrupt();
  buffer_->abortWaitRecv();
  thread_.join();
}

template <class Call>
void GlooPipe::attempt(Call call) {
  if (broken_) return;
  std::optional<NoSigpipe> no_sigpipe;
  if (fears_sigpipe_) no_sigpipe.emplace();
  try {
    call();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The pair has closed. The thread says so, after it has counted what arrived before.
  }
}

void GlooPipe::send(std::size_t offset, std::size_t bytes) {
  if (!ended_) attempt([&] { buffer_->send(GlooConnection::kOther, kSlot, offset, bytes); });
}

void GlooPipe::end() {
  if (!ended_.exchange(true)) attempt([&] { last_buffer_->send(GlooConnection::kOther, kSlot); });
}

void GlooPipe::expect(std::size_t offset, std::size_t most) {
  {
    const std::lock_guard lock(mutex_);
    expected_.push_back(offset);
  }
  attempt([&] { buffer_->recv(GlooConnection::kOther, kSlot, offset, most); });
}

bool GlooPipe::take_arrival() {
  if (arrivals_ == 0) return false;
  --arrivals_;
  return true;
}

// Closing a socket can lose what is still on its way, so an end is answered to say that it came.
void GlooPipe::receive() {
  try {
    connection_->connect();
    handlers_.connected();
    while (!answered_ && buffer_->waitRecv(kForEver)) {
      std::unique_lock lock(mutex_);
      const auto* header = reinterpret_cast<const net::Header*>(memory() + expected_.front());
      expected_.pop_front();
      lock.unlock();
      const bool last = header->kind == kEnd.kind;
      ++arrivals_;
      if (last) {
        answered_ = true;
        end();
      }
      handlers_.arrived();
    }
  } catch (const std::exception& error) {
    broken_ = true;
    if (!closing_) handlers_.broken(error.what());
  }
}

}  // namespace libatoll::engines::gloo
