#include "kernels/cpu/sparsify.h"

#include "kernels/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sparsify.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace libatoll::kernels::cpu::HWY_NAMESPACE {
namespace {

// A tile is folded into this many peaks. A size that half of them reach is reached by every pick,
// and on most data by under 200 values, so the exact search is short.
constexpr std::size_t kPeaks = 2 * kBlock;
constexpr std::int32_t kWanted = kPicks;

// Values with their places in the tile. Zeros follow them to the end of a vector.
struct Shortlist {
  HWY_ALIGN float values[kTileValues + kLanes];
  HWY_ALIGN std::int32_t places[kTileValues + kLanes];
  std::size_t count = 0;
};

// Where the next tile's inputs start. Memory would idle during the search, so that fetches some.
using Upcoming = std::array<const void*, 3>;

HWY_INLINE Ints sizes_of(Floats x) {
  return hn::And(hn::BitCast(kInts, x), hn::Set(kInts, 0x7fffffff));
}

// Into the second cache. The address may lie past the end of the array.
HWY_INLINE void prefetch_at(const void* array, std::size_t offset) {
  const auto address = reinterpret_cast<std::uintptr_t>(array) + offset;
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-no-int-to-ptr)
}

HWY_INLINE std::int32_t sum_of(Ints lanes) { return hn::GetLane(hn::SumOfLanes(kInts, lanes)); }

HWY_INLINE void write_feedback(const float* tile, std::size_t block, const Feedback& feedback) {
  stream(kWords, reinterpret_cast<std::byte*>(feedback.next + block * kBlock),
         reinterpret_cast<const std::byte*>(tile + block % kTile * kBlock), kBlock * sizeof(float));
}

// What is left of the tile before goes out here, where its stores overlap these loads.
template <class T>
HWY_NOINLINE void accumulate(const Segment part, const float* shared, const Feedback feedback,
                             bool has_rest, float* HWY_RESTRICT tile, float* HWY_RESTRICT peaks) {
  const Floats fade = hn::Set(kFloats, feedback.fade);
  const Floats decay = hn::Set(kFloats, kFeedbackDecay);
  const std::byte* parameter = part.data;
  for (std::size_t block = part.first; block < part.end(); ++block) {
    float* const sums = tile + block % kTile * kBlock;
    float* const fold = peaks + block * kBlock % kPeaks;
    const float* const kept = feedback.last + block * kBlock;
    prefetch_state(shared + block * kBlock);
    prefetch_state(kept);
    prefetch_after<kBlock * sizeof(T)>(parameter);
    if (has_rest) write_feedback(tile, block - kTile, feedback);
    subtract<T>(shared + block * kBlock, parameter, part.count_from(block), sums);
#pragma GCC unroll 4
    for (std::size_t i = 0; i < kBlock; i += kLanes) {
      const Floats old = hn::Mul(hn::Mul(hn::Load(kFloats, kept + i), fade), decay);
      const Floats sum = hn::Add(old, hn::Load(kFloats, sums + i));
      hn::Store(sum, kFloats, sums + i);
      const Ints raised = raise_peaks(hn::BitCast(kInts, hn::Load(kFloats, fold + i)), sum);
      hn::Store(hn::BitCast(kFloats, raised), kFloats, fold + i);
    }
    parameter += kBlock * sizeof(T);
  }
}

HWY_INLINE std::int32_t count_over(const float* values, std::size_t count, std::int32_t size) {
  const Ints bar = hn::Set(kInts, size);
  std::size_t over = 0;
  for (std::size_t i = 0; i < count; i += kLanes)
    over += hn::CountTrue(kInts, hn::Gt(sizes_of(hn::Load(kFloats, values + i)), bar));
  return static_cast<std::int32_t>(over);
}

// Raises `low` while at least kWanted values stay over it, until at most `enough` are or the rest
// tie. None is over `high`.
HWY_INLINE std::int32_t raise_bar(const float* values, std::size_t count, std::int32_t low,
                                  std::int32_t high, std::int32_t enough) {
  while (high - low > 1) {
    const std::int32_t middle = low + (high - low) / 2;
    const std::int32_t over = count_over(values, count, middle);
    if (over >= kWanted && over <= enough) return middle;
    low = over >= kWanted ? middle : low;
    high = over >= kWanted ? high : middle;
  }
  return low;
}

// Lists the values whose size is over the bar. They may be the list's own.
template <bool kListed>
HWY_INLINE void sift(const float* values, std::size_t count, std::int32_t size, Shortlist& list,
                     const Upcoming upcoming = {}) {
  const Ints bar = hn::Set(kInts, size);
  Ints places = hn::Iota(kInts, 0);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < count; i += kLanes) {
    const Floats x = hn::Load(kFloats, values + i);
    const auto over = hn::Gt(sizes_of(x), bar);
    if (!kListed && 2 * i % kCacheLine == 0) {
      for (const void* array : upcoming) prefetch_at(array, 2 * i);
    }
    if (kListed) places = hn::Load(kInts, list.places + i);
    hn::StoreU(hn::BitCast(kFloats, hn::Compress(hn::BitCast(kInts, x), over)), kFloats,
               list.values + kept);
    hn::StoreU(hn::Compress(places, over), kInts, list.places + kept);
    kept += hn::CountTrue(kInts, over);
    places = hn::Add(places, hn::Set(kInts, kLanes));
  }
  hn::StoreU(hn::Zero(kFloats), kFloats, list.values + kept);
  hn::StoreU(hn::Zero(kInts), kInts, list.places + kept);
  list.count = kept;
}

// Zeros are never picked, and of equal sizes the first are.
HWY_INLINE void choose(const float* tile, const float* peaks, std::int32_t least, std::int32_t peak,
                       const Upcoming& upcoming, Shortlist& list) {
  const std::int32_t rough = raise_bar(peaks, kPeaks, HWY_MAX(least - 1, 0), peak, kWanted + 12);
  sift<false>(tile, kTileValues, rough, list, upcoming);
  if (list.count <= kPicks) return;
  const std::int32_t bar = raise_bar(list.values, list.count, rough, peak, kWanted);
  sift<true>(list.values, list.count, bar, list);
  if (list.count == kPicks) return;
  for (std::size_t i = list.count, excess = list.count - kPicks; excess > 0;) {
    if (magnitude(list.values[--i]) != static_cast<Magnitude>(bar) + 1) continue;
    list.values[i] = 0;
    --excess;
  }
  sift<true>(list.values, list.count, bar, list);
}

// Gathers the low bits of bytes that are 0 or 1.
HWY_INLINE void pack_flags(const std::byte* flags, std::span<std::uint32_t> words) {
  const auto bits = std::as_writable_bytes(words);
  for (std::size_t i = 0; i < bits.size(); ++i)
    bits[i] = static_cast<std::byte>(read<std::uint64_t>(flags, i) * 0x0102040810204080 >> 56);
}

// Rounds the listed values, and leaves in the tile what that does not send.
HWY_INLINE Picks round_picks(Shortlist& list, const Ruler& ruler, float* tile) {
  const auto count = static_cast<std::int32_t>(list.count);
  const auto measure = [&](std::size_t i) HWY_ATTR {
    const Floats size = hn::Abs(hn::Load(kFloats, list.values + i));
    return hn::ConvertTo(kInts, hn::Mul(hn::Mul(size, hn::Set(kFloats, ruler.inverse())),
                                        hn::Set(kFloats, Ruler::kFiner)));
  };
  Ints sums = hn::Zero(kInts);
  for (std::size_t i = 0; i < list.count; i += kLanes) sums = hn::Add(sums, measure(i));
  const std::int32_t sum = sum_of(sums);
  const Ints mean = hn::Set(kInts, sum / HWY_MAX(count, 1));
  std::int32_t large = 0;
  sums = hn::Zero(kInts);
  for (std::size_t i = 0; i < list.count; i += kLanes) {
    const auto over = hn::Gt(measure(i), mean);
    sums = hn::Add(sums, hn::IfThenElseZero(over, measure(i)));
    large += static_cast<std::int32_t>(hn::CountTrue(kInts, over));
  }
  Picks picks{{ruler.level(sum - sum_of(sums), count - large), ruler.level(sum_of(sums), large)}};

  const Tag<std::uint8_t> tag;
  std::byte flags[kPicks] = {};
  for (std::size_t i = 0; i < list.count; i += kLanes) {
    const Floats x = hn::Load(kFloats, list.values + i);
    const auto over = hn::Gt(measure(i), mean);
    const Floats level =
        hn::IfThenElse(hn::RebindMask(kFloats, over), hn::Set(kFloats, picks.levels[1]),
                       hn::Set(kFloats, picks.levels[0]));
    hn::Store(hn::Sub(x, hn::CopySignToAbs(level, x)), kFloats, list.values + i);
    const auto sign = hn::ShiftLeft<7>(hn::ShiftRight<31>(hn::BitCast(kWords, x)));
    const auto place = hn::BitCast(kWords, hn::Load(kInts, list.places + i));
    hn::StoreU(hn::TruncateTo(tag, hn::OrAnd(sign, place, hn::Set(kWords, kBlock - 1))), tag,
               picks.places + i);
    const auto flag = hn::BitCast(kWords, hn::IfThenElseZero(over, hn::Set(kInts, 1)));
    store(hn::TruncateTo(tag, flag), tag, flags, i);
  }
  pack_flags(flags, picks.large);

  std::byte marks[kPicks + kTile] = {};
  for (std::size_t j = 0, end = list.count; j < end; ++j) {
    const auto place = static_cast<std::uint32_t>(list.places[j]);
    tile[place] = list.values[j];
    marks[j + place / kBlock] = std::byte{1};
  }
  pack_flags(marks, picks.marks);
  return picks;
}

// Returns the tile's peak.
HWY_NOINLINE Magnitude pick(float* tile, const float* peaks, const Upcoming& upcoming,
                            std::byte* wire) {
  Ints least = sizes_of(hn::Load(kFloats, peaks));
  Ints most = least;
  for (std::size_t i = kLanes; i < kPeaks; i += kLanes) {
    least = hn::Min(least, sizes_of(hn::Load(kFloats, peaks + i)));
    most = hn::Max(most, sizes_of(hn::Load(kFloats, peaks + i)));
  }
  const Magnitude peak = peak_of(most);
  if (peak >= kInfinite) return peak;

  Shortlist list;
  choose(tile, peaks, hn::GetLane(hn::MinOfLanes(kInts, least)), static_cast<std::int32_t>(peak),
         upcoming, list);
  write(round_picks(list, Ruler(peak), tile), wire);
  return peak;
}

Magnitude sparsify_tiles(std::span<const Segment> parameters, std::size_t first, std::size_t end,
                         const float* shared, const Feedback& feedback, std::byte* wire) {
  HWY_ALIGN float tile[kTileValues];
  Magnitude peak = 0;
  for (std::size_t start = first; start < end; start += kTile, wire += sizeof(Picks)) {
    const std::size_t stop = std::min(start + kTile, end);
    HWY_ALIGN float peaks[kPeaks] = {};
    Upcoming upcoming{shared + stop * kBlock, feedback.last + stop * kBlock};
    for_each_segment(parameters, start, stop, [&](const Segment& part) {
      const auto loop = with_float_type(part.dtype, []<class T>(T) { return &accumulate<T>; });
      loop(part, shared, feedback, start > first, tile, peaks);
      upcoming[2] = part.data + part.bytes();
    });
    for (std::size_t block = stop; block < start + kTile; ++block) {
      if (start > first) write_feedback(tile, block - kTile, feedback);
      std::fill_n(tile + block % kTile * kBlock, kBlock, 0.0F);
    }
    peak = larger(peak, pick(tile, peaks, upcoming, wire));
  }
  for (std::size_t block = (end - 1) / kTile * kTile; block < end; ++block)
    write_feedback(tile, block, feedback);
  hwy::FlushStream();
  return peak;
}

}  // namespace
}  // namespace libatoll::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace libatoll::kernels::cpu {

HWY_EXPORT(sparsify_tiles);

Magnitude sparsify(std::span<const Segment> parameters, std::size_t first, std::size_t end,
                   const float* shared, const Feedback& feedback, std::byte* picks) {
  return HWY_DYNAMIC_DISPATCH(sparsify_tiles)(parameters, first, end, shared, feedback, picks);
}

}  // namespace libatoll::kernels::cpu
#endif
