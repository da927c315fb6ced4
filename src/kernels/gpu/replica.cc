#include "kernels/gpu/replica.h"

#include "kernels/cpu/float_mode.h"
#include "kernels/gpu/module.h"
#include "kernels/gpu/staging.h"
#include "kernels/replica_base.h"

namespace libatoll::kernels::gpu {
namespace {

// A small array on the device, with a copy in pinned memory.
template <class T>
class Mirrored {
 public:
  Mirrored(const Place& place, std::size_t count)
      : count_(count),
        device_(allocate_scratch(place, bytes())),
        host_(allocate_pinned(place, bytes())) {}

  T* on_device() const { return reinterpret_cast<T*>(device_.get()); }

  /// Waits for the last transfer.
  std::span<T> on_host() {
    if (transfer_) transfer_->wait();
    transfer_.reset();
    return {reinterpret_cast<T*>(host_.get()), count_};
  }

  void clear(const Place& place) { load_module().clear(place, device_.get(), bytes()); }
  void upload(const Place& place) {
    transfer_ = copy_async(place, device_.get(), host_.get(), bytes());
  }
  void download(const Place& place) {
    transfer_ = copy_async(place, host_.get(), device_.get(), bytes());
  }

 private:
  std::size_t bytes() const { return count_ * sizeof(T); }

  std::size_t count_;
  Buffer device_;
  Buffer host_;
  std::unique_ptr<Event> transfer_;
};

// All device work goes on the caller's stream, so it follows the training step before it and
// precedes the one after. The host waits only for what it reads.
class GpuReplica final : public ReplicaBase, private DeviceAttempt {
 public:
  GpuReplica(Layout layout, ThreadPool& pool, Residence residence, const Lent& lent)
      : ReplicaBase(std::move(layout), pool),
        staging_(layout_, lent),
        residence_(settle(residence, layout_)),
        shared_(allocate_array(residence_)),
        momentum_(allocate_array(is_sparse() ? Residence::host : residence_)),
        segments_(place(), layout_.segments().size()),
        tiles_(place(), (layout_.blocks() + kTile - 1) / kTile),
        peaks_(place(), chunks()),
        digests_(place(), chunks()),
        answer_(place(), 1),
        spare_chunk_(allocate_pinned(place(), kMaxChunkBytes)) {
    std::uint32_t segment = 0;
    std::size_t block = 0;
    for (std::uint32_t& tile : tiles_.on_host()) {
      while (layout_.segments()[segment].end() <= block) ++segment;
      tile = segment;
      block += kTile;
    }
    tiles_.upload(place());
    upload_segments();
    if (is_sparse()) {
      for (Buffer& array : feedback_arrays_) array = allocate_array(residence_);
      keep_feedback_in(feedback_arrays_[0].get(), feedback_arrays_[1].get());
    }
    mark();
  }

  void bind(std::span<const TensorView> parameters) override {
    const void* const stream = place().stream;
    const bool relocated = layout_.bind(parameters);
    if (place().stream != stream) {
      staging_.drain();
      module_.follow(place(), *last_);
    }
    if (relocated) upload_segments();
    if (relocated || place().stream != stream) mark();
  }

  void restore() override {
    module_.restore(place(), model());
    mark();
  }

  bool moved() override {
    answer_.clear(place());
    module_.compare(place(), model(), answer_.on_device());
    answer_.download(place());
    return answer_.on_host()[0] != 0;
  }

  void swap_in() override {
    // Freeing waits for the whole device, so a stash of its own stays for the next swap. It is on
    // the host, where it takes nothing from training.
    borrowed_ = !attempt_open_ && layout_.parameter_bytes() <= layout_.wire_bytes();
    if (!borrowed_ && !stash_) stash_ = allocate_pinned(place(), layout_.parameter_bytes());
    for_each_stash([&](const Segment& parameter, std::byte* stash) {
      module_.copy(place(), stash, parameter.data, parameter.bytes());
    });
    restore();
  }

  void swap_out() override {
    for_each_stash([&](const Segment& parameter, std::byte* stash) {
      module_.copy(place(), parameter.data, stash, parameter.bytes());
    });
    mark();
  }

  const std::byte* result(std::size_t chunk) const override {
    return staged_ ? staging_.on_host(chunk) : fetch(chunk);
  }

  DeviceAttempt* on_device() override { return is_sparse() ? nullptr : this; }

  void apply() override {
    staging_.flush();
    if (step_.plain) {
      digests();
      for (Digests& chunk : digests_.on_host()) chunk.shared = {};
      digests_.upload(place());
    } else {
      digests_.clear(place());
    }
    module_.apply(place(), model(), step_, staging_.on_device(), digests_.on_device());
    digests_.download(place());
    mark();
    stale_ = false;
    attempt_open_ = false;
  }

  void read_state(std::size_t offset, std::span<std::byte> to) override {
    const auto [first, second] = layout_.split_state(offset, to.size());
    for (const auto& [part, array] : {std::pair{first, shared_.get()}, {second, momentum_.get()}}) {
      if (part.bytes > 0) copy(place(), &to[part.skip], array + part.offset, part.bytes);
    }
  }

  void write_state(std::size_t offset, std::span<const std::byte> from) override {
    const auto [first, second] = layout_.split_state(offset, from.size());
    for (const auto& [part, array] : {std::pair{first, shared_.get()}, {second, momentum_.get()}}) {
      if (part.bytes > 0) copy(place(), array + part.offset, &from[part.skip], part.bytes);
    }
    stale_ = true;
  }

 private:
  void capture_parameters() override {
    module_.capture(place(), model());
    stale_ = true;
  }

  void on_begin(bool contribute) override {
    start_attempt(true, contribute);
    if (contribute) staging_.download();
    mark();
  }

  void start_attempt(bool staged, bool contribute) {
    attempt_open_ = true;
    staged_ = staged;
    staging_.reset();
    if (!contribute) return;
    peaks_.clear(place());
    module_.encode(place(), model(), 0, chunks(), staging_.on_device(), peaks_.on_device());
    peaks_.download(place());
  }

  Verdict begin_on_device(const OuterStep& step, bool contribute) override {
    open_attempt(step);
    start_attempt(false, contribute);
    mark();
    const cpu::StandardFloats standard;
    for (std::size_t chunk = 0; contribute && chunk < chunks(); ++chunk) {
      const Verdict verdict = judge(chunk, peaks_.on_host()[chunk], [&] { return fetch(chunk); });
      if (verdict != Verdict::ok) return verdict;
    }
    return Verdict::ok;
  }

  TensorView wire() const override {
    return {staging_.on_device(),
            DType::uint8,
            {static_cast<std::int64_t>(layout_.wire_bytes())},
            place()};
  }

  void combine_on_device(std::size_t offset, std::size_t bytes,
                         std::span<const std::byte* const> updates,
                         std::span<const float> weights) override {
    if (updates.empty() || updates.size() != weights.size() || updates.size() > kMaxDeviceUpdates) {
      throw std::invalid_argument("a GPU combines from 1 to 256 updates, with a weight for each");
    }
    Terms terms{.count = updates.size()};
    std::ranges::copy(updates, terms.updates.begin());
    std::ranges::copy(weights, terms.weights.begin());
    const std::size_t first = offset / chunk_bytes(0);
    const std::size_t end = (offset + bytes - 1) / chunk_bytes(0) + 1;
    module_.combine(place(), model(), terms, first, end, staging_.on_device() + offset,
                    peaks_.on_device() + first);
    mark();
  }

  // The peaks of the result are those of a sum with it as the only term.
  void take_result() override {
    peaks_.clear(place());
    module_.combine(place(), model(), {1, {staging_.on_device()}, {1}}, 0, chunks(), nullptr,
                    peaks_.on_device());
    peaks_.download(place());
    std::ranges::copy(peaks_.on_host(), result_peaks_.begin());
  }

  // A chunk of what the device holds, until the next call.
  const std::byte* fetch(std::size_t chunk) const {
    copy(place(), spare_chunk_.get(), staging_.on_device() + layout_.chunk(chunk).offset(),
         chunk_bytes(chunk));
    return spare_chunk_.get();
  }

  Magnitude encode_chunk(std::size_t chunk, std::byte* wire) override {
    if (const std::byte* const update = staging_.update(chunk)) {
      std::memcpy(wire, update, update_bytes(layout_.chunk(chunk)));
      return peaks_.on_host()[chunk];
    }
    answer_.clear(place());
    module_.encode(place(), model(), chunk, chunk + 1, spare_chunk_.get(), answer_.on_device());
    answer_.download(place());
    const Magnitude peak = answer_.on_host()[0];
    std::memcpy(wire, spare_chunk_.get(), update_bytes(layout_.chunk(chunk)));
    return peak;
  }

  std::byte* open_result(std::size_t chunk) override { return staging_.open(chunk); }
  void close_result(std::size_t chunk) override { staging_.close(chunk); }

  std::span<const Digests> digests() override {
    if (stale_) {
      digests_.clear(place());
      module_.digest(place(), model(), digests_.on_device());
      digests_.download(place());
      stale_ = false;
    }
    return digests_.on_host();
  }

  void forget_digests() override { stale_ = true; }

  const Place& place() const { return layout_.place(); }

  Model model() const {
    return {layout_.codec(),
            layout_.blocks(),
            segments_.on_device(),
            tiles_.on_device(),
            reinterpret_cast<float*>(shared_.get()),
            reinterpret_cast<float*>(momentum_.get()),
            layout_.origin(),
            feedback()};
  }

  Buffer allocate_array(Residence residence) const {
    const auto allocate = residence == Residence::device ? allocate_scratch : allocate_pinned;
    Buffer array = allocate(place(), layout_.array_bytes());
    module_.clear(place(), array.get(), layout_.array_bytes());
    return array;
  }

  void upload_segments() {
    std::ranges::copy(layout_.segments(), segments_.on_host().begin());
    segments_.upload(place());
  }

  // Follows any work that the host does not wait for, so that another stream can.
  void mark() { last_ = record(place()); }

  template <class Visit>
  void for_each_stash(Visit visit) {
    std::byte* stash = borrowed_ ? staging_.on_device() : stash_.get();
    for (const Segment& parameter : layout_.segments()) {
      visit(parameter, stash);
      stash += parameter.bytes();
    }
  }

  const Module& module_ = load_module();
  Staging staging_;
  const Residence residence_;
  Buffer shared_;
  Buffer momentum_;  // No step of topk touches it.
  std::array<Buffer, 2> feedback_arrays_;
  Mirrored<Segment> segments_;
  Mirrored<std::uint32_t> tiles_;
  Mirrored<Magnitude> peaks_;
  Mirrored<Digests> digests_;
  Mirrored<std::uint32_t> answer_;
  Buffer spare_chunk_;  // For a chunk that is encoded after its result has arrived.
  Buffer stash_;
  std::unique_ptr<Event> last_;
  bool stale_ = true;
  bool attempt_open_ = false;
  bool staged_ = true;  // The attempt goes through host memory.
  bool borrowed_ = false;
};

}  // namespace

// Gradients and two moments of an optimizer may be yet to come, and then activations.
Residence settle(Residence residence, const Layout& layout) {
  if (residence != Residence::automatic) return residence;
  const std::size_t arrays = layout.codec() == Compression::topk ? 5 : 4;
  const std::size_t needed = arrays * layout.array_bytes() + 3 * layout.parameter_bytes();
  return needed <= load_module().free_bytes(layout.place()) ? Residence::device : Residence::host;
}

std::unique_ptr<Replica> make_replica(Layout layout, ThreadPool& pool, Residence residence,
                                      const Lent& lent) {
  return std::make_unique<GpuReplica>(std::move(layout), pool, residence, lent);
}

}  // namespace libatoll::kernels::gpu
