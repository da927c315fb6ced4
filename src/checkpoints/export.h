#pragma once

#include <memory>
#include <string>

#include "coordinator/messages.h"
#include "net/files.h"

namespace libatoll::checkpoints {

/// Writes the whole model of a checkpoint, or of a folder's newest that is not damaged, as a plain
/// safetensors file, and says which state that was. It holds one tensor at a time in memory. Throws
/// Error, and then leaves `out` as it was.
coordinator::Standing export_model(const std::shared_ptr<net::Files>& files,
                                   const std::string& checkpoint, const std::string& out,
                                   const std::string& token);

}  // namespace libatoll::checkpoints
