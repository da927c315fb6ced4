#include <dlfcn.h>

#include "base/module.h"
#include "engines/gloo/module.h"

namespace libatoll::engines::gloo {
namespace {

// PyTorch holds another version of Gloo under the same names. Python keeps it out of sight, but a
// program that links it does not. Binding the module first has its price, since it also passes over
// the program's allocator, so that is kept for this case.
Binding binding() {
  const char* make_device = "_ZN4gloo9transport3tcp12CreateDeviceERKNS1_4attrE";
  return dlsym(RTLD_DEFAULT, make_device) != nullptr ? Binding::module_first
                                                     : Binding::program_first;
}

}  // namespace

const Module& load() {
  static const Module& loaded = load_module<Module>(
      "libatoll_gloo.so", "atoll_gloo_module",
      "Atoll has no module for Gloo. Install libgloo-dev, then install Atoll again", binding());
  return loaded;
}

}  // namespace libatoll::engines::gloo
