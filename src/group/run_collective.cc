#include "group/run_collective.h"

#include <fmt/core.h>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll {
namespace {

// These are checked only once all peers are known to have made the same call, so that a call that
// is wrong on one of them is a Mismatch on all.
std::string fault_in(const Call& call, std::size_t size) {
  if (call.op == Op::mean && !is_floating(call.dtype)) {
    return fmt::format("the mean of {} values may not be whole; cast them to a floating type",
                       to_string(call.dtype));
  }
  if (call.root < 0 || static_cast<std::size_t>(call.root) >= size) {
    return fmt::format("root is {}, and the ranks are 0 to {}", call.root, size - 1);
  }
  return {};
}

}  // namespace

void run_collective(Session& session,
                    const std::function<std::optional<Call>(const Wire&)>& make_call,
                    const std::function<std::span<const std::byte>(const Wire&)>& payload,
                    const std::function<void(Wire&, Opening&)>& body) {
  while (true) {
    std::string disagreement;
    std::string fault;
    bool on_host = true;
    bool mixed = false;
    try {
      session.open_collective();
      Wire wire(session);
      const std::optional<Call> made = make_call(wire);
      if (!made) return;
      const Call& call = *made;
      on_host = call.route == Call::Route::host;
      Opening opening(wire, call, payload(wire));
      disagreement = opening.disagreement();
      fault = fault_in(call, wire.size());
      mixed = opening.count(Call::Route::host) % wire.size() != 0;
      if (disagreement.empty() && fault.empty() && !mixed) body(wire, opening);
    } catch (const Session::Replaced&) {
      session.await_view();
      continue;
    } catch (...) {
      session.abandon_collective();
      throw;
    }
    session.complete_collective();
    if (!disagreement.empty()) throw Mismatch(log::printable(disagreement));
    if (!fault.empty()) throw std::invalid_argument(fault);
    if (!mixed || !on_host) return;
  }
}

Gathered::Gathered(const Wire& wire, const Opening& opening) : offsets{0} {
  const Call& own = opening.call(wire.rank());
  shape = own.shape.empty() ? Shape{1} : own.shape;
  shape[0] = 1;
  const std::size_t row_bytes = TensorView(nullptr, own.dtype, shape).bytes();
  shape[0] = 0;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    const std::int64_t rows = own.shape.empty() ? 1 : opening.call(rank).shape[0];
    wire.require(rows >= 0, rank);
    shape[0] += rows;
    offsets.push_back(shape[0] * row_bytes);
  }
}

}  // namespace libatoll
