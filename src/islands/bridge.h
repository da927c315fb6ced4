#pragma once

#include "islands/depot.h"

namespace libatoll::islands {

/// One rank's links to the ranks of other islands that hold the same chunks, and its part in an
/// exchange over them. The first rank steers it, with one request at a time.
class Bridge {
 public:
  /// The worst last.
  enum class State : std::uint8_t { up, coming, unreachable, broken };
  /// How an exchange stands, unless it has ended with a kernels::Verdict.
  static constexpr std::uint64_t kGoesOn = 254;
  static constexpr std::uint64_t kBroke = 255;
  static constexpr std::size_t kContactBytes = 16 << 10;

  Bridge(Depot& depot, Intercom& intercom) : depot_(depot), intercom_(intercom) {}
  ~Bridge() { close(); }
  Bridge(const Bridge&) = delete;
  Bridge& operator=(const Bridge&) = delete;

  Answer handle(const Request& request, std::span<std::byte> room);
  void close();

 private:
  class Exchange;

  std::string open(const Note& where);
  void meet(const Note& islands, std::size_t own, double silence);
  State state();
  void start(const Note& attempt);
  void halt();

  Depot& depot_;
  Intercom& intercom_;
  std::unique_ptr<net::RealEnv> env_;
  std::unique_ptr<engines::Engine> engine_;
  std::vector<std::size_t> sizes_;  // Of the islands, in the order of the round's participants.
  std::size_t own_ = 0;
  std::vector<coordinator::PeerId> neighbors_;
  std::atomic<State> fault_ = State::up;
  std::atomic<bool> halting_ = false;
  std::thread thread_;
};

}  // namespace libatoll::islands
