#include "base/module.h"

#include <dlfcn.h>
#include <fmt/core.h>
#include <link.h>

#include <filesystem>
#include <vector>

#include "atoll/error.h"

namespace libatoll {
namespace {

// The program or shared library that this code was linked into.
std::filesystem::path own_file() {
  Dl_info info{};
  void* map = nullptr;
  const bool found = dladdr1(reinterpret_cast<void*>(&own_file), &info, &map, RTLD_DL_LINKMAP) != 0;
  // For a program, dladdr gives only argv[0], and the link map has no name.
  if (found && *static_cast<link_map*>(map)->l_name != '\0') return info.dli_fname;
  return std::filesystem::read_symlink("/proc/self/exe");
}

// pip puts the `atoll` program in PREFIX/bin, and the modules in the Python package.
std::filesystem::path find_module(const char* file) {
  namespace fs = std::filesystem;
  const fs::path own = own_file();
  fs::path beside = own.parent_path() / file;
  std::error_code ignored;
  if (fs::exists(beside, ignored)) return beside;
  const bool is_the_program = own.string().ends_with("/bin/atoll");
  const fs::path folder = is_the_program ? own.parent_path() / "../lib/atoll" : installed_folder();
  if (!folder.empty() && fs::exists(folder / file, ignored)) return folder / file;
  if (!is_the_program) return beside;
  for (const auto& python : fs::directory_iterator(own.parent_path() / "../lib", ignored)) {
    for (const char* package : {"site-packages/atoll", "dist-packages/atoll"}) {
      if (fs::exists(python.path() / package / file, ignored))
        return python.path() / package / file;
    }
  }
  return beside;
}

}  // namespace

std::filesystem::path installed_folder() {
  Dl_info info{};
  void* map = nullptr;
  Dl_serinfo size{};
  // In glibc, an object's link map is its handle.
  if (dladdr1(reinterpret_cast<void*>(&own_file), &info, &map, RTLD_DL_LINKMAP) == 0 ||
      dlinfo(map, RTLD_DI_SERINFOSIZE, &size) != 0) {
    return {};
  }
  std::vector<Dl_serinfo> room(size.dls_size / sizeof(Dl_serinfo) + 1, size);
  if (dlinfo(map, RTLD_DI_SERINFO, room.data()) != 0) return {};
  const Dl_serpath* const folders = room[0].dls_serpath;
  for (unsigned i = 0; i < size.dls_cnt; ++i) {
    const std::string_view folder = folders[i].dls_name;
    if (folder.starts_with('/') && folder.ends_with("/lib/atoll")) return folder;
  }
  return {};
}

const void* open_module(const char* file, const char* entry, std::string_view advice,
                        Binding binding) {
  const std::string path = find_module(file);
  const int depth = binding == Binding::module_first ? RTLD_DEEPBIND : 0;
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL | depth);
  if (library == nullptr) throw Error(fmt::format("{} ({})", advice, dlerror()));
  auto* const open = reinterpret_cast<const void* (*)(const char*)>(dlsym(library, entry));
  const void* const loaded = open != nullptr ? open(ATOLL_VERSION) : nullptr;
  if (loaded == nullptr) {
    throw Error(
        fmt::format("{} is not a module of Atoll {}. Install Atoll again", path, ATOLL_VERSION));
  }
  return loaded;
}

}  // namespace libatoll
