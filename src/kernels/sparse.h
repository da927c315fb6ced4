#pragma once

// The wire format of topk, which is SparseLoCo (Sarfi et al., arXiv 2508.15706). An update is one
// layer: for each tile, its largest values at two bits. A weighted sum of updates is their layers
// end to end, each with its weight in its levels, so it loses nothing. docs/kernels.md has more.

#include <span>

#include "kernels/layout.h"

namespace libatoll::kernels {

inline constexpr std::size_t kTileValues = kTile * kBlock;
/// The most values of a tile that an update holds.
inline constexpr std::size_t kPicks = 128;
/// What is left of the feedback after a round.
inline constexpr float kFeedbackDecay = 0.95F;

/// A tile of one layer. Its picks are in the order of their places.
struct Picks {
  float levels[2];                             ///< The size of a small pick, and of a large one.
  std::uint32_t marks[(kPicks + kTile) / 32];  ///< Pick j in the tile's block b sets bit j + b.
  std::uint32_t large[kPicks / 32];            ///< A bit for each.
  std::uint8_t places[kPicks];                 ///< In the block, below the sign.

  constexpr float value(std::size_t j) const {
    return from_bits(to_bits(levels[large[j / 32] >> j % 32 & 1]) ^ (places[j] & 0x80U) << 24);
  }
  /// In the tile, for the pick whose mark is bit `mark`.
  constexpr std::size_t place(std::size_t j, std::size_t mark) const {
    return (mark - j) % kTile * kBlock + places[j] % kBlock;
  }
};
static_assert(sizeof(Picks) == 172);

/// A chunk starts with its number of layers, in four bytes.
using Layers = std::uint32_t;
/// More than this would be larger than int8. Such a chunk says kDense, and is int8 after its head.
inline constexpr Layers kMostLayers = kTile * block_bytes(Compression::int8) / sizeof(Picks);
inline constexpr Layers kDense = ~Layers{0};
static_assert(Chunk::at(0, Compression::topk, kMaxChunkBytes).bytes() == kMaxChunkBytes);

constexpr std::size_t picks_at(const Chunk& chunk, std::size_t layer, std::size_t tile) {
  return sizeof(Layers) + (layer * chunk.tiles() + tile) * sizeof(Picks);
}
constexpr Chunk dense_part(const Chunk& chunk) {
  return {Compression::int8, chunk.first, chunk.end};
}
/// Of one peer's update, with any codec.
constexpr std::size_t update_bytes(const Chunk& chunk) {
  return chunk.codec == Compression::topk ? picks_at(chunk, 1, 0) : chunk.bytes();
}

/// What a peer has not sent yet. Both arrays are laid out as the shared model is.
struct Feedback {
  const float* last = nullptr;
  float fade = 1;         ///< A factor on all of `last`.
  float* next = nullptr;  ///< What it will be if the update counts.

  constexpr float added_to(float update, float kept) const {
    return kept * fade * kFeedbackDecay + update;
  }
};

/// Sizes as whole numbers under 2^23, whose sums are the same in any order.
class Ruler {
 public:
  static constexpr float kFiner = 256;

  constexpr explicit Ruler(Magnitude peak) : scale_(scale_for(Compression::fp16, peak)) {}

  constexpr float inverse() const { return scale_.inverse; }
  constexpr std::int32_t measure(float x) const {
    return static_cast<std::int32_t>(from_bits(magnitude(x)) * inverse() * kFiner);
  }
  /// A pick is large if it is above the mean of all. Its level is the mean of those like it.
  constexpr float level(std::int32_t sum, std::int32_t count) const {
    const std::int32_t mean = count > 0 ? sum / count : 0;
    return clamp_to(static_cast<float>(mean) / kFiner * scale_.scale, from_bits(kLargestBFloat));
  }

 private:
  Scale scale_;
};

/// Throws std::invalid_argument for topk, where nothing would keep its feedback.
void refuse_topk(Compression codec);

// These two take any codec. Only with topk may a chunk fill less than its room.

std::span<const std::byte> filled(Compression codec, std::span<const std::byte> room);
/// Whether bytes from a peer are as many as they should be.
bool is_whole(Compression codec, std::span<const std::byte> bytes, std::size_t room);

namespace sparse {

/// Whether any bytes are an update that decodes alike on every processor.
bool is_update(const Chunk& chunk, std::span<const std::byte> bytes);

/// Makes a chunk of no layers, and adds the weighted layers of another. They must fit.
void clear(std::byte* wire);
void stack(const Chunk& chunk, const std::byte* from, double weight, std::byte* wire);
/// Makes a chunk dense, and returns where its dense_part() goes.
std::byte* make_dense(const Chunk& chunk, std::byte* wire);
/// The weighted sum of any chunks, in layers if they fit.
void combine(std::span<const std::byte* const> inputs, std::span<const float> weights,
             const Chunk& chunk, std::byte* wire);

/// A bound on the decoded values.
Magnitude bound(const Chunk& chunk, const std::byte* wire);
/// Adds a tile of each layer to its values, in order.
void scatter(const Chunk& chunk, const std::byte* wire, std::size_t tile, float weight,
             float* values);

}  // namespace sparse

/// Calls visit(chunk, wire) for chunks that are not of topk, and between them have the values of
/// blocks `first` to `end`.
template <class Visit>
void for_each_dense(const Chunk& chunk, const std::byte* wire, std::size_t first, std::size_t end,
                    Visit visit) {
  if (chunk.codec != Compression::topk) return visit(chunk, wire);
  if (read<Layers>(wire) == kDense) return visit(dense_part(chunk), wire + kHeadBytes);
  alignas(64) float values[kTileValues];
  for (first -= first % kTile; first < end; first += kTile) {
    std::memset(values, 0, sizeof values);
    sparse::scatter(chunk, wire, (first - chunk.first) / kTile, 1, values);
    visit(Chunk{Compression::none, first, std::min(first + kTile, end)},
          reinterpret_cast<const std::byte*>(values));
  }
}

/// The same for a segment. The part of it that each has comes as a third argument.
template <class Visit>
void for_each_dense(const Chunk& chunk, const std::byte* wire, const Segment& whole, Visit visit) {
  for_each_dense(chunk, wire, whole.first, whole.end(), [&](const Chunk& dense, auto* bytes) {
    visit(dense, bytes, whole.part(std::max(whole.first, dense.first), dense.end));
  });
}

}  // namespace libatoll::kernels
