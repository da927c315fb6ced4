#pragma once

#include <string>
#include <vector>

namespace libatoll::cli {

struct CoordinatorOptions {
  std::string out;  ///< Empty to write no file.
  std::string listen;
  std::string advertise;
  int peers = 1;
  int guests = 0;  ///< Of a launch's peers, the last.
  int slots = 0;
  double silence = 10;
};

struct EtcdOptions {
  std::string urls;  ///< With commas between them.
  std::string prefix = "/atoll";
  std::string ca;  ///< Empty for the system's authorities.
  std::string certificate;
  std::string key;
};

struct LaunchOptions {
  CoordinatorOptions coordinator{.peers = 0};  ///< With 0 peers, `hosts` must count them.
  std::string invite;  ///< The file of a run to join, in place of starting a coordinator.
  std::string name;    ///< With `invite`: how the peers' names start.
  int restarts = 0;
  double stop_timeout = 120;
  std::string engine;
  std::string hosts;  ///< Empty for this machine.
  std::string ssh_config;
  std::vector<std::string> ssh_options;
  std::vector<std::string> variables;  ///< NAME or NAME=VALUE.
  std::vector<std::string> command;
  bool prefix_output = true;  ///< Standard error has a prefix in any case.
};

struct BenchOptions {
  double seconds = 20;
  std::vector<double> parameters{10e6, 125e6, 1e9, 7e9};
  std::vector<double> step_seconds{0.1, 1, 10};
  double share = 5;  ///< In percent.
  std::string compression = "int8";
  bool json = false;
};

struct InviteOptions {
  std::string folder;
  std::string role = "guest";
  std::string name;
  std::string expires;  ///< Such as 7d. Empty for never.
};

struct CoordinateOptions {
  CoordinatorOptions coordinator;
  std::string version;  ///< Of the library that asks.
  std::string scratch;  ///< Removed if rank 0 goes before the run has started.
};

/// These return the program's exit status, and throw on what keeps them from starting.
int serve(const CoordinatorOptions& options, const EtcdOptions& etcd);
int invite(const InviteOptions& options);
int ban(const std::string& folder, const std::string& name);
int launch(LaunchOptions options);
/// Runs as a peer, or launches itself if `launching` says how many.
int bench(const BenchOptions& options, LaunchOptions launching);
/// Runs the coordinator of a job under torchrun, mpirun or srun.
int coordinate(const CoordinateOptions& options);
/// Runs one host's peers for `launch`, which holds its standard streams.
int agent();

}  // namespace libatoll::cli
