#include "group/message.h"

#include <fmt/core.h>

#include <algorithm>

#include "atoll/error.h"
#include "base/bytes.h"
#include "group/port.h"
#include "kernels/device.h"

namespace libatoll {
namespace {

enum Part : std::uint8_t { kDescription, kLastOfDescription, kPiece, kCutShort };

void require_like(const std::vector<TensorView>& sent, const std::vector<TensorView>& out) {
  if (sent.size() != out.size()) {
    throw Mismatch(
        fmt::format("the message has {} arrays, and out has {}", sent.size(), out.size()));
  }
  for (std::size_t i = 0; i < sent.size(); ++i) {
    if (sent[i].dtype == out[i].dtype && sent[i].shape == out[i].shape) continue;
    throw Mismatch(fmt::format("the message has {}, and out has {}", description::describe(sent[i]),
                               description::describe(out[i])));
  }
}

}  // namespace

const TensorView& only_array(const Arrival& arrival, DType dtype) {
  if (arrival.arrays.size() == 1 && arrival.arrays[0].dtype == dtype) return arrival.arrays[0];
  throw Mismatch(fmt::format("the message is not one array of {}", to_string(dtype)));
}

Contents::Contents(std::vector<TensorView> arrays, Compression codec)
    : arrays_(std::move(arrays)), copies_(arrays_.size()) {
  std::vector<TensorView> on_host = arrays_;
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    if (arrays_[i].place.on_host()) continue;
    copies_[i] = std::make_unique_for_overwrite<std::byte[]>(arrays_[i].bytes());
    on_host[i].data = copies_[i].get();
  }
  parcel_ = Parcel(on_host, codec);
  pieces_ = parcel_.cut();
}

void Contents::copy(bool up) {
  for (std::size_t i = 0; i < arrays_.size(); ++i) {
    if (!copies_[i]) continue;
    std::byte* const host = copies_[i].get();
    auto* const device = static_cast<std::byte*>(arrays_[i].data);
    kernels::copy(arrays_[i].place, up ? device : host, up ? host : device, arrays_[i].bytes());
  }
}

void Contents::recall(std::deque<net::Frame>& frames) const {
  for (const Parcel::Piece& piece : std::span{pieces_}.first(next_)) {
    if (piece.encoded()) continue;
    std::byte* const room = frames.emplace_back(piece.bytes).payload().data();
    if (const std::byte* from = parcel_.reread(piece, room); from != room) {
      copy_bytes(room, {from, piece.bytes});
    }
  }
}

Sending::Sending(std::shared_ptr<Job> job, coordinator::Epoch epoch)
    : job_(std::move(job)),
      tag_{.kind = net::Kind::message, .epoch = epoch, .sequence = job_->team->id()},
      description_(description::encode(job_->call)) {
  contents_.emplace(job_->call.in, job_->call.options.compression).download();
}

std::size_t Sending::bytes() const {
  if (!job_) return 0;
  const std::size_t left = description_.size() - described_;
  return left > 0 ? std::min(left, net::kChunkBytes) : contents_->piece().bytes;
}

net::Header Sending::next(std::byte* room, const std::byte** payload) {
  net::Header header = tag_;
  header.bytes = static_cast<std::uint32_t>(bytes());
  if (!job_) {
    header.part = kCutShort;
    *payload = room;
  } else if (described_ < description_.size()) {
    *payload = description_.data() + described_;
    described_ += header.bytes;
    header.part = described_ < description_.size() ? kDescription : kLastOfDescription;
  } else {
    header.part = kPiece;
    *payload = contents_->read(room);
  }
  finished_ = !job_ || (described_ == description_.size() && contents_->finished());
  return header;
}

bool Letter::is_for(const Job& recv) const {
  return call_ && !reader_ && !discarded_ && team_ == recv.team->id() &&
         call_->tag == recv.call.tag;
}

bool Letter::take(const net::Header& header, const std::byte* payload) {
  const std::span bytes{payload, header.bytes};
  if (header.part == kCutShort) return cut_short_ = true;
  if (header.part != kPiece) {
    if (call_) return false;
    description_.insert(description_.end(), bytes.begin(), bytes.end());
    held_ += bytes.size() + sizeof(*this);
    if (header.part == kDescription) return true;
    call_ = description::decode(std::exchange(description_, {}));
    if (call_) missing_ = Parcel(call_->in, call_->options.compression).bytes();
    return call_.has_value();
  }
  if (bytes.size() > missing_) return false;
  missing_ -= bytes.size();
  if (discarded_) return true;
  if (reader_) return write(bytes);
  frames_.push_back(copy_of(header, payload));
  held_ += bytes.size();
  return true;
}

bool Letter::write(std::span<const std::byte> piece) {
  if (contents_->finished() || contents_->piece().bytes != piece.size()) return false;
  if (contents_->piece().encoded()) {
    frames_.push_back(copy_of({static_cast<std::uint32_t>(piece.size())}, piece.data()));
  }
  contents_->write(piece.data());
  return true;
}

void Letter::open(std::shared_ptr<Job> recv) {
  std::vector<TensorView> out = recv->call.out;
  if (out.empty() && recv->call.allocate) {
    out = call_->in;
    recv->call.allocate({.arrays = out, .form = call_->form});
  }
  require_like(call_->in, out);
  contents_.emplace(std::move(out), call_->options.compression);
  for (auto early = std::exchange(frames_, {}); !early.empty(); early.pop_front()) {
    if (!write(early.front().payload())) throw Error("a message does not fit its description");
  }
  held_ = 0;
  reader_ = std::move(recv);
}

// Encoded pieces come first in a parcel.
std::shared_ptr<Job> Letter::take_back() {
  contents_->recall(frames_);
  for (const net::Frame& frame : frames_) held_ += frame.payload().size();
  return std::move(reader_);
}

std::shared_ptr<Job> Letter::discard() {
  discarded_ = true;
  frames_.clear();
  held_ = 0;
  return std::move(reader_);
}

}  // namespace libatoll
