#include "simulation/disk.h"

#include <algorithm>

#include "atoll/error.h"
#include "base/bytes.h"

namespace libatoll::sim {
namespace {

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

class Disk::Reading final : public Input {
 public:
  Reading(Disk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}

  std::uint64_t size() const override { return file_->bytes.size(); }

  void read(std::uint64_t offset, std::span<std::byte> into) override {
    disk_.require_power(path_);
    if (offset > size() || into.size() > size() - offset) throw Error(path_ + " ends too soon");
    copy_bytes(into.data(), std::span{file_->bytes}.subspan(offset, into.size()));
  }

 private:
  Disk& disk_;
  std::string path_;
  std::shared_ptr<File> file_ = disk_.names_.at(path_);
};

class Disk::Writing final : public Output {
 public:
  Writing(Disk& disk, std::string path) : disk_(disk), path_(std::move(path)) {}
  ~Writing() override { file_->held = false; }

  void append(std::span<const std::byte> bytes) override {
    disk_.require_power(path_);
    const std::size_t room = disk_.capacity - std::min(disk_.capacity, disk_.bytes_used());
    const auto stored = bytes.first(std::min(bytes.size(), room));
    file_->bytes.insert(file_->bytes.end(), stored.begin(), stored.end());
    file_->written = disk_.now;
    disk_.bytes_written_ += stored.size();
    disk_.change(path_);
    if (stored.size() < bytes.size()) throw Error("cannot write " + path_ + ": the disk is full");
  }

  void sync() override {
    disk_.change(path_);
    file_->synced = file_->bytes.size();
  }

 private:
  Disk& disk_;
  std::string path_;
  std::shared_ptr<File> file_ = disk_.names_.at(path_);
};

void Disk::require_power(const std::string& path) const {
  if (!powered()) throw Error("cannot reach " + path + ": the power has failed");
}

void Disk::change(const std::string& path) {
  ++changes_;
  require_power(path);
}

void Disk::reboot() {
  const auto heads = [this] { return random_() % 2 == 0; };
  Names names = durable_;
  std::erase_if(names, [&](const auto& entry) { return !names_.contains(entry.first) && heads(); });
  for (const auto& [path, file] : names_) {
    if (heads()) names[path] = file;
  }
  for (const auto& [path, file] : names) {
    // A torn file is short, or has its length and a hole.
    const std::size_t length = file->bytes.size();
    file->bytes.resize(file->synced + random_() % (length - file->synced + 1));
    if (heads()) file->bytes.resize(length);
    file->synced = file->bytes.size();
    file->held = false;
  }
  names_ = durable_ = names;
  power_ends_at_ = -1;
}

std::size_t Disk::bytes_used() const {
  std::size_t bytes = 0;
  for (const auto& [path, file] : names_) bytes += file->bytes.size();
  return bytes;
}

void Disk::make_folder(const std::string& path) {
  change(path);
  folders_.insert(path);
}

std::optional<std::vector<std::string>> Disk::list(const std::string& folder) {
  require_power(folder);
  if (!folders_.contains(folder)) return std::nullopt;
  std::vector<std::string> found;
  for (const auto& [path, file] : names_) {
    if (folder_of(path) == folder) found.push_back(path.substr(folder.size() + 1));
  }
  return found;
}

void Disk::sync_folder(const std::string& path) {
  change(path);
  std::erase_if(durable_, [&](const auto& entry) { return folder_of(entry.first) == path; });
  for (const auto& entry : names_) {
    if (folder_of(entry.first) == path) durable_.insert(entry);
  }
}

std::optional<net::Files::Facts> Disk::inspect(const std::string& path) {
  require_power(path);
  const auto found = names_.find(path);
  if (found == names_.end()) return std::nullopt;
  const File& file = *found->second;
  return Facts{file.bytes.size(), now - file.written, file.held};
}

std::unique_ptr<net::Files::Input> Disk::open(const std::string& path) {
  return inspect(path) ? std::make_unique<Reading>(*this, path) : nullptr;
}

std::unique_ptr<net::Files::Output> Disk::create(const std::string& path) {
  change(path);
  if (!folders_.contains(folder_of(path)) || names_.contains(path)) {
    throw Error("cannot create " + path);
  }
  names_[path] = std::make_shared<File>(File{.written = now, .held = true});
  return std::make_unique<Writing>(*this, path);
}

void Disk::rename(const std::string& from, const std::string& to) {
  change(to);
  auto node = names_.extract(from);
  if (!node) throw Error("cannot rename " + from + ": it is missing");
  names_[to] = node.mapped();
}

void Disk::remove(const std::string& path) {
  change(path);
  names_.erase(path);
}

}  // namespace libatoll::sim
