#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "engines/engine.h"
#include "group/window_values.h"

namespace libatoll::windows {

/// A window's frame has the receiver's number for the window as its epoch, and one of these as its
/// sequence. Those with no payload go in this order.
enum class Says : std::uint8_t {
  piece,    ///< Of a write, from the offset in `part`.
  write,    ///< The last piece, and a label.
  receipt,  ///< For the write whose serial is in `part`.
  here,     ///< Answers a hello, with the serial of the last write that landed.
  hello,    ///< One of the two has come back to the view. Is the window still there?
  get,      ///< `part` is a ticket.
  closed    ///< It takes nothing more, and sends nothing more.
};

/// One window's dealings with one other peer.
///
/// One write is on its way until its receipt comes, and all later ones merge into one that waits.
/// A write arrives in a block of its own, and lands only when it is whole. So a neighbor costs at
/// most four blocks, and one that is lost takes at most one write with it. If it comes back, it
/// says whether that one had landed.
class Neighbor {
 public:
  enum class Standing : std::uint8_t {
    present,
    awaited,   ///< Back in the view, but perhaps as a new process. Writes wait.
    departed,  ///< It has closed the window or left. Its buffer still counts for a while.
    absent     ///< It has died, is out of the view, or is there without the window.
  };

  /// `returned` gets what was to be added to its buffer, and is known never to have been.
  Neighbor(const Values& values, Load& returned) : values_(&values), returned_(&returned) {}

  std::string name;
  coordinator::PeerId id = 0;
  std::uint64_t number = 0;  ///< Its own, for the window.
  int rank = -1;             ///< Or -1, outside the view.
  bool halted = false;       ///< The coordinator has said that it died or left.

  double in_weight = 0;  ///< The topology's, or 0 if it is no in-neighbor.
  bool is_out = false;
  /// Whether frames may come from it. This outlasts the topology that made it so.
  bool heard = false;

  Load buffer;
  std::int64_t version = 0;
  net::Duration written{};
  /// When an awaited one is given up, and when a departed one's buffer stops counting.
  std::optional<net::Duration> until;

  Standing standing() const { return standing_; }
  bool reachable() const { return standing_ <= Standing::awaited; }

  /// Serials and tickets rise, and are never 0.
  void write(Load load, std::uint64_t serial);
  void ask(std::uint64_t ticket);
  /// Whether a write with that serial or an earlier one has yet to land.
  bool is_writing(std::uint64_t serial) const { return sending_ && sending_->serial <= serial; }
  bool has_answered(std::uint64_t ticket) const { return answered_ >= ticket; }
  bool will_answer(std::uint64_t ticket) const { return asked_ >= ticket && answered_ < ticket; }

  /// For one that has come back to the view.
  void greet(net::Duration limit);
  void lose(Standing standing);
  /// From now on it only delivers its writes, and says that the window is closed.
  void close();
  /// After that: whether this side has more to send or to hear.
  bool is_parting() const { return has_frames() || (reachable() && heard); }

  /// `own` is what a get is answered with.
  void take(const net::Header& header, std::span<const std::byte> payload, const Block& own,
            std::uint64_t& clock, net::Duration now);
  bool has_frames() const;
  /// Sends a few, and says whether it did.
  bool send(engines::Link& link);

 private:
  struct Write {
    Load load;
    std::uint64_t serial = 0;  // Of the oldest that it stands for.
    std::uint64_t count = 0;
    std::uint64_t answers = 0;
    std::size_t sent = 0;
    bool whole = false;
  };

  void queue(Load load, std::uint64_t serial, std::uint64_t answers);
  /// `landed` says what became of the doubtful write.
  void settle(bool landed);
  void take_piece(const net::Header& header, std::span<const std::byte> payload, net::Duration now);
  net::Header header(Says what, std::uint64_t part, std::size_t bytes = 0) const;
  bool send_piece(engines::Link& link);

  const Values* values_;
  Load* returned_;
  Standing standing_ = Standing::present;
  bool closing_ = false;
  bool told_ = false;  // That this side sends nothing more.

  std::map<Says, std::uint64_t> owed_;  // Frames with no payload.
  std::optional<Write> sending_;
  std::optional<Write> waiting_;
  std::optional<Write> doubtful_;  // It was sent whole to a peer that was then lost.
  std::uint64_t asked_ = 0;
  std::uint64_t answered_ = 0;

  Block arriving_;
  std::size_t arrived_ = 0;
  std::uint64_t landed_ = 0;
};

}  // namespace libatoll::windows
