#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "atoll/tensor.h"
#include "group/pace.h"
#include "kernels/layout.h"

namespace libatoll {

/// Arrays in host memory as one run of bytes on the wire: the compressed ones first, and then the
/// rest by dtype. Nothing is packed ahead; a piece is gathered or encoded when it is read.
///
/// Peers whose arrays have equal dtypes and sizes cut their parcels alike.
class Parcel {
 public:
  /// Values of one dtype, or blocks of one codec.
  struct Piece {
    std::size_t offset;
    std::size_t bytes;
    DType dtype;
    Compression codec;

    bool encoded() const { return codec != Compression::none; }
    std::size_t count() const { return bytes / size_of(dtype); }
    kernels::Chunk chunk() const;
  };

  Parcel() = default;
  /// The codec is for the floating arrays.
  Parcel(std::span<const TensorView> arrays, Compression codec, Pace& pace = Pace::none());

  std::size_t bytes() const { return bytes_; }
  /// Pieces of about equal size and at most `most` bytes, as many as `parts` divides where it can.
  std::vector<Piece> cut(std::size_t parts = 1, std::size_t most = kernels::kMaxChunkBytes) const;

  /// Gives a piece of an input from where it lies, or else in `room`.
  const std::byte* read(const Piece& piece, std::byte* room);
  /// The same for all of it, as cut() has it.
  const std::byte* read(std::byte* room);
  /// From now on read() raises `peak` to the largest floating value that it has seen.
  void watch(double* peak) { peak_ = peak; }
  /// The largest floating value. This reads everything.
  double peak();

  /// Writes a piece of an output. `cold` says that it will not be read soon.
  void write(const Piece& piece, const std::byte* from, bool cold = false);
  void write(const std::byte* from);
  /// Where the piece can be made in place, or null. wrote() must follow.
  std::byte* place_of(const Piece& piece) const;
  void wrote(const Piece& piece) { pace_->wrote({place_of(piece), piece.bytes}); }
  /// Gives what was written of a piece that is not encoded, as read() does.
  const std::byte* reread(const Piece& piece, std::byte* room) const;

  /// The values of an encoded piece, for one who writes them itself. wrote() must follow for each.
  std::vector<kernels::Segment> segments(const Piece& piece) const;
  void wrote(const kernels::Segment& values) { pace_->wrote({values.data, values.bytes()}); }

  /// Writes what an input like this one would on the wire.
  void copy_from(Parcel& input, bool cold);

 private:
  struct Slice {
    std::byte* data;
    std::size_t count;
    DType dtype;
    Compression codec;
    std::size_t offset = 0;

    std::size_t wire_bytes() const;
  };

  /// Calls `visit` with the part of each slice that lies in the piece.
  template <class Visit>
  void for_each_part(const Piece& piece, Visit visit) const;

  std::vector<Slice> slices_;
  std::size_t bytes_ = 0;
  Pace* pace_ = &Pace::none();
  double* peak_ = nullptr;
};

/// Whether a result of this size would only push more useful things out of the cache.
constexpr bool outgrows_cache(std::size_t bytes) { return bytes > 16 << 20; }

}  // namespace libatoll
