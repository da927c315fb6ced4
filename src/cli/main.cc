#include <fmt/core.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <cmath>

#include "base/log.h"
#include "cli/export.h"
#include "cli/host_list.h"
#include "cli/options.h"
#include "cli/process.h"
#include "coordinator/messages.h"

namespace libatoll::cli {
namespace {

std::string not_empty(const std::string& text) { return text.empty() ? "is empty" : ""; }

void add_seconds(CLI::App& command, const std::string& name, double& value,
                 const std::string& help) {
  command.add_option(name, value, help)
      ->capture_default_str()
      ->type_name("S")
      ->check([](const std::string& text) {
        const double seconds = std::strtod(text.c_str(), nullptr);
        return seconds >= 0.1 && seconds <= 86'400 ? "" : "must be from 0.1 to 86400 seconds";
      });
}

void add_silence(CLI::App& command, double& silence) {
  add_seconds(command, "--silence", silence, "Seconds after which a silent peer counts as lost");
}

CLI::Option* add_count(CLI::App& command, const std::string& name, int& count,
                       const std::string& help) {
  return command.add_option(name, count, help)
      ->type_name("N")
      ->check(CLI::Range(1, kMostPeers).description(""));
}

void add_addresses(CLI::App& command, CoordinatorOptions& options) {
  command
      .add_option(
          "--listen", options.listen,
          "For the coordinator. Default: every interface, on the folder's port or a free one")
      ->type_name("HOST:PORT");
  command
      .add_option("--advertise", options.advertise,
                  "What peers dial. Default: this machine's addresses")
      ->type_name("HOST:PORT");
}

void add_launch_options(CLI::App& command, LaunchOptions& options) {
  add_count(command, "-n,--peers", options.coordinator.peers, "How many peers");
  command.add_option("--hosts", options.hosts, "Start them over ssh: a,b or a:2,b:4")
      ->type_name("LIST")
      ->check([](const std::string& text) { return text.empty() ? "names no host" : ""; });
  command.add_option("--ssh-option", options.ssh_options, "As for ssh -o, such as Port=2222")
      ->type_name("KEY=VALUE")
      ->allow_extra_args(false);
  command.add_option("--ssh-config", options.ssh_config, "As for ssh -F")->type_name("FILE");
  add_addresses(command, options.coordinator);
  for (const char* name : {"--ssh-option", "--ssh-config", "--listen", "--advertise"})
    command.get_option(name)->needs("--hosts");
  command.add_option("--env", options.variables, "Give the peers this variable, on every host")
      ->type_name("NAME[=VALUE]")
      ->allow_extra_args(false);
  command.add_option("--engine", options.engine, "How peers exchange data")
      ->check(CLI::IsMember({"stream", "mpi", "gloo", "nccl"}));
  add_silence(command, options.coordinator.silence);
}

void add_lifetime_options(CLI::App& command, LaunchOptions& options) {
  command.add_option("--restart", options.restarts, "Restart each peer that dies, up to K times")
      ->type_name("K")
      ->check(CLI::Range(0, 1'000'000'000).description(""));
  add_seconds(command, "--stop-timeout", options.stop_timeout,
              "Seconds that peers have to leave after SIGTERM");
  CLI::Option* invite =
      command.add_option("--invite", options.invite, "Join this run, and start no coordinator")
          ->type_name("FILE")
          ->check(not_empty);
  for (const char* name : {"--out", "--listen", "--advertise", "--silence"}) invite->excludes(name);
  command.add_option("--name", options.name, "Name the peers NAME-0 and up. Default: a new name")
      ->type_name("NAME")
      ->check(not_empty)
      ->needs(invite);
}

void add_etcd_options(CLI::App& command, EtcdOptions& options) {
  const auto add = [&](const char* name, std::string& value, const char* type, const char* help) {
    return command.add_option(name, value, help)->type_name(type)->check(not_empty);
  };
  CLI::Option* etcd = add("--etcd", options.urls, "URL,...",
                          "Keep the run in etcd, and stand by while another coordinator leads");
  add("--etcd-prefix", options.prefix, "KEY", "Where this run's keys start")
      ->capture_default_str()
      ->needs(etcd);
  add("--etcd-ca", options.ca, "FILE",
      "Who signed etcd's certificates. Default: the system's authorities")
      ->needs(etcd);
  CLI::Option* certificate =
      add("--etcd-cert", options.certificate, "FILE", "The certificate to show etcd")->needs(etcd);
  certificate->needs(add("--etcd-key", options.key, "FILE", "Its key")->needs(certificate));
}

// Takes K, M, B and T after a number, as model sizes are written.
CLI::Validator number_between(double least, double most) {
  const auto convert = [=](std::string& text) {
    char* end = nullptr;
    double number = std::strtod(text.c_str(), &end);
    const std::size_t unit = std::string_view("KMBT").find(static_cast<char>(std::toupper(*end)));
    if (unit != std::string_view::npos) {
      number *= std::pow(1000.0, static_cast<double>(unit + 1));
      ++end;
    }
    const bool valid = *end == '\0' && number >= least && number <= most;
    text = fmt::format("{}", number);
    return valid ? "" : fmt::format("must be a number from {:g} to {:g}", least, most);
  };
  return {convert, ""};
}

void add_bench_options(CLI::App& command, BenchOptions& options) {
  const auto add = [&](const char* name, auto& value, double least, double most, const char* help) {
    return command.add_option(name, value, help)->transform(number_between(least, most));
  };
  add("--parameters", options.parameters, 1, 1e15, "Model sizes. Default: 10M,125M,1B,7B")
      ->delimiter(',')
      ->type_name("LIST");
  add("--step-seconds", options.step_seconds, 1e-6, 1e6, "Times of one step. Default: 0.1,1,10")
      ->delimiter(',')
      ->type_name("LIST");
  add("--share", options.share, 0.1, 99, "The part of the time that the exchange may take")
      ->capture_default_str()
      ->type_name("PERCENT");
  add("--seconds", options.seconds, 0.1, 86'400, "About the longest that it measures")
      ->capture_default_str()
      ->type_name("S");
  command.add_option("--compression", options.compression, "As for DiLoCo")->capture_default_str();
  command.add_flag("--json", options.json, "Print one JSON object");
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
      *app.add_subcommand("launch", "Start a coordinator and N peers, here or over ssh");
  add_launch_options(launcher, launching);
  launcher.add_option("--out", launching.coordinator.out, "Keep the coordinator's files here")
      ->type_name("DIR");
  add_lifetime_options(launcher, launching);
  launcher.add_option("--guests", launching.coordinator.guests, "Make the last G peers guests")
      ->type_name("G")
      ->check(CLI::Range(0, static_cast<int>(coordinator::kMostGuests)).description(""))
      ->excludes("--invite");
  launcher.add_option("command", launching.command, "A program or a .py file, and its arguments")
      ->required();
  launcher.positionals_at_end();

  CoordinatorOptions serving;
  CLI::App& server =
      *app.add_subcommand("serve", "Run a coordinator, and write an invite for its peers");
  server.add_option("--out", serving.out, "The run's folder")->required()->type_name("DIR");
  add_addresses(server, serving);
  add_count(server, "--peers", serving.peers, "Start once this many have connected")
      ->capture_default_str();
  add_count(server, "--slots", serving.slots,
            "The most peers at once, and so the number of data shards");
  add_silence(server, serving.silence);
  EtcdOptions etcd;
  add_etcd_options(server, etcd);

  InviteOptions inviting;
  CLI::App& inviter = *app.add_subcommand("invite", "Print a new invite to a run");
  inviter.add_option("folder", inviting.folder, "The run's folder")->required();
  inviter.add_option("--role", inviting.role, "What its holder may do")
      ->capture_default_str()
      ->check(CLI::IsMember({"guest", "owner"}));
  inviter.add_option("--name", inviting.name, "Admit one peer at a time, under this name")
      ->type_name("NAME")
      ->check(not_empty);
  inviter.add_option("--expires", inviting.expires, "Such as 90s, 30m, 12h or 7d. Default: never")
      ->type_name("TIME")
      ->check(not_empty);

  CLI::App& banner = *app.add_subcommand("ban", "Remove a peer from a run for good");
  banner.add_option("folder", inviting.folder, "The run's folder")->required();
  banner.add_option("name", inviting.name, "The peer's name")->required()->check(not_empty);

  BenchOptions measuring;
  CLI::App& benchmark =
      *app.add_subcommand("bench", "Measure a group's links, and suggest sync_every");
  add_bench_options(benchmark, measuring);
  add_launch_options(benchmark, launching);

  std::string checkpoint;
  std::string model;
  CLI::App& exporter = *app.add_subcommand("export", "Write a checkpoint's model for other tools");
  exporter.add_option("checkpoint", checkpoint, "A folder of checkpoints, or one of them")
      ->required();
  exporter.add_option("out", model, "The safetensors file to write")->required();

  app.add_subcommand("demo", "Train a small transformer on several peers");

  // Only Atoll itself runs these two, and an empty group hides them.
  CoordinateOptions coordinating;
  CLI::App& embedded = *app.add_subcommand("coordinate")->group("");
  embedded.add_option("--for", coordinating.version)->required();
  embedded.add_option("--scratch", coordinating.scratch);
  add_count(embedded, "--peers", coordinating.coordinator.peers, "");
  add_addresses(embedded, coordinating.coordinator);
  add_silence(embedded, coordinating.coordinator.silence);
  const CLI::App& remote = *app.add_subcommand("agent")->group("");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : 2;
  }
  if (launcher.parsed()) return launch(launching);
  if (server.parsed()) return serve(serving, etcd);
  if (inviter.parsed()) return invite(inviting);
  if (banner.parsed()) return ban(inviting.folder, inviting.name);
  if (benchmark.parsed()) {
    if (benchmark.count("--peers") + benchmark.count("--hosts") == 0 &&
        benchmark.count("--silence") + benchmark.count("--env") > 0) {
      throw std::invalid_argument("--silence and --env have no effect without -n or --hosts");
    }
    return bench(measuring, launching);
  }
  if (exporter.parsed()) return export_checkpoint(checkpoint, model);
  if (embedded.parsed()) return coordinate(coordinating);
  if (remote.parsed()) return agent();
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
