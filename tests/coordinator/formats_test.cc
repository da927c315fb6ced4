#include <gtest/gtest.h>

#include <random>

#include "atoll/error.h"
#include "coordinator/invite.h"
#include "coordinator/messages.h"

namespace libatoll::coordinator {
namespace {

Invite sample() {
  return {{{"10.0.0.1", 4000}, {"2001:db8::1", 4000}, {"a.example", 1}}, "f00d", "5ec2e7"};
}

TEST(Invite, KeepsEveryKindOfAddress) {
  const Invite read = Invite::decode(sample().encode(), "a test");
  EXPECT_EQ(read.addresses, sample().addresses);
  EXPECT_EQ(read.fingerprint, "f00d");
  EXPECT_EQ(read.secret, "5ec2e7");
}

TEST(Invite, AnyChangedOrMissingCharacterIsRefused) {
  const std::string text = sample().encode();
  for (std::size_t i = 0; i < text.size(); ++i) {
    std::string changed = text;
    changed[i] = text[i] == 'x' ? 'y' : 'x';
    EXPECT_THROW(Invite::decode(changed, "a test"), Refused) << i;
    EXPECT_THROW(Invite::decode(text.substr(0, i), "a test"), Refused) << i;
  }
}

TEST(Messages, KeepSixtyFourBitNumbersAndAnyText) {
  Enter enter{.report = {.spec = {{"a\"\n", "\xc3\xa9"}}, .fingerprint = ~0ULL, .weight = 0.1}};
  const auto read = std::get<Enter>(decode_from_peer(encode(FromPeer{enter})));
  EXPECT_EQ(read.report.spec, enter.report.spec);
  EXPECT_EQ(read.report.fingerprint, ~0ULL);
  EXPECT_EQ(read.report.weight, 0.1);
}

TEST(Messages, DamagedOnesAreErrorsThatQuoteNothing) {
  const std::string text = encode(FromPeer{Hello{.secret = "5ec2e7", .name = "a"}});
  std::mt19937 random(1);
  int refused = 0;
  for (int i = 0; i < 2000; ++i) {
    std::string damaged = text;
    damaged[random() % text.size()] = static_cast<char>(random());
    try {
      decode_from_peer(damaged);
    } catch (const Error& error) {
      ++refused;
      ASSERT_EQ(std::string(error.what()).find("5ec"), std::string::npos);
    }
  }
  EXPECT_GT(refused, 1500);
  EXPECT_THROW(decode_from_peer(std::string(1'000'000, '[') + std::string(1'000'000, ']')), Error);
}

}  // namespace
}  // namespace libatoll::coordinator
