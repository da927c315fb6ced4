// How a window is opened, and what its owner does with it.

#include "atoll/window.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "atoll/group.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/description.h"
#include "group/session.h"
#include "group/window_service.h"

namespace libatoll {
namespace windows {
namespace {

// A peer that hears from nobody gives its weight away step by step. This much is added to no sum.
constexpr double kLeastWeight = 1e-200;
constexpr double kRounding = 1e-9;

using Factors = std::vector<std::pair<Neighbor*, double>>;
enum class Way { in, out };

template <class Row>
std::vector<Row> gather(Group& group, Row own, const std::string& form,
                        const CallOptions& options) {
  std::vector<Row> rows;
  group.call({.kind = Call::Kind::allgather,
              .in = {{&own, DType::uint8, {1, sizeof(Row)}}},
              .allocate =
                  [&](const Arrival& arrival) {
                    rows.resize(arrival.arrays[0].shape[0]);
                    arrival.arrays[0].data = rows.data();
                  },
              .form = form,
              .options = options});
  return rows;
}

std::string describe(const WindowArrays& x, const topology::Topology& topology, bool zero) {
  std::vector<std::string> parts(x.views.size());
  std::ranges::transform(x.views, parts.begin(), description::describe);
  if (!x.form.empty()) parts.push_back(x.form);
  return fmt::format("window({}, {}, zero={})", fmt::join(parts, ", "), topology.description(),
                     zero);
}

// Two functions may have one description, so the peers also compare the edges that they found.
struct Readiness {
  std::uint64_t balance = 0;  // These sum to 0 if both ends know of each edge.
  std::uint32_t finite = 0;
  std::uint32_t wired = 0;
};

Readiness readiness_of(const State& state) {
  Readiness own{.finite = state.own ? 1U : 0U, .wired = state.unusable ? 0U : 1U};
  const auto edge = [](int from, int to) {
    const std::array ends{from, to};
    return hash(std::as_bytes(std::span{ends}));
  };
  for (const Neighbor* one : state.active) {
    if (one->is_out) own.balance += edge(state.rank, one->rank);
    if (one->in_weight != 0) own.balance -= edge(one->rank, state.rank);
  }
  return own;
}

void check_all(std::span<const Readiness> all, const State& state) {
  if (state.unusable) std::rethrow_exception(state.unusable);
  std::uint64_t balance = 0;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    if (all[rank].finite == 0) {
      throw std::invalid_argument(
          fmt::format("x has NaN or infinity on rank {}, so no window was opened", rank));
    }
    balance += all[rank].balance;
  }
  if (balance != 0 || std::ranges::count(all, 0U, &Readiness::wired) > 0)
    throw Mismatch("the peers gave window() topologies that differ in their edges");
}

[[noreturn]] void refuse_input() {
  throw std::invalid_argument("x has NaN or infinity, so the window did not take it");
}

void raise_for(Values::Flaw flaw, std::string_view remedy) {
  if (flaw == Values::Flaw::input) refuse_input();
  if (flaw == Values::Flaw::overflow)
    throw Error(fmt::format("a sum in the window is too large for its dtype; {}", remedy));
}

std::unique_lock<std::mutex> lock_usable(State& state) {
  std::unique_lock lock(state.mutex);
  if (state.closed || !state.has_group()) throw Error("the window is closed");
  if (state.unusable) std::rethrow_exception(state.unusable);
  return lock;
}

bool leads(const Neighbor& one, Way way) {
  return way == Way::in ? one.in_weight != 0 : one.is_out;
}

std::vector<int> ranks_of(const State& state, Way way) {
  std::vector<int> ranks;
  for (const Neighbor* one : state.active) {
    if (leads(*one, way)) ranks.push_back(one->rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

Neighbor& neighbor_at(State& state, int rank, Way way) {
  for (Neighbor* one : state.active) {
    if (one->rank == rank && leads(*one, way)) return *one;
  }
  throw std::invalid_argument(fmt::format("rank {} is not among the {}-neighbors of rank {}: [{}]",
                                          rank, way == Way::in ? "in" : "out", state.rank,
                                          fmt::join(ranks_of(state, way), ", ")));
}

// By default 1 for each out-neighbor, or the topology's for each in-neighbor.
Factors factors_of(State& state, const Window::Weights& weights, Way way) {
  Factors factors;
  if (!weights) {
    for (Neighbor* one : state.active) {
      if (leads(*one, way)) factors.emplace_back(one, way == Way::in ? one->in_weight : 1);
    }
    return factors;
  }
  for (const auto& [rank, factor] : *weights) {
    if (!std::isfinite(factor)) throw std::invalid_argument("weights must be finite");
    if (factor != 1) state.values.require_floating("a weight other than 1");
    if (way == Way::out || rank != state.rank)
      factors.emplace_back(&neighbor_at(state, rank, way), factor);
  }
  return factors;
}

double rest_of(const Factors& factors) {
  double rest = 1;
  for (const auto& [one, factor] : factors) rest -= factor;
  return rest;
}

void write(State& state, const WindowArrays& x, const Window::Weights& weights, bool replaces) {
  state.values.check(x, "x");
  const Block block = state.values.copy(x);
  if (!block) refuse_input();
  const auto lock = lock_usable(state);
  for (const auto& [one, factor] : factors_of(state, weights, Way::out)) {
    one->write({.block = block, .factor = factor, .replaces = replaces}, ++state.clock);
  }
  if (replaces) state.own = block;
}

// One that ends just before this peer has not failed, and one that ended long ago must not hold the
// average back.
bool counts(Neighbor& one, const Session& session) {
  if (one.standing() != Neighbor::Standing::departed) return one.reachable();
  const net::Duration now = session.env().now();
  if (!one.until) one.until = now + net::from_seconds(session.self().silence);
  return now < one.until;
}

Factors shares_of(State& state, const Window::Weights& given) {
  Factors shares = factors_of(state, given, Way::out);
  if (std::ranges::any_of(shares, [](const auto& share) { return share.second < 0; }) ||
      (given && rest_of(shares) < kRounding)) {
    throw std::invalid_argument("the shares of push_sum must be at least 0, and add up to under 1");
  }
  std::erase_if(shares, [](auto& share) { return !share.first->reachable() || share.second == 0; });
  for (auto& [one, share] : shares) {
    if (!given) share = 1 / static_cast<double>(shares.size() + 1);
  }
  return shares;
}

}  // namespace
}  // namespace windows

// The second collective keeps a write from coming before its window is known.
Window Group::window(const WindowArrays& x, const topology::Topology& topology, bool zero,
                     const CallOptions& options) {
  const Session::Turn turn(*session_);
  const auto state = std::make_shared<windows::State>(*session_, team_, x, topology, zero);
  const std::string form = windows::describe(x, topology, zero);
  state->seat(
      windows::gather(*this, windows::Opener{session_->self().id, state->number}, form, options));
  if (!session_->windows) session_->windows = std::make_shared<windows::Service>(*session_);
  Window window(session_, state);
  session_->windows->add(state);
  windows::check_all(windows::gather(*this, windows::readiness_of(*state), form, options), *state);
  return window;
}

Window::Window(std::shared_ptr<Session> session, std::shared_ptr<windows::State> state)
    : session_(std::move(session)), state_(std::move(state)) {}

Window& Window::operator=(Window&& other) noexcept {
  Window last(std::move(other));
  std::swap(session_, last.session_);
  std::swap(state_, last.state_);
  return *this;
}

// A forked child never deletes its session, so the service keeps the state from locking anything.
Window::~Window() { abandon(); }  // NOLINT(bugprone-exception-escape): it only takes a mutex.

windows::State& Window::state() const {
  if (!state_) throw Error("the window is closed");
  session_->check_process();
  session_->windows->check();
  return *state_;
}

void Window::put(const WindowArrays& x, const Weights& weights) {
  windows::write(state(), x, weights, true);
  session_->env().bell().ring();
}

void Window::accumulate(const WindowArrays& x, const Weights& weights) {
  windows::write(state(), x, weights, false);
  session_->env().bell().ring();
}

std::vector<int> Window::get(Limit timeout) {
  using namespace windows;
  State& own = state();
  auto lock = lock_usable(own);
  const std::uint64_t ticket = ++own.clock;
  const Factors asked = factors_of(own, {}, Way::in);
  for (const auto& [one, factor] : asked) one->ask(ticket);
  lock.unlock();
  session_->windows->await(
      own, "get", [&](const Neighbor& one) { return one.will_answer(ticket); }, timeout);

  lock = lock_usable(own);
  std::vector<int> ranks;
  for (const auto& [one, factor] : asked) {
    if (one->rank >= 0 && one->has_answered(ticket)) ranks.push_back(one->rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Window::update(const WindowArrays& x, const WindowArrays& out, const Weights& weights) {
  using namespace windows;
  State& own = state();
  own.values.require_floating("update");
  own.values.check(x, "x");
  own.values.check(out, "out");
  auto lock = lock_usable(own);
  const Factors factors = factors_of(own, weights, Way::in);
  const bool names_self = weights && weights->contains(own.rank);
  double self = names_self ? weights->at(own.rank) : weights ? rest_of(factors) : own.self_weight;
  if (weights && !names_self && self < -kRounding) {
    throw std::invalid_argument(fmt::format(
        "the weights add up to over 1, so they must give this peer's rank {} one too", own.rank));
  }
  std::vector<Load> loads;
  for (const auto& [one, factor] : factors) {
    counts(*one, *session_) ? loads.push_back({one->buffer.block, factor * one->buffer.factor})
                            : void(self += factor);
  }
  lock.unlock();

  Block result = own.values.allocate();
  raise_for(own.values.mix(&x, self, loads, out, result.get()), "collect() zeroes the buffers");
  lock = lock_usable(own);
  own.own = std::move(result);
}

void Window::collect(const WindowArrays& out) {
  using namespace windows;
  State& own = state();
  own.values.check(out, "out");
  const std::lock_guard pushing(own.push_mutex);
  auto lock = lock_usable(own);
  const std::vector<Load> loads = own.take_buffers();
  for (const Load& load : loads) own.weight += load.weight;
  lock.unlock();
  raise_for(own.values.mix(nullptr, 0, loads, out, nullptr), "the buffers are zero now");
}

void Window::read(int rank, const WindowArrays& out) {
  using namespace windows;
  State& own = state();
  own.values.check(out, "out");
  auto lock = lock_usable(own);
  const Load load = neighbor_at(own, rank, Way::in).buffer;
  lock.unlock();
  raise_for(own.values.mix(nullptr, 0, {&load, 1}, out, nullptr), "collect() zeroes the buffers");
}

void Window::push_sum(const WindowArrays& x, const WindowArrays& out, const Weights& shares) {
  using namespace windows;
  State& own = state();
  if (!own.zero) throw std::invalid_argument("push_sum needs a window opened with zero=True");
  own.values.require_floating("push_sum");
  own.values.check(x, "x");
  own.values.check(out, "out");
  const Block result = own.values.allocate();
  const std::lock_guard pushing(own.push_mutex);
  auto lock = lock_usable(own);
  const Factors given = shares_of(own, shares);
  const std::vector<Load> taken = own.take_buffers();
  const double kept = own.weight;
  lock.unlock();

  double weight = kept;
  for (const Load& load : taken) weight += load.weight;
  std::vector<Load> loads = taken;
  for (Load& load : loads) load.factor /= weight;
  const Values::Flaw flaw = own.values.mix(&x, kept / weight, loads, out, result.get());

  lock = lock_usable(own);
  for (const Load& load :
       flaw == Values::Flaw::input ? std::span{taken} : std::span<const Load>()) {
    own.values.add(own.returned, {load.block, load.factor, load.weight});
  }
  raise_for(flaw, "the buffers are zero now");
  for (const auto& [one, share] : given) {
    one->write({result, share * weight, share * weight}, ++own.clock);
  }
  own.weight = std::max(weight * rest_of(given), kLeastWeight);
  own.own = result;
  lock.unlock();
  session_->env().bell().ring();
}

double Window::weight() const {
  const auto lock = windows::lock_usable(state());
  return state_->weight;
}

std::map<int, Window::Stamp> Window::stamps() const {
  const auto lock = windows::lock_usable(state());
  std::map<int, Stamp> stamps;
  for (const auto& [one, factor] : windows::factors_of(*state_, {}, windows::Way::in)) {
    stamps[one->rank] = {one->version, session_->env().now() - one->written};
  }
  return stamps;
}

std::vector<int> Window::out_neighbors() const {
  const auto lock = windows::lock_usable(state());
  return windows::ranks_of(*state_, windows::Way::out);
}

std::vector<int> Window::lost() const {
  const auto lock = windows::lock_usable(state());
  std::vector<int> ranks;
  for (const windows::Neighbor& one : state_->members) {
    if (one.halted) ranks.push_back(one.rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

void Window::flush(Limit timeout) {
  auto lock = windows::lock_usable(state());
  const std::uint64_t serial = state_->clock;
  lock.unlock();
  session_->windows->await(
      *state_, "flush", [&](const windows::Neighbor& one) { return one.is_writing(serial); },
      timeout);
}

void Window::close(Limit timeout) {
  if (!state_ || session_->options().forked()) return;
  abandon();
  try {
    session_->windows->await(
        *state_, "close",
        [](const windows::Neighbor& one) { return one.heard && one.is_parting(); }, timeout);
  } catch (const Removed& error) {
    log::debug("{}", error.what());
  } catch (const Error&) {
    if (!session_->closed()) throw;
  }
}

void Window::abandon() {
  if (!state_ || session_->options().forked()) return;
  state_->close();
  session_->env().bell().ring();
}

}  // namespace libatoll
