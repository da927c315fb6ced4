#pragma once

// A replica as docs/kernels.md describes it, one value at a time.

#include <algorithm>
#include <cmath>

#include "kernels/fingerprint.h"
#include "kernels/support.h"

namespace libatoll::kernels {

class Reference {
 public:
  using Floats = std::vector<float>;

  Reference(const std::vector<Parameter>& parameters, Compression codec) : codec_(codec) {
    for (const Parameter& p : parameters) {
      slots_.push_back({p.dtype, shared_.size(), p.values.size()});
      for (const float x : to_floats(p.dtype, to_bytes(p.dtype, p.values))) shared_.push_back(x);
      shared_.resize((shared_.size() + 127) / 128 * 128);
    }
    momentum_.resize(shared_.size());
  }

  Bytes parameter(std::size_t i) const {
    const float* const first = shared_.data() + slots_[i].start;
    return to_bytes(slots_[i].dtype, Floats(first, first + slots_[i].count));
  }

  Floats update(const Peer& peer) const {
    Floats update(shared_.size());
    for (std::size_t i = 0; i < slots_.size(); ++i) {
      const Floats start = to_floats(slots_[i].dtype, parameter(i));
      const Floats end = peer.get(i);
      for (std::size_t k = 0; k < end.size(); ++k) update[slots_[i].start + k] = start[k] - end[k];
    }
    return update;
  }

  /// Returns the chunks, and leaves in `values` what they decode to.
  std::vector<Bytes> encode(Floats& values) const {
    constexpr std::size_t kBlocksPerChunk[] = {256, 480, 512, 992, 1920};
    const std::size_t span = kBlocksPerChunk[static_cast<int>(codec_)] * 128;
    std::vector<Bytes> chunks;
    for (std::size_t first = 0; first < values.size(); first += span) {
      Bytes& chunk = chunks.emplace_back();
      Bytes scales;
      for (std::size_t i = first; i < std::min(first + span, values.size()); i += 128) {
        encode_block({&values[i], 128}, chunk, scales);
      }
      chunk.insert(chunk.end(), scales.begin(), scales.end());
    }
    return chunks;
  }

  void apply(const OuterStep& step, const Floats& update) {
    for (std::size_t i = 0; i < update.size(); ++i) {
      if (!step.plain) momentum_[i] = step.momentum * momentum_[i] + update[i];
      shared_[i] -= step.plain ? update[i] : step.lr * (update[i] + step.momentum * momentum_[i]);
    }
  }

  Bytes state() const {
    Floats both = shared_;
    both.insert(both.end(), momentum_.begin(), momentum_.end());
    return to_bytes(DType::float32, both);
  }

  std::uint64_t fingerprint() const {
    return hash(shared_, Array::shared) + hash(momentum_, Array::momentum);
  }

 private:
  struct Slot {
    DType dtype;
    std::size_t start;
    std::size_t count;
  };

  template <class T>
  static void append(Bytes& to, T value) {
    for (const std::byte byte : std::as_bytes(std::span(&value, 1))) to.push_back(byte);
  }

  static std::uint64_t hash(const Floats& array, Array which) {
    std::uint64_t total = 0;
    for (std::size_t block = 0; block < array.size() / 128; ++block) {
      std::uint64_t sum = 0;
      for (std::size_t i = 0; i < 128; ++i) {
        sum += std::uint64_t{to_bits(array[block * 128 + i])} * key_at(i);
      }
      total += block_hash(sum, block, which);
    }
    return total;
  }

  void encode_block(std::span<float> block, Bytes& values, Bytes& scales) const {
    float peak = 0;
    for (float& x : block) {
      if (codec_ != Compression::none) x = std::clamp(x, -0x1.fep127F, 0x1.fep127F);
      peak = std::max(peak, std::abs(x));
    }
    if (codec_ == Compression::int8 || codec_ == Compression::int4) {
      const float top = codec_ == Compression::int8 ? 127 : 7;
      float scale = peak / top;
      const float boost = scale < 0x1p-126F ? 0x1p64F : 1;
      if (boost != 1 && scale * top < peak) scale = std::nextafter(scale, 1.0F);
      append(scales, scale);
      for (float& x : block) {
        const long whole = peak == 0 ? 0 : std::lrint(x * boost * (1 / (scale * boost)));
        append(values, static_cast<std::int8_t>(whole));
        x = static_cast<float>(whole) * scale;
      }
      if (codec_ == Compression::int8) return;
      for (std::size_t i = values.size() - 128; i < values.size() - 64; ++i)
        values[i] = (values[i] & std::byte{15}) | values[i + 64] << 4;
      values.erase(values.end() - 64, values.end());
    } else if (codec_ == Compression::fp16) {
      const float scale = std::ldexp(1.0F, std::max(std::ilogb(peak), -112) - 14);
      append(scales, scale);
      for (float& x : block) {
        append(values, narrow<Half>(x / scale));
        x = widen(narrow<Half>(x / scale)) * scale;
      }
    } else if (codec_ == Compression::bf16) {
      for (float& x : block) {
        append(values, narrow<BFloat>(x));
        x = widen(narrow<BFloat>(x));
      }
    } else {
      for (const float x : block) append(values, x);
    }
  }

  Compression codec_;
  std::vector<Slot> slots_;
  Floats shared_;
  Floats momentum_;
};

}  // namespace libatoll::kernels
