#pragma once

#include <cstdio>
#include <functional>
#include <string>
#include <string_view>

#include "net/real/fd.h"

namespace libatoll::cli {

/// Copies a child's output with a prefix on each line, a whole line at a time, so that peers do not
/// write into each other's lines. A carriage return ends a line too, which keeps progress bars
/// alive.
class Relay {
 public:
  /// Says whether it took a line, which is then not copied.
  using Filter = std::function<bool(std::string_view line)>;

  Relay(net::Fd from, std::FILE* to, std::string prefix, Filter filter = {})
      : from_(std::move(from)), to_(to), prefix_(std::move(prefix)), filter_(std::move(filter)) {}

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
  Filter filter_;
  std::string pending_;
};

}  // namespace libatoll::cli
