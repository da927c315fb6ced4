#include "net/real/loop.h"

#include <sys/socket.h>

#include <asio/executor_work_guard.hpp>
#include <asio/io_context.hpp>
#include <asio/ip/tcp.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <atomic>
#include <thread>

#include "base/log.h"
#include "base/thread.h"

namespace libatoll::net {
namespace {

// Asio may already have queued a completion when its source is destroyed, so each completion
// checks that the source still exists.
template <class Source>
struct Cancellable : Pending {
  explicit Cancellable(asio::io_context& context) : source(std::make_shared<Source>(context)) {}
  std::weak_ptr<void> token() const { return source; }
  std::shared_ptr<Source> source;
};

}  // namespace

struct Loop::State {
  asio::io_context context{1};
  asio::executor_work_guard<asio::io_context::executor_type> work{context.get_executor()};
  std::thread thread;
  std::atomic<unsigned> stops = 0;
};

Loop::Loop() : state_(std::make_unique<State>()) {}
Loop::~Loop() { stop(); }

void Loop::start() {
  state_->context.restart();
  state_->thread = start_thread("atoll-net", [this] { state_->context.run(); });
}

void Loop::stop() {
  state_->context.stop();
  if (state_->thread.joinable()) state_->thread.join();
  ++state_->stops;
}

void Loop::post(Task task) {
  asio::post(state_->context,
             [&stops = state_->stops, then = state_->stops.load(), task = std::move(task)] {
               if (stops == then) task();
             });
}

std::unique_ptr<Pending> Loop::after(Duration delay, Task task) {
  auto timer = std::make_unique<Cancellable<asio::steady_timer>>(state_->context);
  timer->source->expires_after(delay);
  timer->source->async_wait([token = timer->token(), task = std::move(task)](asio::error_code) {
    if (!token.expired()) task();
  });
  return timer;
}

std::unique_ptr<Pending> Loop::resolve(
    const std::string& host,
    std::function<void(const std::vector<std::string>&, const std::string&)> done) {
  asio::error_code not_numeric;
  asio::ip::make_address(host, not_numeric);
  if (!not_numeric) return after({}, [host, done = std::move(done)] { done({host}, ""); });

  using Resolver = asio::ip::tcp::resolver;
  auto lookup = std::make_unique<Cancellable<Resolver>>(state_->context);
  lookup->source->async_resolve(host, "0", Resolver::numeric_service,
                                [token = lookup->token(), done = std::move(done)](
                                    asio::error_code error, const Resolver::results_type& found) {
                                  if (token.expired()) return;
                                  std::vector<std::string> hosts;
                                  for (const auto& entry : found)
                                    hosts.push_back(entry.endpoint().address().to_string());
                                  done(hosts, error.message());
                                });
  return lookup;
}

struct Socket::State : std::enable_shared_from_this<State> {
  using Descriptor = asio::posix::stream_descriptor;

  State(asio::io_context& context, int fd) : descriptor(context, fd) {}

  void await(Descriptor::wait_type what, bool State::* armed) {
    if (std::exchange(this->*armed, true)) return;
    descriptor.async_wait(what, [weak = weak_from_this(), armed](asio::error_code) {
      const auto self = weak.lock();
      if (!self) return;
      (*self).*armed = false;
      const Task task = self->ready;
      if (task) task();
    });
  }

  Descriptor descriptor;
  Task ready;
  bool reading = false;
  bool writing = false;
};

Socket::Socket(Loop& loop, Fd fd)
    : fd_(std::move(fd)), state_(std::make_shared<State>(loop.state_->context, fd_.get())) {}

Socket::~Socket() { state_->descriptor.release(); }

void Socket::watch(Task ready) { state_->ready = std::move(ready); }
void Socket::await_readable() { state_->await(State::Descriptor::wait_read, &State::reading); }
void Socket::await_writable() { state_->await(State::Descriptor::wait_write, &State::writing); }

Acceptor::Acceptor(Loop& loop, Fd listening, std::function<void(Fd)> accept)
    : loop_(loop), socket_(loop, std::move(listening)), accept_(std::move(accept)) {
  socket_.watch([this] { accept_one(); });
  socket_.await_readable();
}

void Acceptor::accept_one() {
  Fd accepted([this] { return ::accept4(fd(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (!accepted && (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM)) {
    // The socket stays readable, so waiting on it would spin.
    log::warning("cannot accept a connection: {}", last_error());
    retry_ = loop_.after(std::chrono::seconds(1), [this] { accept_one(); });
    return;
  }
  socket_.await_readable();
  if (accepted) accept_(std::move(accepted));
}

}  // namespace libatoll::net
