#include "group/device_collectives.h"

#include <algorithm>
#include <set>

#include "group/arrays.h"

namespace libatoll::collectives::on_device {
namespace {

using Kind = Call::Kind;
using Transfer = engines::Communicator::Transfer;

constexpr std::size_t kAlignment = 256;

std::byte* bytes_of(const TensorView& view) { return static_cast<std::byte*>(view.data); }

void copy_within(const Place& place, std::byte* to, const std::byte* from, std::size_t bytes) {
  if (to != from && bytes > 0) kernels::copy_async(place, to, from, bytes);
}

// Queues one call's work on the stream.
class Queuer {
 public:
  Queuer(Wire& wire, const Call& call, const Terms& terms)
      : wire_(wire),
        links_(wire.session().devices()),
        call_(call),
        place_(place_of(call.in)),
        contributes_(terms.contributes(wire.size())) {}

  void queue(const Shares& received) {
    const std::size_t self = wire_.rank();
    const Shares sent = call_.kind == Kind::reduce_scatter || call_.kind == Kind::alltoall
                            ? Shares::of_input(call_, wire_.size())
                            : Shares{};
    std::vector<TensorView> out;
    if (description::is_ragged(call_.kind)) {
      out = allocate(call_, received.like(call_.in), received.rows());
    } else if (call_.kind == Kind::reduce_scatter) {
      out = allocate(call_, sent.like(call_.in, self));
    } else if (call_.kind != Kind::reduce || self == root()) {
      out = allocate(call_, call_.in);
    }
    if (call_.kind == Kind::allreduce || call_.kind == Kind::broadcast) return queue_fused(out);

    for (std::size_t i = 0; i < call_.in.size(); ++i) {
      const TensorView& in = call_.in[i];
      if (description::is_ragged(call_.kind)) {
        gather(in, sent.offsets.empty() ? Shape{} : sent.offsets[i], out[i], received.offsets[i]);
      } else {
        reduce(in, sent.offsets.empty() ? Shape{} : sent.offsets[i],
               out.empty() ? nullptr : bytes_of(out[i]));
      }
      links_.await_queued(wire_);
    }
  }

 private:
  std::size_t root() const { return call_.peer; }

  // The arrays of each dtype are packed into one.
  void queue_fused(const std::vector<TensorView>& out) {
    if (call_.in.size() == 1) return queue_whole(call_.in[0], bytes_of(out[0]));
    std::set<DType> dtypes;
    for (const TensorView& array : call_.in) dtypes.insert(array.dtype);
    for (const DType dtype : dtypes) {
      const auto for_each = [&](const auto& visit) {
        std::size_t offset = 0;
        for (std::size_t i = 0; i < out.size(); ++i) {
          if (out[i].dtype != dtype) continue;
          visit(i, offset, out[i].bytes());
          offset += out[i].bytes();
        }
        return offset;
      };
      const std::size_t total = for_each([](auto...) {});
      std::byte* const packed = links_.packing_room(wire_, place_, total);
      for_each([&](std::size_t i, std::size_t offset, std::size_t bytes) {
        copy_within(place_, packed + offset, bytes_of(call_.in[i]), bytes);
      });
      queue_whole({packed, dtype, {static_cast<std::int64_t>(total / size_of(dtype))}, place_},
                  packed);
      links_.await_queued(wire_);
      for_each([&](std::size_t i, std::size_t offset, std::size_t bytes) {
        copy_within(place_, bytes_of(out[i]), packed + offset, bytes);
      });
    }
  }

  void queue_whole(const TensorView& in, std::byte* out) {
    if (call_.kind == Kind::broadcast) {
      if (wire_.size() == 1) return copy_within(place_, out, bytes_of(in), in.bytes());
      return links_.communicator().broadcast(in, out, call_.peer);
    }
    if (wire_.size() > 1 && std::ranges::count(contributes_, false) == 0 &&
        links_.communicator().reduces(in.dtype, call_.op)) {
      return links_.communicator().allreduce(in, out, call_.op);
    }
    links_.reduce_in_two_hops(wire_, in, out, kAlignment, contributes_, combine_into(in, out));
  }

  // Atoll's own kernel gives the bits that any other engine does.
  DeviceLinks::Combine combine_into(const TensorView& in, std::byte* out) const {
    return
        [this, dtype = in.dtype, out](std::size_t offset, std::size_t bytes, auto contributions) {
          kernels::reduce(place_, dtype, call_.op, contributions, out + offset,
                          bytes / size_of(dtype), wire_.pool());
        };
  }

  // With no `rows`, the root's share is all of it.
  void reduce(const TensorView& in, const Shape& rows, std::byte* out) {
    std::vector<std::size_t> offsets;
    for (std::size_t rank = 0; rank <= wire_.size(); ++rank) {
      offsets.push_back(!rows.empty()    ? rows_of(in, 0, rows[rank]).bytes()
                        : rank <= root() ? 0
                                         : in.bytes());
    }
    links_.reduce_shares(wire_, in, offsets, combine_into(in, out));
  }

  // With no `sent`, each peer gets all of it.
  void gather(const TensorView& in, const Shape& sent, const TensorView& out,
              const Shape& received) {
    std::vector<Transfer> sends;
    std::vector<Transfer> receives;
    for (std::size_t rank = 0; rank < wire_.size(); ++rank) {
      const TensorView from = sent.empty() ? in : rows_of(in, sent[rank], sent[rank + 1]);
      const TensorView to = rows_of(out, received[rank], received[rank + 1]);
      sends.push_back({rank, bytes_of(from), from.bytes()});
      receives.push_back({rank, bytes_of(to), to.bytes()});
    }
    const auto as_own = [&](const Transfer& part) { return part.bytes == in.bytes(); };
    if (wire_.size() > 1 && sent.empty() && std::ranges::all_of(receives, as_own)) {
      return links_.communicator().allgather(in, bytes_of(out));
    }
    const auto self = static_cast<std::ptrdiff_t>(wire_.rank());
    copy_within(place_, receives[self].data, sends[self].data, sends[self].bytes);
    sends.erase(sends.begin() + self);
    receives.erase(receives.begin() + self);
    if (wire_.size() > 1) links_.communicator().exchange(place_, sends, receives);
  }

  Wire& wire_;
  DeviceLinks& links_;
  const Call& call_;
  const Place place_;
  const std::vector<bool> contributes_;
};

}  // namespace

Opening::Route route_of(const Wire& wire, const Call& call, const Terms& terms) {
  const auto on_host = [](const TensorView& array) { return array.place.on_host(); };
  const Algorithm algorithm = call.options.algorithm;
  if (call.in.empty() || std::ranges::any_of(call.in, on_host) ||
      std::ranges::any_of(call.out, on_host) || call.options.compression != Compression::none ||
      (algorithm != Algorithm::automatic && algorithm != Algorithm::native) || !terms.even()) {
    return Opening::Route::host;
  }
  DeviceLinks& links = wire.session().devices();
  const Place& place = call.in[0].place;
  if (wire.size() > 1 && !links.wanted(place)) return Opening::Route::host;
  return links.linked(wire, place) ? Opening::Route::device : Opening::Route::unlinked_device;
}

bool perform(Wire& wire, const Call& call, const Terms& terms, Opening& opening) {
  std::size_t largest = 0;
  const Shares received =
      description::is_ragged(call.kind) ? Shares::of_output(wire, opening, &largest) : Shares{};
  opening.release();
  DeviceLinks& links = wire.session().devices();
  const bool all_linked = opening.count(Opening::Route::device) == wire.size();
  if (!links.run(wire, call.in[0].place, all_linked,
                 [&] { Queuer(wire, call, terms).queue(received); })) {
    return false;
  }
  for (std::size_t i = 0; terms.peak != nullptr && i < call.in.size(); ++i) {
    *terms.peak = std::max(*terms.peak, links.peak(call.in[i], wire.pool()));
  }
  return true;
}

}  // namespace libatoll::collectives::on_device
