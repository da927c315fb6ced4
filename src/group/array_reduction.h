#pragma once

#include <map>
#include <memory>

#include "group/direct_reduce.h"
#include "group/parcel.h"

namespace libatoll {

/// Chunk-sized buffers that come back for reuse.
class ChunkBuffers {
 public:
  using Buffer = std::unique_ptr<std::byte[]>;

  Buffer take();
  void give(Buffer buffer) { spare_.push_back(std::move(buffer)); }

 private:
  std::vector<Buffer> spare_;
};

/// The reduction of parcels. Its chunks are those of each input in turn.
///
/// Where results are made in steps, the partial ones travel in a form that loses no more than
/// kernels::reduce does: 16-bit floats as float32, and a mean as a sum.
class ArrayReduction final : public Reduction {
 public:
  struct Options {
    Op op = Op::sum;
    std::size_t parts = 1;  ///< As for Parcel::cut.
    bool in_steps = false;
    double divisor = 1;      ///< For this peer's contribution.
    double* peak = nullptr;  ///< Is raised to the largest of the floating results that it makes.
  };

  ArrayReduction(Wire& wire, std::span<Parcel> inputs, const Options& options);

  /// The first chunk of an input, or the end.
  std::size_t first_of(std::size_t input) const;
  const Parcel::Piece& piece(std::size_t chunk) const { return chunks_[chunk].piece; }
  /// It is like the input whose results this peer gets, and may be that. `cold` is Parcel::write's.
  void set_output(Parcel& output, bool cold);

  std::size_t chunks() const override { return chunks_.size(); }
  std::size_t bytes(std::size_t chunk) const override { return piece(chunk).bytes; }
  const std::byte* contribution(std::size_t chunk, std::byte* room) override;
  void combine(std::size_t chunk, std::span<const std::byte* const> contributions) override;
  const std::byte* result(std::size_t chunk, std::byte* room) const override;
  void forget(std::size_t chunk) override;
  void receive(std::size_t chunk, std::span<const std::byte> result) override;
  /// The same, for one that result() must give.
  void receive_and_keep(std::size_t chunk, std::span<const std::byte> result);

  std::size_t partial_bytes(std::size_t chunk) const;
  /// As contribution(), but as a partial result.
  const std::byte* partial(std::size_t chunk, std::byte* room);
  void merge(std::size_t chunk, std::span<const std::byte* const> partials, std::byte* to);
  /// As combine(), from partial results that cover every peer.
  void conclude(std::size_t chunk, std::span<const std::byte* const> partials);

 private:
  struct Chunk {
    std::size_t input;
    Parcel::Piece piece;
  };

  bool widens(const Parcel::Piece& piece) const;
  void add_encoded(const Parcel::Piece& piece, std::span<const std::byte* const> inputs,
                   double divisor, std::byte* to);
  template <class Make>
  void produce(std::size_t chunk, Make make);
  std::byte* room_of(ChunkBuffers::Buffer& buffer);

  Wire& wire_;
  std::span<Parcel> inputs_;
  Options options_;
  std::vector<Chunk> chunks_;
  Parcel* output_ = nullptr;
  bool cold_ = false;
  ChunkBuffers buffers_;
  ChunkBuffers::Buffer own_;
  ChunkBuffers::Buffer scratch_;
  std::map<std::size_t, ChunkBuffers::Buffer>
      kept_;  // Results that the output does not hold as is.
  std::vector<float> weights_;
};

}  // namespace libatoll
