#pragma once

#include <cstdint>
#include <map>
#include <random>
#include <set>

#include "net/files.h"

namespace libatoll::sim {

/// A disk in memory that keeps only what POSIX promises. For one thread at a time.
class Disk final : public net::Files {
 public:
  using Bytes = std::vector<std::byte>;

  explicit Disk(std::uint64_t seed = 0) : random_(seed) {}

  /// A write beyond it stores what fits, and fails.
  std::size_t capacity = SIZE_MAX;
  /// The time, by which files age.
  net::Duration now{};

  /// The power fails during the change that is this many from now, and all calls then throw.
  void lose_power_after(std::int64_t changes) { power_ends_at_ = changes_ + changes; }
  bool powered() const { return power_ends_at_ < 0 || changes_ <= power_ends_at_; }
  /// Comes back with any mix of the old and the new of all that was not synced.
  void reboot();

  std::int64_t changes() const { return changes_; }
  std::size_t bytes_written() const { return bytes_written_; }
  std::size_t bytes_used() const;
  /// To look at, or to damage.
  Bytes& content(const std::string& path) { return names_.at(path)->bytes; }

  void make_folder(const std::string& path) override;
  std::optional<std::vector<std::string>> list(const std::string& folder) override;
  void sync_folder(const std::string& path) override;
  std::optional<Facts> inspect(const std::string& path) override;
  std::unique_ptr<Input> open(const std::string& path) override;
  std::unique_ptr<Output> create(const std::string& path) override;
  void rename(const std::string& from, const std::string& to) override;
  void remove(const std::string& path) override;

 private:
  struct File {
    Bytes bytes;
    std::size_t synced = 0;
    net::Duration written{};
    bool held = false;
  };
  using Names = std::map<std::string, std::shared_ptr<File>>;
  class Reading;
  class Writing;

  void require_power(const std::string& path) const;
  void change(const std::string& path);

  std::mt19937_64 random_;
  std::set<std::string> folders_;
  Names names_;
  Names durable_;
  std::int64_t changes_ = 0;
  std::int64_t power_ends_at_ = -1;
  std::size_t bytes_written_ = 0;
};

}  // namespace libatoll::sim
