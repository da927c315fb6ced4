#include "cli/relay.h"

#include <unistd.h>

#include <array>
#include <cerrno>

namespace libatoll::cli {
namespace {

constexpr std::size_t kBlock = 64 << 10;
constexpr std::size_t kLongestLine = 16 << 20;
// The most that a pipe can be made to hold, by default.
constexpr std::size_t kLargestPipe = 1 << 20;

}  // namespace

bool Relay::pump() {
  if (!from_) return false;
  std::array<char, kBlock> block;
  const ssize_t bytes = ::read(from_.get(), block.data(), block.size());
  if (bytes < 0 && errno == EAGAIN) return false;
  if (bytes <= 0) {
    from_ = {};
    emit(true);
    return false;
  }
  const std::string_view text(block.data(), bytes);
  pending_ += text;
  const bool too_long = pending_.size() > kLongestLine;
  if (too_long || text.find_first_of("\r\n") != std::string_view::npos) emit(too_long);
  return true;
}

void Relay::drain() {
  for (std::size_t copied = 0; copied < kLargestPipe && pump();) copied += kBlock;
  emit(true);
}

void Relay::emit(bool all) {
  std::string lines;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    std::size_t end = rest.find_first_of("\r\n");
    if (end == std::string_view::npos && !all) break;
    if (end != std::string_view::npos && rest.substr(end, 2) == "\r\n") ++end;
    const std::string_view line = rest.substr(0, end == std::string_view::npos ? end : end + 1);
    rest.remove_prefix(line.size());
    if (filter_ && filter_(line)) continue;
    lines.append(prefix_).append(line);
    if (end == std::string_view::npos) lines += '\n';
  }
  pending_.erase(0, pending_.size() - rest.size());
  std::fwrite(lines.data(), 1, lines.size(), to_);
  std::fflush(to_);
}

}  // namespace libatoll::cli
