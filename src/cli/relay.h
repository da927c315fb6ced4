#pragma once

#include <cstdio>
#include <string>

#include "net/real/fd.h"

namespace libatoll::cli {

/// Copies a child's output with a prefix on each line, a whole line at a time, so that peers do not
/// write into each other's lines. A carriage return ends a line too, which keeps progress bars
/// alive.
class Relay {
 public:
  Relay(net::Fd from, std::FILE* to, std::string prefix)
      : from_(std::move(from)), to_(to), prefix_(std::move(prefix)) {}

  /// -1 once the pipe has ended.
  int fd() const { return from_.get(); }
  /// Copies one block, and says whether there was any.
  bool pump();
  /// Copies what the pipe holds now, and any unfinished line.
  void drain();

 private:
  void emit(bool all);

  net::Fd from_;
  std::FILE* to_;
  std::string prefix_;
  std::string pending_;
};

}  // namespace libatoll::cli
