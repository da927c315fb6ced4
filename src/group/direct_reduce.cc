#include "group/direct_reduce.h"

#include <algorithm>

#include "group/transfer.h"
#include "kernels/reduce.h"

namespace libatoll {
namespace {

// A link carries contributions and results in one order. That cannot deadlock: a result can always
// be taken, and a contribution waits only for contributions to the same chunk, never for room to
// send, since the result is kept here until there is some.
class DirectReduce {
 public:
  DirectReduce(Wire& wire, Reduction& reduction, const std::vector<bool>& contributes)
      : wire_(wire),
        reduction_(reduction),
        contributes_(contributes),
        chunks_(reduction.chunks()),
        size_(wire.size()),
        self_(wire.rank()),
        next_own_(self_) {
    for (std::size_t rank = 0; rank < size_; ++rank) {
      peers_.push_back({.contribution_out = contributes[self_] ? rank : chunks_,
                        .result_out = self_,
                        .result_in = rank});
    }
  }

  Wire::Progress step() {
    bool moved = false;
    for_others([&](std::size_t rank) { moved |= receive(rank); });
    moved |= combine();
    bool done = next_own_ >= chunks_;
    for_others([&](std::size_t rank) {
      moved |= send(rank);
      const Peer& peer = peers_[rank];
      done &= std::min({peer.contribution_out, peer.result_out, peer.result_in}) >= chunks_;
    });
    return done ? Wire::Progress::done : moved ? Wire::Progress::some : Wire::Progress::none;
  }

 private:
  // The next chunk of each kind.
  struct Peer {
    std::size_t contribution_out;
    std::size_t result_out;
    std::size_t result_in;
    const std::byte* held = nullptr;  // Its contribution to next_own_.
  };

  static std::uint64_t contribution_part(std::size_t chunk) { return 2 * chunk; }
  static std::uint64_t result_part(std::size_t chunk) { return 2 * chunk + 1; }

  // Starts after this rank, so that the peers do not all serve rank 0 first.
  template <class Visit>
  void for_others(Visit visit) {
    for (std::size_t i = 1; i < size_; ++i) visit((self_ + i) % size_);
  }

  bool receive(std::size_t from) {
    Peer& peer = peers_[from];
    const bool owes_contribution = contributes_[from] && next_own_ < chunks_;
    bool moved = false;
    while (peer.held == nullptr && (owes_contribution || peer.result_in < chunks_)) {
      const auto frame = wire_.peek(from);
      if (!frame) break;
      if (owes_contribution && frame->part == contribution_part(next_own_)) {
        wire_.require(frame->bytes.size() == reduction_.bytes(next_own_), from);
        peer.held = frame->bytes.data();
        break;
      }
      wire_.require(peer.result_in < chunks_ && frame->part == result_part(peer.result_in) &&
                        frame->bytes.size() == reduction_.bytes(peer.result_in),
                    from);
      reduction_.receive(peer.result_in, frame->bytes);
      wire_.release(from);
      peer.result_in += size_;
      moved = true;
    }
    return moved;
  }

  bool combine() {
    bool ready = next_own_ < chunks_;
    for_others(
        [&](std::size_t rank) { ready &= !contributes_[rank] || peers_[rank].held != nullptr; });
    if (!ready) return false;

    inputs_.clear();
    for (std::size_t rank = 0; rank < size_; ++rank) {
      if (!contributes_[rank]) continue;
      inputs_.push_back(rank == self_ ? reduction_.contribution(next_own_, nullptr)
                                      : peers_[rank].held);
    }
    reduction_.combine(next_own_, inputs_);
    for_others([&](std::size_t rank) {
      if (std::exchange(peers_[rank].held, nullptr) != nullptr) wire_.release(rank);
    });
    next_own_ += size_;
    return true;
  }

  // Results go first, while they are still in the cache.
  bool send(std::size_t to) {
    Peer& peer = peers_[to];
    bool moved = false;
    for (; peer.result_out < next_own_; peer.result_out += size_) {
      const std::size_t bytes = reduction_.bytes(peer.result_out);
      if (wire_.reserve(to, bytes) == nullptr) return moved;
      wire_.send(to, result_part(peer.result_out), {reduction_.result(peer.result_out), bytes});
      moved = true;
    }
    if (peer.contribution_out >= chunks_) return moved;
    const std::size_t bytes = reduction_.bytes(peer.contribution_out);
    std::byte* room = wire_.reserve(to, bytes);
    if (room == nullptr) return moved;
    wire_.send(to, contribution_part(peer.contribution_out),
               {reduction_.contribution(peer.contribution_out, room), bytes});
    peer.contribution_out += size_;
    return true;
  }

  Wire& wire_;
  Reduction& reduction_;
  const std::vector<bool>& contributes_;
  const std::size_t chunks_;
  const std::size_t size_;
  const std::size_t self_;
  std::size_t next_own_;
  std::vector<Peer> peers_;
  std::vector<const std::byte*> inputs_;
};

class ArrayReduction final : public Reduction {
 public:
  ArrayReduction(Wire& wire, DType dtype, Op op, const std::byte* in, std::byte* out,
                 std::size_t count, Pace& pace)
      : pool_(wire.pool()),
        pace_(pace),
        dtype_(dtype),
        op_(op),
        in_(in),
        out_(out),
        total_(count * size_of(dtype)) {
    // Every peer gets the same number of chunks, each a whole number of cache lines.
    const std::size_t parts = wire.size() * ceil_div(total_, wire.size() * net::kChunkBytes);
    stride_ = std::max<std::size_t>(ceil_div(total_, std::max<std::size_t>(parts, 1) * 64), 1) * 64;
  }

  std::size_t chunks() const override { return ceil_div(total_, stride_); }
  std::size_t bytes(std::size_t chunk) const override {
    return std::min(stride_, total_ - chunk * stride_);
  }
  const std::byte* contribution(std::size_t chunk, std::byte* /*room*/) override {
    pace_.need({in_ + chunk * stride_, bytes(chunk)});
    return in_ + chunk * stride_;
  }
  void combine(std::size_t chunk, std::span<const std::byte* const> contributions) override {
    kernels::reduce(dtype_, op_, contributions, out_ + chunk * stride_,
                    bytes(chunk) / size_of(dtype_), pool_);
    pace_.wrote({result(chunk), bytes(chunk)});
  }
  const std::byte* result(std::size_t chunk) const override { return out_ + chunk * stride_; }
  // In place, the destination was read a moment ago and is in the cache.
  void receive(std::size_t chunk, std::span<const std::byte> result) override {
    copy_part(out_ + chunk * stride_, result, in_ == out_ ? 0 : total_);
    pace_.wrote({out_ + chunk * stride_, result.size()});
  }

 private:
  static std::size_t ceil_div(std::size_t a, std::size_t b) { return (a + b - 1) / b; }

  ThreadPool& pool_;
  Pace& pace_;
  DType dtype_;
  Op op_;
  const std::byte* in_;
  std::byte* out_;
  std::size_t total_;
  std::size_t stride_;
};

}  // namespace

void reduce_directly(Wire& wire, Reduction& reduction, const std::vector<bool>& contributes) {
  DirectReduce exchange(wire, reduction, contributes);
  wire.drive([&exchange] { return exchange.step(); });
}

void reduce_directly(Wire& wire, DType dtype, Op op, const std::byte* in, std::byte* out,
                     std::size_t count, const std::vector<bool>& contributes, Pace& pace) {
  ArrayReduction reduction(wire, dtype, op, in, out, count, pace);
  reduce_directly(wire, reduction, contributes);
}

}  // namespace libatoll
