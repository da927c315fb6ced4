#include "net/real/real_files.h"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>

#include "atoll/error.h"
#include "net/real/fd.h"

namespace libatoll::net {
namespace {

[[noreturn]] void fail_to(std::string_view verb, const std::string& path,
                          const std::string& why = last_error()) {
  throw Error(fmt::format("cannot {} {}: {}", verb, path, why));
}

// Without O_NONBLOCK, a pipe in a file's place would hang the call.
Fd open_to_read(const std::string& path, struct stat& status) {
  Fd file([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK); });
  if (!file && (errno == ENOENT || errno == ESTALE)) return file;
  if (!file || ::fstat(file.get(), &status) != 0) fail_to("read", path);
  if (!S_ISREG(status.st_mode)) fail_to("read", path, "it is not a regular file");
  return file;
}

class RealInput final : public Files::Input {
 public:
  RealInput(std::string path, Fd file, std::uint64_t size)
      : path_(std::move(path)), file_(std::move(file)), size_(size) {}

  std::uint64_t size() const override { return size_; }

  void read(std::uint64_t offset, std::span<std::byte> into) override {
    while (!into.empty()) {
      const ssize_t moved =
          ::pread(file_.get(), into.data(), into.size(), static_cast<off_t>(offset));
      if (moved < 0 && errno == EINTR) continue;
      if (moved < 0) fail_to("read", path_);
      if (moved == 0) fail_to("read", path_, "it ends too soon");
      into = into.subspan(moved);
      offset += moved;
    }
  }

 private:
  std::string path_;
  Fd file_;
  std::uint64_t size_;
};

class RealOutput final : public Files::Output {
 public:
  explicit RealOutput(std::string path)
      : path_(std::move(path)), file_([this] {
          return ::open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
        }) {
    if (!file_) fail_to("write", path_);
    // The lock is only a sign of life, so a file system that has none will do.
    struct flock lock{.l_type = F_WRLCK};
    ::fcntl(file_.get(), F_OFD_SETLK, &lock);
  }

  void append(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      const ssize_t moved = ::write(file_.get(), bytes.data(), bytes.size());
      if (moved < 0 && errno == EINTR) continue;
      if (moved <= 0) fail_to("write", path_);
      bytes = bytes.subspan(moved);
    }
  }

  void sync() override {
    if (::fdatasync(file_.get()) != 0) fail_to("write", path_);
  }

 private:
  std::string path_;
  Fd file_;
};

class RealFiles final : public Files {
 public:
  void make_folder(const std::string& path) override {
    struct stat status{};
    if (::stat(path.c_str(), &status) == 0) {
      if (!S_ISDIR(status.st_mode)) fail_to("make the folder", path, "a file has that name");
      return;
    }
    const std::size_t slash = path.rfind('/');
    const std::string parent =
        slash == std::string::npos ? "." : path.substr(0, std::max<std::size_t>(slash, 1));
    if (parent != path) make_folder(parent);
    if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) fail_to("make the folder", path);
    sync_folder(parent);
  }

  std::optional<std::vector<std::string>> list(const std::string& folder) override {
    const std::unique_ptr<DIR, int (*)(DIR*)> entries(::opendir(folder.c_str()), ::closedir);
    if (!entries && (errno == ENOENT || errno == ENOTDIR)) return std::nullopt;
    if (!entries) fail_to("list", folder);
    std::vector<std::string> names;
    while (true) {
      errno = 0;
      const dirent* entry = ::readdir(entries.get());
      if (entry == nullptr && errno != 0) fail_to("list", folder);
      if (entry == nullptr) return names;
      const std::string_view name = entry->d_name;
      if (name != "." && name != "..") names.emplace_back(name);
    }
  }

  void sync_folder(const std::string& path) override {
    const Fd folder([&] { return ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
    if (!folder || (::fsync(folder.get()) != 0 && errno != EINVAL)) fail_to("write", path);
  }

  std::optional<Facts> inspect(const std::string& path) override {
    struct stat status{};
    const Fd file = open_to_read(path, status);
    if (!file) return std::nullopt;
    struct flock lock{.l_type = F_RDLCK};
    return Facts{
        static_cast<std::uint64_t>(status.st_size),
        std::chrono::system_clock::now() - std::chrono::system_clock::from_time_t(status.st_mtime),
        ::fcntl(file.get(), F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK};
  }

  std::unique_ptr<Input> open(const std::string& path) override {
    struct stat status{};
    Fd file = open_to_read(path, status);
    if (!file) return nullptr;
    return std::make_unique<RealInput>(path, std::move(file), status.st_size);
  }

  std::unique_ptr<Output> create(const std::string& path) override {
    return std::make_unique<RealOutput>(path);
  }

  void rename(const std::string& from, const std::string& to) override {
    struct stat status{};
    if (::lstat(to.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) {
      fail_to("replace", to, "it is not a regular file");
    }
    if (::rename(from.c_str(), to.c_str()) != 0) fail_to("write", to);
  }

  void remove(const std::string& path) override {
    if (::unlink(path.c_str()) != 0 && errno != ENOENT) fail_to("remove", path);
  }
};

}  // namespace

std::shared_ptr<Files> real_files() { return std::make_shared<RealFiles>(); }

}  // namespace libatoll::net
