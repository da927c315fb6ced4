#pragma once

namespace libatoll::training {

/// While any of these exists, SIGTERM is only noted, unless the program has given it a handler of
/// its own. A forked child still dies of it.
class Termination {
 public:
  Termination();
  ~Termination();
  Termination(const Termination&) = delete;
  Termination& operator=(const Termination&) = delete;

  /// Once true, it stays so.
  static bool requested();
  /// As if the signal had come: it has, to another rank of this island.
  static void request();
  /// Lets the signal end the process, once no other thread has a run to leave.
  static void conclude();
};

}  // namespace libatoll::training
