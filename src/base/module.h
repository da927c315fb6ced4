#pragma once

#include <filesystem>
#include <string_view>

namespace libatoll {

/// Whose symbol a module gets, where the program and the module's own libraries both have one.
enum class Binding { program_first, module_first };

/// PREFIX/lib/atoll of an installed Atoll, which its CMake package puts on the run path of what
/// links it. Empty if there is none.
std::filesystem::path installed_folder();

/// Loads a module from beside the program or library that holds the core, from that folder, or for
/// the `atoll` program from the Python package that came with it. It is never unloaded.
/// Its function `entry` takes the core's version, and gives the module's interface, or null for
/// another version. If the file does not load, the Error starts with `advice`.
const void* open_module(const char* file, const char* entry, std::string_view advice,
                        Binding binding);

template <class Interface>
const Interface& load_module(const char* file, const char* entry, std::string_view advice,
                             Binding binding = Binding::program_first) {
  return *static_cast<const Interface*>(open_module(file, entry, advice, binding));
}

}  // namespace libatoll
