#include "kernels/cpu/replica.h"

#include <atomic>
#include <stdexcept>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/passes.h"
#include "kernels/reduce.h"
#include "kernels/step.h"

namespace libatoll::kernels::cpu {
namespace {

// Arrays that a loop walks in step start at different offsets in a page, so that a load does not
// wait for an unrelated store with the same low address bits.
constexpr std::size_t kSharedSkew = 1024;
constexpr std::size_t kMomentumSkew = 3072;

// A share of a chunk that is worth handing to another thread.
constexpr std::size_t kSliceBlocks = 64;

class CpuReplica final : public Replica {
 public:
  CpuReplica(Layout layout, ThreadPool& pool)
      : layout_(std::move(layout)),
        pool_(pool),
        shared_pages_(kSharedSkew + layout_.array_bytes()),
        momentum_pages_(kMomentumSkew + layout_.array_bytes()),
        result_(layout_.wire_bytes() + layout_.parameter_bytes()),
        digests_(chunks()),
        stale_(chunks(), true),
        result_peaks_(chunks()) {}

  void bind(std::span<const TensorView> parameters) override { layout_.bind(parameters); }

  bool capture() override {
    for_each_chunk([&](std::size_t index, const Chunk& chunk) {
      for_each_segment(chunk, [&](const Segment& part) { passes_.capture(part, shared()); });
      std::fill(momentum() + chunk.first * kBlock, momentum() + chunk.end * kBlock, 0.0F);
      stale_[index] = true;
      refresh(index);
    });
    return std::ranges::all_of(digests_,
                               [](const Digests& d) { return d.shared.peak < kInfinite; });
  }

  void restore() override {
    for_each_chunk([&](std::size_t, const Chunk& chunk) {
      for_each_segment(chunk, [&](const Segment& part) { passes_.restore(shared(), part); });
    });
  }

  bool moved() override {
    std::atomic<bool> moved = false;
    for_each_chunk([&](std::size_t, const Chunk& chunk) {
      for_each_segment(chunk, [&](const Segment& part) {
        if (!moved && passes_.differs(shared(), part)) moved = true;
      });
    });
    return moved;
  }

  void swap_in() override {
    for_each_stash([](const Segment& parameter, std::byte* stash) {
      copy_past_cache(stash, parameter.data, parameter.bytes());
    });
    restore();
  }

  void swap_out() override {
    for_each_stash([](const Segment& parameter, std::byte* stash) {
      copy_past_cache(parameter.data, stash, parameter.bytes());
    });
    result_.trim(layout_.wire_bytes());
  }

  std::size_t chunks() const override { return layout_.chunks(); }
  std::size_t chunk_bytes(std::size_t chunk) const override { return layout_.chunk(chunk).bytes(); }

  void begin(const OuterStep& step, bool /*contribute*/) override {
    step_ = step;
    open_ = true;
    std::ranges::fill(result_peaks_, kMissing);
  }

  Verdict encode(std::size_t index, std::byte* wire) override {
    const Chunk chunk = layout_.chunk(index);
    const Magnitude peak = peak_of_slices(chunk, [&](std::size_t first, std::size_t end) {
      Magnitude slice = 0;
      layout_.for_each_segment(first, end, [&](const Segment& part) {
        slice = larger(slice, passes_.encode(part, shared(), chunk, wire));
      });
      return slice;
    });
    if (peak >= kInfinite) return Verdict::non_finite;
    const StandardFloats standard;
    return is_safe(index, wire, rounded_peak(peak)) ? Verdict::ok : Verdict::overflow;
  }

  void combine(std::size_t index, std::span<const std::byte* const> updates,
               std::span<const float> weights) override {
    if (updates.empty() || updates.size() != weights.size()) {
      throw std::invalid_argument("a result needs at least one update, and a weight for each");
    }
    const Chunk chunk = layout_.chunk(index);
    result_peaks_[index] =
        rounded_peak(peak_of_slices(chunk, [&](std::size_t first, std::size_t end) {
          return passes_.combine(updates, weights, chunk, first, end, result_at(chunk));
        }));
  }

  const std::byte* result(std::size_t chunk) const override {
    return result_at(layout_.chunk(chunk));
  }

  void receive(std::size_t index, const std::byte* wire) override {
    const StandardFloats standard;
    const Chunk chunk = layout_.chunk(index);
    result_peaks_[index] = passes_.receive(chunk, wire, result_at(chunk));
  }

  bool result_is_safe() override {
    std::atomic<bool> safe = true;
    for_each_chunk([&](std::size_t index, const Chunk& chunk) {
      const Magnitude peak = result_peaks_[index];
      if (safe && (peak == kMissing || !is_safe(index, result_at(chunk), peak))) safe = false;
    });
    return safe;
  }

  void apply() override {
    for_each_chunk([&](std::size_t index, const Chunk& chunk) {
      refresh(index);
      Digests made;
      for_each_segment(chunk, [&](const Segment& part) {
        const Digests some =
            passes_.apply(step_, chunk, result_at(chunk), shared(), momentum(), part);
        made.shared.add(some.shared);
        made.momentum.add(some.momentum);
      });
      digests_[index].shared = made.shared;
      if (!step_.plain) digests_[index].momentum = made.momentum;
    });
    open_ = false;
  }

  std::uint64_t fingerprint() override {
    if (std::ranges::count(stale_, true) > 0) {
      for_each_chunk([&](std::size_t index, const Chunk&) { refresh(index); });
    }
    std::uint64_t sum = 0;
    for (const Digests& digests : digests_) sum += digests.shared.hash + digests.momentum.hash;
    return sum;
  }

  std::size_t state_bytes() const override { return 2 * layout_.array_bytes(); }

  void read_state(std::size_t offset, std::span<std::byte> to) override {
    const auto copy = [&](const Layout::StatePart& part, const float* array) {
      const auto* from = reinterpret_cast<const std::byte*>(array) + part.offset;
      std::copy_n(from, part.bytes, to.data() + part.skip);
    };
    const auto [first, second] = layout_.split_state(offset, to.size());
    copy(first, shared());
    copy(second, momentum());
  }

  void write_state(std::size_t offset, std::span<const std::byte> from) override {
    const std::size_t span = blocks_per_chunk(layout_.codec()) * kBlock * sizeof(float);
    const auto copy = [&](const Layout::StatePart& part, float* array) {
      if (part.bytes == 0) return;
      std::memcpy(reinterpret_cast<std::byte*>(array) + part.offset, &from[part.skip], part.bytes);
      const std::size_t last = (part.offset + part.bytes - 1) / span;
      for (std::size_t index = part.offset / span; index <= last; ++index) stale_[index] = true;
    };
    const auto [first, second] = layout_.split_state(offset, from.size());
    copy(first, shared());
    copy(second, momentum());
  }

 private:
  static constexpr Magnitude kMissing = ~Magnitude{0};

  float* shared() const { return reinterpret_cast<float*>(shared_pages_.data() + kSharedSkew); }
  float* momentum() const {
    return reinterpret_cast<float*>(momentum_pages_.data() + kMomentumSkew);
  }
  std::byte* result_at(const Chunk& chunk) const { return result_.data() + chunk.offset(); }

  template <class Visit>
  void for_each_segment(const Chunk& chunk, Visit visit) const {
    layout_.for_each_segment(chunk.first, chunk.end, visit);
  }

  template <class Visit>
  void for_each_chunk(Visit visit) {
    pool_.run(chunks(), [&](std::size_t index) {
      const StandardFloats standard;
      visit(index, layout_.chunk(index));
    });
  }

  // Splits a chunk among the threads, and returns the largest result of visit(first, end).
  template <class Visit>
  Magnitude peak_of_slices(const Chunk& chunk, Visit visit) {
    const std::size_t blocks = chunk.end - chunk.first;
    const std::size_t slices = std::clamp<std::size_t>(blocks / kSliceBlocks, 1, pool_.size());
    std::atomic<Magnitude> peak = 0;
    const auto task = [&](std::size_t i) {
      const StandardFloats standard;
      const Magnitude mine =
          visit(chunk.first + blocks * i / slices, chunk.first + blocks * (i + 1) / slices);
      for (Magnitude seen = peak; seen < mine && !peak.compare_exchange_weak(seen, mine);) {
      }
    };
    pool_.run(slices, std::cref(task));
    return peak;
  }

  // Parameters are set aside over the result, or after it while an attempt still needs it.
  template <class Visit>
  void for_each_stash(Visit visit) {
    std::byte* stash = result_.data() + (open_ ? layout_.wire_bytes() : 0);
    for (const Segment& parameter : layout_.segments()) {
      visit(parameter, stash);
      stash += parameter.bytes();
    }
  }

  void refresh(std::size_t index) {
    if (!stale_[index]) return;
    const Chunk chunk = layout_.chunk(index);
    digests_[index] = {passes_.digest(shared(), Array::shared, chunk),
                       passes_.digest(momentum(), Array::momentum, chunk)};
    stale_[index] = false;
  }

  // `peak` bounds the decoded values. Only a chunk close to its limit needs the dry run.
  bool is_safe(std::size_t index, const std::byte* wire, Magnitude peak) {
    refresh(index);
    const Digests& now = digests_[index];
    if (step_is_surely_safe(step_, peak, now.shared.peak, now.momentum.peak,
                            layout_.limit(index))) {
      return true;
    }
    const Chunk chunk = layout_.chunk(index);
    bool safe = true;
    for_each_segment(chunk, [&](const Segment& part) {
      for (std::size_t i = part.first * kBlock; safe && i < part.end() * kBlock; ++i) {
        safe = step_is_safe(step_, decode(chunk, wire, i / kBlock, i % kBlock), shared()[i],
                            momentum()[i], limit_of(part.dtype));
      }
    });
    return safe;
  }

  Layout layout_;
  ThreadPool& pool_;
  const Passes& passes_ = passes();
  Pages shared_pages_;
  Pages momentum_pages_;
  Pages result_;

  // One entry a chunk. Threads write neighboring entries, so none is a std::vector<bool>.
  std::vector<Digests> digests_;
  std::vector<std::uint8_t> stale_;
  std::vector<Magnitude> result_peaks_;

  OuterStep step_;
  bool open_ = false;
};

}  // namespace

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool) {
  return std::make_unique<CpuReplica>(std::move(layout), pool);
}

}  // namespace libatoll::kernels::cpu
