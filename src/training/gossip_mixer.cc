#include "training/gossip_mixer.h"

#include <algorithm>
#include <array>

#include "kernels/mix.h"
#include "training/defense.h"

// Exact diffusion and tracking are written with a correction c, whose sum over the peers stays
// zero. With D(v) for the weighted differences of the rumors' v, and x after the optimizer's step
// u:
//
//   exact diffusion    c += D(x + c) / 2;   x += c
//   gradient tracking  x += c + D(x + c);   c += D(u + c)

namespace libatoll::training {
namespace {

using kernels::Difference;
using kernels::Magnitude;
using enum GossipMethod;

// Below it, no sum of differences can overflow.
constexpr Magnitude kLargestToMix = kernels::to_bits(0x1p124F);

float* floats_of(const std::optional<kernels::cpu::Pages>& pages) {
  return pages ? reinterpret_cast<float*>(pages->data()) : nullptr;
}

}  // namespace

/// One chunk of every array, as float32.
class Mixer::Part {
 public:
  Part(Mixer& mixer, std::size_t chunk, std::vector<float>& scratch)
      : form_(mixer.mirror_ ? *mixer.mirror_ : mixer.tensors_),
        chunk_(chunk),
        count_(form_.count(chunk)),
        scratch_(scratch),
        start_(floats_of(mixer.start_)),
        state_(floats_of(mixer.state_)),
        rest_(floats_of(mixer.rest_)) {}

  float* start() const { return start_ + form_.first(chunk_); }
  float* state() const { return state_ + form_.first(chunk_); }

  /// The nth of the spare arrays. The first two are the caller's.
  float* spare(std::size_t nth) const { return scratch_.data() + nth * form_.count(0); }
  /// Where to make an array of a rumor, which put() then finishes.
  float* room(const Rumor* rumor, std::size_t array, std::size_t nth) const {
    return rumor != nullptr && is_plain() ? reinterpret_cast<float*>(wire(*rumor, array))
                                          : spare(nth);
  }
  void put(const float* values, const Rumor& rumor, std::size_t array) const {
    if (!is_plain()) form_.encode(chunk_, values, wire(rumor, array));
  }
  const float* get(const Rumor& rumor, std::size_t array, std::size_t nth) const {
    float* const values = room(&rumor, array, nth);
    if (!is_plain()) form_.decode(chunk_, wire(rumor, array), values);
    return values;
  }

  float* read(float* values) const {
    form_.read(chunk_, values);
    if (rest_ != nullptr) add(values, {{rest(), nullptr, 1}}, values);
    return values;
  }
  /// The start is what the tensors made of the values.
  void write(const float* values, bool as_start) const {
    form_.write_over(chunk_, values);
    if (rest_ != nullptr) {
      form_.read(chunk_, rest());
      add(nullptr, {{values, rest(), 1}}, rest());
    }
    if (as_start && start_ != nullptr) read(start());
  }
  void clear_rest() const {
    if (rest_ != nullptr) std::fill_n(rest(), count_, 0.0F);
  }
  void clear_state() const {
    if (state_ != nullptr) std::fill_n(state(), count_, 0.0F);
  }

  /// Says whether the result is safe to mix.
  bool add(const float* base, std::span<const Difference> terms, float* out) const {
    return kernels::add_differences(base, terms, out, count_) <
           std::min(form_.layout().limit(chunk_), kLargestToMix);
  }
  bool add(const float* base, std::initializer_list<Difference> terms, float* out) const {
    return add(base, std::span{terms}, out);
  }
  bool mix(const float* base, const Rumor& own, std::span<const Voice> voices, std::size_t array,
           double factor, float* out) {
    terms_.clear();
    const float* const ours = voices.empty() ? nullptr : get(own, array, 2);
    for (const auto& [rumor, weight] : voices) {
      terms_.push_back(
          {get(*rumor, array, 3 + terms_.size()), ours, static_cast<float>(factor * weight)});
    }
    return add(base, terms_, out);
  }

 private:
  float* rest() const { return rest_ + form_.first(chunk_); }
  bool is_plain() const { return form_.layout().codec() == Compression::none; }
  std::byte* wire(const Rumor& rumor, std::size_t array) const {
    return rumor.memory.data() + array * form_.layout().wire_bytes() + form_.offset(chunk_);
  }

  const Flat& form_;
  std::size_t chunk_;
  std::size_t count_;
  std::vector<float>& scratch_;
  float* start_;
  float* state_;
  float* rest_;
  std::vector<Difference> terms_;
};

Mixer::Mixer(std::span<const TensorView> tensors, const GossipOptions& options, ThreadPool& pool)
    : options_(options), pool_(pool), tensors_(tensors, options.compression) {
  const kernels::Layout& layout = tensors_.layout();
  if (layout.chunks() == 0) throw std::invalid_argument("the model has nothing to train");
  scratch_.assign(std::min(pool.size(), (layout.chunks() + 3) / 4),
                  std::vector<float>(4 * tensors_.count(0)));
  const GossipMethod method = *options.method;
  if (method == exact_diffusion || method == gradient_tracking || method == diloco)
    state_.emplace(layout.array_bytes());
  if (method == gradient_tracking || method == push_sum || method == diloco || options.transform ||
      options.compression != Compression::none) {
    keep_start();
  }
  if (std::ranges::any_of(layout.segments(), [](auto& one) { return size_of(one.dtype) < 4; }))
    rest_.emplace(layout.array_bytes());
  if (layout.place().on_host()) return;

  pinned_ = kernels::allocate_pinned(layout.place(), layout.parameter_bytes());
  std::vector<TensorView> copies;
  for (std::byte* next = pinned_.get(); const kernels::Segment& tensor : layout.segments()) {
    copies.emplace_back(std::exchange(next, next + tensor.bytes()), tensor.dtype,
                        Shape{static_cast<std::int64_t>(tensor.count)});
  }
  mirror_.emplace(copies, options.compression);
}

void Mixer::keep_start() { start_.emplace(tensors_.layout().array_bytes()); }

// A loss does not show a faulty peer's momentum, so under a defense each keeps its own.
std::size_t Mixer::arrays() const {
  const bool mixes_momentum = options_.method == diloco && !options_.defense.rule;
  return options_.method == gradient_tracking || mixes_momentum ? 2 : 1;
}

TensorView Mixer::momentum() const {
  return std::span{floats_of(state_), tensors_.layout().array_bytes() / sizeof(float)};
}

void Mixer::mirror(bool down) {
  if (!mirror_) return;
  const Place& place = tensors_.layout().place();
  std::byte* copy = pinned_.get();
  for (const kernels::Segment& tensor : tensors_.layout().segments()) {
    kernels::copy_async(place, down ? copy : tensor.data, down ? tensor.data : copy,
                        tensor.bytes());
    copy += tensor.bytes();
  }
  kernels::record(place)->wait();
}

template <class Visit>
bool Mixer::for_each_part(Visit visit) {
  std::atomic<std::size_t> next = 0;
  std::atomic<bool> sound = true;
  pool_.run(scratch_.size(), [&](std::size_t thread) {
    for (std::size_t chunk = 0; (chunk = next++) < tensors_.chunks();) {
      Part part(*this, chunk, scratch_[thread]);
      if (!visit(part)) sound = false;
    }
  });
  return sound;
}

void Mixer::restart(Rumor& own) {
  mirror(true);
  for_each_part([&](Part& part) {
    part.clear_rest();
    part.put(part.read(part.room(&own, 0, 0)), own, 0);
    if (start_) part.read(part.start());
    if (options_.method != diloco) part.clear_state();
    return true;
  });
}

void Mixer::transform() {
  const auto start = [this](std::size_t chunk, float* values) {
    std::copy_n(floats_of(start_) + tensors_.first(chunk), tensors_.count(chunk), values);
  };
  transform_update(options_.transform, tensors_, start);
}

bool Mixer::is_sound() {
  mirror(true);
  return for_each_part(
      [](Part& part) { return part.add(part.read(part.spare(0)), {}, part.spare(0)); });
}

bool Mixer::prepare(const Shaping& shaping, Rumor& own) {
  const GossipMethod method = *options_.method;
  const auto lr = static_cast<float>(options_.outer_lr.value_or(1));
  const auto mu = static_cast<float>(options_.outer_momentum.value_or(0));
  const bool writes = shaping.outer_step || shaping.scale != 1;
  mirror(true);
  const bool sound = for_each_part([&](Part& part) {
    float* const x = part.read(part.room(&own, 0, 0));
    bool ok = true;
    if (shaping.outer_step) {
      ok &= part.add(nullptr, {{part.state(), nullptr, mu}, {part.start(), x, 1}}, part.state());
      ok &= part.add(part.start(), {{x, part.start(), lr}, {part.state(), nullptr, -lr * mu}}, x);
    }
    if (arrays() == 2) {
      float* const second = part.room(&own, 1, 1);
      ok &= method == diloco ? part.add(part.state(), {}, second)
                             : part.add(part.state(), {{x, part.start(), 1}}, second);
      part.put(second, own, 1);
    }
    if (method == exact_diffusion || method == gradient_tracking) {
      ok &= part.add(x, {{part.state(), nullptr, 1}}, x);
    } else if (shaping.scale != 1) {
      ok &= part.add(part.start(), {{x, part.start(), static_cast<float>(shaping.scale)}}, x);
    } else {
      ok &= part.add(x, {}, x);
    }
    if (writes) part.write(x, false);
    part.put(x, own, 0);
    return ok;
  });
  if (writes) mirror(false);
  return sound;
}

bool Mixer::combine(const Rumor& own, std::span<const Voice> voices, Rumor* next) {
  const GossipMethod method = *options_.method;
  if (options_.compression != Compression::none) {
    for (std::vector<float>& room : scratch_)
      room.resize(std::max(room.size(), (3 + voices.size()) * tensors_.count(0)));
  }
  mirror(true);
  const bool sound = for_each_part([&](Part& part) {
    float* const x = part.read(part.room(next, 0, 0));
    bool ok = true;
    if (method == exact_diffusion) ok &= part.mix(part.state(), own, voices, 0, 0.5, part.state());
    if (method == exact_diffusion || method == gradient_tracking)
      ok &= part.add(x, {{part.state(), nullptr, 1}}, x);
    if (method != exact_diffusion) ok &= part.mix(x, own, voices, 0, 1, x);
    if (arrays() == 2) ok &= part.mix(part.state(), own, voices, 1, 1, part.state());
    part.write(x, true);
    if (next != nullptr) part.put(x, *next, 0);
    return ok;
  });
  mirror(false);
  return sound;
}

// A rumor is from before its mixing. A peer that went back to one at every step would hold its
// neighbors there too, so from the first failure on, the start is kept.
void Mixer::drop_update(const Rumor& last) {
  if (!start_) {
    keep_start();
    return revert(last);
  }
  for_each_part([&](Part& part) {
    part.write(part.start(), false);
    if (options_.method == diloco) part.clear_state();
    return true;
  });
  mirror(false);
}

void Mixer::revert(const Rumor& own) {
  for_each_part([&](Part& part) {
    part.write(part.get(own, 0, 0), true);
    if (state_ && !part.add(part.state(), {}, part.spare(1))) part.clear_state();
    return true;
  });
  mirror(false);
}

void Mixer::difference(const Rumor& own, const Rumor& theirs, std::size_t chunk, float* room) {
  const Part part(*this, chunk, scratch_[0]);
  part.add(nullptr, {{part.get(own, 0, 0), part.get(theirs, 0, 1), 1}}, room);
}

}  // namespace libatoll::training
