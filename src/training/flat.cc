#include "training/flat.h"

#include <algorithm>
#include <cmath>

#include "kernels/convert.h"
#include "kernels/device.h"
#include "kernels/sparse.h"

namespace libatoll::training {

using kernels::kBlock;
using kernels::Segment;

// Tensors up to this size are still there when the loss reads them.
constexpr std::size_t kFitsTheCache = 8 << 20;

std::size_t Flat::first(std::size_t chunk) const { return layout_.chunk(chunk).first * kBlock; }

std::size_t Flat::count(std::size_t chunk) const {
  return layout_.chunk(chunk).end * kBlock - first(chunk);
}

template <class Visit>
void Flat::for_each_part(std::size_t chunk, Visit visit) const {
  const kernels::Chunk blocks = layout_.chunk(chunk);
  layout_.for_each_segment(blocks.first, blocks.end, [&](const Segment& part) {
    visit(part, (part.first - blocks.first) * kBlock);
  });
}

void Flat::read(std::size_t chunk, float* values) const {
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    const std::byte* from = part.data;
    if (!layout_.place().on_host()) {
      staging_.resize(part.bytes());
      kernels::copy(layout_.place(), staging_.data(), part.data, part.bytes());
      from = staging_.data();
    }
    kernels::convert(part.dtype, from, DType::float32, reinterpret_cast<std::byte*>(values + at),
                     part.count);
    std::fill(values + at + part.count, values + at + (part.end() - part.first) * kBlock, 0.0F);
  });
}

void Flat::write(std::size_t chunk, const float* values) const {
  const bool staged = !layout_.place().on_host();
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    if (staged) staging_.resize(part.bytes());
    kernels::convert(DType::float32, reinterpret_cast<const std::byte*>(values + at), part.dtype,
                     staged ? staging_.data() : part.data, part.count);
    if (staged) kernels::copy(layout_.place(), part.data, staging_.data(), part.bytes());
  });
}

void Flat::write_over(std::size_t chunk, const float* values) const {
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    if (part.dtype != DType::float64) {
      return kernels::convert(DType::float32, reinterpret_cast<const std::byte*>(values + at),
                              part.dtype, part.data, part.count);
    }
    for (std::size_t i = 0; i < part.count; ++i) {
      const auto old = kernels::read<double>(part.data, i);
      const double tail = old - static_cast<float>(old);
      const double value = values[at + i];
      // After a long move, the tail is of another size than the value, and only noise.
      kernels::write(std::abs(tail) <= std::abs(value) * 0x1p-23 ? value + tail : value, part.data,
                     i);
    }
  });
}

Segment Flat::whole(std::size_t chunk, const float* values) const {
  return {reinterpret_cast<std::byte*>(const_cast<float*>(values)), count(chunk),
          layout_.chunk(chunk).first, DType::float32};
}

void Flat::encode(std::size_t chunk, const float* values, std::byte* wire) const {
  const kernels::Chunk blocks = layout_.chunk(chunk);
  if (blocks.codec != Compression::topk) return kernels::encode(whole(chunk, values), blocks, wire);
  kernels::encode(whole(chunk, values), dense_part(blocks),
                  kernels::sparse::make_dense(blocks, wire));
}

// NOLINTNEXTLINE(readability-non-const-parameter)
void Flat::decode(std::size_t chunk, const std::byte* wire, float* values) const {
  kernels::decode(layout_.chunk(chunk), wire, whole(chunk, values));
}

void Flat::add(std::size_t chunk, const std::byte* wire, double factor, float* values) const {
  kernels::displace(values, factor, layout_.chunk(chunk), wire, whole(chunk, values), false);
}

bool Flat::write_sum(std::size_t chunk, const std::byte* wire, double factor,
                     const float* values) const {
  const bool staged = !layout_.place().on_host();
  const bool past_cache = !staged && layout_.parameter_bytes() > kFitsTheCache;
  bool finite = true;
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    Segment to = part;
    if (staged) {
      staging_.resize(part.bytes());
      to.data = staging_.data();
    }
    finite &= kernels::displace(values + at, factor, layout_.chunk(chunk), wire, to, past_cache);
    if (staged) kernels::copy(layout_.place(), part.data, staging_.data(), part.bytes());
  });
  return finite;
}

bool Flat::is_padded(std::size_t chunk, const float* values) const {
  bool zeros = true;
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    zeros &= std::all_of(values + at + part.count, values + at + (part.end() - part.first) * kBlock,
                         [](float value) { return value == 0; });
  });
  return zeros;
}

std::size_t Flat::packed_before(std::size_t chunk) const {
  std::size_t values = 0;
  layout_.for_each_segment(0, chunk < chunks() ? layout_.chunk(chunk).first : layout_.blocks(),
                           [&](const Segment& part) { values += part.count; });
  return values;
}

std::size_t Flat::total() const { return packed_before(chunks()); }

void Flat::pack(std::size_t chunk, const float* values, float* all) const {
  all += packed_before(chunk);
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    all = std::copy_n(values + at, part.count, all);
  });
}

void Flat::unpack(std::size_t chunk, const float* all, float* values) const {
  all += packed_before(chunk);
  std::fill_n(values, count(chunk), 0.0F);
  for_each_part(chunk, [&](const Segment& part, std::size_t at) {
    std::copy_n(std::exchange(all, all + part.count), part.count, values + at);
  });
}

}  // namespace libatoll::training
