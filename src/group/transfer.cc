#include "group/transfer.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/sparse.h"

namespace libatoll {
namespace {

// Finds a parcel's pieces by their offsets.
class Pieces {
 public:
  explicit Pieces(const Parcel& parcel)
      : all_(std::make_shared<std::vector<Parcel::Piece>>(parcel.cut())) {}

  const Parcel::Piece& at(std::size_t offset) const {
    return *std::ranges::lower_bound(*all_, offset, {}, &Parcel::Piece::offset);
  }
  std::size_t operator()(std::size_t offset) const { return at(offset).bytes; }

 private:
  std::shared_ptr<const std::vector<Parcel::Piece>> all_;
};

}  // namespace

Outgoing Outgoing::of(std::size_t to, std::span<const std::byte> bytes) {
  return {to, bytes.size(), [bytes](std::size_t offset, std::span<std::byte> room) {
            return bytes.subspan(offset, room.size());
          }};
}

Outgoing Outgoing::of(std::size_t to, Parcel& parcel) {
  const Pieces pieces(parcel);
  const auto read = [&parcel, pieces](std::size_t offset, std::span<std::byte> room) {
    return std::span{parcel.read(pieces.at(offset), room.data()), room.size()};
  };
  return {to, parcel.bytes(), read, pieces};
}

Incoming Incoming::of(std::size_t from, std::span<std::byte> bytes) {
  return {from, bytes.size(), [bytes](std::size_t offset, std::span<const std::byte> chunk) {
            copy_bytes(bytes.data() + offset, chunk);
          }};
}

Incoming Incoming::of(std::size_t from, Parcel& parcel, bool cold) {
  const Pieces pieces(parcel);
  const auto write = [&parcel, pieces, cold](std::size_t offset, std::span<const std::byte> chunk) {
    parcel.write(pieces.at(offset), chunk.data(), cold);
  };
  return {from, parcel.bytes(), write, pieces};
}

template <class Run>
std::size_t Transfer::Moving<Run>::next() const {
  return this->size ? this->size(offset) : std::min(net::kChunkBytes, this->bytes - offset);
}

bool Transfer::send() {
  bool moved = false;
  for (Moving<Outgoing>& run : outgoing_) {
    if (run.done()) continue;
    const std::size_t bytes = run.next();
    std::byte* room = wire_.reserve(run.to, bytes);
    if (room == nullptr) continue;
    wire_.send(run.to, run.offset, run.chunk(run.offset, {room, bytes}));
    run.offset += bytes;
    moved = true;
  }
  return moved;
}

bool Transfer::receive() {
  bool moved = false;
  for (Moving<Incoming>& run : incoming_) {
    const auto frame = run.done() ? std::nullopt : wire_.peek(run.from);
    if (!frame) continue;
    const std::size_t bytes = run.next();
    if (frame->bytes.empty()) zeros_.resize(bytes);
    const auto chunk = frame->bytes.empty() ? zeros_ : frame->bytes;
    wire_.require(frame->part == run.offset && kernels::is_whole(run.codec, chunk, bytes),
                  run.from);
    run.take(run.offset, chunk);
    wire_.release(run.from);
    run.offset += bytes;
    moved = true;
  }
  return moved;
}

bool Transfer::done() const {
  return std::ranges::all_of(outgoing_, &Moving<Outgoing>::done) &&
         std::ranges::all_of(incoming_, &Moving<Incoming>::done);
}

void transfer(Wire& wire, std::span<const Outgoing> outgoing, std::span<const Incoming> incoming) {
  Transfer all(wire);
  for (const Outgoing& run : outgoing) all.add(run);
  for (const Incoming& run : incoming) all.add(run);
  all.run(wire);
}

void hand_out(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
              std::span<std::byte> bytes) {
  Transfer all(wire);
  for (const std::size_t rank : receivers) {
    if (wire.rank() == source) all.add(Outgoing::of(rank, bytes));
    if (wire.rank() == rank) all.add(Incoming::of(source, bytes));
  }
  all.run(wire);
}

}  // namespace libatoll
