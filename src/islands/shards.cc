#include "islands/shards.h"

#include "base/bytes.h"
#include "kernels/device.h"

namespace libatoll::islands {
namespace {

// What crosses the bus of a GPU at a time.
constexpr std::size_t kBatchBytes = 8 << 20;

std::byte* value_at(const TensorView& view, std::size_t index) {
  return static_cast<std::byte*>(view.data) + index * size_of(view.dtype);
}

}  // namespace

Shards::Shards(Model model, const Atlas& atlas, Depot& depot, Intercom& intercom)
    : tensors_(std::move(model)), atlas_(atlas), depot_(depot), intercom_(intercom) {}

void Shards::locate() {
  tensors_.locate();
  views_ = tensors_.all();
}

// Calls visit(rank, slice, its view, its bytes in host memory). It starts after this rank, so that
// the ranks do not all turn to one.
template <class Visit>
void Shards::for_each_batch(std::size_t fragment, Visit visit) {
  const std::vector<std::size_t>& bounds = depot_.spreads().at(fragment).addresses;
  for (std::size_t i = 1; i <= intercom_.size(); ++i) {
    const std::size_t rank = (intercom_.rank() + i) % intercom_.size();
    for (const auto& whole : atlas_.slices(intercom_.rank(), bounds[rank], bounds[rank + 1])) {
      const TensorView& view = views_[whole.tensor];
      const std::size_t size = size_of(view.dtype);
      if (!view.place.on_host()) staging_.resize(kBatchBytes);
      for (std::size_t done = 0; done < whole.count; done += kBatchBytes / size) {
        const Atlas::Slice slice{whole.tensor, whole.first + done,
                                 std::min(kBatchBytes / size, whole.count - done)};
        std::byte* const host =
            view.place.on_host() ? value_at(view, slice.first) : staging_.data();
        visit(rank, slice, view, std::span{host, slice.count * size});
      }
    }
  }
  intercom_.settle();
}

void Shards::send_in(std::size_t fragment) {
  const std::size_t self = intercom_.rank();
  for_each_batch(fragment, [&](std::size_t rank, const Atlas::Slice& slice, const TensorView& view,
                               std::span<std::byte> host) {
    if (atlas_.entries()[slice.tensor].source(self, rank) != self) return;
    if (!view.place.on_host())
      kernels::copy(view.place, host.data(), value_at(view, slice.first), host.size());
    for_each_piece(host, [&](std::size_t offset, Bytes piece) {
      intercom_.ask(rank, request(Op::put, slice.tensor, slice.first + offset / size_of(view.dtype),
                                  piece.size(), piece));
    });
  });
}

void Shards::take(std::size_t fragment, Op op) {
  for_each_batch(fragment, [&](std::size_t rank, const Atlas::Slice& slice, const TensorView& view,
                               std::span<std::byte> host) {
    for_each_piece(host, [&](std::size_t offset, std::span<std::byte> piece) {
      const std::size_t first = slice.first + offset / size_of(view.dtype);
      intercom_.ask(rank, request(op, slice.tensor, first, piece.size()), piece);
    });
    if (view.place.on_host()) return;
    intercom_.settle();
    kernels::copy(view.place, value_at(view, slice.first), host.data(), host.size());
  });
}

void Shards::swap_in(Bytes buffers) {
  locate();
  aside_.assign(views_.size(), {});
  for (std::size_t i = 0; i < views_.size(); ++i) {
    const TensorView& view = views_[i];
    const Atlas::Entry& entry = atlas_.entries()[i];
    if (entry.whole.role == Role::frozen) continue;
    aside_[i].resize(view.bytes());
    kernels::copy(view.place, aside_[i].data(), value_at(view, 0), view.bytes());
    if (entry.whole.role == Role::trained) continue;

    std::vector<std::byte> shared(view.bytes());
    const std::size_t size = entry.value_bytes();
    entry.boxes[intercom_.rank()].for_each_stretch(
        0, view.count(), [&](auto at, auto from, auto n) {
          copy_bytes(&shared[at * size], buffers.subspan(from * size, n * size));
        });
    buffers = buffers.subspan(entry.whole.view.bytes());
    if (shared != aside_[i])
      kernels::copy(view.place, value_at(view, 0), shared.data(), view.bytes());
  }
  for (std::size_t i = 0; i < depot_.spreads().size(); ++i) take(i, Op::get_shared);
  written();
}

// A constant is not written, so it may be in read-only memory.
void Shards::swap_out() {
  if (aside_.empty()) return;
  locate();
  for (std::size_t i = 0; const std::vector<std::byte>& own : std::exchange(aside_, {})) {
    const TensorView& view = views_[i++];
    if (own.empty() ||
        (view.place.on_host() && std::memcmp(view.data, own.data(), own.size()) == 0))
      continue;
    kernels::copy(view.place, value_at(view, 0), own.data(), own.size());
  }
  written();
}

Answer Shards::handle(const Request& request, std::span<std::byte> room) {
  const TensorView& view = views_.at(request.of);
  std::byte* const own = value_at(view, request.at);
  if (static_cast<Op>(request.what) == Op::read_own) {
    kernels::copy(view.place, room.data(), own, request.count);
    return {.payload = room.first(request.count)};
  }
  if (!view.place.on_host() || std::memcmp(own, request.payload.data(), request.count) != 0)
    kernels::copy(view.place, own, request.payload.data(), request.count);
  return {};
}

}  // namespace libatoll::islands
