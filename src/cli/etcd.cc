#include "cli/etcd.h"

#include <fmt/format.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cmath>

#include "base/thread.h"

namespace libatoll::cli {
namespace {

using nlohmann::json;

// How long one member has to answer before the next is asked as well.
constexpr auto kHeadStart = std::chrono::milliseconds(200);

std::string to_base64(const std::string& plain) {
  std::string text((plain.size() + 2) / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(text.data()),
                              reinterpret_cast<const unsigned char*>(plain.data()),
                              static_cast<int>(plain.size())));
  return text;
}

std::string from_base64(const std::string& text) {
  std::string plain(text.size(), '\0');
  const int length = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(plain.data()),
                                     reinterpret_cast<const unsigned char*>(text.data()),
                                     static_cast<int>(text.size()));
  plain.resize(std::max(length - static_cast<int>(std::ranges::count(text, '=')), 0));
  return plain;
}

json request_for(const Etcd::Put& put) {
  return {{"key", to_base64(put.key)}, {"value", to_base64(put.value)}, {"lease", put.lease}};
}

// The gateway leaves out every field that is empty or zero.
std::optional<std::string> value_in(const json& range) {
  if (!range.contains("kvs") || range.at("kvs").empty()) return std::nullopt;
  return from_base64(range.at("kvs").at(0).value("value", ""));
}

std::int64_t seconds_in(const json& lease) { return std::atoll(lease.value("TTL", "0").c_str()); }

}  // namespace

struct Etcd::Call {
  struct Attempt {
    bool open = false;
    EtcdMember::Reply last{.problem = "no answer"};
  };

  std::string path;
  std::string body;
  std::vector<Attempt> attempts;  // One for each member.
  std::optional<json> answer;
};

Etcd::Etcd(const EtcdOptions& options, double silence) {
  // etcd drops a request that it took during an election, without a word. It must be sent again
  // well within a lease.
  const std::chrono::milliseconds timeout(std::lround(1000 * std::clamp(silence / 5, 1.0, 5.0)));
  for (std::size_t start = 0; start <= options.urls.size();) {
    const std::size_t end = std::min(options.urls.find(',', start), options.urls.size());
    workers_.push_back(
        {std::make_unique<EtcdMember>(options.urls.substr(start, end - start), options, timeout)});
    start = end + 1;
  }
  if (!(options.ca + options.certificate).empty() &&
      std::ranges::none_of(workers_, [](const Worker& one) { return one.member->uses_tls(); })) {
    throw std::invalid_argument(
        "--etcd-ca and --etcd-cert have no effect without https:// in --etcd");
  }
  for (std::size_t index = 0; index < workers_.size(); ++index)
    workers_[index].thread = start_thread("atoll-etcd", [this, index] { work(index); });
}

Etcd::~Etcd() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  for (Worker& worker : workers_) worker.thread.join();
}

// Each member has a thread, so that one that is frozen holds up no call.
void Etcd::work(std::size_t index) {
  Worker& worker = workers_[index];
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return closing_ || !worker.queue.empty(); });
    if (closing_) return;
    const std::shared_ptr<Call> call = worker.queue.front().lock();
    worker.queue.pop_front();
    if (!call || call->answer) continue;

    lock.unlock();
    EtcdMember::Reply reply = worker.member->post(call->path, call->body);
    json answer = json::parse(reply.body, nullptr, false);
    if (answer.contains("result")) answer = json(answer.at("result"));
    if (reply.problem.empty() && !answer.contains("header"))
      reply = {.problem = "what answers there is not etcd 3.4 or later", .lasting = true};
    lock.lock();

    if (reply.problem.empty() && !call->answer) {
      call->answer = std::move(answer);
      answered_last_ = index;
    }
    call->attempts[index] = {false, std::move(reply)};
    changed_.notify_all();
  }
}

json Etcd::call(const char* path, const json& request, const GiveUp& give_up) {
  const std::size_t count = workers_.size();
  const auto call =
      std::make_shared<Call>(Call{path, request.dump(), std::vector<Call::Attempt>(count)});
  const auto hopeless = [&] {
    return std::ranges::all_of(call->attempts, [](const auto& one) { return one.last.lasting; });
  };
  std::unique_lock lock(mutex_);
  const std::size_t first = answered_last_;
  for (std::size_t turn = 0; !hopeless() && !give_up(); ++turn) {
    const std::size_t index = (first + turn) % count;
    Call::Attempt& attempt = call->attempts[index];
    if (!std::exchange(attempt.open, true)) {
      std::erase_if(workers_[index].queue, [](const auto& old) { return old.expired(); });
      workers_[index].queue.push_back(call);
      changed_.notify_all();
    }
    // The first time round, a failure moves on at once.
    changed_.wait_for(lock, kHeadStart,
                      [&] { return call->answer || (turn < count && !attempt.open); });
    if (call->answer) return *call->answer;
  }
  std::vector<std::string> problems;
  problems.reserve(count);
  for (std::size_t index = 0; index < count; ++index)
    problems.push_back(
        fmt::format("{}: {}", workers_[index].member->url(), call->attempts[index].last.problem));
  throw EtcdSilent(fmt::format("cannot use etcd ({})", fmt::join(problems, "; ")));
}

std::optional<std::string> Etcd::get(const std::string& key, const GiveUp& give_up) {
  return value_in(call("/v3/kv/range", {{"key", to_base64(key)}}, give_up));
}

std::vector<std::string> Etcd::list(const std::string& folder, const GiveUp& give_up) {
  std::string end = folder;
  ++end.back();
  const json range = call(
      "/v3/kv/range",
      {{"key", to_base64(folder)}, {"range_end", to_base64(end)}, {"keys_only", true}}, give_up);
  std::vector<std::string> names;
  for (const json& entry : range.value("kvs", json::array()))
    names.push_back(from_base64(entry.at("key")).substr(folder.size()));
  return names;
}

void Etcd::put(const Put& put, const GiveUp& give_up) {
  call("/v3/kv/put", request_for(put), give_up);
}

std::optional<std::string> Etcd::put_if(const std::string& key,
                                        const std::optional<std::string>& expected,
                                        const std::vector<Put>& puts, const GiveUp& give_up) {
  json condition = expected ? json{{"target", "VALUE"}, {"value", to_base64(*expected)}}
                            : json{{"target", "CREATE"}, {"create_revision", "0"}};
  condition.update({{"key", to_base64(key)}, {"result", "EQUAL"}});
  const json look{{"request_range", {{"key", to_base64(key)}}}};
  json steps = json::array();
  for (const Put& put : puts) steps.push_back({{"request_put", request_for(put)}});
  steps.push_back(look);
  const json outcome = call(
      "/v3/kv/txn",
      {{"compare", json::array({condition})}, {"success", steps}, {"failure", json::array({look})}},
      give_up);
  return value_in(outcome.at("responses").back().at("response_range"));
}

std::pair<Etcd::Lease, std::int64_t> Etcd::grant(std::int64_t seconds, const GiveUp& give_up) {
  const json lease = call("/v3/lease/grant", {{"TTL", std::to_string(seconds)}}, give_up);
  return {lease.at("ID").get<Lease>(), seconds_in(lease)};
}

bool Etcd::renew(const Lease& lease, const GiveUp& give_up) {
  return seconds_in(call("/v3/lease/keepalive", {{"ID", lease}}, give_up)) > 0;
}

void Etcd::revoke(const Lease& lease, const GiveUp& give_up) {
  call("/v3/lease/revoke", {{"ID", lease}}, give_up);
}

}  // namespace libatoll::cli
