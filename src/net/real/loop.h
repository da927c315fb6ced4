#pragma once

#include <memory>
#include <string>
#include <vector>

#include "net/env.h"
#include "net/real/fd.h"

namespace libatoll::net {

/// The communication thread: an Asio event loop. It takes no signals. Threading rules are Env's.
class Loop {
 public:
  Loop();
  ~Loop();

  void start();
  void stop();
  void post(Task task);
  std::unique_ptr<Pending> after(Duration delay, Task task);
  /// Gives the numeric addresses of a host, or none and the reason.
  std::unique_ptr<Pending> resolve(
      const std::string& host,
      std::function<void(const std::vector<std::string>& hosts, const std::string& error)> done);

 private:
  friend class Socket;
  struct State;
  std::unique_ptr<State> state_;
};

/// A non-blocking descriptor on a loop.
class Socket {
 public:
  Socket(Loop& loop, Fd fd);
  ~Socket();
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;

  int fd() const { return fd_.get(); }

  /// `ready` runs once after each await_*(). It may destroy the socket.
  void watch(Task ready);
  void await_readable();
  void await_writable();

 private:
  struct State;
  Fd fd_;
  std::shared_ptr<State> state_;
};

/// Hands over each connection that arrives on a listening socket.
class Acceptor {
 public:
  Acceptor(Loop& loop, Fd listening, std::function<void(Fd)> accept);
  int fd() const { return socket_.fd(); }

 private:
  void accept_one();

  Loop& loop_;
  Socket socket_;
  std::function<void(Fd)> accept_;
  std::unique_ptr<Pending> retry_;
};

}  // namespace libatoll::net
