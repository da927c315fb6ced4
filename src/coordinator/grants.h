#pragma once

// Who may connect, as what, and under which name.

#include <optional>
#include <string>

#include "coordinator/invite.h"
#include "coordinator/ledger.h"

namespace libatoll::coordinator {

inline constexpr std::size_t kLongestName = 128;

/// A further invite, which the coordinator need never have heard of: its secret is the grant and an
/// HMAC of that under the first invite's. `nonce` tells it from others, and is hexadecimal. Throws
/// Refused unless `first` is the one that the coordinator wrote.
Invite derive_invite(const Invite& first, Grant grant, const std::string& nonce);
/// What a secret grants, if it is the first invite's or was derived from that.
std::optional<Grant> read_grant(const std::string& secret, const Invite& first);

/// Says why the peer cannot have the name that it asks for, if it cannot.
std::optional<std::string> object_to_name(const Ledger& ledger, const Hello& hello);
bool is_a_guests(const Ledger& ledger, const std::string& name);
/// Says whether the ledger has changed.
bool claim_name(Ledger& ledger, const std::string& name, const Grant& grant);
/// `invite` is that of a connected peer of that name. Gives what to tell the user.
std::string ban_name(Ledger& ledger, const std::string& name,
                     std::optional<std::string> invite = {});

}  // namespace libatoll::coordinator
