#include "group/relay.h"

#include <algorithm>

#include "base/bytes.h"

namespace libatoll {
namespace {

// In chunks, beyond two for each tree. It covers 1 Gbit/s over a quarter of a second.
constexpr std::size_t kWindow = 512;

}  // namespace

Relay::Relay(Wire& wire, ArrayReduction& reduction, std::vector<Branch> trees, bool reduces)
    : wire_(wire),
      reduction_(reduction),
      trees_(std::move(trees)),
      reduces_(reduces),
      unsent_(reduction.chunks()) {
  for (std::size_t chunk = 0; chunk < reduction.chunks(); ++chunk) {
    const auto& [parent, children] = branch(chunk);
    const bool at_root = parent == wire.rank();
    if (!at_root) ++neighbors_[parent].expected;
    if (reduces && children.empty()) neighbors_[parent].own.push_back(chunk);
    for (const std::size_t child : children) {
      Neighbor& neighbor = neighbors_[child];
      if (reduces) ++neighbor.expected;
      if (!reduces && at_root) neighbor.own.push_back(chunk);
    }
  }
}

bool Relay::done() const {
  return std::ranges::all_of(neighbors_, [](const auto& entry) {
    return entry.second.expected == 0 && entry.second.ready.empty() && entry.second.own.empty();
  });
}

bool Relay::send() {
  bool moved = false;
  for (auto& [rank, neighbor] : neighbors_) {
    while (send_ready(rank, neighbor)) moved = true;
    moved |= neighbor.ready.empty() && send_own(rank, neighbor);
  }
  return moved;
}

bool Relay::send_ready(std::size_t to, Neighbor& neighbor) {
  if (neighbor.ready.empty()) return false;
  auto& [chunk, partial] = neighbor.ready.front();
  const std::size_t bytes = partial ? reduction_.partial_bytes(chunk) : reduction_.bytes(chunk);
  std::byte* const room = wire_.reserve(to, bytes);
  if (room == nullptr) return false;
  if (partial) {
    wire_.send(to, contribution_part(chunk), {partial.get(), bytes});
    buffers_.give(std::move(partial));
  } else {
    wire_.send(to, result_part(chunk), {reduction_.result(chunk, room), bytes});
    if (--unsent_[chunk] == 0) reduction_.forget(chunk);
  }
  neighbor.ready.pop_front();
  return true;
}

bool Relay::send_own(std::size_t to, Neighbor& neighbor) {
  if (neighbor.own.empty()) return false;
  const std::size_t chunk = neighbor.own.front();
  if (reduces_ && chunk >= results_ + 2 * trees_.size() + kWindow) return false;
  const std::size_t bytes = reduces_ ? reduction_.partial_bytes(chunk) : reduction_.bytes(chunk);
  std::byte* const room = wire_.reserve(to, bytes);
  if (room == nullptr) return false;
  reduces_ ? wire_.send(to, contribution_part(chunk), {reduction_.partial(chunk, room), bytes})
           : wire_.send(to, result_part(chunk), {reduction_.contribution(chunk, room), bytes});
  neighbor.own.pop_front();
  return true;
}

bool Relay::receive() {
  bool moved = false;
  for (auto& [rank, neighbor] : neighbors_) {
    const auto frame = neighbor.expected > 0 ? wire_.peek(rank) : std::nullopt;
    if (!frame) continue;
    const std::size_t chunk = frame->part / 2;
    wire_.require(chunk < reduction_.chunks(), rank);
    frame->part == contribution_part(chunk) ? take_partial(rank, chunk, frame->bytes)
                                            : take_result(rank, chunk, frame->bytes);
    wire_.release(rank);
    --neighbor.expected;
    moved = true;
  }
  return moved;
}

// Partial results are added in the order of the tree, not of their arrival.
void Relay::take_partial(std::size_t from, std::size_t chunk, std::span<const std::byte> partial) {
  const auto& [parent, children] = branch(chunk);
  const std::size_t child = std::ranges::find(children, from) - children.begin();
  std::vector<Buffer>& early = early_[chunk];
  early.resize(children.size());
  wire_.require(reduces_ && child < children.size() && !early[child] &&
                    partial.size() == reduction_.partial_bytes(chunk),
                from);
  if (std::ranges::count_if(early, std::logical_not{}) > 1) {
    early[child] = buffers_.take();
    return copy_bytes(early[child].get(), partial);
  }

  inputs_ = {reduction_.partial(chunk, nullptr)};
  for (const Buffer& buffer : early) inputs_.push_back(buffer ? buffer.get() : partial.data());
  if (parent == wire_.rank()) {
    reduction_.conclude(chunk, inputs_);
    pass_down(chunk);
  } else {
    Buffer sum = buffers_.take();
    reduction_.merge(chunk, inputs_, sum.get());
    neighbors_.at(parent).ready.push_back({chunk, std::move(sum)});
  }
  for (Buffer& buffer : early) {
    if (buffer) buffers_.give(std::move(buffer));
  }
  early_.erase(chunk);
}

void Relay::take_result(std::size_t from, std::size_t chunk, std::span<const std::byte> result) {
  wire_.require(from == branch(chunk).parent && result.size() == reduction_.bytes(chunk), from);
  branch(chunk).children.empty() ? reduction_.receive(chunk, result)
                                 : reduction_.receive_and_keep(chunk, result);
  pass_down(chunk);
}

void Relay::pass_down(std::size_t chunk) {
  ++results_;
  unsent_[chunk] = branch(chunk).children.size();
  for (const std::size_t child : branch(chunk).children)
    neighbors_.at(child).ready.push_back({chunk});
}

}  // namespace libatoll
