#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <thread>

#include "atoll/error.h"
#include "cli/etcd_member.h"

namespace libatoll::cli {

/// No member gave an answer in time. The text has each one's problem.
class EtcdSilent : public Error {
 public:
  using Error::Error;
};

/// A client of an etcd cluster, through the JSON gateway of API version 3. It is safe on any
/// thread.
///
/// A call goes to the member that answered last, and soon to the others too, until one answers. So
/// a call may take effect more than once, or after it has returned, or although it threw. Calls
/// throw EtcdSilent once `give_up` says so, or every member has a problem that will last.
class Etcd {
 public:
  using GiveUp = std::function<bool()>;
  using Lease = std::string;  ///< In decimal, as the gateway writes 64-bit numbers.

  /// Throws std::invalid_argument.
  Etcd(const EtcdOptions& options, double silence);
  ~Etcd();

  std::optional<std::string> get(const std::string& key, const GiveUp& give_up);
  /// What follows `folder`, which ends in a slash, in each key that starts with it.
  std::vector<std::string> list(const std::string& folder, const GiveUp& give_up);

  struct Put {
    std::string key;
    std::string value;
    Lease lease = "0";  ///< The key goes when the lease does.
  };
  void put(const Put& put, const GiveUp& give_up);
  /// Makes all the puts at once if `key` holds `expected`, or is absent if that is nothing. Gives
  /// what `key` holds afterwards.
  std::optional<std::string> put_if(const std::string& key,
                                    const std::optional<std::string>& expected,
                                    const std::vector<Put>& puts, const GiveUp& give_up);

  /// Gives the seconds that it lasts too, which may be more than were asked for.
  std::pair<Lease, std::int64_t> grant(std::int64_t seconds, const GiveUp& give_up);
  /// False if it has expired.
  bool renew(const Lease& lease, const GiveUp& give_up);
  void revoke(const Lease& lease, const GiveUp& give_up);

 private:
  struct Call;
  struct Worker {
    std::unique_ptr<EtcdMember> member;
    std::deque<std::weak_ptr<Call>> queue;
    std::thread thread;
  };

  nlohmann::json call(const char* path, const nlohmann::json& request, const GiveUp& give_up);
  void work(std::size_t index);

  std::mutex mutex_;  // For all below, and for each Call.
  std::condition_variable changed_;
  std::vector<Worker> workers_;
  std::size_t answered_last_ = 0;
  bool closing_ = false;
};

}  // namespace libatoll::cli
