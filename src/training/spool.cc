#include "training/spool.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>

#include "atoll/error.h"

namespace libatoll::training {
namespace {

// Unlike /tmp, it is seldom in memory.
std::string spool_folder() {
  const char* const named = std::getenv("TMPDIR");
  if (named != nullptr && *named != '\0') return named;
  return ::access("/var/tmp", W_OK) == 0 ? "/var/tmp" : "/tmp";
}

[[noreturn]] void fail_to_spool() {
  const std::string error = net::last_error();
  throw Error(fmt::format("cannot use a file in {} ({}); see TMPDIR", spool_folder(), error));
}

}  // namespace

void Spool::write(std::size_t offset, std::span<const std::byte> bytes) {
  if (!file_) {
    std::string path = spool_folder() + "/atoll-XXXXXX";
    file_ = net::Fd([&] { return ::mkostemp(path.data(), O_CLOEXEC); });
    if (!file_) fail_to_spool();
    ::unlink(path.c_str());
  }
  while (!bytes.empty()) {
    const ssize_t done =
        ::pwrite(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (done <= 0) fail_to_spool();
    offset += done;
    bytes = bytes.subspan(done);
  }
}

void Spool::read(std::size_t offset, std::span<std::byte> bytes) const {
  if (::pread(file_.get(), bytes.data(), bytes.size(), static_cast<off_t>(offset)) !=
      std::ssize(bytes))
    fail_to_spool();
}

}  // namespace libatoll::training
