#include "group/window_neighbor.h"

#include <algorithm>
#include <cstring>

#include "atoll/error.h"
#include "base/bytes.h"
#include "base/log.h"

namespace libatoll::windows {
namespace {

// So that one link starves neither the others nor the window's owner.
constexpr int kPiecesAtOnce = 4;

struct Label {
  double factor;
  double weight;
  std::uint64_t replaces;
  std::uint64_t serial;
  std::uint64_t count;
  std::uint64_t answers;
};
static_assert(net::kChunkBytes + sizeof(Label) <= net::kMaxPayload);

}  // namespace

void Neighbor::write(Load load, std::uint64_t serial) { queue(std::move(load), serial, 0); }

void Neighbor::queue(Load load, std::uint64_t serial, std::uint64_t answers) {
  if (!reachable()) return load.replaces ? void() : values_->add(*returned_, std::move(load));
  std::optional<Write>& write = sending_ ? waiting_ : sending_;
  if (!write) write = Write{.serial = serial};
  values_->add(write->load, std::move(load));
  ++write->count;
  write->answers = std::max(write->answers, answers);
}

void Neighbor::ask(std::uint64_t ticket) {
  if (reachable()) asked_ = owed_[Says::get] = ticket;
}

void Neighbor::greet(net::Duration limit) {
  standing_ = Standing::awaited;
  until = limit;
  told_ = false;
  owed_ = {{Says::hello, 0}};
}

void Neighbor::settle(bool landed) {
  std::optional<Write> write = std::exchange(doubtful_, {});
  if (write && !landed) values_->add(*returned_, std::move(write->load));
}

void Neighbor::lose(Standing standing) {
  for (std::optional<Write>* place : {&sending_, &waiting_}) {
    std::optional<Write> write = std::exchange(*place, {});
    if (!write || write->load.replaces) continue;
    write->whole ? void(doubtful_ = std::move(write))
                 : values_->add(*returned_, std::move(write->load));
  }
  // One that is only slow to be linked with may yet answer a hello, and one that is closing waits
  // for this side's last word.
  owed_.erase(Says::receipt);
  owed_.erase(Says::get);
  asked_ = 0;
  until.reset();
  standing_ = standing;
  // The last frames of one that has left may come after the coordinator's word.
  if (standing == Standing::absent) arriving_.reset();
}

void Neighbor::close() {
  closing_ = true;
  buffer = {};
  arriving_.reset();
  owed_.erase(Says::get);
}

void Neighbor::take(const net::Header& header, std::span<const std::byte> payload, const Block& own,
                    std::uint64_t& clock, net::Duration now) {
  const auto says = static_cast<Says>(header.sequence);
  if (says == Says::hello) {
    owed_[Says::here] = landed_;
    // It may not have known this peer yet when this side's own came.
    if (standing_ == Standing::awaited || standing_ == Standing::absent) owed_[Says::hello] = 0;
  } else if (says == Says::here) {
    if (halted || standing_ == Standing::departed) return;
    settle(doubtful_ && doubtful_->serial <= header.part);
    standing_ = Standing::present;
  } else if (says == Says::closed) {
    // All its receipts came before this.
    const bool in_step = standing_ == Standing::present || standing_ == Standing::departed;
    lose(Standing::departed);
    if (in_step) settle(false);
    if (!std::exchange(told_, true)) owed_[Says::closed] = 0;
  } else if (says == Says::receipt) {
    if (doubtful_ && doubtful_->serial == header.part) settle(true);
    if (sending_ && sending_->serial == header.part) sending_ = std::exchange(waiting_, {});
  } else if (closing_) {
    // One that was still opening the window has missed the first word.
    if (says != Says::piece) told_ = false;
  } else if (says == Says::get) {
    heard = true;
    queue({.block = own, .replaces = true}, ++clock, header.part);
  } else {
    heard = true;
    take_piece(header, payload, now);
  }
}

void Neighbor::take_piece(const net::Header& header, std::span<const std::byte> payload,
                          net::Duration now) {
  const bool last = static_cast<Says>(header.sequence) == Says::write;
  const std::size_t label_bytes = last ? sizeof(Label) : 0;
  const std::size_t bytes = payload.size() - label_bytes;
  const std::size_t left = values_->bytes() - header.part;
  if (payload.size() < label_bytes || header.part > values_->bytes() || bytes > left ||
      (last && bytes != left)) {
    throw Error(log::printable(name + " sent a frame that does not fit its window"));
  }
  if (header.part == 0) {
    if (!arriving_) arriving_ = values_->allocate();
    arrived_ = 0;
  }
  // The start of a write is missing only if this side has given its writer up since.
  const bool fits = arriving_ && header.part == arrived_;
  if (fits) {
    values_->fill(arriving_, arrived_, payload.first(bytes));
    arrived_ += bytes;
  }
  if (!last) return;

  Label label{};
  std::memcpy(&label, payload.data() + bytes, sizeof label);
  if (fits) {
    values_->add(buffer, {std::move(arriving_), label.factor, label.weight, label.replaces != 0},
                 true);
    version += static_cast<std::int64_t>(label.count);
    written = now;
    landed_ = label.serial;
  }
  answered_ = std::max(answered_, label.answers);
  owed_[Says::receipt] = label.serial;
}

bool Neighbor::has_frames() const {
  if (rank < 0 || halted) return false;
  if (standing_ == Standing::awaited) return !owed_.empty() && owed_.begin()->first < Says::get;
  return !owed_.empty() || (sending_ && !sending_->whole) ||
         (closing_ && !told_ && standing_ == Standing::present);
}

net::Header Neighbor::header(Says what, std::uint64_t part, std::size_t bytes) const {
  return {static_cast<std::uint32_t>(bytes), net::Kind::window, number,
          static_cast<std::uint64_t>(what), part};
}

bool Neighbor::send_piece(engines::Link& link) {
  Write& write = *sending_;
  const std::byte* const from = write.load.block.get() + write.sent;
  const std::size_t bytes = std::min(values_->bytes() - write.sent, net::kChunkBytes);
  const bool last = write.sent + bytes == values_->bytes();
  std::byte* const room = link.reserve(bytes + (last ? sizeof(Label) : 0));
  if (room == nullptr) return false;
  if (last) {
    const Label label{write.load.factor, write.load.weight, write.load.replaces ? 1U : 0U,
                      write.serial,      write.count,       write.answers};
    copy_bytes(room, {from, bytes});
    std::memcpy(room + bytes, &label, sizeof label);
    link.send(header(Says::write, write.sent, bytes + sizeof label), room);
  } else {
    link.send(header(Says::piece, write.sent, bytes), from);
  }
  write.sent += bytes;
  write.whole = last;
  return true;
}

bool Neighbor::send(engines::Link& link) {
  int frames = 0;
  for (; frames < kPiecesAtOnce && has_frames(); ++frames) {
    if (!owed_.empty()) {
      std::byte* const room = link.reserve(0);
      if (room == nullptr) break;
      link.send(header(owed_.begin()->first, owed_.begin()->second), room);
      owed_.erase(owed_.begin());
    } else if (!sending_) {
      told_ = true;
      owed_[Says::closed] = 0;
    } else if (sending_->whole) {
      // Only when closing. Two that close at once give each other no receipts.
      sending_ = std::exchange(waiting_, {});
    } else if (!send_piece(link)) {
      break;
    }
  }
  return frames > 0;
}

}  // namespace libatoll::windows
