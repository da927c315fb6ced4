#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "net/env.h"

namespace libatoll::net {

/// Large files, for checkpoints. The simulator replaces it with a disk that fails. Calls block, are
/// safe on any thread, and throw an Error that names the path.
class Files {
 public:
  class Input {
   public:
    virtual ~Input() = default;
    virtual std::uint64_t size() const = 0;
    /// Fills all of `into`.
    virtual void read(std::uint64_t offset, std::span<std::byte> into) = 0;
  };

  class Output {
   public:
    virtual ~Output() = default;
    virtual void append(std::span<const std::byte> bytes) = 0;
    /// Makes the content durable. The name is not until its folder is synced.
    virtual void sync() = 0;
  };

  struct Facts {
    std::uint64_t bytes = 0;
    Duration age{};  ///< Since it was last written.
    /// Some process has its Output. Not every file system shows that to other machines.
    bool held = false;
  };

  virtual ~Files() = default;

  /// With its parents. It may exist.
  virtual void make_folder(const std::string& path) = 0;
  /// The names in it, or nothing if it is no folder.
  virtual std::optional<std::vector<std::string>> list(const std::string& folder) = 0;
  virtual void sync_folder(const std::string& path) = 0;

  /// These two give nothing if there is no such file.
  virtual std::optional<Facts> inspect(const std::string& path) = 0;
  virtual std::unique_ptr<Input> open(const std::string& path) = 0;
  /// It must not exist.
  virtual std::unique_ptr<Output> create(const std::string& path) = 0;
  /// Replaces any file at `to`, all at once.
  virtual void rename(const std::string& from, const std::string& to) = 0;
  /// It may be gone already.
  virtual void remove(const std::string& path) = 0;
};

}  // namespace libatoll::net
