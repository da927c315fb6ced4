#pragma once

#include <string>

#include "launchers/job.h"

namespace libatoll::launchers {

/// Texts by key, which all processes of a job can read and replace. Calls throw Error.
class Board {
 public:
  virtual ~Board() = default;
  virtual void set(const std::string& key, const std::string& text) = 0;
  /// Empty if it was never set.
  virtual std::string get(const std::string& key) = 0;
};

/// A Job::Broadcast over a board that may hold what earlier ones left, at any point of them. The
/// text does not stay on it.
std::string broadcast_on_board(Board& board, const Job& job, const std::string& text, Wait& wait);

}  // namespace libatoll::launchers
