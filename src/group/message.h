#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "engines/engine.h"
#include "group/description.h"
#include "group/job.h"
#include "group/parcel.h"

// A message on the wire is its description and then its pieces, each in frames of their own. The
// header's sequence names its group, and its epoch the view that it was sent in.

namespace libatoll {

/// Arrays that may be on a GPU, as a parcel in host memory.
class Contents {
 public:
  Contents(std::vector<TensorView> arrays, Compression codec);

  void download() { copy(false); }
  void upload() { copy(true); }
  Parcel& parcel() { return parcel_; }
  bool finished() const { return next_ == pieces_.size(); }
  const Parcel::Piece& piece() const { return pieces_[next_]; }
  const std::byte* read(std::byte* room) { return parcel_.read(pieces_[next_++], room); }
  void write(const std::byte* from) {
    parcel_.write(pieces_[next_++], from, outgrows_cache(parcel_.bytes()));
  }

  /// Adds the frames of the pieces that were written as they are.
  void recall(std::deque<net::Frame>& frames) const;

 private:
  void copy(bool up);

  std::vector<TensorView> arrays_;
  std::vector<std::unique_ptr<std::byte[]>> copies_;  // Null for an array on the host.
  Parcel parcel_;
  std::vector<Parcel::Piece> pieces_;
  std::size_t next_ = 0;
};

/// A message on its way out.
class Sending {
 public:
  Sending(std::shared_ptr<Job> job, coordinator::Epoch epoch);

  /// Null once it was given up.
  const std::shared_ptr<Job>& job() const { return job_; }
  bool begun() const { return described_ > 0; }
  bool finished() const { return finished_; }
  /// What is left to send is then only word that the rest will not come.
  std::shared_ptr<Job> give_up() { return std::move(job_); }

  /// Of the next frame.
  std::size_t bytes() const;
  /// Gives that frame, whose payload is in `room` or where `*payload` says.
  net::Header next(std::byte* room, const std::byte** payload);

 private:
  std::shared_ptr<Job> job_;
  net::Header tag_;
  description::Bytes description_;
  std::size_t described_ = 0;
  std::optional<Contents> contents_;
  bool finished_ = false;
};

/// A message that is coming in, or waits for its recv.
class Letter {
 public:
  explicit Letter(const net::Header& first) : epoch_(first.epoch), team_(first.sequence) {}

  coordinator::Epoch epoch() const { return epoch_; }
  bool complete() const { return call_ && missing_ == 0; }
  /// Its sender gave it up.
  bool cut_short() const { return cut_short_; }
  std::size_t bytes_held() const { return held_; }
  bool is_for(const Job& recv) const;

  /// Gives false for a frame that does not fit.
  bool take(const net::Header& header, const std::byte* payload);
  /// From now on it goes to that call's arrays. If this throws, it is as it was.
  void open(std::shared_ptr<Job> recv);
  const std::shared_ptr<Job>& reader() const { return reader_; }
  /// Undoes open(), and gives that call.
  std::shared_ptr<Job> take_back();
  /// Nobody gets it. What is still to come is dropped.
  std::shared_ptr<Job> discard();
  bool discarded() const { return discarded_; }
  /// For one that is open and complete.
  void close() { contents_->upload(); }

 private:
  bool write(std::span<const std::byte> piece);

  coordinator::Epoch epoch_;
  std::uint64_t team_;
  description::Bytes description_;
  std::optional<Call> call_;
  std::size_t missing_ = 0;
  std::deque<net::Frame>
      frames_;  // Once it is open, only those that its arrays could not give back.
  std::size_t held_ = 0;
  std::shared_ptr<Job> reader_;
  std::optional<Contents> contents_;
  bool cut_short_ = false;
  bool discarded_ = false;
};

}  // namespace libatoll
