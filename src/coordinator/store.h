#pragma once

#include <optional>
#include <string>

#include "coordinator/invite.h"
#include "coordinator/ledger.h"
#include "net/env.h"

namespace libatoll::coordinator {

/// What makes a restarted coordinator the one that its invites name.
struct Seat {
  net::Identity identity;
  std::uint16_t port = 0;
};

/// A coordinator's folder: coordinator.json (the seat), ledger.json and owner.invite. A load gives
/// nothing if the file is not there. All calls throw Error, naming the file. With no folder,
/// nothing is kept.
class DirectoryStore {
 public:
  DirectoryStore(net::Env& env, std::string folder) : env_(env), folder_(std::move(folder)) {}

  std::optional<Seat> load_seat() const;
  std::optional<Ledger> load_ledger() const;
  std::optional<Invite> load_invite() const;

  void save(const Seat& seat);
  void save(const Ledger& ledger);
  void save(const Invite& invite);

  std::string invite_path() const { return path_of("/owner.invite"); }

 private:
  std::string path_of(const char* file) const { return folder_.empty() ? "" : folder_ + file; }

  net::Env& env_;
  std::string folder_;
};

}  // namespace libatoll::coordinator
