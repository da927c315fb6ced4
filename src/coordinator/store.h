#pragma once

#include <memory>
#include <optional>
#include <string>

#include "coordinator/invite.h"
#include "coordinator/ledger.h"
#include "coordinator/shelf.h"
#include "net/env.h"

namespace libatoll::coordinator {

/// What makes a restarted coordinator the one that its invites name.
struct Seat {
  net::Identity identity;
  std::uint16_t port = 0;
};

inline constexpr const char* kInviteFile = "owner.invite";

/// The files of a folder. Null if its name is empty.
std::shared_ptr<Shelf> folder_shelf(net::Env& env, const std::string& folder);

/// What a coordinator keeps: coordinator.json (the seat), ledger.json and owner.invite. A load
/// gives nothing if it is not there. All calls throw Error, naming the place. With no shelf,
/// nothing is kept.
class Store {
 public:
  explicit Store(std::shared_ptr<Shelf> shelf) : shelf_(std::move(shelf)) {}

  std::optional<Seat> load_seat() const;
  std::optional<Ledger> load_ledger() const;
  std::optional<Invite> load_invite() const;

  void save(const Seat& seat);
  void save(const Ledger& ledger);
  void save(const Invite& invite);

 private:
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace libatoll::coordinator
