#pragma once

#include <functional>
#include <string>
#include <utility>

namespace libatoll::net {

/// An open file descriptor that no forked child keeps. A child that did, such as a data loader's
/// worker, would hold a dead parent's connections open.
class Fd {
 public:
  Fd() = default;
  /// Takes what `open` returns, and leaves errno as it set it. No fork can come in between.
  explicit Fd(const std::function<int()>& open);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Fd();

  explicit operator bool() const { return number_ >= 0; }
  int get() const { return number_; }

 private:
  int number_ = -1;
};

/// Whether the other end of a Unix socket runs as this process's user.
bool same_user(const Fd& socket);

/// Counts the forks between the first process and this one. Cheaper than comparing process ids.
unsigned fork_depth();

/// What errno says.
std::string last_error();

}  // namespace libatoll::net
