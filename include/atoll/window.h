#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "atoll/tensor.h"
#include "atoll/topology.h"

namespace libatoll {

class Session;
namespace windows {
class State;
}

/// What a window holds: any number of arrays, on the host or on GPUs.
struct WindowArrays {
  template <class T, std::size_t N>
  WindowArrays(std::span<T, N> values) : views{values} {}
  WindowArrays(TensorView one) : views{std::move(one)} {}
  WindowArrays(std::vector<TensorView> many, std::string names = {})
      : views(std::move(many)), form(std::move(names)) {}

  std::vector<TensorView> views;
  /// As Call::form.
  std::string form;
};

/// A buffer for each in-neighbor, which that neighbor writes while this peer does anything else.
/// Group::window() opens one.
///
/// Every call takes arrays like those that opened it, and is done with them when it returns. Only
/// get(), flush() and close() wait for other peers. Any threads may call them. NaN or infinity in
/// an input throws std::invalid_argument and sends nothing; a result that overflows throws Error.
/// After either, `out` is undefined. An `out` may be the input itself, but not overlap it.
class Window {
 public:
  /// Factors by rank in the group's current view. Only floating arrays take others than 1.
  using Weights = std::optional<std::map<int, double>>;
  using Limit = std::optional<std::chrono::duration<double>>;

  struct Stamp {
    /// How many writes have landed, those that a later one overtook included.
    std::int64_t version = 0;
    /// Since the last did, or since the buffer was made.
    std::chrono::duration<double> age{};
  };

  Window(std::shared_ptr<Session> session, std::shared_ptr<windows::State> state);
  Window(Window&&) = default;
  Window& operator=(Window&& other) noexcept;
  /// As close(), but it does not wait.
  ~Window();

  /// Replaces this peer's buffer at each out-neighbor with `x`; or at those in `weights`, with that
  /// multiple of it.
  void put(const WindowArrays& x, const Weights& weights = {});
  /// The same, but it adds. What a neighbor can no longer take comes back in collect().
  void accumulate(const WindowArrays& x, const Weights& weights = {});
  /// Replaces each buffer with its neighbor's latest value: the input of window() or put(), or the
  /// result of update() or push_sum(). Gives the ranks that answered; the others are gone.
  std::vector<int> get(Limit timeout = {});

  /// The weighted average of `x` and the buffers, by default with the topology's weights. Unless
  /// `weights` has this peer's rank, `x` gets what they leave of 1. It also gets the lost peers'.
  void update(const WindowArrays& x, const WindowArrays& out, const Weights& weights = {});
  /// Adds up the buffers and zeroes them, in one atomic step.
  void collect(const WindowArrays& out);
  /// Copies one buffer.
  void read(int rank, const WindowArrays& out);

  /// One step of push-sum (Kempe, Dobra and Gehrke, 2003), on a window that was opened with `zero`.
  /// `x` is this peer's estimate of the mean, and `out` the next. It takes in the buffers, and then
  /// gives `shares` of its weight away, by default keeping as much as each out-neighbor gets.
  void push_sum(const WindowArrays& x, const WindowArrays& out, const Weights& shares = {});
  /// Push-sum's weight, which starts at 1. collect() takes weight in too.
  double weight() const;

  /// By the rank of each in-neighbor.
  std::map<int, Stamp> stamps() const;
  std::vector<int> out_neighbors() const;
  /// The ranks, neighbors or not, that have died or left, and that Group::heal() would drop.
  std::vector<int> lost() const;

  /// Returns once each earlier write has landed, or its neighbor is gone. After Timeout, here and
  /// in get(), the window goes on as before.
  void flush(Limit timeout = {});
  /// Takes no more writes, delivers its own, and frees the buffers. Neighbors need not call it at
  /// the same time. Safe more than once, and after the group has closed.
  void close(Limit timeout = {});
  /// The same, but it does not wait.
  void abandon();

 private:
  windows::State& state() const;

  std::shared_ptr<Session> session_;
  std::shared_ptr<windows::State> state_;
};

}  // namespace libatoll
