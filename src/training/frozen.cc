#include "training/frozen.h"

#include <algorithm>

#include "base/hash.h"
#include "group/transfer.h"
#include "kernels/device.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kHashBlock = 4 << 20;

std::byte* bytes_of(const TensorView& view) { return static_cast<std::byte*>(view.data); }

// In blocks, so that a tensor on a GPU needs little host memory and gets the same hash.
std::uint64_t hash_of(const TensorView& view, std::vector<std::byte>& staging) {
  std::uint64_t digest = 0;
  for (std::size_t offset = 0, total = view.bytes(); offset < total; offset += kHashBlock) {
    std::span block{bytes_of(view) + offset, std::min(kHashBlock, total - offset)};
    if (!view.place.on_host()) {
      staging.resize(kHashBlock);
      kernels::copy(view.place, staging.data(), block.data(), block.size());
      block = {staging.data(), block.size()};
    }
    digest = hash(block, digest);
  }
  return digest;
}

}  // namespace

void Frozen::capture() {
  hashes_.clear();
  std::vector<std::byte> staging;
  for (const TensorView& view : views_) hashes_.push_back(hash_of(view, staging));
}

std::uint64_t Frozen::fingerprint() const { return hash(std::as_bytes(std::span{hashes_})); }

void Frozen::donate(Wire& wire, std::span<const std::size_t> fetchers, const Attend& attend) {
  std::vector<std::vector<std::uint64_t>> theirs(fetchers.size(), hashes_);
  std::vector<Outgoing> outgoing;
  std::vector<Incoming> incoming;
  for (std::size_t k = 0; k < fetchers.size(); ++k) {
    outgoing.push_back(Outgoing::of(fetchers[k], std::as_bytes(std::span{hashes_})));
    incoming.push_back(Incoming::of(fetchers[k], std::as_writable_bytes(std::span{theirs[k]})));
  }
  transfer(wire, outgoing, incoming);

  if (std::ranges::count(theirs, hashes_) == std::ssize(theirs)) return;
  attend([&] {
    for (std::size_t i = 0; i < views_.size(); ++i) {
      const auto fill = [&view = views_[i]](std::size_t offset, std::span<std::byte> chunk) {
        kernels::copy(view.place, chunk.data(), bytes_of(view) + offset, chunk.size());
        return chunk;
      };
      outgoing.clear();
      for (std::size_t k = 0; k < fetchers.size(); ++k) {
        if (theirs[k][i] != hashes_[i]) outgoing.push_back({fetchers[k], views_[i].bytes(), fill});
      }
      transfer(wire, outgoing, {});
    }
  });
}

void Frozen::fetch(Wire& wire, std::size_t donor, const Attend& attend) {
  std::vector<std::uint64_t> wanted(hashes_.size());
  const Outgoing own = Outgoing::of(donor, std::as_bytes(std::span{hashes_}));
  const Incoming theirs = Incoming::of(donor, std::as_writable_bytes(std::span{wanted}));
  transfer(wire, {&own, 1}, {&theirs, 1});
  const Fetch receive = [&](std::size_t, std::span<std::byte> into) {
    const Incoming incoming = Incoming::of(donor, into);
    transfer(wire, {}, {&incoming, 1});
  };
  if (wanted != hashes_) attend([&] { adopt(wanted, receive); });
}

void Frozen::adopt(std::span<const std::uint64_t> wanted, const Fetch& fetch) {
  for (std::size_t i = 0; i < views_.size(); ++i) {
    if (wanted[i] == hashes_[i]) continue;
    // Whole or not at all, so that the hash stays true if the donor is lost halfway.
    std::vector<std::byte> values(views_[i].bytes());
    fetch(i, values);
    kernels::copy(views_[i].place, bytes_of(views_[i]), values.data(), values.size());
    hashes_[i] = wanted[i];
  }
}

}  // namespace libatoll::training
