#include "kernels/fragments.h"

#include <array>
#include <utility>

#include "kernels/columns.h"
#include "kernels/cpu/pages.h"
#include "kernels/cpu/replica.h"
#include "kernels/device.h"
#include "kernels/gpu/replica.h"

namespace libatoll::kernels {
namespace {

std::size_t blocks_in(const TensorView& view) { return (view.count() + kBlock - 1) / kBlock; }

std::byte* bytes_at(const TensorView& view) { return static_cast<std::byte*>(view.data); }

// A copy starts where vector loads want it to.
std::size_t room_for(const TensorView& view) { return (view.bytes() + 255) / 256 * 256; }

Buffer allocate_large(const Place& place, std::size_t bytes, bool on_device) {
  if (!place.on_host())
    return on_device ? allocate_scratch(place, bytes) : allocate_pinned(place, bytes);
  const auto pages = std::make_shared<cpu::Pages>(bytes);
  return {pages->data(), [pages](std::byte*) {}};
}

class Fragments final : public Replica {
 public:
  Fragments(std::span<const TensorView> parameters, Compression codec, ThreadPool& pool,
            Residence residence, const Division& division)
      : whole_(parameters, codec), pool_(pool), parts_(division.fragments) {
    if (!place().on_host()) residence = gpu::settle(residence, whole_);
    cut(parameters);
    std::size_t wire_bytes = 0;
    std::size_t copy_bytes = 0;
    for (const Part& part : parts_) {
      std::size_t bytes = 0;
      for (const TensorView& view : part.views) bytes += room_for(view);
      copy_bytes = std::max(copy_bytes, bytes);
      wire_bytes = std::max(wire_bytes, Layout(part.views, codec).wire_bytes());
    }
    result_ = allocate_large(place(), wire_bytes, false);
    if (!place().on_host()) result_on_device_ = allocate_large(place(), wire_bytes, true);
    const bool on_device = residence == Residence::device;
    if (division.freezes) copy_ = allocate_large(place(), copy_bytes, on_device);
    if (division.freezes && codec == Compression::topk)
      sent_ = allocate_large(place(), copy_bytes, on_device);

    const Lent lent{result_.get(), result_on_device_.get()};
    for (Part& part : parts_) {
      Layout layout(part.views, codec, division.origin + part.first);
      part.replica = layout.place().on_host()
                         ? cpu::make_replica(std::move(layout), pool, lent)
                         : gpu::make_replica(std::move(layout), pool, residence, lent);
    }
  }

  void bind(std::span<const TensorView> parameters) override {
    whole_.bind(parameters);
    cut(parameters);
    for (Part& part : parts_) live(part);
    aimed();
  }

  bool capture() override {
    bool finite = true;
    for (Part& part : parts_) finite &= live(part).capture();
    return finite;
  }
  void restore() override {
    for (Part& part : parts_) live(part).restore();
  }
  bool moved() override {
    return std::ranges::any_of(parts_, [](Part& part) { return live(part).moved(); });
  }

  void swap_in() override {
    if (!stash_) stash_ = allocate_large(place(), whole_.parameter_bytes(), false);
    std::byte* next = stash_.get();
    for (const Segment& one : whole_.segments())
      copy_async(place(), std::exchange(next, next + one.bytes()), one.data, one.bytes());
    restore();
  }
  // Freeing pinned memory would wait for the whole device.
  void swap_out() override {
    const std::byte* next = stash_.get();
    for (const Segment& one : whole_.segments())
      copy_async(place(), one.data, std::exchange(next, next + one.bytes()), one.bytes());
    if (place().on_host()) stash_.reset();
  }

  void select(std::size_t fragment) override {
    // Transfers of the last one's result may still use the memory.
    if (std::exchange(selected_, fragment) != fragment) record(place())->wait();
  }
  void freeze() override {
    frozen_ = true;
    copy_to(copy_);
    if (sent_) copy_to(sent_);
  }
  void land(Landing how) override {
    frozen_ = false;
    Part& part = parts_[selected_];
    if (how == Landing::whole) return restore();
    if (how == Landing::fragment) return live(part).restore();
    if (sent_) return carry_steps(part);
    const std::vector<TensorView> copies = copies_of(part, copy_);
    for (std::size_t i = 0; const TensorView& view : part.views) {
      const std::array<const std::byte*, 2> both{bytes_at(view), bytes_at(copies[i++])};
      reduce(place(), view.dtype, Op::mean, both, bytes_at(view), view.count(), pool_);
    }
  }

  std::size_t chunks() const override { return current().chunks(); }
  std::size_t chunk_bytes(std::size_t chunk) const override { return current().chunk_bytes(chunk); }
  void begin(const OuterStep& step, bool contribute) override { aimed().begin(step, contribute); }
  Verdict encode(std::size_t chunk, std::byte* wire) override {
    return current().encode(chunk, wire);
  }
  void combine(std::size_t chunk, std::span<const std::byte* const> updates,
               std::span<const float> weights) override {
    current().combine(chunk, updates, weights);
  }
  const std::byte* result(std::size_t chunk) const override { return current().result(chunk); }
  void receive(std::size_t chunk, const std::byte* wire) override {
    current().receive(chunk, wire);
  }
  DeviceAttempt* on_device() override { return aimed().on_device(); }
  bool result_is_safe() override { return current().result_is_safe(); }
  void apply() override { aimed().apply(); }

  std::uint64_t fingerprint() override {
    std::uint64_t sum = 0;
    for (const Part& part : parts_) sum += part.replica->fingerprint();
    return sum;
  }
  bool verify() override {
    bool intact = true;
    for (const Part& part : parts_) intact &= part.replica->verify();
    return intact;
  }

  std::size_t state_bytes() const override { return 2 * whole_.array_bytes(); }
  void read_state(std::size_t offset, std::span<std::byte> to) override {
    for_each_holder(offset, to, std::mem_fn(&Replica::read_state));
  }
  void write_state(std::size_t offset, std::span<const std::byte> from) override {
    for_each_holder(offset, from, std::mem_fn(&Replica::write_state));
  }

  void settle_feedback(bool counted) override { current().settle_feedback(counted); }
  void read_feedback(std::size_t offset, std::span<std::byte> to) override {
    for_each_holder(offset, to, std::mem_fn(&Replica::read_feedback));
  }
  void write_feedback(std::size_t offset, std::span<const std::byte> from) override {
    for_each_holder(offset, from, std::mem_fn(&Replica::write_feedback));
  }

 private:
  struct Part {
    std::size_t first = 0;
    std::vector<TensorView> views;
    std::unique_ptr<Replica> replica;
  };

  const Place& place() const { return whole_.place(); }

  void cut(std::span<const TensorView> parameters) {
    for (std::size_t i = 0; i < parts_.size(); ++i) {
      Fragment fragment(parameters, i, parts_.size());
      parts_[i].first = fragment.first;
      parts_[i].views = std::move(fragment.views);
    }
  }

  static std::vector<TensorView> copies_of(const Part& part, const Buffer& memory) {
    std::vector<TensorView> copies = part.views;
    std::byte* next = memory.get();
    for (TensorView& view : copies) view.data = std::exchange(next, next + room_for(view));
    return copies;
  }

  void copy_to(const Buffer& memory) {
    const std::vector<TensorView> copies = copies_of(parts_[selected_], memory);
    for (std::size_t i = 0; const TensorView& view : parts_[selected_].views)
      copy_async(place(), bytes_at(copies[i++]), bytes_at(view), view.bytes());
  }

  // What topk did not send is in the feedback. A mean would leave half of it in the parameters too,
  // to be counted again in every round. So only the steps since freeze() are added to the result.
  void carry_steps(const Part& part) {
    const std::vector<TensorView> before = copies_of(part, sent_);
    const std::vector<TensorView> result = copies_of(part, copy_);
    for (std::size_t i = 0; i < part.views.size(); ++i) {
      const TensorView& view = part.views[i];
      const Rows rows{view.dtype,
                      view.count(),
                      place(),
                      {bytes_at(view), bytes_at(before[i]), bytes_at(result[i])}};
      blend(rows, {.mix = {{1, -1, 1}}}, bytes_at(view), workspace_);
    }
  }

  Replica& current() const { return *parts_[selected_].replica; }
  static Replica& live(Part& part) {
    part.replica->bind(part.views);
    return *part.replica;
  }
  // The selected fragment's, bound to what a round reads and writes.
  Replica& aimed() {
    if (!frozen_) return live(parts_[selected_]);
    current().bind(copies_of(parts_[selected_], copy_));
    return current();
  }

  // Calls visit(replica, offset in its state, some of the bytes).
  template <class Bytes, class Visit>
  void for_each_holder(std::size_t offset, Bytes bytes, Visit visit) {
    const auto [shared, momentum] = whole_.split_state(offset, bytes.size());
    for (const Part& part : parts_) {
      const std::size_t start = part.first * kBlock * sizeof(float);
      const std::size_t half = part.replica->state_bytes() / 2;
      for (const auto& [range, base] : {std::pair{shared, std::size_t{0}}, {momentum, half}}) {
        const std::size_t from = std::max(range.offset, start);
        const std::size_t to = std::min(range.offset + range.bytes, start + half);
        if (from >= to) continue;
        visit(*part.replica, base + from - start,
              bytes.subspan(range.skip + from - range.offset, to - from));
      }
    }
  }

  Layout whole_;
  ThreadPool& pool_;
  Buffer result_;
  Buffer result_on_device_;
  Buffer copy_;
  Buffer sent_;  // With topk, a second copy, which apply() leaves alone.
  Buffer stash_;
  Workspace workspace_{pool_};
  std::vector<Part> parts_;
  std::size_t selected_ = 0;
  bool frozen_ = false;
};

}  // namespace

std::vector<TensorView> slice(std::span<const TensorView> parameters, std::size_t first,
                              std::size_t end) {
  std::vector<TensorView> parts;
  for (std::size_t start = 0; const TensorView& view : parameters) {
    const std::size_t from = std::max(first, start) - start;
    const std::size_t to = std::clamp(end, start, start + blocks_in(view)) - start;
    start += blocks_in(view);
    if (from >= to) continue;
    const std::size_t count = std::min(to * kBlock, view.count()) - from * kBlock;
    parts.emplace_back(bytes_at(view) + from * kBlock * size_of(view.dtype), view.dtype,
                       Shape{static_cast<std::int64_t>(count)}, view.place);
  }
  return parts;
}

Fragment::Fragment(std::span<const TensorView> parameters, std::size_t index, std::size_t count) {
  std::size_t blocks = 0;
  for (const TensorView& view : parameters) blocks += blocks_in(view);
  first = blocks * index / count;
  views = slice(parameters, first, blocks * (index + 1) / count);
}

std::unique_ptr<Replica> make_fragments(std::span<const TensorView> parameters,
                                        Compression compression, ThreadPool& pool,
                                        Residence residence, const Division& division) {
  return std::make_unique<Fragments>(parameters, compression, pool, residence, division);
}

}  // namespace libatoll::kernels
