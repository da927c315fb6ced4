#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "group/description.h"
#include "group/parcel.h"
#include "group/wire.h"

namespace libatoll::neighbors {

/// A peer at the other end of an edge, or of one each way.
struct Partner {
  std::size_t rank = 0;
  std::optional<double> takes;  ///< This peer's weight for the partner's values.
  /// The partner's weight for this peer's. In a call with no topology, it is a further factor.
  std::optional<double> gives;
};

/// What neighbors must agree on.
class Agreement {
 public:
  explicit Agreement(const Call& call);

  bool has_topology() const { return call_.neighbors.graph.has_value(); }
  std::uint64_t digest() const { return digest_; }
  /// The call, and what it says of its neighbors.
  std::span<const std::byte> description() const { return description_; }
  const std::string& label() const { return label_; }
  const Call& call() const { return call_; }

 private:
  const Call& call_;
  description::Bytes description_;
  std::string label_;
  std::uint64_t digest_;
};

/// Greetings both ways between this peer and each partner, and then the pieces of its parcel to
/// those that take it. The pieces do not wait for the answer, so the exchange takes one delay.
class Meeting {
 public:
  /// A partner, and how far the meeting with it is.
  struct Side : Partner {
    bool agrees = false;
    double factor = 1;  ///< What it wants its values multiplied by.
    std::size_t pieces = 0;
    std::size_t received = 0;
    /// Where shapes may differ by peer: its arrays, with no memory.
    std::vector<TensorView> arrays;

   private:
    friend class Meeting;
    description::Bytes heard;
    bool answered = false;
    bool greeted = false;
    std::size_t told = 0;  // Bytes of the greeting.
    std::size_t sent = 0;
  };

  /// Returns once all have answered. With a `failure` from before, it only passes that on.
  Meeting(Wire& wire, const Agreement& agreement, std::span<const Partner> partners, Parcel& input,
          std::string failure);

  /// The first disagreement, or that failure, or nothing.
  const std::string& failure() const { return failure_; }
  std::span<Side> sides() { return sides_; }
  std::span<const Parcel::Piece> pieces() const { return pieces_; }
  /// Whether nobody still needs that piece of the input.
  bool has_sent(std::size_t piece) const;

  /// A partner's next piece, if it is here. It must have that size.
  const std::byte* peek(Side& side, std::size_t bytes);
  void release(Side& side);

  /// Sends the rest, and calls `receive` until that says `done`.
  void finish(const std::function<Wire::Progress()>& receive);
  /// The same, for a peer that wants no result.
  void finish_and_discard();

 private:
  // On the wire: this, the description, the label and the failure.
  struct Head {
    std::uint64_t team;
    std::uint64_t digest;
    std::uint64_t pieces;
    double takes;  // NaN for none, as in the next.
    double gives;
    std::uint64_t description_bytes;
    std::uint64_t label_bytes;
    std::uint64_t failure_bytes;
  };

  bool tell(Side& side);
  bool hear(Side& side);
  void judge(Side& side, std::span<const std::byte> greeting);
  std::string dispute_of_edges(const Side& side, const Head& theirs) const;
  void answer(Side& side, std::string dispute);
  std::string who(std::size_t rank) const;
  bool owes(const Side& side) const;
  bool send_pieces();

  Wire& wire_;
  const Agreement& agreement_;
  Parcel& input_;
  std::vector<Parcel::Piece> pieces_;
  std::vector<Side> sides_;
  std::string failure_;
  const bool has_failed_;
  Head head_;
  description::Bytes greeting_;
  std::size_t disputed_ = 0;  // The rank of which the failure speaks.
};

}  // namespace libatoll::neighbors
