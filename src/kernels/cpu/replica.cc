#include "kernels/cpu/replica.h"

#include <atomic>
#include <optional>

#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/sparsify.h"
#include "kernels/reduce.h"
#include "kernels/replica_base.h"

namespace libatoll::kernels::cpu {
namespace {

// Arrays that a loop walks in step start at different offsets in a page, so that a load does not
// wait for an unrelated store with the same low address bits.
constexpr std::size_t kSharedSkew = 1024;
constexpr std::size_t kMomentumSkew = 3072;

bool is_all_zeros(const float* values, std::size_t count) {
  return to_bits(values[0]) == 0 &&
         std::memcmp(values, values + 1, (count - 1) * sizeof(float)) == 0;
}

class CpuReplica final : public ReplicaBase {
 public:
  CpuReplica(Layout layout, ThreadPool& pool, const Lent& lent)
      : ReplicaBase(std::move(layout), pool),
        shared_pages_(kSharedSkew + layout_.array_bytes()),
        momentum_pages_(kMomentumSkew + layout_.array_bytes()),
        result_(lent.host != nullptr ? 0 : layout_.wire_bytes() + layout_.parameter_bytes()),
        wire_(lent.host != nullptr ? lent.host : result_.data()),
        digests_(chunks()),
        stale_(chunks(), true) {
    if (!is_sparse()) return;
    const auto array = [this](std::optional<Pages>& pages) {
      return pages.emplace(kMomentumSkew + layout_.array_bytes()).data() + kMomentumSkew;
    };
    keep_feedback_in(array(feedback_pages_[0]), array(feedback_pages_[1]));
  }

  void bind(std::span<const TensorView> parameters) override { layout_.bind(parameters); }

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

  const std::byte* result(std::size_t chunk) const override {
    return wire_ + layout_.chunk(chunk).offset();
  }

  void apply() override {
    if (step_.plain) digests();
    for_each_chunk([&](std::size_t index, const Chunk& chunk) {
      Digests made;
      for_each_segment(chunk, [&](const Segment& part) {
        const Digests some = passes_.apply(step_, chunk, result(index), shared(), momentum(), part,
                                           layout_.origin());
        made.shared.add(some.shared);
        made.momentum.add(some.momentum);
      });
      digests_[index].shared = made.shared;
      if (!step_.plain) digests_[index].momentum = made.momentum;
    });
    mark_fresh();
    attempt_open_ = false;
  }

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
      std::byte* const to = reinterpret_cast<std::byte*>(array) + part.offset;
      if (!is_sparse() || std::memcmp(to, &from[part.skip], part.bytes) != 0)
        std::memcpy(to, &from[part.skip], part.bytes);
      const std::size_t last = (part.offset + part.bytes - 1) / span;
      for (std::size_t index = part.offset / span; index <= last; ++index) stale_[index] = true;
      any_stale_ = true;
    };
    const auto [first, second] = layout_.split_state(offset, from.size());
    copy(first, shared());
    copy(second, momentum());
  }

 private:
  void capture_parameters() override {
    for_each_chunk([&](std::size_t index, const Chunk& chunk) {
      for_each_segment(chunk, [&](const Segment& part) { passes_.capture(part, shared()); });
      float* const velocity = momentum() + chunk.first * kBlock;
      const std::size_t count = (chunk.end - chunk.first) * kBlock;
      if (!is_sparse() || !is_all_zeros(velocity, count)) std::fill_n(velocity, count, 0.0F);
      digests_[index] = digests_of(chunk);
    });
    mark_fresh();
  }

  void on_begin(bool /*contribute*/) override { attempt_open_ = true; }

  Magnitude encode_chunk(std::size_t index, std::byte* wire) override {
    const Chunk chunk = layout_.chunk(index);
    if (is_sparse()) write(Layers{1}, wire);
    return peak_of_slices(chunk, [&](std::size_t first, std::size_t end) {
      if (is_sparse()) {
        std::byte* const picks = wire + picks_at(chunk, 0, (first - chunk.first) / kTile);
        return sparsify(layout_.segments(), first, end, shared(), feedback(), picks);
      }
      Magnitude peak = 0;
      layout_.for_each_segment(first, end, [&](const Segment& part) {
        peak = larger(peak, passes_.encode(part, shared(), chunk, wire));
      });
      return peak;
    });
  }

  std::byte* open_result(std::size_t chunk) override {
    return wire_ + layout_.chunk(chunk).offset();
  }
  void close_result(std::size_t /*chunk*/) override {}

  std::span<const Digests> digests() override {
    if (any_stale_) {
      for_each_chunk([&](std::size_t index, const Chunk& chunk) {
        if (stale_[index]) digests_[index] = digests_of(chunk);
      });
      mark_fresh();
    }
    return digests_;
  }

  void forget_digests() override {
    stale_.assign(chunks(), true);
    any_stale_ = true;
  }

  Digests digests_of(const Chunk& chunk) const {
    return {passes_.digest(shared(), Array::shared, chunk, layout_.origin()),
            passes_.digest(momentum(), Array::momentum, chunk, layout_.origin())};
  }

  void mark_fresh() {
    stale_.assign(chunks(), false);
    any_stale_ = false;
  }

  float* shared() const { return reinterpret_cast<float*>(shared_pages_.data() + kSharedSkew); }
  float* momentum() const {
    return reinterpret_cast<float*>(momentum_pages_.data() + kMomentumSkew);
  }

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

  // Parameters are set aside over the result, or after it while an attempt still needs it.
  template <class Visit>
  void for_each_stash(Visit visit) {
    std::byte* stash = result_.data() + (attempt_open_ ? layout_.wire_bytes() : 0);
    for (const Segment& parameter : layout_.segments()) {
      visit(parameter, stash);
      stash += parameter.bytes();
    }
  }

  Pages shared_pages_;
  Pages momentum_pages_;  // With topk, zeros are never written to it, so it takes no memory.
  std::array<std::optional<Pages>, 2> feedback_pages_;
  Pages result_;
  std::byte* wire_;
  std::vector<Digests> digests_;
  std::vector<bool> stale_;  // The chunks whose digests write_state() has outdated.
  bool any_stale_ = true;
  bool attempt_open_ = false;
};

}  // namespace

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool, const Lent& lent) {
  return std::make_unique<CpuReplica>(std::move(layout), pool, lent);
}

}  // namespace libatoll::kernels::cpu
