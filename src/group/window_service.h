#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>

#include "group/job.h"
#include "group/mailbox.h"
#include "group/window_state.h"

namespace libatoll::windows {

/// Carries the frames of a session's windows, and ends the calls that wait for them.
class Service final : public Errand {
 public:
  explicit Service(Session& session) : session_(session) {}

  /// For the driver. It keeps the window until that is over.
  void add(std::shared_ptr<State> window);

  // For any thread.

  /// Throws what has stopped it, if anything has.
  void check() const;
  /// `holds_up` runs under the window's mutex, on any thread.
  using HoldsUp = std::function<bool(const Neighbor&)>;
  /// Waits until no neighbor holds the call up. Throws Timeout with the names of those that do.
  void await(State& window, std::string_view call, const HoldsUp& holds_up, Window::Limit timeout);

  bool pump(bool dig) override;
  void take(coordinator::PeerId from, const net::Header& header,
            std::span<const std::byte> payload) override;
  void follow_view() override;
  void fail(const std::exception_ptr& error) override;
  bool idle() override;

 private:
  struct Wait {
    State& window;
    std::string_view call;
    const HoldsUp& holds_up;
    Job job;
  };

  bool settle(Wait& wait);

  Session& session_;
  std::map<std::uint64_t, std::shared_ptr<State>> windows_;  // The driver's.

  mutable std::mutex mutex_;  // Guards the rest, and is taken before a window's.
  std::list<Wait*> waits_;
  std::exception_ptr error_;
};

}  // namespace libatoll::windows
