#include "coordinator/store.h"

#include <fmt/core.h>

#include "atoll/error.h"
#include "coordinator/json.h"

namespace libatoll::net {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Identity, key, fingerprint)
}

namespace libatoll::coordinator {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Seat, identity, port)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Progress, run, generation, round, step, cursor, finished,
                                   lockstep, members, released, dropped, refused, newest_at_finish,
                                   last, survivors)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Ledger, run_id, starts, epoch_limit, slots, view, present, halts,
                                   block, runs, holders, banned, closed)

namespace {

using nlohmann::json;

constexpr int kFormat = 1;
constexpr std::size_t kMaxFileBytes = 256 << 20;
constexpr const char* kSeatFile = "coordinator.json";
constexpr const char* kLedgerFile = "ledger.json";

class FolderShelf final : public Shelf {
 public:
  FolderShelf(net::Env& env, std::string folder) : env_(env), folder_(std::move(folder)) {}

  std::optional<std::string> read(const std::string& name) override {
    return env_.read_file(place_of(name), name == kInviteFile ? kMaxInviteBytes : kMaxFileBytes);
  }
  void write(const std::string& name, const std::string& text) override {
    env_.write_file(place_of(name), text);
  }
  std::string place_of(const std::string& name) const override { return folder_ + '/' + name; }

 private:
  net::Env& env_;
  std::string folder_;
};

template <class T>
std::optional<T> load(Shelf* shelf, const char* name) {
  const auto text = shelf != nullptr ? shelf->read(name) : std::nullopt;
  if (!text) return std::nullopt;
  try {
    const json object = json::parse(*text);
    if (const int format = object.at("format").get<int>(); format != kFormat) {
      throw Error(
          fmt::format("{} has format {}, and this version of Atoll reads format {}; upgrade",
                      shelf->place_of(name), format, kFormat));
    }
    return object.get<T>();
  } catch (const json::exception& error) {
    // The parser's own text may quote the file, which may hold the key.
    throw Error(fmt::format("{} is damaged (JSON error {}); restore it, or use a new folder",
                            shelf->place_of(name), error.id));
  }
}

template <class T>
void keep(Shelf* shelf, const char* name, const T& value) {
  if (shelf == nullptr) return;
  json object = value;
  object["format"] = kFormat;
  shelf->write(name, object.dump(-1, ' ', false, json::error_handler_t::replace) + '\n');
}

}  // namespace

std::shared_ptr<Shelf> folder_shelf(net::Env& env, const std::string& folder) {
  return folder.empty() ? nullptr : std::make_shared<FolderShelf>(env, folder);
}

std::optional<Seat> Store::load_seat() const { return load<Seat>(shelf_.get(), kSeatFile); }
std::optional<Ledger> Store::load_ledger() const { return load<Ledger>(shelf_.get(), kLedgerFile); }

std::optional<Invite> Store::load_invite() const {
  const auto text = shelf_ ? shelf_->read(kInviteFile) : std::nullopt;
  if (!text) return std::nullopt;
  return Invite::decode(*text, shelf_->place_of(kInviteFile));
}

void Store::save(const Seat& seat) { keep(shelf_.get(), kSeatFile, seat); }
void Store::save(const Ledger& ledger) { keep(shelf_.get(), kLedgerFile, ledger); }
void Store::save(const Invite& invite) {
  if (shelf_) shelf_->write(kInviteFile, invite.encode() + '\n');
}

}  // namespace libatoll::coordinator
