#include "group/window_service.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <thread>

#include "base/log.h"
#include "group/session.h"

namespace libatoll::windows {
namespace {

// About a round trip on one host, which is less than a sleep and a wake-up cost.
constexpr net::Duration kEagerness = std::chrono::microseconds(100);

std::vector<std::string> names_of(State& window, const Service::HoldsUp& holds_up) {
  std::vector<std::string> names;
  const std::lock_guard lock(window.mutex);
  for (const Neighbor* one : window.active) {
    if (holds_up(*one)) names.push_back(one->name);
  }
  return names;
}

}  // namespace

void Service::add(std::shared_ptr<State> window) {
  const std::uint64_t number = window->number;
  windows_[number] = std::move(window);
  session_.mailbox().serve(net::Kind::window, this);
  const std::lock_guard lock(mutex_);
  error_ = nullptr;
}

void Service::check() const {
  if (session_.closed()) throw Error("the group is closed");
  const std::lock_guard lock(mutex_);
  if (error_) std::rethrow_exception(error_);
}

void Service::await(State& window, std::string_view call, const HoldsUp& holds_up,
                    Window::Limit timeout) {
  Dispatcher::refuse_in_handler();
  const net::Duration start = session_.env().now();
  Wait wait{window, call, holds_up, {}};
  if (timeout && !(timeout->count() >= 0))
    throw std::invalid_argument("timeout must be at least 0 seconds");
  if (timeout && *timeout < std::chrono::years(100))
    wait.job.deadline = start + net::from_seconds(timeout->count());
  {
    const std::lock_guard lock(mutex_);
    if (error_) std::rethrow_exception(error_);
    if (names_of(window, holds_up).empty()) return;
    waits_.push_back(&wait);
  }
  const auto leave = [this](Wait* own) {
    const std::lock_guard lock(mutex_);
    waits_.remove(own);
  };
  const std::unique_ptr<Wait, decltype(leave)> guard(&wait, leave);
  session_.env().bell().ring();
  while (session_.options().background && !wait.job.done &&
         session_.env().now() - start < kEagerness) {
    std::this_thread::yield();
  }
  if (!wait.job.done) session_.dispatcher().wait(wait.job, true);
  if (wait.job.error) std::rethrow_exception(wait.job.error);
}

bool Service::settle(Wait& wait) {
  const std::vector<std::string> names = names_of(wait.window, wait.holds_up);
  const std::optional<net::Duration> deadline = wait.job.deadline;
  std::exception_ptr error;
  if (!names.empty()) {
    if (deadline) session_.mailbox().wake_by(*deadline);
    if (!deadline || session_.env().now() < *deadline) return false;
    error = std::make_exception_ptr(Timeout(log::printable(
        fmt::format("{} timed out waiting for {}", wait.call, fmt::join(names, ", ")))));
  }
  session_.dispatcher().finish(wait.job, error);
  return true;
}

bool Service::pump(bool dig) {
  bool any = false;
  for (const auto& [number, window] : windows_) any |= window->pump(dig);
  any |= std::erase_if(windows_, [](const auto& one) {
           const std::lock_guard lock(one.second->mutex);
           return one.second->is_over();
         }) > 0;
  const std::lock_guard lock(mutex_);
  return waits_.remove_if([this](Wait* wait) { return settle(*wait); }) > 0 || any;
}

void Service::take(coordinator::PeerId from, const net::Header& header,
                   std::span<const std::byte> payload) {
  if (const auto found = windows_.find(header.epoch); found != windows_.end())
    found->second->take(from, header, payload);
}

void Service::follow_view() {
  for (const auto& [number, window] : windows_) window->follow_view();
  const std::lock_guard lock(mutex_);
  error_ = nullptr;
}

void Service::fail(const std::exception_ptr& error) {
  const std::lock_guard lock(mutex_);
  error_ = error;
  for (Wait* wait : std::exchange(waits_, {})) session_.dispatcher().finish(wait->job, error);
}

bool Service::idle() { return windows_.empty(); }

}  // namespace libatoll::windows
