#pragma once

#include <string>

namespace libatoll::cli {

/// `checkpoint` is a folder of them, or the file of one. Returns the program's exit status.
int export_checkpoint(const std::string& checkpoint, const std::string& out);

}  // namespace libatoll::cli
