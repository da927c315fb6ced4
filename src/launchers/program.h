#pragma once

#include <string>

namespace libatoll::launchers {

/// The path of the `atoll` program that was installed with this library, or else of one on PATH.
/// Throws Error.
std::string find_atoll_program();

}  // namespace libatoll::launchers
