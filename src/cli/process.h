#pragma once

#include <sys/types.h>

#include <chrono>
#include <initializer_list>
#include <map>
#include <string>
#include <vector>

#include "net/real/fd.h"

namespace libatoll::cli {

std::string own_program();

/// The Python of the environment that this program is installed in, or else the one on PATH.
std::string find_python();

/// Returns only by throwing Error.
[[noreturn]] void replace_process(const std::vector<std::string>& command);

/// Blocks some signals, so that they can be read in turn.
class Signals {
 public:
  explicit Signals(std::initializer_list<int> numbers);
  int fd() const { return fd_.get(); }
  /// Waits up to `time` for one, and leaves it unread.
  bool pending(std::chrono::milliseconds time) const;
  /// Waits for one.
  int next() const;

 private:
  net::Fd fd_;
};

/// A process that leads a process group of its own, and is killed if this one dies.
struct Child {
  /// One with a socket for its standard input also has no terminal to prompt on.
  enum class Input { none, socket };

  pid_t pid = 0;
  net::Fd out;  ///< Its standard output and error, as pipes that do not block.
  net::Fd err;
  net::Fd in;

  /// Throws Error if the program cannot be run.
  static Child start(const std::vector<std::string>& command,
                     const std::map<std::string, std::string>& environment,
                     Input input = Input::none);
};

}  // namespace libatoll::cli
