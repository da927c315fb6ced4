#pragma once

#include <functional>
#include <span>

#include "group/exchange.h"
#include "group/parcel.h"

namespace libatoll {

/// The size of the chunk that starts at an offset. If it is empty, all but the last are full.
using ChunkSize = std::function<std::size_t(std::size_t offset)>;

/// A run of bytes for one peer, made a chunk at a time.
struct Outgoing {
  std::size_t to;
  std::size_t bytes;
  /// Gives a chunk, in `room` or from where it lies. An empty one stands for zeros.
  std::function<std::span<const std::byte>(std::size_t offset, std::span<std::byte> room)> chunk;
  ChunkSize size;

  static Outgoing of(std::size_t to, std::span<const std::byte> bytes);
  static Outgoing of(std::size_t to, Parcel& parcel);
};

struct Incoming {
  std::size_t from;
  std::size_t bytes;
  std::function<void(std::size_t offset, std::span<const std::byte> chunk)> take;
  ChunkSize size;
  Compression codec = Compression::none;  ///< With topk, a chunk may be shorter than its size.

  static Incoming of(std::size_t from, std::span<std::byte> bytes);
  static Incoming of(std::size_t from, Parcel& parcel, bool cold);
};

/// Moves runs of bytes, all at once. A peer has at most one each way.
class Transfer final : public Exchange {
 public:
  explicit Transfer(Wire& wire) : wire_(wire) {}

  void add(Outgoing run) { outgoing_.push_back({std::move(run)}); }
  void add(Incoming run) { incoming_.push_back({std::move(run)}); }

  bool send() override;
  bool receive() override;
  bool done() const override;

 private:
  template <class Run>
  struct Moving : Run {
    std::size_t offset = 0;

    bool done() const { return offset == this->bytes; }
    std::size_t next() const;
  };

  Wire& wire_;
  std::vector<Moving<Outgoing>> outgoing_;
  std::vector<Moving<Incoming>> incoming_;
  std::vector<std::byte> zeros_;
};

void transfer(Wire& wire, std::span<const Outgoing> outgoing, std::span<const Incoming> incoming);

/// The source sends `bytes`, and each of the receivers overwrites its own. Others do nothing.
void hand_out(Wire& wire, std::size_t source, std::span<const std::size_t> receivers,
              std::span<std::byte> bytes);

}  // namespace libatoll
