#include "kernels/sparse.h"

#include <stdexcept>

#include "kernels/convert.h"
#include "kernels/cpu/float_mode.h"

namespace libatoll::kernels {
namespace {

std::size_t bytes_of_layers(Layers layers, std::size_t room) {
  const std::size_t tiles = (room - kHeadBytes) / (kTile * block_bytes(Compression::int8));
  return layers == kDense ? room : sizeof(Layers) + layers * tiles * sizeof(Picks);
}

// Calls visit(j, mark) for each pick. Malformed marks still give a j below kPicks.
template <class Visit>
void for_each_pick(const Picks& picks, Visit visit) {
  std::size_t j = 0;
  for (std::size_t word = 0; word < std::size(picks.marks); word += 2) {
    std::uint64_t bits = picks.marks[word];
    if (word + 1 < std::size(picks.marks)) bits |= std::uint64_t{picks.marks[word + 1]} << 32;
    for (; bits != 0; bits &= bits - 1) visit(j++ % kPicks, 32 * word + std::countr_zero(bits));
  }
}

void sum_densely(std::span<const std::byte* const> inputs, std::span<const float> weights,
                 const Chunk& chunk, std::byte* dense) {
  alignas(64) float sums[kTileValues];
  for (std::size_t tile = 0; tile < chunk.tiles(); ++tile) {
    const std::size_t first = chunk.first + tile * kTile;
    const Segment part{reinterpret_cast<std::byte*>(sums),
                       std::min(kTile, chunk.end - first) * kBlock, first, DType::float32};
    std::ranges::fill(sums, 0.0F);
    for (std::size_t k = 0; k < inputs.size(); ++k) {
      if (read<Layers>(inputs[k]) == kDense) {
        displace(sums, weights[k], chunk, inputs[k], part, false);
      } else {
        sparse::scatter(chunk, inputs[k], tile, weights[k], sums);
      }
    }
    encode(part, dense_part(chunk), dense);
  }
}

}  // namespace

void refuse_topk(Compression codec) {
  if (codec != Compression::topk) return;
  throw std::invalid_argument(
      "topk is only for DiLoCo, which keeps what it does not send for later rounds; try int4");
}

std::span<const std::byte> filled(Compression codec, std::span<const std::byte> room) {
  if (codec != Compression::topk) return room;
  return room.first(std::min(bytes_of_layers(read<Layers>(room.data()), room.size()), room.size()));
}

bool is_whole(Compression codec, std::span<const std::byte> bytes, std::size_t room) {
  if (codec != Compression::topk) return bytes.size() == room;
  return bytes.size() >= sizeof(Layers) && bytes.size() <= room &&
         bytes.size() == bytes_of_layers(read<Layers>(bytes.data()), room);
}

namespace sparse {

// A GPU adds a layer's picks all at once, so no two may share a place.
bool is_update(const Chunk& chunk, std::span<const std::byte> bytes) {
  bool sound = bytes.size() == update_bytes(chunk) && read<Layers>(bytes.data()) == 1;
  for (std::size_t tile = 0; sound && tile < chunk.tiles(); ++tile) {
    const auto picks = read<Picks>(bytes.data() + picks_at(chunk, 0, tile));
    std::size_t count = 0;
    std::size_t free = 0;
    for_each_pick(picks, [&](std::size_t j, std::size_t mark) {
      sound &= ++count <= kPicks && picks.place(j, mark) >= free;
      free = picks.place(j, mark) + 1;
    });
    sound &= larger(magnitude(picks.levels[0]), magnitude(picks.levels[1])) < kInfinite;
  }
  return sound;
}

void clear(std::byte* wire) { write(Layers{0}, wire); }

void stack(const Chunk& chunk, const std::byte* from, double weight, std::byte* wire) {
  const cpu::StandardFloats standard;
  const auto more = read<Layers>(from);
  std::byte* const to = wire + picks_at(chunk, read<Layers>(wire), 0);
  for (std::size_t i = 0; i < more * chunk.tiles(); ++i) {
    auto picks = read<Picks>(from + sizeof(Layers), i);
    for (float& level : picks.levels) level = saturate_sum(level * weight);
    write(picks, to, i);
  }
  write<Layers>(read<Layers>(wire) + more, wire);
}

std::byte* make_dense(const Chunk& chunk, std::byte* wire) {
  std::memset(wire, 0, kHeadBytes);
  std::fill(wire + kHeadBytes + dense_part(chunk).bytes(), wire + chunk.bytes(), std::byte{});
  write(kDense, wire);
  return wire + kHeadBytes;
}

void combine(std::span<const std::byte* const> inputs, std::span<const float> weights,
             const Chunk& chunk, std::byte* wire) {
  const cpu::StandardFloats standard;
  std::uint64_t layers = 0;
  for (const std::byte* input : inputs) layers += read<Layers>(input);
  if (layers > kMostLayers) return sum_densely(inputs, weights, chunk, make_dense(chunk, wire));
  clear(wire);
  for (std::size_t k = 0; k < inputs.size(); ++k) stack(chunk, inputs[k], weights[k], wire);
}

// No value has more terms than kMostLayers, and none is over 128 scales.
Magnitude bound(const Chunk& chunk, const std::byte* wire) {
  const cpu::StandardFloats standard;
  const auto layers = read<Layers>(wire);
  Magnitude peak = 0;
  if (layers == kDense) {
    for (std::size_t block = chunk.first; block < chunk.end; ++block) {
      const auto scale = read<float>(wire + kHeadBytes + dense_part(chunk).scale_at(block));
      peak = larger(peak, magnitude(scale));
    }
  } else {
    for (std::size_t i = 0; i < layers * chunk.tiles(); ++i) {
      for (const float level : read<Picks>(wire + sizeof(Layers), i).levels)
        peak = larger(peak, magnitude(level));
    }
  }
  return magnitude(128 * from_bits(peak));
}

void scatter(const Chunk& chunk, const std::byte* wire, std::size_t tile, float weight,
             float* values) {
  for (Layers layer = 0; layer < read<Layers>(wire); ++layer) {
    auto picks = read<Picks>(wire + picks_at(chunk, layer, tile));
    for (float& level : picks.levels) level *= weight;
    for_each_pick(picks, [&](std::size_t j, std::size_t mark) {
      values[picks.place(j, mark)] += picks.value(j);
    });
  }
}

}  // namespace sparse
}  // namespace libatoll::kernels
