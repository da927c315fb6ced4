#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/log.h"
#include "cli/measure.h"
#include "cli/options.h"

namespace libatoll::cli {
namespace {

using nlohmann::ordered_json;

std::vector<std::string> names_by_rank(Group& group) {
  std::vector<std::uint8_t> own(group.name().begin(), group.name().end());
  own.push_back(0);
  std::vector<std::string> names(1);
  for (const std::uint8_t byte : group.allgather(std::span{own})) {
    if (byte == 0)
      names.emplace_back();
    else
      names.back() += static_cast<char>(byte);
  }
  names.pop_back();
  return names;
}

ordered_json measure(Group& group, const BenchOptions& options) {
  const std::vector<std::string> names = names_by_rank(group);
  ordered_json report{{"peers", names}, {"engine", group.engine()}};
  for (const LinkFigures& link : measure_links(group, options.seconds / 2)) {
    report["links"].push_back({{"from", names.at(link.from)},
                               {"to", names.at(link.to)},
                               {"round_trip", link.round_trip},
                               {"bits_per_second", 8 * link.bytes_per_second},
                               {"bits_per_second_back", 8 * link.bytes_per_second_back}});
  }

  std::vector<Compression> compressions{Compression::none};
  if (options.compression != "none") compressions.push_back(parse_compression(options.compression));
  std::vector<AllreduceTime> times;
  for (const Compression compression : compressions) {
    times = measure_allreduce(group, compression,
                              options.seconds / 2 / static_cast<double>(compressions.size()));
    for (const AllreduceTime& time : times) {
      report["allreduce"].push_back({{"values", time.values},
                                     {"compression", to_string(compression)},
                                     {"seconds", time.seconds}});
    }
  }

  const double commit = measure_commit(group);
  for (const double parameters : options.parameters) {
    const double exchange = commit + extrapolate(times, parameters);
    for (const double step : options.step_seconds) {
      const double steps = std::ceil(exchange * (100 - options.share) / options.share / step);
      report["suggestions"].push_back({{"parameters", parameters},
                                       {"step_seconds", step},
                                       {"exchange_seconds", exchange},
                                       {"sync_every", std::llround(std::min(steps, 1e18))}});
    }
  }
  return report;
}

// With three digits, in the largest of `units` that leaves a whole part. Each is 1000 of the last.
std::string scaled(double value, std::initializer_list<const char*> units) {
  const auto* unit = units.begin();
  for (; value >= 999.5 && unit + 1 != units.end(); ++unit) value /= 1000;
  return value >= 999.5 ? fmt::format("{:.0f}{}", value, *unit)
                        : fmt::format("{:.3g}{}", value, *unit);
}

std::string as_time(double seconds) { return scaled(seconds * 1e6, {" us", " ms", " s"}); }
std::string as_rate(double bits) { return scaled(bits / 1e3, {" kbit/s", " Mbit/s", " Gbit/s"}); }
std::string as_count(double count) { return scaled(count, {"", "K", "M", "B", "T"}); }

void print_links(const ordered_json& report) {
  const std::size_t size = report["peers"].size();
  fmt::print("{} peers, {} engine\n\n", size, report["engine"].get<std::string>());
  fmt::print("{:<28}{:>12}{:>15}{:>15}\n", "Link", "Round trip", "There", "Back");
  for (const ordered_json& link : report["links"]) {
    const std::string ends =
        link["from"].get<std::string>() + " to " + link["to"].get<std::string>();
    fmt::print("{:<28}{:>12}{:>15}{:>15}\n", log::printable(ends), as_time(link["round_trip"]),
               as_rate(link["bits_per_second"]), as_rate(link["bits_per_second_back"]));
  }
  if (const std::size_t pairs = size * (size - 1) / 2; report["links"].size() < pairs)
    fmt::print("That is {} of {} pairs; for more, raise --seconds.\n", report["links"].size(),
               pairs);
}

void print_allreduce(const ordered_json& report) {
  std::map<std::int64_t, std::array<std::string, 2>> rows;
  for (const ordered_json& time : report["allreduce"])
    rows[time["values"]][time["compression"] == "none" ? 0 : 1] = as_time(time["seconds"]);
  const std::string last = report["allreduce"].back()["compression"];
  fmt::print("\n{:<28}{:>12}{:>15}\n", "All-reduce of float32", "Exact",
             last == "none" ? "" : last);
  for (const auto& [values, times] : rows) {
    const std::int64_t kib = values * 4 / 1024;
    const std::string size =
        kib < 1024 ? fmt::format("{} KiB", kib) : fmt::format("{} MiB", kib / 1024);
    fmt::print("{:<28}{:>12}{:>15}\n", size, times[0], times[1]);
  }
}

void print_suggestions(const ordered_json& report, const BenchOptions& options) {
  fmt::print(
      "\nThe least sync_every that keeps the exchange to {:g}% of the time (compression {})\n",
      options.share, options.compression);
  fmt::print("{:<28}{:>12}", "Parameters", "Exchange");
  for (const double step : options.step_seconds) fmt::print("{:>15}", as_time(step) + " steps");
  for (std::size_t i = 0; const ordered_json& one : report["suggestions"]) {
    if (i++ % options.step_seconds.size() == 0)
      fmt::print("\n{:<28}{:>12}", as_count(one["parameters"]), as_time(one["exchange_seconds"]));
    fmt::print("{:>15}", one["sync_every"].get<std::int64_t>());
  }
  fmt::print("\nThe exchange is an estimate, from the largest all-reduce above.\n");
}

}  // namespace

int bench(const BenchOptions& options, LaunchOptions launching) {
  if (parse_compression(options.compression) == Compression::topk)
    throw std::invalid_argument("bench times all-reduces, which do not take topk; try int4");
  if (launching.coordinator.peers > 0 || !launching.hosts.empty()) {
    launching.command = {"atoll",
                         "bench",
                         fmt::format("--seconds={}", options.seconds),
                         fmt::format("--parameters={}", fmt::join(options.parameters, ",")),
                         fmt::format("--step-seconds={}", fmt::join(options.step_seconds, ",")),
                         fmt::format("--share={}", options.share),
                         "--compression=" + options.compression};
    if (options.json) launching.command.emplace_back("--json");
    launching.prefix_output = false;
    return launch(std::move(launching));
  }

  Group group = connect({.engine = launching.engine});
  if (group.size() == 1) {
    throw std::invalid_argument(
        "bench needs two peers or more. Give it -n, or run it under a launcher or with an invite");
  }
  const ordered_json report = measure(group, options);
  if (group.rank() != 0) return 0;
  if (options.json) {
    fmt::print("{}\n", report.dump(-1, ' ', false, ordered_json::error_handler_t::replace));
    return 0;
  }
  print_links(report);
  print_allreduce(report);
  print_suggestions(report, options);
  return 0;
}

}  // namespace libatoll::cli
