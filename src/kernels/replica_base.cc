#include "kernels/replica_base.h"

#include <atomic>
#include <stdexcept>

#include "kernels/convert.h"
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
    : layout_(std::move(layout)),
      pool_(pool),
      result_peaks_(layout_.chunks(), kMissing),
      encoded_(layout_.chunks()) {}

bool ReplicaBase::capture() {
  capture_parameters();
  return std::ranges::all_of(digests(), [](const Digests& d) { return d.shared.peak < kInfinite; });
}

void ReplicaBase::open_attempt(const OuterStep& step) {
  const cpu::StandardFloats standard;
  step_ = is_sparse() && !step.plain ? OuterStep{.gain = step.lr * (1 + step.momentum)} : step;
  std::ranges::fill(result_peaks_, kMissing);
}

void ReplicaBase::begin(const OuterStep& step, bool contribute) {
  open_attempt(step);
  if (contribute) encoded_.assign(chunks(), false);
  on_begin(contribute);
}

Verdict ReplicaBase::encode(std::size_t chunk, std::byte* wire) {
  const cpu::StandardFloats standard;
  const Verdict verdict = judge(chunk, encode_chunk(chunk, wire), [wire] { return wire; });
  encoded_[chunk] = verdict == Verdict::ok;
  return verdict;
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
  if (is_sparse()) {
    sparse::combine(updates, weights, chunk, wire);
    result_peaks_[index] = sparse::bound(chunk, wire);
  } else {
    result_peaks_[index] = rounded_peak(peak_of_slices(chunk, [&](auto first, auto end) {
      return passes_.combine(updates, weights, chunk, first, end, wire);
    }));
  }
  close_result(index);
}

void ReplicaBase::receive(std::size_t chunk, const std::byte* wire) {
  const cpu::StandardFloats standard;
  std::byte* const to = open_result(chunk);
  if (is_sparse()) {
    std::ranges::copy(filled(layout_.codec(), {wire, chunk_bytes(chunk)}), to);
    result_peaks_[chunk] = sparse::bound(layout_.chunk(chunk), to);
  } else {
    result_peaks_[chunk] = passes_.receive(layout_.chunk(chunk), wire, to);
  }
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

void ReplicaBase::keep_feedback_in(std::byte* one, std::byte* other) {
  feedback_ = {reinterpret_cast<float*>(one), reinterpret_cast<float*>(other)};
}

// Feedback that never decayed could get its peer rejected for ever.
void ReplicaBase::settle_feedback(bool counted) {
  const cpu::StandardFloats standard;
  if (is_sparse() && std::ranges::count(encoded_, false) == 0) {
    if (counted) std::swap(feedback_[0], feedback_[1]);
    fade_ = counted ? 1 : fade_ * kFeedbackDecay;
  }
  encoded_.assign(chunks(), false);
}

std::byte* ReplicaBase::feedback_at(std::size_t offset, std::size_t bytes) const {
  const std::size_t size = is_sparse() ? layout_.array_bytes() : 0;
  if (offset > size || bytes > size - offset || (offset | bytes) % sizeof(float) != 0)
    throw std::invalid_argument("the range is not of whole values of the replica's feedback");
  return reinterpret_cast<std::byte*>(feedback_[0]) + offset;
}

void ReplicaBase::read_feedback(std::size_t offset, std::span<std::byte> to) {
  const cpu::StandardFloats standard;
  copy(layout_.place(), to.data(), feedback_at(offset, to.size()), to.size());
  for (std::size_t i = 0; fade_ != 1 && i < to.size() / sizeof(float); ++i)
    write(read<float>(to.data(), i) * fade_, to.data(), i);
}

void ReplicaBase::write_feedback(std::size_t offset, std::span<const std::byte> from) {
  copy(layout_.place(), feedback_at(offset, from.size()), from.data(), from.size());
  fade_ = 1;
}

Magnitude ReplicaBase::peak_of_slices(
    const Chunk& chunk, const std::function<Magnitude(std::size_t, std::size_t)>& visit) {
  const std::size_t blocks = chunk.end - chunk.first;
  const std::size_t slices = std::clamp<std::size_t>(blocks / kSliceBlocks, 1, pool_.size());
  const auto start_of = [&](std::size_t slice) {
    return std::min(chunk.first + chunk.tiles() * slice / slices * kTile, chunk.end);
  };
  std::atomic<Magnitude> peak = 0;
  pool_.run(slices, [&](std::size_t i) {
    const cpu::StandardFloats standard;
    const Magnitude mine = visit(start_of(i), start_of(i + 1));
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
  std::vector<float> update(shared.size());
  decode(chunk, wire,
         {reinterpret_cast<std::byte*>(update.data()), update.size(), chunk.first, DType::float32});
  read_state(start * sizeof(float), std::as_writable_bytes(std::span(shared)));
  read_state(layout_.array_bytes() + start * sizeof(float),
             std::as_writable_bytes(std::span(momentum)));
  bool safe = true;
  layout_.for_each_segment(chunk.first, chunk.end, [&](const Segment& part) {
    for (std::size_t i = part.first * kBlock; safe && i < part.end() * kBlock; ++i) {
      safe = step_is_safe(step_, update[i - start], shared[i - start], momentum[i - start],
                          limit_of(part.dtype));
    }
  });
  return safe;
}

}  // namespace libatoll::kernels
