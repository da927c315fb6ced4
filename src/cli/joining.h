#pragma once

#include <string>

// What `atoll launch --invite` needs in place of a coordinator.

namespace libatoll::cli {

/// The invite in a file. As a peer does, it waits for a file whose name ends in .invite. Throws
/// Error, which never quotes a secret.
std::string read_invite(const std::string& path);

/// How the names of one launch's peers start: `given`, or else a name that no other launch has.
/// Throws std::invalid_argument.
std::string family_name(const std::string& given);

}  // namespace libatoll::cli
