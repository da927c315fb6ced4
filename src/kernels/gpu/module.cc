#include "kernels/gpu/module.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <link.h>

#include <filesystem>

#include "atoll/error.h"

namespace libatoll::kernels::gpu {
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

const Module* load() {
  const std::string path = own_file().replace_filename("libatoll_cuda.so");
  void* const library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    throw Error(fmt::format(
        "GPU tensors need Atoll's CUDA module, which did not load ({}). Build Atoll where nvcc is "
        "on the PATH, or move the tensors to the CPU.",
        dlerror()));
  }
  auto* const entry = reinterpret_cast<Entry*>(dlsym(library, kEntry));
  const Module* const loaded = entry != nullptr ? entry(ATOLL_VERSION) : nullptr;
  if (loaded == nullptr) {
    throw Error(fmt::format("{} is not the CUDA module of Atoll {}. Install Atoll again.", path,
                            ATOLL_VERSION));
  }
  return loaded;
}

}  // namespace

const Module& load_module() {
  static const Module* const loaded = load();
  return *loaded;
}

}  // namespace libatoll::kernels::gpu
