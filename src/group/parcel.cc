#include "group/parcel.h"

#include <algorithm>
#include <memory>

#include "base/bytes.h"
#include "kernels/convert.h"
#include "kernels/reduce.h"

namespace libatoll {
namespace {

using kernels::kBlock;

constexpr std::size_t kCacheLine = 64;

constexpr std::size_t ceil_div(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

// Slices of one format lie together, and encoded ones have one format whatever their dtypes.
constexpr auto format_of = [](const auto& slice) {
  return slice.codec != Compression::none ? -1 : static_cast<int>(slice.dtype);
};

constexpr auto memory_of = [](const auto& slice) {
  return std::span{slice.data, slice.count * size_of(slice.dtype)};
};

constexpr auto segment_of = [](const auto& slice) {
  return kernels::Segment{slice.data, slice.count, slice.offset / kernels::block_bytes(slice.codec),
                          slice.dtype};
};

}  // namespace

kernels::Chunk Parcel::Piece::chunk() const {
  const std::size_t block = kernels::block_bytes(codec);
  return {codec, offset / block, (offset + bytes) / block};
}

std::size_t Parcel::Slice::wire_bytes() const {
  return codec == Compression::none ? count * size_of(dtype)
                                    : ceil_div(count, kBlock) * kernels::block_bytes(codec);
}

Parcel::Parcel(std::span<const TensorView> arrays, Compression codec, Pace& pace) : pace_(&pace) {
  slices_.reserve(arrays.size());
  for (const TensorView& array : arrays) {
    const std::size_t count = array.count();
    if (count == 0) continue;
    slices_.push_back({static_cast<std::byte*>(array.data), count, array.dtype,
                       is_floating(array.dtype) ? codec : Compression::none, slices_.size()});
  }
  // Until they are laid out, their offsets hold the caller's order.
  std::ranges::sort(slices_, {},
                    [](auto& slice) { return std::pair{format_of(slice), slice.offset}; });

  // Neighbors in memory become one slice, so that more pieces need no gathering.
  std::size_t kept = 0;
  for (Slice slice : slices_) {
    slice.offset = bytes_;
    bytes_ += slice.wire_bytes();
    Slice* const last = kept > 0 ? &slices_[kept - 1] : nullptr;
    if (last != nullptr && slice.codec == Compression::none && last->dtype == slice.dtype &&
        slice.data != nullptr && std::to_address(memory_of(*last).end()) == slice.data) {
      last->count += slice.count;
    } else {
      slices_[kept++] = slice;
    }
  }
  slices_.resize(kept);
}

std::vector<Parcel::Piece> Parcel::cut(std::size_t parts, std::size_t most) const {
  std::vector<Piece> pieces;
  for (auto first = slices_.begin(), next = first; first != slices_.end(); first = next) {
    next = std::ranges::upper_bound(first, slices_.end(), format_of(*first), {}, format_of);
    const std::size_t end = next == slices_.end() ? bytes_ : next->offset;
    const std::size_t unit =
        first->codec == Compression::none ? kCacheLine : kernels::block_bytes(first->codec);
    const std::size_t units = ceil_div(end - first->offset, unit);
    const std::size_t count = parts * ceil_div(units, parts * (most / unit));
    const std::size_t stride = ceil_div(units, count) * unit;
    for (std::size_t offset = first->offset; offset < end; offset += stride) {
      pieces.push_back({offset, std::min(stride, end - offset), first->dtype, first->codec});
    }
  }
  return pieces;
}

template <class Visit>
void Parcel::for_each_part(const Piece& piece, Visit visit) const {
  const std::size_t end = piece.offset + piece.bytes;
  auto slice = std::ranges::upper_bound(slices_, piece.offset, {}, &Slice::offset) - 1;
  const std::size_t unit =
      piece.encoded() ? kernels::block_bytes(piece.codec) : size_of(piece.dtype);
  const std::size_t values = piece.encoded() ? kBlock : 1;
  for (; slice != slices_.end() && slice->offset < end; ++slice) {
    const std::size_t start = std::max(piece.offset, slice->offset);
    const std::size_t skipped = (start - slice->offset) / unit * values;
    visit(Slice{slice->data + skipped * size_of(slice->dtype),
                std::min(slice->count - skipped, (end - start) / unit * values), slice->dtype,
                slice->codec, start});
  }
}

std::byte* Parcel::place_of(const Piece& piece) const {
  if (piece.encoded()) return nullptr;
  const Slice& slice = *(std::ranges::upper_bound(slices_, piece.offset, {}, &Slice::offset) - 1);
  const std::size_t skipped = piece.offset - slice.offset;
  return skipped + piece.bytes <= slice.wire_bytes() ? slice.data + skipped : nullptr;
}

const std::byte* Parcel::reread(const Piece& piece, std::byte* room) const {
  if (const std::byte* place = place_of(piece)) return place;
  for_each_part(piece, [&](const Slice& part) {
    copy_bytes(room + (part.offset - piece.offset), memory_of(part));
  });
  return room;
}

const std::byte* Parcel::read(const Piece& piece, std::byte* room) {
  for_each_part(piece, [&](const Slice& part) {
    pace_->need(memory_of(part));
    if (peak_ != nullptr && is_floating(part.dtype)) {
      *peak_ = std::max(*peak_, kernels::peak(part.dtype, part.data, part.count));
    }
    if (piece.encoded()) kernels::encode(segment_of(part), piece.chunk(), room);
  });
  return piece.encoded() ? room : reread(piece, room);
}

const std::byte* Parcel::read(std::byte* room) {
  if (slices_.size() == 1 && slices_[0].codec == Compression::none) {
    return read({0, bytes_, slices_[0].dtype, Compression::none}, room);
  }
  for (const Piece& piece : cut()) {
    std::byte* const to = room + piece.offset;
    if (const std::byte* from = read(piece, to); from != to) copy_bytes(to, {from, piece.bytes});
  }
  return room;
}

double Parcel::peak() {
  double peak = 0;
  for (const Slice& slice : slices_) {
    if (!is_floating(slice.dtype)) continue;
    pace_->need(memory_of(slice));
    peak = std::max(peak, kernels::peak(slice.dtype, slice.data, slice.count));
  }
  return peak;
}

void Parcel::write(const Piece& piece, const std::byte* from, bool cold) {
  for_each_part(piece, [&](const Slice& part) {
    const std::span to = memory_of(part);
    const std::byte* const values = from + (part.offset - piece.offset);
    if (piece.encoded()) {
      kernels::decode(piece.chunk(), from, segment_of(part));
    } else if (values != to.data()) {
      cold ? kernels::copy_past_cache(to.data(), values, to.size())
           : copy_bytes(to.data(), {values, to.size()});
    }
    pace_->wrote(to);
  });
}

void Parcel::write(const std::byte* from) {
  for (const Piece& piece : cut()) write(piece, from + piece.offset);
}

std::vector<kernels::Segment> Parcel::segments(const Piece& piece) const {
  std::vector<kernels::Segment> found;
  for_each_part(piece, [&](const Slice& part) { found.push_back(segment_of(part)); });
  return found;
}

void Parcel::copy_from(Parcel& input, bool cold) {
  std::unique_ptr<std::byte[]> room;
  for (const Piece& piece : cut()) {
    if (!room && input.place_of(piece) == nullptr) {
      room = std::make_unique_for_overwrite<std::byte[]>(std::min(bytes_, kernels::kMaxChunkBytes));
    }
    write(piece, input.read(piece, room.get()), cold);
  }
}

}  // namespace libatoll
