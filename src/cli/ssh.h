#pragma once

#include <map>
#include <string>
#include <vector>

#include "cli/options.h"

namespace libatoll::cli {

/// The command that runs `atoll agent` on a host, and never prompts. It ends if the host is silent
/// for about `silence` seconds.
std::vector<std::string> agent_command(const std::string& host, const LaunchOptions& options,
                                       int silence);

/// This process's variables that mean the same on another host, and those in `named`.
std::map<std::string, std::string> portable_environment(const std::vector<std::string>& named);

/// `word` as a shell must be given it.
std::string shell_quote(const std::string& word);

}  // namespace libatoll::cli
