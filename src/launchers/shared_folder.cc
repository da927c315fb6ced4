#include "launchers/shared_folder.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

#include "atoll/error.h"
#include "coordinator/invite.h"
#include "net/real/fd.h"

namespace libatoll::launchers {
namespace {

constexpr int kTriesToRemove = 100;
constexpr const char* kAdvice = "set ATOLL_SHARED_DIR to a folder that all nodes can write";

// On NFS, opening a folder also ends the wait for names that were cached as missing from it.
net::Fd open_folder(const std::string& path, int flags = 0) {
  return net::Fd([&] { return ::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags); });
}

class SharedFolder final : public Board {
 public:
  SharedFolder(const Job& job, Wait& wait)
      : path_(job.scratch), owner_(job.rank == 0), wait_(wait) {
    if (owner_ && ::mkdir(path_.c_str(), 0700) != 0 && errno != EEXIST)
      throw Error(fmt::format("cannot create {}: {}; {}", path_, net::last_error(), kAdvice));
    enter();
  }

  ~SharedFolder() override {
    if (owner_) remove_shared_folder(path_);
  }

  void set(const std::string& key, const std::string& text) override {
    const net::Fd folder = enter();
    const std::string draft = key + ".new";
    const auto write_draft = [&] {
      const net::Fd file([&] {
        return ::openat(folder.get(), draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC,
                        0600);
      });
      return file && ::write(file.get(), text.data(), text.size()) == std::ssize(text);
    };
    if (write_draft() && ::renameat(folder.get(), draft.c_str(), folder.get(), key.c_str()) == 0)
      return;
    if (!gone()) throw Error(fmt::format("cannot write in {}: {}", path_, net::last_error()));
  }

  std::string get(const std::string& key) override {
    const net::Fd folder = enter();
    const net::Fd file([&] { return ::openat(folder.get(), key.c_str(), O_RDONLY | O_CLOEXEC); });
    std::string text(coordinator::kMaxInviteBytes, '\0');
    const ssize_t bytes = file ? ::read(file.get(), text.data(), text.size()) : -1;
    if (bytes >= 0) return text.substr(0, bytes);
    if (!gone()) throw Error(fmt::format("cannot read in {}: {}", path_, net::last_error()));
    return {};
  }

 private:
  static bool gone() { return errno == ENOENT || errno == ESTALE; }

  net::Fd enter() {
    while (true) {
      net::Fd folder = open_folder(path_, O_NOFOLLOW);
      struct stat status{};
      if (folder && ::fstat(folder.get(), &status) == 0) {
        if (status.st_uid == ::geteuid() && (status.st_mode & 077) == 0) return folder;
        throw Error(fmt::format("{} is open to another user; remove it, or {}", path_, kAdvice));
      }
      if (owner_ || !gone())
        throw Error(fmt::format("cannot open {}: {}; {}", path_, net::last_error(), kAdvice));
      wait_.pause(fmt::format("rank 0 to create {} (if nodes do not share that place, {})", path_,
                              kAdvice));
      open_folder(std::filesystem::path(path_).parent_path());
    }
  }

  std::string path_;
  bool owner_;
  Wait& wait_;
};

}  // namespace

// Other ranks add files for as long as they find the folder, so it is renamed first. Each of them
// may still finish one write.
void remove_shared_folder(const std::string& path) {
  const std::string aside = path + ".done";
  ::rename(path.c_str(), aside.c_str());
  for (const std::string& folder : {aside, path}) {
    std::error_code error;
    for (int tries = 0; tries < kTriesToRemove; ++tries) {
      std::filesystem::remove_all(folder, error);
      if (!error) break;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }
}

std::unique_ptr<Board> open_shared_folder(const Job& job, Wait& wait) {
  return std::make_unique<SharedFolder>(job, wait);
}

}  // namespace libatoll::launchers
