#include "launchers/bootstrap.h"

#include <fmt/core.h>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll::launchers {
namespace {

constexpr std::string_view kFailed = "rank 0 could not connect: ";
constexpr std::size_t kLongestReason = 4096;

std::vector<std::string> arguments_for(const Job& job, const std::string& listen,
                                       const std::string& advertise) {
  std::vector<std::string> arguments{fmt::format("--peers={}", job.size)};
  const auto add = [&](const char* option, const std::string& value) {
    if (!value.empty()) arguments.push_back(fmt::format("{}={}", option, value));
  };
  const auto any_port = [](const std::string& host) {
    return host.empty() ? "" : net::Address{host}.to_string();
  };
  add("--listen", any_port(job.one_host ? "127.0.0.1" : listen));
  add("--advertise", any_port(job.one_host ? "" : advertise));
  add("--silence", variable("ATOLL_SILENCE"));
  add("--scratch", job.scratch);
  return arguments;
}

}  // namespace

std::string peer_name(int slot) { return fmt::format("peer-{}", slot); }

Bootstrap::Bootstrap(const Job& job, const std::string& listen, const std::string& advertise,
                     std::exception_ptr failure, Wait& wait)
    // Slurm kills what a node's tasks leave behind, though peers on other nodes may still train.
    : must_outlive_(!job.one_host && !variable("SLURM_JOB_ID").empty()) {
  std::string text;
  const auto fail = [&](const std::exception& error) {
    failure = std::current_exception();
    text = fmt::format("{}{:.{}}", kFailed, error.what(), kLongestReason);
  };
  // What check_interrupt throws is neither of these, and must not wait for the other ranks.
  try {
    if (failure) std::rethrow_exception(failure);
    if (job.rank == 0)
      text = coordinator_.emplace(arguments_for(job, listen, advertise), wait).invite();
  } catch (const Error& error) {
    fail(error);
  } catch (const std::invalid_argument& error) {
    fail(error);
  }
  try {
    if (job.size > 1) text = job.broadcast(job, text, wait);
  } catch (const Error&) {
    if (!failure) throw;
  }
  if (failure) std::rethrow_exception(failure);
  if (text.starts_with(kFailed)) throw Error(log::printable(text));
  invite_ = coordinator::Invite::decode(text, "rank 0's message");
}

Bootstrap::~Bootstrap() {
  if (coordinator_ && joined_ && must_outlive_) coordinator_->outlive();
}

void Bootstrap::on_joined() {
  joined_ = true;
  if (coordinator_) coordinator_->release();
}

}  // namespace libatoll::launchers
