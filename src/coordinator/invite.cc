#include "coordinator/invite.h"

#include <fmt/core.h>
#include <openssl/evp.h>

#include <algorithm>
#include <cctype>
#include <sstream>

#include "atoll/error.h"
#include "base/hash.h"

namespace libatoll::coordinator {
namespace {

constexpr std::string_view kPrefix = "atoll1-";
constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
// No real invite is shorter, and hardly a file name without a dot or a slash is as long.
constexpr std::size_t kShortest = 64;

std::string checksum(std::string_view body) {
  return fmt::format("{:016x}", hash(std::as_bytes(std::span{body})));
}

std::string strip(std::string_view text) {
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  std::string bare(text);
  std::erase_if(bare, [](unsigned char c) { return std::isspace(c) != 0; });
  return bare;
}

unsigned char* bytes_of(std::string& text) { return reinterpret_cast<unsigned char*>(text.data()); }

// Spaces fill the last group of three bytes, so that the text needs no '='.
std::string to_base64url(std::string plain) {
  plain.resize((plain.size() + 2) / 3 * 3, ' ');
  std::string text(plain.size() / 3 * 4 + 1, '\0');
  text.resize(EVP_EncodeBlock(bytes_of(text), bytes_of(plain), static_cast<int>(plain.size())));
  std::ranges::replace(text, '+', '-');
  std::ranges::replace(text, '/', '_');
  return text;
}

std::string from_base64url(std::string text) {
  std::ranges::replace(text, '-', '+');
  std::ranges::replace(text, '_', '/');
  std::string plain(text.size(), '\0');
  const int length =
      EVP_DecodeBlock(bytes_of(plain), bytes_of(text), static_cast<int>(text.size()));
  plain.resize(std::max(length, 0));
  plain.erase(plain.find_last_not_of(' ') + 1);
  return plain;
}

bool has_versioned_prefix(std::string_view bare) {
  const std::size_t dash = bare.find_first_not_of("0123456789", 5);
  return bare.starts_with("atoll") && dash > 5 && dash < bare.size() && bare[dash] == '-';
}

}  // namespace

std::string Invite::encode() const {
  std::string body = fingerprint + ' ' + secret;
  for (const net::Address& address : addresses) body += ' ' + address.to_string();
  return std::string(kPrefix) + to_base64url(body + ' ' + checksum(body));
}

bool Invite::looks_like(std::string_view text) {
  const std::string bare = strip(text);
  return bare.find_first_of("./") == std::string::npos &&
         (has_versioned_prefix(bare) || bare.size() >= kShortest);
}

Invite Invite::decode(std::string_view text, std::string_view source) {
  const std::string bare = strip(text);
  if (!has_versioned_prefix(bare)) {
    throw Refused(fmt::format("{} holds no invite: an invite is UTF-8 text that starts with '{}'",
                              source, kPrefix));
  }
  if (!bare.starts_with(kPrefix)) {
    throw Refused(
        fmt::format("the invite in {} is from a newer version of Atoll; upgrade", source));
  }
  const std::string plain = from_base64url(bare.substr(kPrefix.size()));
  const std::size_t last = plain.rfind(' ');
  if (last == std::string::npos || checksum(plain.substr(0, last)) != plain.substr(last + 1)) {
    throw Refused(fmt::format("the invite in {} is mistyped or cut short; copy it again", source));
  }

  Invite invite;
  std::istringstream words(plain.substr(0, last));
  words >> invite.fingerprint >> invite.secret;
  for (std::string word; words >> word;) {
    invite.addresses.push_back(net::Address::parse(word, "an address in the invite"));
  }
  return invite;
}

}  // namespace libatoll::coordinator
