#include "group/array_reduction.h"

#include <algorithm>

#include "base/bytes.h"
#include "kernels/convert.h"
#include "kernels/reduce.h"

namespace libatoll {

static_assert(kernels::kMaxChunkBytes <= net::kChunkBytes);

ChunkBuffers::Buffer ChunkBuffers::take() {
  if (spare_.empty()) return std::make_unique_for_overwrite<std::byte[]>(net::kChunkBytes);
  Buffer buffer = std::move(spare_.back());
  spare_.pop_back();
  return buffer;
}

ArrayReduction::ArrayReduction(Wire& wire, std::span<Parcel> inputs, const Options& options)
    : wire_(wire), inputs_(inputs), options_(options) {
  const std::size_t most = kernels::kMaxChunkBytes / (options.in_steps ? 2 : 1);
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    for (const auto& piece : inputs[input].cut(options.parts, most))
      chunks_.push_back({input, piece});
  }
}

std::size_t ArrayReduction::first_of(std::size_t input) const {
  return std::ranges::lower_bound(chunks_, input, {}, &Chunk::input) - chunks_.begin();
}

void ArrayReduction::set_output(Parcel& output, bool cold) {
  output_ = &output;
  cold_ = cold;
}

std::byte* ArrayReduction::room_of(ChunkBuffers::Buffer& buffer) {
  if (!buffer) buffer = buffers_.take();
  return buffer.get();
}

void ArrayReduction::add_encoded(const Parcel::Piece& piece,
                                 std::span<const std::byte* const> inputs, double divisor,
                                 std::byte* to) {
  weights_.assign(inputs.size(), static_cast<float>(1 / divisor));
  kernels::combine(inputs, weights_, piece.chunk(), to);
}

const std::byte* ArrayReduction::contribution(std::size_t chunk, std::byte* room) {
  const auto& [input, piece] = chunks_[chunk];
  Parcel& parcel = inputs_[input];
  const bool scaled = options_.divisor != 1;
  if (room == nullptr && (scaled || parcel.place_of(piece) == nullptr)) room = room_of(own_);
  if (!scaled) return parcel.read(piece, room);

  const std::byte* const values = parcel.read(piece, room_of(scratch_));
  piece.encoded()
      ? add_encoded(piece, {&values, 1}, options_.divisor, room)
      : kernels::convert(piece.dtype, values, piece.dtype, room, piece.count(), options_.divisor);
  return room;
}

template <class Make>
void ArrayReduction::produce(std::size_t chunk, Make make) {
  const Parcel::Piece& piece = this->piece(chunk);
  std::byte* const place = output_ != nullptr ? output_->place_of(piece) : nullptr;
  std::byte* const to = place != nullptr ? place : room_of(kept_[chunk]);
  make(piece, to);
  if (options_.peak != nullptr) {
    *options_.peak = std::max(*options_.peak, kernels::peak(piece.dtype, to, piece.count()));
  }
  if (output_ != nullptr) place != nullptr ? output_->wrote(piece) : output_->write(piece, to);
}

void ArrayReduction::combine(std::size_t chunk, std::span<const std::byte* const> contributions) {
  produce(chunk, [&](const Parcel::Piece& piece, std::byte* to) {
    if (piece.encoded()) {
      const std::size_t divisor = options_.op == Op::mean ? contributions.size() : 1;
      return add_encoded(piece, contributions, static_cast<double>(divisor), to);
    }
    kernels::reduce(piece.dtype, options_.op, contributions, to, piece.count(), wire_.pool());
  });
}

const std::byte* ArrayReduction::result(std::size_t chunk, std::byte* room) const {
  const auto kept = kept_.find(chunk);
  return kept != kept_.end() ? kept->second.get() : output_->reread(piece(chunk), room);
}

void ArrayReduction::forget(std::size_t chunk) {
  if (auto kept = kept_.extract(chunk)) buffers_.give(std::move(kept.mapped()));
}

void ArrayReduction::receive(std::size_t chunk, std::span<const std::byte> result) {
  output_->write(piece(chunk), result.data(), cold_);
}

void ArrayReduction::receive_and_keep(std::size_t chunk, std::span<const std::byte> result) {
  output_->write(piece(chunk), result.data());
  if (piece(chunk).encoded()) copy_bytes(room_of(kept_[chunk]), result);
}

bool ArrayReduction::widens(const Parcel::Piece& piece) const {
  return !piece.encoded() && is_floating(piece.dtype) && size_of(piece.dtype) == 2 &&
         options_.op != Op::min && options_.op != Op::max;
}

std::size_t ArrayReduction::partial_bytes(std::size_t chunk) const {
  return bytes(chunk) * (widens(piece(chunk)) ? 2 : 1);
}

const std::byte* ArrayReduction::partial(std::size_t chunk, std::byte* room) {
  const Parcel::Piece& piece = this->piece(chunk);
  if (!widens(piece)) return contribution(chunk, room);
  const std::byte* const values = contribution(chunk, nullptr);
  if (room == nullptr) room = room_of(scratch_);
  kernels::convert(piece.dtype, values, DType::float32, room, piece.count());
  return room;
}

void ArrayReduction::merge(std::size_t chunk, std::span<const std::byte* const> partials,
                           std::byte* to) {
  const Parcel::Piece& piece = this->piece(chunk);
  if (piece.encoded()) return add_encoded(piece, partials, 1, to);
  kernels::reduce(widens(piece) ? DType::float32 : piece.dtype,
                  options_.op == Op::mean ? Op::sum : options_.op, partials, to, piece.count(),
                  wire_.pool());
}

void ArrayReduction::conclude(std::size_t chunk, std::span<const std::byte* const> partials) {
  const auto divisor = static_cast<double>(options_.op == Op::mean ? wire_.size() : 1);
  produce(chunk, [&](const Parcel::Piece& piece, std::byte* to) {
    if (piece.encoded()) return add_encoded(piece, partials, divisor, to);
    const bool wide = widens(piece);
    std::byte* const sum = wide ? room_of(scratch_) : to;
    merge(chunk, partials, sum);
    if (!wide && options_.op != Op::mean) return;
    kernels::convert(wide ? DType::float32 : piece.dtype, sum, piece.dtype, to, piece.count(),
                     divisor);
  });
}

}  // namespace libatoll
