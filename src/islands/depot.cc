#include "islands/depot.h"

#include <cstdlib>

#include "base/bytes.h"
#include "kernels/convert.h"
#include "kernels/fragments.h"
#include "kernels/sparse.h"

namespace libatoll::islands {
namespace {

std::size_t threads_for(const Intercom& intercom) {
  const char* given = std::getenv("OMP_NUM_THREADS");
  const std::size_t wanted = given != nullptr ? std::strtoul(given, nullptr, 10) : 0;
  const auto here = std::ranges::count(intercom.hosts(), intercom.hosts()[intercom.rank()]);
  return std::clamp<std::size_t>(wanted > 0 ? wanted : usable_cores() / here, 1, usable_cores());
}

template <class T>
T value_in(Bytes payload) {
  T value;
  copy_bytes(reinterpret_cast<std::byte*>(&value), payload.first(sizeof(T)));
  return value;
}

// The updates come first, in equal rooms, and then their weights.
void combine(kernels::Replica& part, const Request& request) {
  const std::size_t bytes = request.payload.size() / request.count - sizeof(float);
  std::vector<const std::byte*> updates(request.count);
  for (std::size_t i = 0; i < updates.size(); ++i) updates[i] = &request.payload[i * bytes];
  std::vector<float> weights(request.count);
  copy_bytes(reinterpret_cast<std::byte*>(weights.data()),
             request.payload.last(weights.size() * sizeof(float)));
  part.combine(request.at, updates, weights);
}

Answer perform(kernels::Replica& part, Compression codec, const Request& request,
               std::span<std::byte> room) {
  switch (static_cast<Op>(request.what)) {
    case Op::capture:
      return {part.capture()};
    case Op::moved:
      return {part.moved()};
    case Op::result_is_safe:
      return {part.result_is_safe()};
    case Op::fingerprint:
      return {part.fingerprint()};
    case Op::verify:
      return {part.verify()};
    case Op::encode:
      if (const auto verdict = part.encode(request.at, room.data());
          verdict != kernels::Verdict::ok)
        return {static_cast<std::uint64_t>(verdict)};
      return {.payload = kernels::filled(codec, room.first(part.chunk_bytes(request.at)))};
    case Op::result:
      return {.payload =
                  kernels::filled(codec, {part.result(request.at), part.chunk_bytes(request.at)})};
    case Op::read_state:
      part.read_state(request.at, room.first(request.count));
      return {.payload = room.first(request.count)};
    case Op::write_state:
      return part.write_state(request.at, request.payload), Answer{};
    case Op::write_feedback:
      return part.write_feedback(request.at, request.payload), Answer{};
    case Op::settle_feedback:
      return part.settle_feedback(request.at != 0), Answer{};
    case Op::restore:
      return part.restore(), Answer{};
    case Op::swap_in:
      return part.swap_in(), Answer{};
    case Op::swap_out:
      return part.swap_out(), Answer{};
    case Op::freeze:
      return part.freeze(), Answer{};
    case Op::land:
      return part.land(static_cast<kernels::Landing>(request.at)), Answer{};
    case Op::begin:
      return part.begin(value_in<kernels::OuterStep>(request.payload), request.at != 0), Answer{};
    case Op::combine:
      return combine(part, request), Answer{};
    case Op::receive:
      return part.receive(request.at, request.payload.data()), Answer{};
    case Op::apply:
      return part.apply(), Answer{};
    default:
      throw Error("another rank of this island runs another version of Atoll");
  }
}

}  // namespace

Depot::Depot(const Atlas& atlas, const Intercom& intercom)
    : atlas_(atlas),
      rank_(intercom.rank()),
      ranks_(intercom.size()),
      pool_(threads_for(intercom)),
      mirror_(atlas.trained_bytes()) {}

void Depot::clear() {
  const std::lock_guard lock(mutex_);
  parts_.clear();
  copies_.clear();
  mirror_.reset();
}

Answer Depot::handle(const Request& request, std::span<std::byte> room) {
  const std::lock_guard lock(mutex_);
  const auto op = static_cast<Op>(request.what);
  if (op < Op::read_mirror) return move(request, room);
  if (op == Op::read_mirror) return {.payload = {mirror_->data() + request.at, request.count}};
  if (op == Op::write_mirror)
    return copy_bytes(mirror_->data() + request.at, request.payload), Answer{};
  if (op == Op::make_copy) return make_copy(request.at != 0), Answer{};
  if (op == Op::read_copy)
    return {.payload = {copies_.at(request.of).data() + request.at, request.count}};
  if (op == Op::drop_copy) return copies_.clear(), Answer{};
  if (op > Op::divide)
    return perform(*parts_.at(request.of), spreads_[0].layout.codec(), request, room);
  divide(static_cast<Compression>(request.at), value_in<kernels::Division>(request.payload));
  return {};
}

void Depot::divide(Compression codec, const kernels::Division& division) {
  const std::vector<TensorView> model = atlas_.views(mirror_->data(), {}, Role::trained);
  for (std::size_t index = 0; index < division.fragments; ++index) {
    const kernels::Fragment fragment(model, index, division.fragments);
    Spread spread{{fragment.views, codec}};
    const kernels::Layout& layout = spread.layout;
    for (std::size_t rank = 0; rank <= ranks_; ++rank) {
      const std::size_t chunk = (layout.chunks() * rank + ranks_ - 1) / ranks_;
      const std::size_t block =
          chunk < layout.chunks() ? layout.chunk(chunk).first : layout.blocks();
      const std::byte* start = mirror_->data();
      if (block < layout.blocks()) {
        layout.for_each_segment(block, block + 1, [&](const auto& one) { start = one.data; });
      } else if (block > 0) {
        start = layout.segments().back().data + layout.segments().back().bytes();
      }
      spread.chunks.push_back(chunk);
      spread.blocks.push_back(fragment.first + block);
      spread.addresses.push_back(start - mirror_->data());
    }
    const std::size_t first = spread.blocks[rank_];
    parts_.push_back(kernels::make_replica(kernels::slice(model, first, spread.blocks[rank_ + 1]),
                                           codec, pool_, kernels::Residence::automatic,
                                           {.freezes = division.freezes, .origin = first}));
    spreads_.push_back(std::move(spread));
  }
}

void Depot::make_copy(bool with_feedback) {
  for (const auto& part : parts_) {
    const std::size_t bytes = part->state_bytes();
    std::byte* const copy = copies_.emplace_back(bytes + bytes / 2).data();
    part->read_state(0, {copy, bytes});
    if (with_feedback) part->read_feedback(0, {copy + bytes, bytes / 2});
  }
}

Answer Depot::move(const Request& request, std::span<std::byte> room) {
  const auto op = static_cast<Op>(request.what);
  const Atlas::Entry& entry = atlas_.entries().at(request.of);
  const std::size_t size = entry.value_bytes();
  Bytes answer = op == Op::put ? Bytes{} : room.first(request.count);
  entry.boxes[request.from].for_each_stretch(
      request.at, request.count / size, [&](std::size_t at, std::size_t index, std::size_t count) {
        const std::span mirrored{mirror_->data() + entry.address + index * size, count * size};
        if (op == Op::put) {
          copy_bytes(mirrored.data(), request.payload.subspan(at * size, mirrored.size()));
        } else if (op == Op::get_shared) {
          read_shared(entry, index, count, &room[at * size]);
        } else if (mirrored.size() == request.count) {
          answer = mirrored;
        } else {
          copy_bytes(&room[at * size], mirrored);
        }
      });
  return {.payload = answer};
}

void Depot::read_shared(const Atlas::Entry& entry, std::size_t index, std::size_t count,
                        std::byte* to) {
  const std::size_t value = entry.block * kernels::kBlock + index;
  const auto spread = std::ranges::partition_point(
      spreads_, [&](const Spread& one) { return one.blocks.back() * kernels::kBlock <= value; });
  values_.resize(count);
  const auto bytes = std::as_writable_bytes(std::span{values_});
  parts_.at(spread - spreads_.begin())
      ->read_state((value - spread->blocks[rank_] * kernels::kBlock) * sizeof(float), bytes);
  kernels::convert(DType::float32, bytes.data(), entry.whole.view.dtype, to, count);
}

}  // namespace libatoll::islands
