#include "base/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>
#include <cstdlib>
#include <stdexcept>

namespace libatoll::log {
namespace {

struct Name {
  std::string_view text;
  spdlog::level::level_enum level;
};
constexpr std::array<Name, 5> kLevels{{{"debug", spdlog::level::debug},
                                       {"info", spdlog::level::info},
                                       {"warning", spdlog::level::warn},
                                       {"error", spdlog::level::err},
                                       {"off", spdlog::level::off}}};

spdlog::level::level_enum convert(Level level) {
  return kLevels.at(static_cast<std::size_t>(level)).level;
}

// Never destroyed: a communication thread may still log while the process exits.
spdlog::logger& logger() {
  static auto* const instance = [] {
    auto* made = new spdlog::logger("atoll", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%H:%M:%S atoll %l: %v");
    made->set_level(spdlog::level::warn);
    return made;
  }();
  return *instance;
}

}  // namespace

void configure(Level fallback) {
  const char* wanted = std::getenv("ATOLL_LOG");
  if (wanted == nullptr || *wanted == '\0') return logger().set_level(convert(fallback));
  for (const Name& name : kLevels) {
    if (name.text == wanted) return logger().set_level(name.level);
  }
  throw std::invalid_argument(fmt::format(
      "ATOLL_LOG is '{}'; choose from debug, info, warning, error, off", printable(wanted)));
}

bool enabled(Level level) { return logger().should_log(convert(level)); }

void write(Level level, std::string_view text) {
  if (enabled(level)) logger().log(convert(level), printable(text));
}

std::string printable(std::string_view text) {
  std::string out;
  unsigned char previous = 0;
  for (const char c : text) {
    const auto byte = static_cast<unsigned char>(c);
    const bool c1_in_utf8 = previous == 0xc2 && byte >= 0x80 && byte < 0xa0;
    if (c1_in_utf8) out.pop_back();
    if (byte < 0x20 || byte == 0x7f || c1_in_utf8) {
      out += fmt::format("\\x{:02x}", byte);
    } else {
      out += c;
    }
    previous = byte;
  }
  return out;
}

}  // namespace libatoll::log
