#include "group/mixing.h"

#include <algorithm>
#include <cstring>

#include "kernels/convert.h"
#include "kernels/weighted_sum.h"

namespace libatoll::neighbors {
namespace {

// Compressed values are decoded so many at a time, so that all partners' stay in the cache.
constexpr std::size_t kDecodedAtOnce = 16 * kernels::kBlock;

class Mixer {
 public:
  Mixer(Meeting& meeting, std::size_t rank, double own_weight, Parcel& input, Parcel& output,
        bool cold)
      : meeting_(meeting), own_weight_(own_weight), input_(input), output_(output), cold_(cold) {
    for (Meeting::Side& side : meeting.sides()) {
      if (side.gives) given_share_ = std::clamp(1 - own_weight, 0.0, 1.0);
      if (!side.takes) continue;
      sources_.push_back({&side});
      if (side.rank < rank) ++own_place_;
    }
    terms_.reserve(sources_.size() + 2);
    for (const Parcel::Piece& piece : meeting.pieces()) largest_ = std::max(largest_, piece.bytes);
  }

  Wire::Progress step() {
    const auto pieces = meeting_.pieces();
    if (next_ == pieces.size()) return Wire::Progress::done;
    // The result may take the input's place.
    if (!meeting_.has_sent(next_)) return Wire::Progress::none;
    const Parcel::Piece& piece = pieces[next_];
    for (Source& source : sources_) {
      source.piece = meeting_.peek(*source.side, piece.bytes);
      if (source.piece == nullptr) return Wire::Progress::none;
    }
    piece.encoded() ? mix_encoded(piece) : mix_plain(piece);
    for (const Source& source : sources_) meeting_.release(*source.side);
    return ++next_ == pieces.size() ? Wire::Progress::done : Wire::Progress::some;
  }

 private:
  struct Source {
    Meeting::Side* side;
    const std::byte* piece = nullptr;
  };
  using Buffer = std::unique_ptr<std::byte[]>;

  static std::byte* room(Buffer& buffer, std::size_t bytes) {
    if (!buffer) buffer = std::make_unique_for_overwrite<std::byte[]>(bytes);
    return buffer.get();
  }

  // A term of weight zero is not even read, since zero times infinity is NaN.
  void add(double weight, const auto& values) {
    if (weight != 0) terms_.push_back({values(), weight});
  }

  void add_in_rank_order(const auto& add_own, const auto& values_of) {
    terms_.clear();
    for (std::size_t i = 0; i <= sources_.size(); ++i) {
      if (i == own_place_) add_own();
      if (i == sources_.size()) break;
      const Source& source = sources_[i];
      add(*source.side->takes * source.side->factor, [&] { return values_of(source.piece); });
    }
  }

  void sum(DType dtype, std::byte* to, std::size_t count, bool cold) const {
    terms_.empty() ? void(std::memset(to, 0, count * size_of(dtype)))
                   : kernels::weighted_sum(dtype, terms_, to, count, cold);
  }

  void mix_plain(const Parcel::Piece& piece) {
    const auto own = [&] {
      return input_.read(piece, input_.place_of(piece) != nullptr ? nullptr : room(own_, largest_));
    };
    add_in_rank_order([&] { add(own_weight_, own); }, std::identity());
    if (std::byte* const place = output_.place_of(piece)) {
      sum(piece.dtype, place, piece.count(), cold_);
      output_.wrote(piece);
    } else {
      sum(piece.dtype, room(own_, largest_), piece.count(), false);
      output_.write(piece, own_.get(), cold_);
    }
  }

  void mix_encoded(const Parcel::Piece& piece) {
    const std::byte* const sent = input_.read(piece, room(own_, largest_));
    const std::vector<kernels::Segment> from = input_.segments(piece);
    const std::vector<kernels::Segment> to = output_.segments(piece);
    for (std::size_t i = 0; i < from.size(); ++i) {
      for (std::size_t block = from[i].first; block < from[i].end();
           block += kDecodedAtOnce / kernels::kBlock) {
        const std::size_t count = std::min(kDecodedAtOnce, from[i].count_from(block));
        mix_blocks(piece.chunk(), sent, {from[i].data_at(block), count, block, from[i].dtype},
                   to[i].data_at(block));
      }
      output_.wrote(to[i]);
    }
  }

  // A peer keeps what rounding took from the share that it gave. So the peers' sum stays as it was,
  // and changes that are smaller than the codec's step are not wiped out.
  void mix_blocks(const kernels::Chunk& chunk, const std::byte* sent, const kernels::Segment& own,
                  std::byte* to) {
    const DType wide = own.dtype == DType::float64 ? own.dtype : DType::float32;
    constexpr std::size_t kRow = kDecodedAtOnce * sizeof(double);
    std::byte* const first_row = room(decoded_, (sources_.size() + 2) * kRow);
    std::byte* row = first_row;
    const auto decoded = [&](const std::byte* wire) {
      row += kRow;
      kernels::decode(chunk, wire, {row, own.count, own.first, wide});
      return row;
    };
    const auto widened = [&] {
      if (own.dtype == wide) return own.data;
      kernels::convert(own.dtype, own.data, wide, first_row, own.count);
      return first_row;
    };
    add_in_rank_order(
        [&] {
          add(own_weight_ + given_share_, widened);
          add(-given_share_, [&] { return decoded(sent); });
        },
        decoded);
    sum(wide, own.dtype == wide ? to : first_row, own.count, false);
    if (own.dtype != wide) kernels::convert(wide, first_row, own.dtype, to, own.count);
  }

  Meeting& meeting_;
  double own_weight_;
  Parcel& input_;
  Parcel& output_;
  bool cold_;
  double given_share_ = 0;
  std::vector<Source> sources_;
  std::size_t own_place_ = 0;
  std::size_t largest_ = 0;
  std::size_t next_ = 0;
  std::vector<kernels::Addend> terms_;
  Buffer own_;
  Buffer decoded_;
};

}  // namespace

void mix(Meeting& meeting, std::size_t rank, double own_weight, Parcel& input, Parcel& output,
         bool cold) {
  Mixer mixer(meeting, rank, own_weight, input, output, cold);
  meeting.finish([&mixer] { return mixer.step(); });
}

}  // namespace libatoll::neighbors
