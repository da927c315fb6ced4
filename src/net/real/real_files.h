#pragma once

#include "net/files.h"

namespace libatoll::net {

/// This machine's file system.
std::shared_ptr<Files> real_files();

}  // namespace libatoll::net
