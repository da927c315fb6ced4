#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "atoll/group.h"

namespace libatoll {

namespace islands {
class Intercom;
}

struct IslandOptions {
  int rank = 0;
  int size = 1;
  /// Gives every rank's text, by rank. The ranks trust each other's keys by it. Only Island's
  /// constructor calls it.
  std::function<std::vector<std::string>(const std::string&)> allgather;
  /// Only the first rank calls it. By default it is libatoll::connect().
  std::function<Group()> connect;
  /// As in ConnectOptions.
  std::function<void()> check_interrupt;
};

/// Where a rank's part of a tensor lies. Axes that its view has beyond these are whole.
struct Shard {
  Shape whole;
  Shape offset;
};

/// Processes that train one copy of a model together, and are one peer of a DiLoCo run.
///
/// An island serves one run. Every rank makes that run, with group() and with this in the options,
/// and then calls next_step(), step(), parameters_moved() and finish() in the same order. If a rank
/// dies, freezes or throws, those calls throw on all, and the first rank's group closes.
class Island {
 public:
  /// Every rank calls it. What `connect` throws, all throw.
  explicit Island(const IslandOptions& options);

  /// On the first rank, the run's group. On the others, a group of one with its name and slot.
  Group group() const { return group_; }
  /// For CheckpointOptions::suffix.
  std::string suffix() const;
  /// For a rank that cannot make its run after all, so that the others do not wait for it.
  void fail() const;

  islands::Intercom& intercom() const { return *intercom_; }

 private:
  std::shared_ptr<islands::Intercom> intercom_;
  Group group_;
};

}  // namespace libatoll
