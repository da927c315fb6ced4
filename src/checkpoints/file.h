#pragma once

// One file of a checkpoint: safetensors, with a manifest and checksums in its metadata.

#include <functional>
#include <memory>
#include <span>

#include "atoll/error.h"
#include "base/thread_pool.h"
#include "checkpoints/safetensors.h"
#include "coordinator/messages.h"
#include "kernels/cpu/pages.h"
#include "net/files.h"

namespace libatoll::checkpoints {

/// A file is missing, unreadable or not what was written. The message names it.
class Damaged : public Error {
 public:
  using Error::Error;
};

/// The model's tensors have this before their names.
inline constexpr const char* kModelPrefix = "model/";

/// How an array of a checkpoint becomes one of an exported model.
struct Recipe {
  std::string name;
  std::string source;
  std::string cast;   ///< The dtype that the values get.
  std::string dtype;  ///< The one that those bytes are then said to have.
  Shape shape;
};

/// Only the shared part of a checkpoint fills it in.
struct Manifest {
  coordinator::Standing at;
  std::string strategy;
  coordinator::Spec model;
  std::vector<Recipe> exported;
  std::string frozen;  ///< The file beside it that has the frozen tensors, if there are any.
  std::uint64_t fingerprint = 0;
};

/// A file's content, in memory of its own.
class Snapshot {
 public:
  using Fill = std::function<void(std::span<std::byte>)>;

  void add(const std::string& name, DType dtype, Shape shape, Fill fill);
  void add(const std::string& name, const TensorView& view);
  /// For an array that stays as it is elsewhere. seal() and write() each call `fill`, and hold only
  /// one such array at a time.
  void borrow(const std::string& name, DType dtype, Shape shape, Fill fill);
  /// Calls each `fill` of add(), after which it needs nothing of the caller's. The pool may be
  /// null.
  void take(ThreadPool* pool);

  /// The rest is for any thread, after take(). This gives the checksum of all of it.
  std::string seal();
  void write(net::Files::Output& output) const;

  Manifest manifest;

 private:
  std::span<const std::byte> bytes_of(const std::string& name, std::vector<std::byte>& room) const;

  Header header_;
  std::map<std::string, Fill> fills_;
  std::map<std::string, Fill> borrowed_;
  std::unique_ptr<kernels::cpu::Pages> data_;
  std::string encoded_;
};

/// A file whose header has been verified. Calls throw Damaged.
class Reader {
 public:
  /// Throws Error for a whole file of another format.
  Reader(net::Files& files, std::string path);

  const std::string& path() const { return path_; }
  const std::string& checksum() const { return checksum_; }
  const Manifest& manifest() const { return manifest_; }
  bool has(const std::string& name) const { return header_.arrays.contains(name); }
  /// Its dtype and shape, with no data.
  TensorView describe(const std::string& name) const;
  void require(const std::string& name, DType dtype, const Shape& shape) const;

  /// An array's verified bytes, which stay valid until the next read.
  std::span<const std::byte> read(const std::string& name);
  void read_into(const std::string& name, const TensorView& view);
  void verify();

  [[noreturn]] void fail(std::string_view why) const;

 private:
  std::string read_header(net::Files& files);
  const Array& find(const std::string& name) const;

  std::string path_;
  std::unique_ptr<net::Files::Input> input_;
  std::uint64_t data_start_ = 0;
  std::string checksum_;
  Header header_;
  Manifest manifest_;
  std::map<std::string, std::string> checksums_;
  std::vector<std::byte> buffer_;
};

}  // namespace libatoll::checkpoints
