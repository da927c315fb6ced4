// torchrun keeps its store across restarts, and its nodes do not agree on how many there were. So
// nothing is keyed by attempt. Each rank asks with a token of its own, takes only an answer that
// repeats it, and confirms with the token of the rank 0 that answered.

#include "launchers/board.h"

#include <fmt/core.h>

#include <map>
#include <numeric>
#include <random>
#include <utility>

namespace libatoll::launchers {
namespace {

std::string make_token() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

std::string key(const char* kind, int rank) { return fmt::format("{}-{}", kind, rank); }

void give(Board& board, const Job& job, const std::string& text, Wait& wait) {
  const std::string token = make_token();
  std::map<int, std::string> answered;
  const auto serve = [&](int rank) {
    // In this order, a question that belongs to the next broadcast is never answered.
    const std::string question = board.get(key("ask", rank));
    if (answered.contains(rank) && board.get(key("got", rank)) == token) return true;
    if (!question.empty() && std::exchange(answered[rank], question) != question)
      board.set(key("answer", rank), question + token + text);
    return false;
  };
  std::vector<int> absent(job.size - 1);
  std::iota(absent.begin(), absent.end(), 1);
  while (true) {
    std::erase_if(absent, serve);
    if (absent.empty()) return;
    wait.pause(describe_absent(absent));
  }
}

std::string take(Board& board, const Job& job, Wait& wait) {
  const std::string token = make_token();
  for (;; wait.pause(describe_absent({0}))) {
    // Rank 0 may have cleared the board since.
    if (board.get(key("ask", job.rank)) != token) board.set(key("ask", job.rank), token);
    const std::string answer = board.get(key("answer", job.rank));
    if (!answer.starts_with(token)) continue;
    board.set(key("answer", job.rank), "taken");
    board.set(key("got", job.rank), answer.substr(token.size(), token.size()));
    return answer.substr(2 * token.size());
  }
}

}  // namespace

std::string broadcast_on_board(Board& board, const Job& job, const std::string& text, Wait& wait) {
  if (job.rank != 0) return take(board, job, wait);
  give(board, job, text, wait);
  return text;
}

}  // namespace libatoll::launchers
