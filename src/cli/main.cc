#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>

#include "base/log.h"
#include "cli/options.h"
#include "cli/process.h"

namespace libatoll::cli {
namespace {

constexpr int kMostPeers = 1 << 16;

void add_silence(CLI::App& command, double& silence) {
  command.add_option("--silence", silence, "Seconds after which a silent peer counts as lost")
      ->capture_default_str()
      ->type_name("S")
      ->check([](const std::string& text) {
        const double seconds = std::strtod(text.c_str(), nullptr);
        return seconds >= 0.1 && seconds <= 86'400 ? "" : "must be from 0.1 to 86400 seconds";
      });
}

CLI::Option* add_count(CLI::App& command, const std::string& name, int& count,
                       const std::string& help) {
  return command.add_option(name, count, help)
      ->type_name("N")
      ->check(CLI::Range(1, kMostPeers).description(""));
}

int run(int argc, char** argv) {
  // The demo is a Python program with options of its own.
  if (argc > 1 && std::string_view(argv[1]) == "demo") {
    std::vector<std::string> command{find_python(), "-m", "atoll.demo"};
    command.insert(command.end(), argv + 2, argv + argc);
    replace_process(command);
  }

  CLI::App app("Train one model on machines that are far apart or unreliable.", "atoll");
  app.set_version_flag("--version", "atoll " ATOLL_VERSION);
  app.require_subcommand(0, 1);

  LaunchOptions launching;
  CLI::App& launcher =
      *app.add_subcommand("launch", "Start a coordinator and N peers on this machine");
  add_count(launcher, "-n,--peers", launching.peers, "How many peers")->required();
  launcher.add_option("--out", launching.out, "Keep the coordinator's files here")
      ->type_name("DIR");
  launcher.add_option("--engine", launching.engine, "How peers exchange data")
      ->check(CLI::IsMember({"stream", "mpi", "gloo", "nccl"}));
  add_silence(launcher, launching.silence);
  launcher.add_option("command", launching.command, "A program or a .py file, and its arguments")
      ->required();
  launcher.positionals_at_end();

  ServeOptions serving;
  CLI::App& server =
      *app.add_subcommand("serve", "Run a coordinator, and write an invite for its peers");
  server.add_option("--out", serving.out, "The run's folder")->required()->type_name("DIR");
  server
      .add_option("--listen", serving.listen,
                  "Default: every interface, on the folder's port or a free one")
      ->type_name("HOST:PORT");
  server
      .add_option("--advertise", serving.advertise,
                  "What peers dial. Default: this machine's addresses")
      ->type_name("HOST:PORT");
  add_count(server, "--peers", serving.peers, "Start once this many have connected")
      ->capture_default_str();
  add_count(server, "--slots", serving.slots,
            "The most peers at once, and so the number of data shards");
  add_silence(server, serving.silence);

  app.add_subcommand("demo", "Train a small transformer on several peers");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (launcher.parsed()) return launch(launching);
  if (server.parsed()) return serve(serving);
  fmt::print(stderr, "{}", app.help());
  return 2;
}

}  // namespace
}  // namespace libatoll::cli

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  try {
    return libatoll::cli::run(argc, argv);
  } catch (const std::exception& error) {
    fmt::print(stderr, "atoll: {}\n", libatoll::log::printable(error.what()));
    return 1;
  }
}
