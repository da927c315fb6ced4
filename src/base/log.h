#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>

namespace libatoll::log {

enum class Level { debug, info, warning, error, off };

/// Sets the level that ATOLL_LOG names, or `fallback` if it is not set. Throws
/// std::invalid_argument if it names none.
void configure(Level fallback);

bool enabled(Level level);

/// Writes one line to standard error. Control characters are escaped, so text from a user or
/// another peer can neither forge a line nor drive the terminal.
void write(Level level, std::string_view text);

/// `text` with each control character as \xNN.
std::string printable(std::string_view text);

template <class... Args>
void debug(fmt::format_string<Args...> format, Args&&... args) {
  if (enabled(Level::debug)) write(Level::debug, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void info(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::info, fmt::format(format, std::forward<Args>(args)...));
}

template <class... Args>
void warning(fmt::format_string<Args...> format, Args&&... args) {
  write(Level::warning, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace libatoll::log
