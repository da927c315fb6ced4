#include "coordinator/grants.h"

#include <fmt/format.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <sstream>

#include "atoll/error.h"

namespace libatoll::coordinator {
namespace {

constexpr std::ptrdiff_t kMostNamesOfAnInvite = 4096;

std::string hex_of(std::span<const unsigned char> bytes) {
  return fmt::format("{:02x}", fmt::join(bytes, ""));
}

std::string signed_with(const std::string& key, const std::string& text) {
  std::array<unsigned char, EVP_MAX_MD_SIZE> mac{};
  if (HMAC(EVP_sha256(), key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(text.data()), text.size(), mac.data(),
           nullptr) == nullptr) {
    throw Error("OpenSSL cannot make an HMAC");
  }
  return text + '.' + hex_of(std::span{mac}.first(16));
}

bool same_secret(const std::string& a, const std::string& b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

bool is_for_guests(const std::string& invite) { return invite.starts_with('g'); }

// The first invite's names are those that have a slot and no other holder.
std::optional<std::string> holder_of(const Ledger& ledger, const std::string& name) {
  if (const auto held = ledger.holders.find(name); held != ledger.holders.end())
    return held->second;
  return ledger.slots.contains(name) ? std::optional("") : std::nullopt;
}

}  // namespace

// "ROLE NONCE . EXPIRY . NAME . HMAC", where the role is g or o, and the name hexadecimal.
Invite derive_invite(const Invite& first, Grant grant, const std::string& nonce) {
  if (first.secret.find('.') != std::string::npos)
    throw Refused("only the owner.invite that the coordinator wrote can make further invites");
  const std::span name{reinterpret_cast<const unsigned char*>(grant.name.data()),
                       grant.name.size()};
  const std::string text =
      fmt::format("{}{}.{}.{}", grant.guest ? 'g' : 'o', nonce, grant.expires, hex_of(name));
  return {first.addresses, first.fingerprint, signed_with(first.secret, text)};
}

std::optional<Grant> read_grant(const std::string& secret, const Invite& first) {
  if (same_secret(secret, first.secret)) return Grant{};
  const std::string text = secret.substr(0, secret.rfind('.'));
  if (!same_secret(secret, signed_with(first.secret, text))) return std::nullopt;

  Grant grant;
  std::string name;
  std::istringstream fields(text);
  std::getline(fields, grant.invite, '.');
  (fields >> grant.expires).ignore() >> name;
  for (std::size_t i = 0; i + 1 < name.size(); i += 2) {
    unsigned char byte = 0;
    std::from_chars(&name[i], &name[i] + 2, byte, 16);
    grant.name += static_cast<char>(byte);
  }
  grant.guest = is_for_guests(grant.invite);
  return grant;
}

std::optional<std::string> object_to_name(const Ledger& ledger, const Hello& hello) {
  const std::string& name = hello.name;
  const Grant& grant = hello.grant;
  if (name.size() > kLongestName)
    return fmt::format("a name may have at most {} bytes", kLongestName);
  if (!grant.name.empty() && name != grant.name)
    return fmt::format("this invite is for {}, and this peer is named {}", grant.name, name);
  if (ledger.banned.contains(name)) return name + " is banned from this run";

  if (const auto holder = holder_of(ledger, name)) {
    const bool handed_on = !grant.name.empty() && (!grant.guest || is_for_guests(*holder));
    if (*holder == grant.invite || handed_on) return std::nullopt;
    // No guest can keep a name from an owner by coming first.
    if (grant.guest || !is_for_guests(*holder))
      return fmt::format("the name {} belongs to another invite; choose another", name);
  }
  const bool nameless_owner_returns = !grant.guest && name.empty() && hello.former_slot;
  if (ledger.closed.contains(grant.invite) && !nameless_owner_returns)
    return "this invite takes no new names, since a peer that used it was banned. Ask for another";
  const auto is_its_own = [&](const auto& held) { return held.second == grant.invite; };
  if (grant.guest && std::ranges::count_if(ledger.holders, is_its_own) >= kMostNamesOfAnInvite)
    return fmt::format("this invite has been used under {} names. Ask for another",
                       kMostNamesOfAnInvite);
  return std::nullopt;
}

bool is_a_guests(const Ledger& ledger, const std::string& name) {
  return is_for_guests(holder_of(ledger, name).value_or(""));
}

bool claim_name(Ledger& ledger, const std::string& name, const Grant& grant) {
  if (name.empty()) return false;
  if (grant.invite.empty()) return is_a_guests(ledger, name) && ledger.holders.erase(name) > 0;
  return std::exchange(ledger.holders[name], grant.invite) != grant.invite;
}

std::string ban_name(Ledger& ledger, const std::string& name, std::optional<std::string> invite) {
  ledger.banned.insert(name);
  if (!invite) invite = holder_of(ledger, name);
  if (!invite) return fmt::format("no peer has been named {}, and now none can be", name);
  ledger.closed.insert(*invite);
  return fmt::format("banned {}; {} takes no new names", name,
                     invite->empty() ? "owner.invite" : "its invite");
}

}  // namespace libatoll::coordinator
