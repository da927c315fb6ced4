#include "group/arrays.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "kernels/convert.h"

namespace libatoll {
namespace {

using engines::NativeCall;
using Kind = Call::Kind;

std::int64_t rows_in(const TensorView& array) { return array.shape.empty() ? 1 : array.shape[0]; }

std::int64_t row_size(const TensorView& array) {
  return std::accumulate(array.shape.begin() + (array.shape.empty() ? 0 : 1), array.shape.end(),
                         std::int64_t{1}, std::multiplies<>{});
}

std::size_t row_bytes(const TensorView& array) { return row_size(array) * size_of(array.dtype); }

std::span<std::byte> span_of(const TensorView& array) {
  return {static_cast<std::byte*>(array.data), array.bytes()};
}

NativeCall::Kind native_kind(Kind kind) {
  using Native = NativeCall::Kind;
  return kind == Kind::allreduce        ? Native::allreduce
         : kind == Kind::reduce         ? Native::reduce
         : kind == Kind::reduce_scatter ? Native::reduce_scatter
         : kind == Kind::broadcast      ? Native::broadcast
         : kind == Kind::allgather      ? Native::allgather
                                        : Native::alltoall;
}

}  // namespace

Place place_of(std::span<const TensorView> arrays) {
  const auto found = std::ranges::find_if_not(arrays, &Place::on_host, &TensorView::place);
  return found != arrays.end() ? found->place : Place{};
}

std::vector<std::int64_t> row_offsets(const TensorView& array, const Call& call,
                                      std::size_t peers) {
  const auto count = static_cast<std::int64_t>(peers);
  const std::int64_t rows = rows_in(array);
  std::vector<std::int64_t> offsets{0};
  for (std::int64_t rank = 0; rank < count; ++rank) {
    const std::int64_t even = rows / count + (rank < rows % count ? 1 : 0);
    offsets.push_back(offsets.back() + (call.splits.empty() ? even : call.splits[rank]));
  }
  return offsets;
}

TensorView rows_of(const TensorView& array, std::int64_t first, std::int64_t end) {
  return {static_cast<std::byte*>(array.data) + first * row_bytes(array),
          array.dtype,
          {(end - first) * row_size(array)},
          array.place};
}

Shares Shares::of_input(const Call& call, std::size_t peers) {
  Shares shares;
  for (const TensorView& array : call.in) shares.offsets.push_back(row_offsets(array, call, peers));
  return shares;
}

Shares Shares::of_output(const Wire& wire, const Opening& opening, std::size_t* largest) {
  Shares shares;
  std::vector<std::int64_t> totals(wire.size());  // Of the first array's rows, by receiver.
  *largest = 0;
  for (std::size_t rank = 0; rank < wire.size(); ++rank) {
    const Call theirs = opening.call(rank);
    if (rank == 0) shares.offsets.assign(theirs.in.size(), {0});
    wire.require(theirs.in.size() == shares.offsets.size() &&
                     description::fault_in(theirs, wire.size()).empty(),
                 rank);
    for (std::size_t i = 0; i < theirs.in.size(); ++i) {
      const TensorView& array = theirs.in[i];
      const bool whole = theirs.kind == Kind::allgather;
      const auto split = whole ? Shape{} : row_offsets(array, theirs, wire.size());
      const auto rows_for = [&](std::size_t to) {
        return whole ? rows_in(array) : split[to + 1] - split[to];
      };
      shares.offsets[i].push_back(shares.offsets[i].back() + rows_for(wire.rank()));
      for (std::size_t to = 0; i == 0 && to < (whole ? 1 : wire.size()); ++to) {
        totals[to] += rows_for(to);
        *largest = std::max({*largest, array.bytes(), totals[to] * row_bytes(array)});
      }
    }
  }
  return shares;
}

std::vector<TensorView> Shares::of(std::size_t rank, std::span<const TensorView> arrays) const {
  std::vector<TensorView> parts;
  parts.reserve(arrays.size());
  for (std::size_t i = 0; i < arrays.size(); ++i) {
    parts.push_back(rows_of(arrays[i], offsets[i][rank], offsets[i][rank + 1]));
  }
  return parts;
}

std::vector<TensorView> Shares::like(std::span<const TensorView> arrays,
                                     std::optional<std::size_t> rank) const {
  std::vector<TensorView> wanted(arrays.begin(), arrays.end());
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    wanted[i].data = nullptr;
    if (wanted[i].shape.empty()) wanted[i].shape = {1};
    wanted[i].shape[0] = rank ? offsets[i][*rank + 1] - offsets[i][*rank] : offsets[i].back();
  }
  return wanted;
}

std::vector<std::size_t> Shares::byte_offsets(const TensorView& array) const {
  std::vector<std::size_t> bytes;
  for (const std::int64_t row : offsets[0]) bytes.push_back(row * row_bytes(array));
  return bytes;
}

std::vector<std::int64_t> Shares::rows() const {
  if (offsets.empty()) return {};
  std::vector<std::int64_t> rows(offsets[0].size() - 1);
  for (std::size_t rank = 0; rank < rows.size(); ++rank) {
    rows[rank] = offsets[0][rank + 1] - offsets[0][rank];
  }
  return rows;
}

std::vector<TensorView> allocate(const Call& call, std::vector<TensorView> wanted,
                                 std::span<const std::int64_t> rows) {
  if (!call.out.empty()) return call.out;
  if (call.allocate) call.allocate({.arrays = wanted, .rows = rows});
  return wanted;
}

HostArrays::HostArrays(Session& session, const Call& call)
    : staging_(session.staging()), call_(call) {
  if (const Place place = place_of(call.in); !place.on_host()) {
    staged_ = staging_.input(place, call.in);
    input_pace_ = &staging_;
  }
}

void HostArrays::allocate_like_input() {
  out_ = call_.out;
  if (out_.empty()) out_ = made_ = libatoll::allocate(call_, call_.in);
  stage_output(true);
}

void HostArrays::allocate(std::vector<TensorView> wanted, std::span<const std::int64_t> rows) {
  out_ = made_ = libatoll::allocate(call_, std::move(wanted), rows);
  stage_output(false);
}

void HostArrays::stage_output(bool over_input) {
  if (place_of(out_).on_host()) return;
  out_ = made_ = staging_.output(out_, over_input);
  output_pace_ = &staging_;
}

Parcel HostArrays::input(std::span<const TensorView> parts) const {
  return {parts, call_.options.compression, *input_pace_};
}

Parcel HostArrays::output(std::span<const TensorView> parts) const {
  return {parts, call_.options.compression, *output_pace_};
}

// In place, the destination was read a moment ago and is in the cache.
bool HostArrays::cold() const {
  std::size_t bytes = 0;
  for (const TensorView& array : out_) bytes += array.bytes();
  return outgrows_cache(bytes) && (call_.kind == Kind::broadcast || out_[0].data != in()[0].data);
}

std::optional<NativeCall> HostArrays::native(const Wire& wire) {
  const Algorithm algorithm = call_.options.algorithm;
  if (wire.size() == 1 || call_.in.size() != 1 || call_.options.compression != Compression::none ||
      (algorithm != Algorithm::automatic && algorithm != Algorithm::native)) {
    return std::nullopt;
  }
  peers_ = wire.participants();
  NativeCall native{.kind = native_kind(call_.kind),
                    .peers = peers_,
                    .dtype = call_.in[0].dtype,
                    .op = call_.op,
                    .root = static_cast<std::size_t>(call_.peer),
                    .largest = call_.in[0].bytes(),
                    .rank = wire.rank()};
  if (native.op == Op::mean && size_of(native.dtype) > 2 &&
      !wire.session().engine()->offers(native)) {
    native.op = Op::sum;
  }
  return native;
}

bool HostArrays::takes(const Wire& wire, const std::optional<NativeCall>& native) const {
  const engines::Engine* engine = wire.session().engine();
  return native && engine->offers(*native) &&
         (call_.options.algorithm == Algorithm::native || engine->prefers(*native));
}

void HostArrays::run(Wire& wire, NativeCall native) {
  const std::span<std::byte> from = span_of(in()[0]);
  const std::span<std::byte> to = out_.empty() ? std::span<std::byte>{} : span_of(out_[0]);
  input_pace_->need(from);
  native.in = from.data();
  native.out = to.data();
  if (native.largest == 0) return;
  wire.session().engine()->run(native, [&wire](const std::function<bool()>& done) {
    wire.drive([&] { return done() ? Wire::Progress::done : Wire::Progress::none; });
  });
  wire.count_sent(from.size());
  if (to.empty()) return;
  if (native.op != call_.op) {
    kernels::convert(native.dtype, to.data(), native.dtype, to.data(), out_[0].count(),
                     static_cast<double>(wire.size()));
  }
  output_pace_->wrote(to);
}

std::string HostArrays::refusal(const Wire& wire) const {
  if (call_.options.algorithm != Algorithm::native || wire.size() == 1) return {};
  return fmt::format(
      "the {} engine has no collective of its own that gives this call's exact result; leave out "
      "the algorithm",
      wire.session().engine()->name());
}

}  // namespace libatoll
