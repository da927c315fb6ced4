#include "coordinator/messages.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "atoll/error.h"
#include "coordinator/json.h"

namespace libatoll::coordinator {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lockstep, on, age, meets, finite, between_steps, holds_result_of,
                                   unused, order, settings)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Standing, run, generation, round, step, cursor)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Pace, timed, quorum, grace, step_seconds, round_seconds, gossips,
                                   overlaps, summons)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Report, run, passed, spec, holds, fingerprint, heard, voted,
                                   follows, caught_up, patience, usable, on_device, island,
                                   has_work, full, ripe, draining, steps, cursor, weight, leaving,
                                   unsure, patient, stopped, urgent, pace, metrics, changed_buffers,
                                   lockstep, guest_room)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Hello, version, secret, name, contact, resumes, former_slot,
                                   repeated, bans)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Enter, ticket, purpose, at, report)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Screening, guests, rejected, scores, late)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Vote, epoch, outcome, reason, at, screening)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Summons, round, guests)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Expulsion, guest, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Withdraw, ticket, run, at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Abandon, at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Follow, peers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Broken, peer, reason, had_worked, silent)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Probe, number)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Bye, at)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Recap, view, follow, abandon, broken, withdraw, request, attempt,
                                   vote, spec, commit)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Welcome, id, name, slot, run_id, silence, resumed, guest)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Introduction, member)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Addresses, addresses)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Outage, reason)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Notice, text)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Begin, ticket, epoch, participants, weights, donor, fetchers,
                                   founding, number, full, changed_buffers, on_device, islands,
                                   furthest, ripe, step)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(CallIn, round, patient)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Behind, ticket, generation, round, donors)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Followers, peers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Guests, members)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lodging, ticket, host, spec, commit, slots)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Bulletin, commit, slots)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dismissal, ticket, failure, reason)

namespace {

using nlohmann::json;

// In the order of the variants. A hello's version and a dismissal keep their form in every protocol
// version, so that a peer of another version can be told why it is refused.
template <class Message>
using Names = std::array<std::string_view, std::variant_size_v<Message>>;
constexpr Names<FromPeer> kFromPeer{"hello",  "enter", "vote", "withdraw", "abandon", "follow",
                                    "broken", "probe", "bye",  "recap",    "summons", "expulsion"};
constexpr Names<ToPeer> kToPeer{"welcome",   "view",    "halt",         "begin",     "commit",
                                "dismissal", "probe",   "introduction", "addresses", "outage",
                                "notice",    "call_in", "behind",       "followers", "guests",
                                "lodging",   "bulletin"};

template <class Message>
std::string write(const Message& message, const Names<Message>& names) {
  json object = std::visit([](const auto& body) { return json(body); }, message);
  object["type"] = names.at(message.index());
  return object.dump(-1, ' ', false, json::error_handler_t::replace);
}

template <class Message, std::size_t Index = 0>
Message read(const json& object, const Names<Message>& names) {
  if constexpr (Index == std::variant_size_v<Message>) {
    throw Error("a control message has an unknown type");
  } else {
    if (object.at("type").get_ref<const std::string&>() != names[Index]) {
      return read<Message, Index + 1>(object, names);
    }
    using Body = std::variant_alternative_t<Index, Message>;
    if constexpr (std::is_same_v<Body, Hello>) {
      const int version = object.at("version").get<int>();
      if (version != kProtocolVersion) return Hello{.version = version};
    }
    return object.get<Body>();
  }
}

template <class Message>
Message parse(std::string_view text, const Names<Message>& names) {
  try {
    return read<Message>(json::parse(text), names);
  } catch (const json::exception& error) {
    // The parser's own text may quote the message, which may hold a secret.
    throw Error("a control message is malformed (JSON error " + std::to_string(error.id) + ")");
  }
}

}  // namespace

std::optional<std::string> difference(const Spec& own, const Spec& run) {
  const auto [mine, theirs] = std::ranges::mismatch(own, run);
  if (mine == own.end() && theirs == run.end()) return std::nullopt;
  if (mine == own.end())
    return fmt::format("the run has {}, and this peer does not", theirs->first);
  if (theirs == run.end())
    return fmt::format("this peer has {}, and the run does not", mine->first);
  if (mine->first != theirs->first) {
    return fmt::format("this peer has {} where the run has {}", mine->first, theirs->first);
  }
  return fmt::format("{} is {} on this peer and {} in the run", mine->first, mine->second,
                     theirs->second);
}

void stamp(ToPeer& message, Ticket ticket) {
  std::visit(
      [ticket](auto& body) {
        if constexpr (requires { body.ticket; }) body.ticket = ticket != 0 ? ticket : body.ticket;
      },
      message);
}

std::string encode(const FromPeer& message) { return write(message, kFromPeer); }
std::string encode(const ToPeer& message) { return write(message, kToPeer); }
FromPeer decode_from_peer(std::string_view text) { return parse<FromPeer>(text, kFromPeer); }
ToPeer decode_to_peer(std::string_view text) { return parse<ToPeer>(text, kToPeer); }

}  // namespace libatoll::coordinator
