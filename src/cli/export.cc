#include "checkpoints/export.h"

#include <fmt/core.h>

#include <random>

#include "base/log.h"
#include "cli/export.h"
#include "net/real/real_files.h"

namespace libatoll::cli {

int export_checkpoint(const std::string& checkpoint, const std::string& out) {
  log::configure(log::Level::warning);
  const std::string token = fmt::format("export-{:08x}", std::random_device{}());
  const auto at = checkpoints::export_model(net::real_files(), checkpoint, out, token);
  fmt::print("{} has the model of round {}, at step {}\n", log::printable(out), at.round, at.step);
  return 0;
}

}  // namespace libatoll::cli
