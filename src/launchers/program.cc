#include "launchers/program.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <sstream>

#include "atoll/error.h"
#include "base/module.h"
#include "launchers/job.h"

namespace libatoll::launchers {
namespace {

namespace fs = std::filesystem;

// For a program, dladdr gives only argv[0].
fs::path file_of_this_code() {
  Dl_info info{};
  ::dladdr(reinterpret_cast<void*>(&file_of_this_code), &info);
  std::error_code ignored;
  const bool library = info.dli_fname != nullptr && fs::path(info.dli_fname).extension() == ".so";
  return library ? fs::absolute(info.dli_fname) : fs::read_symlink("/proc/self/exe", ignored);
}

}  // namespace

std::string find_atoll_program() {
  const fs::path own = file_of_this_code();
  const fs::path here = own.parent_path();
  struct stat status{};
  const uid_t installer = ::stat(own.c_str(), &status) == 0 ? status.st_uid : 0;
  const auto is_program = [&](const fs::path& path) {
    return path.is_absolute() && ::stat(path.c_str(), &status) == 0 && S_ISREG(status.st_mode) &&
           ::access(path.c_str(), X_OK) == 0;
  };

  const fs::path installed = installed_folder().parent_path().parent_path() / "bin" / "atoll";
  if (is_program(installed)) return installed;

  // The Python package is in PREFIX/lib/pythonX.Y/site-packages/atoll, or with `pip --target` in
  // PREFIX/atoll. These are guesses, so a file that a stranger put there is passed over.
  for (const fs::path& folder : {here, here / "../../../../bin", here / "../bin",
                                 fs::path(ATOLL_BUILD_FOLDER), fs::path(ATOLL_INSTALL_FOLDER)}) {
    if (is_program(folder / "atoll") &&
        (status.st_uid == 0 || status.st_uid == installer || status.st_uid == ::geteuid())) {
      return folder / "atoll";
    }
  }
  std::istringstream path(variable("PATH"));
  for (std::string folder; std::getline(path, folder, ':');) {
    if (is_program(fs::path(folder) / "atoll")) return fs::path(folder) / "atoll";
  }
  throw Error("cannot find the `atoll` program, which runs the coordinator. Put it on the PATH");
}

}  // namespace libatoll::launchers
