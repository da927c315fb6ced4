#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "net/address.h"

namespace libatoll::coordinator {

/// All that a peer needs to join a run: where its coordinator is, how to know it, and a secret.
///
/// As text it is "atoll1-" and the base64url of "FINGERPRINT SECRET ADDRESS... CHECKSUM". The digit
/// is the version of this format.
struct Invite {
  std::vector<net::Address> addresses;
  std::string fingerprint;
  std::string secret;

  std::string encode() const;
  /// Ignores white space anywhere, and a byte order mark. Throws Refused with the cause, and never
  /// quotes the text. `source` says where the text came from.
  static Invite decode(std::string_view text, std::string_view source);
  /// Whether text is meant as an invite, and not as the path of one.
  static bool looks_like(std::string_view text);
};

inline constexpr std::size_t kMaxInviteBytes = 64 << 10;

}  // namespace libatoll::coordinator
