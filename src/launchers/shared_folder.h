#pragma once

#include <memory>

#include "launchers/board.h"

namespace libatoll::launchers {

/// A board of files in the job's scratch folder, which only this user can enter. Rank 0 makes the
/// folder, and removes it with the board. The others wait for it.
std::unique_ptr<Board> open_shared_folder(const Job& job, Wait& wait);

void remove_shared_folder(const std::string& path);

}  // namespace libatoll::launchers
