#include "kernels/replica_base.h"

#include <atomic>
#include <stdexcept>

#include "kernels/cpu/float_mode.h"
#include "kernels/step.h"

namespace libatoll::kernels {
namespace {

// The peak of a chunk of the result that has not arrived. No magnitude has the top bit set.
constexpr Magnitude kMissing = ~Magnitude{0};

// A share of a chunk that is worth handing to another thread.
constexpr std::size_t kSliceBlocks = 64;

}  // namespace

ReplicaBase::ReplicaBase(Layout layout, ThreadPool& pool)
    : layout_(std::move(layout)), pool_(pool), result_peaks_(layout_.chunks(), kMissing) {}

bool ReplicaBase::capture() {
  capture_parameters();
  return std::ranges::all_of(digests(), [](const Digests& d) { return d.shared.peak < kInfinite; });
}

void ReplicaBase::open_attempt(const OuterStep& step) {
  step_ = step;
  std::ranges::fill(result_peaks_, kMissing);
}

void ReplicaBase::begin(const OuterStep& step, bool contribute) {
  open_attempt(step);
  on_begin(contribute);
}

Verdict ReplicaBase::encode(std::size_t chunk, std::byte* wire) {
  const cpu::StandardFloats standard;
  return judge(chunk, encode_chunk(chunk, wire), [wire] { return wire; });
}

Verdict ReplicaBase::judge(std::size_t chunk, Magnitude peak, const Bytes& wire) {
  if (peak >= kInfinite) return Verdict::non_finite;
  return is_safe(chunk, rounded_peak(peak), wire) ? Verdict::ok : Verdict::overflow;
}

void ReplicaBase::combine(std::size_t index, std::span<const std::byte* const> updates,
                          std::span<const float> weights) {
  if (updates.empty() || updates.size() != weights.size()) {
    throw std::invalid_argument("a result needs at least one update, and a weight for each");
  }
  const Chunk chunk = layout_.chunk(index);
  std::byte* const wire = open_result(index);
  result_peaks_[index] = rounded_peak(peak_of_slices(chunk, [&](auto first, auto end) {
    return passes_.combine(updates, weights, chunk, first, end, wire);
  }));
  close_result(index);
}

void ReplicaBase::receive(std::size_t chunk, const std::byte* wire) {
  const cpu::StandardFloats standard;
  result_peaks_[chunk] = passes_.receive(layout_.chunk(chunk), wire, open_result(chunk));
  close_result(chunk);
}

bool ReplicaBase::result_is_safe() {
  const cpu::StandardFloats standard;
  for (std::size_t chunk = 0; chunk < chunks(); ++chunk) {
    const Magnitude peak = result_peaks_[chunk];
    if (peak == kMissing || !is_safe(chunk, peak, [&] { return result(chunk); })) return false;
  }
  return true;
}

std::uint64_t ReplicaBase::fingerprint() {
  std::uint64_t sum = 0;
  for (const Digests& chunk : digests()) sum += chunk.shared.hash + chunk.momentum.hash;
  return sum;
}

bool ReplicaBase::verify() {
  const std::uint64_t known = fingerprint();
  forget_digests();
  return fingerprint() == known;
}

Magnitude ReplicaBase::peak_of_slices(
    const Chunk& chunk, const std::function<Magnitude(std::size_t, std::size_t)>& visit) {
  const std::size_t blocks = chunk.end - chunk.first;
  const std::size_t slices = std::clamp<std::size_t>(blocks / kSliceBlocks, 1, pool_.size());
  std::atomic<Magnitude> peak = 0;
  pool_.run(slices, [&](std::size_t i) {
    const cpu::StandardFloats standard;
    const Magnitude mine =
        visit(chunk.first + blocks * i / slices, chunk.first + blocks * (i + 1) / slices);
    Magnitude seen = peak;
    while (seen < mine && !peak.compare_exchange_weak(seen, mine)) continue;
  });
  return peak;
}

// `peak` bounds the decoded values. Only a chunk close to its limit needs the dry run.
bool ReplicaBase::is_safe(std::size_t index, Magnitude peak, const Bytes& bytes) {
  const Digests now = digests()[index];
  if (step_is_surely_safe(step_, peak, now.shared.peak, now.momentum.peak, layout_.limit(index))) {
    return true;
  }
  const Chunk chunk = layout_.chunk(index);
  const std::byte* const wire = bytes();
  const std::size_t start = chunk.first * kBlock;
  std::vector<float> shared(chunk.end * kBlock - start);
  std::vector<float> momentum(shared.size());
  read_state(start * sizeof(float), std::as_writable_bytes(std::span(shared)));
  read_state(layout_.array_bytes() + start * sizeof(float),
             std::as_writable_bytes(std::span(momentum)));
  bool safe = true;
  layout_.for_each_segment(chunk.first, chunk.end, [&](const Segment& part) {
    for (std::size_t i = part.first * kBlock; safe && i < part.end() * kBlock; ++i) {
      safe = step_is_safe(step_, decode(chunk, wire, i / kBlock, i % kBlock), shared[i - start],
                          momentum[i - start], limit_of(part.dtype));
    }
  });
  return safe;
}

}  // namespace libatoll::kernels
