#pragma once

#include <string>
#include <vector>

namespace libatoll::cli {

struct ServeOptions {
  std::string out;
  std::string listen;
  std::string advertise;
  int peers = 1;
  int slots = 0;
  double silence = 10;
};

struct LaunchOptions {
  int peers = 1;
  std::string out;  ///< Empty for a temporary folder.
  std::string engine;
  double silence = 10;
  std::vector<std::string> command;
};

/// These return the program's exit status, and throw on what keeps them from starting.
int serve(const ServeOptions& options);
int launch(const LaunchOptions& options);

}  // namespace libatoll::cli
