#include "coordinator/store.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "atoll/error.h"

namespace libatoll::net {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, key, fingerprint)
}

namespace libatoll::coordinator {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Seat, identity, port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, round, step, cursor, finished)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Ledger, run_id, epoch_limit, slots, runs)

namespace {

using nlohmann::json;

constexpr int kFormat = 1;
constexpr std::size_t kMaxFileBytes = 64 << 20;
constexpr const char* kSeatFile = "/coordinator.json";
constexpr const char* kLedgerFile = "/ledger.json";

template <class T>
std::optional<T> load(net::Env& env, const std::string& path) {
  const auto text = path.empty() ? std::nullopt : env.read_file(path, kMaxFileBytes);
  if (!text) return std::nullopt;
  try {
    const json object = json::parse(*text);
    if (const int format = object.at("format").get<int>(); format != kFormat) {
      throw Error(
          fmt::format("{} has format {}, and this version of Atoll reads format {}; upgrade", path,
                      format, kFormat));
    }
    return object.get<T>();
  } catch (const json::exception& error) {
    // The parser's own text may quote the file, which may hold the key.
    throw Error(fmt::format("{} is damaged (JSON error {}); restore it, or use a new folder", path,
                            error.id));
  }
}

void write(net::Env& env, const std::string& path, json object) {
  if (path.empty()) return;
  object["format"] = kFormat;
  env.write_file(path, object.dump(1, ' ', false, json::error_handler_t::replace) + '\n');
}

}  // namespace

std::optional<Seat> DirectoryStore::load_seat() const {
  return load<Seat>(env_, path_of(kSeatFile));
}

std::optional<Ledger> DirectoryStore::load_ledger() const {
  return load<Ledger>(env_, path_of(kLedgerFile));
}

std::optional<Invite> DirectoryStore::load_invite() const {
  const auto text = folder_.empty() ? std::nullopt : env_.read_file(invite_path(), kMaxInviteBytes);
  if (!text) return std::nullopt;
  return Invite::decode(*text, invite_path());
}

void DirectoryStore::save(const Seat& seat) { write(env_, path_of(kSeatFile), seat); }
void DirectoryStore::save(const Ledger& ledger) { write(env_, path_of(kLedgerFile), ledger); }
void DirectoryStore::save(const Invite& invite) {
  if (!folder_.empty()) env_.write_file(invite_path(), invite.encode() + '\n');
}

}  // namespace libatoll::coordinator
