#include "cli/ssh.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "cli/process.h"

namespace libatoll::cli {
namespace {

// How entries of the environment start. The rest may hold secrets, or describe only this machine.
constexpr std::array kPortable{
    "PATH=",         "LD_LIBRARY_PATH=", "VIRTUAL_ENV=", "CONDA_PREFIX=", "PYTHON", "LANG=",
    "LC_",           "ATOLL_ENGINE=",    "ATOLL_LOG=",   "OMP_",          "MKL_",   "NCCL_",
    "GLOO_",         "TORCH_",           "PYTORCH_",     "JAX_",          "XLA_",   "HF_HOME=",
    "KERAS_BACKEND="};

}  // namespace

std::vector<std::string> agent_command(const std::string& host, const LaunchOptions& options,
                                       int silence) {
  if (host == "localhost" && options.ssh_config.empty() && options.ssh_options.empty())
    return {own_program(), "agent"};

  // ssh takes the first value that it finds for an option.
  std::vector<std::string> command{"ssh", "-T", "-o", "BatchMode=yes"};
  const auto add = [&](const std::string& option) {
    command.insert(command.end(), {"-o", option});
  };
  if (!options.ssh_config.empty()) command.insert(command.end(), {"-F", options.ssh_config});
  std::ranges::for_each(options.ssh_options, add);
  add("ConnectTimeout=10");
  add("ServerAliveCountMax=3");
  add(fmt::format("ServerAliveInterval={}", silence / 3));
  command.insert(command.end(), {"--", host, "exec " + shell_quote(own_program()) + " agent"});
  return command;
}

std::map<std::string, std::string> portable_environment(const std::vector<std::string>& named) {
  std::map<std::string, std::string> chosen;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    const std::string name = text.substr(0, text.find('='));
    const auto starts = [&](const char* start) { return text.starts_with(start); };
    const auto names = [&](const std::string& one) { return one.substr(0, one.find('=')) == name; };
    if (name != text &&
        (std::ranges::any_of(kPortable, starts) || std::ranges::any_of(named, names)))
      chosen[name] = text.substr(name.size() + 1);
  }
  return chosen;
}

std::string shell_quote(const std::string& word) {
  const auto plain = [](unsigned char c) {
    return std::isalnum(c) != 0 ||
           std::string_view("-_./:,").find(static_cast<char>(c)) != std::string_view::npos;
  };
  if (!word.empty() && std::ranges::all_of(word, plain)) return word;
  std::string quoted = "'";
  for (const char c : word) quoted += c == '\'' ? "'\\''" : std::string(1, c);
  return quoted + '\'';
}

}  // namespace libatoll::cli
