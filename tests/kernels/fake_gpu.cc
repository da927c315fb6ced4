// A GPU module that computes on the host, as late as CUDA may: work waits on its stream until
// somebody waits for it. Code that reads a result too early, or reuses a buffer, sees wrong bytes.

#include <deque>
#include <map>

#include "atoll/error.h"
#include "kernels/cpu/float_mode.h"
#include "kernels/cpu/passes.h"
#include "kernels/cpu/sparsify.h"
#include "kernels/gpu/module.h"
#include "kernels/reduce.h"

namespace libatoll::kernels {
namespace {

using gpu::Model;

struct Stream {
  std::deque<std::function<void()>> waiting;
  std::size_t finished = 0;

  void run_until(std::size_t count) {
    const cpu::StandardFloats standard;
    for (; finished < count; ++finished) {
      waiting.front()();
      waiting.pop_front();
    }
  }
};

class LateEvent final : public Event {
 public:
  explicit LateEvent(Stream& stream)
      : stream_(stream), position_(stream.finished + stream.waiting.size()) {}
  bool done() override { return stream_.finished >= position_; }
  void wait() override { stream_.run_until(position_); }

 private:
  Stream& stream_;
  std::size_t position_;
};

std::size_t chunks_of(const Model& model) {
  return (model.blocks - 1) / blocks_per_chunk(model.codec) + 1;
}

class FakeModule final : public gpu::Module {
 public:
  int count_gpus() const override { return 1; }
  std::size_t free_bytes(const Place&) const override { return 16 << 20; }

  Buffer allocate_pinned(const Place& place, std::size_t bytes) const override {
    if (place.gpu != 0) throw Error("CUDA has no such GPU");
    static constexpr std::align_val_t kAlignment{256};
    auto* const data = static_cast<std::byte*>(::operator new(bytes, kAlignment));
    std::fill_n(data, bytes, std::byte{0x7b});
    return {data, [this](std::byte* memory) {
              for (auto& [handle, stream] : streams_) LateEvent(stream).wait();
              ::operator delete(memory, kAlignment);
            }};
  }
  Buffer allocate_scratch(const Place& place, std::size_t bytes) const override {
    return allocate_pinned(place, bytes);
  }

  std::unique_ptr<Event> record(const Place& place) const override {
    return std::make_unique<LateEvent>(streams_[place.stream]);
  }
  void follow(const Place& place, Event& event) const override {
    queue(place, [other = static_cast<LateEvent&>(event)]() mutable { other.wait(); });
  }
  void copy(const Place& place, void* to, const void* from, std::size_t bytes) const override {
    if (bytes > 0) queue(place, [=] { std::memcpy(to, from, bytes); });
  }
  void clear(const Place& place, void* to, std::size_t bytes) const override {
    queue(place, [=] { std::memset(to, 0, bytes); });
  }
  void reduce(const Place& place, DType dtype, Op op, std::span<const std::byte* const> inputs,
              std::byte* out, std::size_t count) const override {
    queue(place, [=, arrays = std::vector(inputs.begin(), inputs.end())] {
      ThreadPool pool(1);
      kernels::reduce(dtype, op, arrays, out, count, pool);
    });
  }
  void blend(const Place& place, const Recipe& recipe, std::byte* out,
             std::uint32_t* flawed) const override {
    queue(place, [=] {
      with_float_type(recipe.dtype, [&]<class T>(T) {
        std::vector<Accumulator<T>> values(recipe.values);
        const auto work = [&](std::size_t k) -> auto& { return values[k]; };
        bool finite = true;
        for (std::size_t i = 0; i < recipe.count; ++i) {
          const auto input = [&](std::size_t row) { return read<T>(recipe.rows[row], i); };
          write(blend_column<T>(recipe, input, work, finite), out, i);
        }
        if (!finite) *flawed = 1;
      });
    });
  }
  void multiply(const Place& place, const gpu::Products& job) const override {
    queue(place, [=] {
      const auto value = [&](const std::byte* row, std::size_t column) {
        return with_float_type(job.dtype, [&]<class T>(T) -> double {
          return row == nullptr ? 0 : to_accumulator(read<T>(row, column));
        });
      };
      std::vector<double> x(job.side);
      for (std::size_t column = 0; column < job.count; ++column) {
        for (std::size_t i = 0; i < job.side; ++i) {
          x[i] = value(job.rows[i], column) - value(job.center, column);
          for (std::size_t j = job.diagonal ? i : 0; j <= i; ++j) {
            job.sum(column % job.slices, i, j) += x[i] * x[j];
          }
        }
      }
    });
  }

  void capture(const Place& place, const Model& model) const override {
    queue_blocks(place, model, 0, chunks_of(model), [=](const Segment& block, auto, auto) {
      cpu::passes().capture(block, model.shared);
      std::fill_n(model.momentum + block.first * kBlock, kBlock, 0.0F);
    });
  }
  void restore(const Place& place, const Model& model) const override {
    queue_blocks(place, model, 0, chunks_of(model), [=](const Segment& block, auto, auto) {
      cpu::passes().restore(model.shared, block);
    });
  }
  void compare(const Place& place, const Model& model, std::uint32_t* differs) const override {
    queue_blocks(place, model, 0, chunks_of(model), [=](const Segment& block, auto, auto) {
      if (cpu::passes().differs(model.shared, block)) *differs = 1;
    });
  }
  void digest(const Place& place, const Model& model, Digests* digests) const override {
    queue_blocks(place, model, 0, chunks_of(model), [=](const Segment& block, auto index, auto) {
      const Chunk one{model.codec, block.first, block.end()};
      digests[index].shared.add(
          cpu::passes().digest(model.shared, Array::shared, one, model.origin));
      digests[index].momentum.add(
          cpu::passes().digest(model.momentum, Array::momentum, one, model.origin));
    });
  }
  void encode(const Place& place, const Model& model, std::size_t first, std::size_t end,
              std::byte* wire, Magnitude* peaks) const override {
    const std::size_t start = Chunk::at(first, model.codec, model.blocks).offset();
    if (model.codec == Compression::topk) {
      return queue(place, [=] {
        const Segment* last = model.segments;
        while (last->end() < model.blocks) ++last;
        for (std::size_t index = first; index < end; ++index) {
          const Chunk chunk = Chunk::at(index, model.codec, model.blocks);
          std::byte* const to = wire + (chunk.offset() - start);
          write(Layers{1}, to);
          const Magnitude peak =
              cpu::sparsify({model.segments, last + 1}, chunk.first, chunk.end, model.shared,
                            model.feedback, to + picks_at(chunk, 0, 0));
          peaks[index - first] = larger(peaks[index - first], peak);
        }
      });
    }
    queue_blocks(place, model, first, end, [=](const Segment& block, auto index, auto chunk) {
      std::byte* const to = wire + (chunk.offset() - start);
      Magnitude& peak = peaks[index - first];
      peak = larger(peak, cpu::passes().encode(block, model.shared, chunk, to));
    });
  }
  void combine(const Place& place, const Model& model, const gpu::Terms& terms, std::size_t first,
               std::size_t end, std::byte* wire, Magnitude* peaks) const override {
    queue(place, [=] {
      std::vector<std::byte> sum(kMaxChunkBytes);
      std::vector updates(terms.updates.begin(), terms.updates.begin() + terms.count);
      for (std::size_t index = first, offset = 0; index < end; ++index) {
        const Chunk chunk = Chunk::at(index, model.codec, model.blocks);
        const Magnitude peak = cpu::passes().combine(updates, {terms.weights.data(), terms.count},
                                                     chunk, chunk.first, chunk.end, sum.data());
        peaks[index - first] = larger(peaks[index - first], peak);
        if (wire != nullptr) std::memcpy(wire + offset, sum.data(), chunk.bytes());
        offset += chunk.bytes();
        for (const std::byte*& update : updates) update += chunk.bytes();
      }
    });
  }
  void apply(const Place& place, const Model& model, const OuterStep& step, const std::byte* wire,
             Digests* digests) const override {
    queue_blocks(place, model, 0, chunks_of(model), [=](const Segment& block, auto i, auto chunk) {
      const Digests made = cpu::passes().apply(step, chunk, wire + chunk.offset(), model.shared,
                                               model.momentum, block, model.origin);
      digests[i].shared.add(made.shared);
      digests[i].momentum.add(made.momentum);
    });
  }

 private:
  void queue(const Place& place, std::function<void()> work) const {
    streams_[place.stream].waiting.push_back(std::move(work));
  }

  template <class Visit>
  void queue_blocks(const Place& place, const Model& model, std::size_t first, std::size_t end,
                    Visit visit) const {
    queue(place, [=] {
      for (std::size_t index = first; index < end; ++index) {
        const Chunk chunk = Chunk::at(index, model.codec, model.blocks);
        for (std::size_t block = chunk.first; block < chunk.end; ++block) {
          const Segment* whole = model.segments + model.tiles[block / kTile];
          while (whole->end() <= block) ++whole;
          const std::size_t count = std::min(whole->count_from(block), kBlock);
          visit(Segment{whole->data_at(block), count, block, whole->dtype}, index, chunk);
        }
      }
    });
  }

  mutable std::map<void*, Stream> streams_;
};

}  // namespace
}  // namespace libatoll::kernels

extern "C" [[gnu::visibility("default")]] const libatoll::kernels::gpu::Module* atoll_gpu_module(
    const char* /*version*/) {
  static const libatoll::kernels::FakeModule instance;
  return &instance;
}
