#pragma once

#include <nlohmann/json.hpp>
#include <optional>

#include "coordinator/messages.h"

// The JSON form of what is both sent and stored. A change here is a new format of the ledger.

template <class T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& to, const std::optional<T>& from) { to = from ? json(*from) : json(); }
  static void from_json(const json& from, std::optional<T>& to) {
    to = from.is_null() ? std::nullopt : std::optional(from.get<T>());
  }
};

namespace libatoll::coordinator {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contact, addresses, fingerprint, host, local_socket, local_token,
                                   engine, engine_note)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Member, id, name, slot, contact)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(View, epoch, members, slots, visitors)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Dealings, collectives, messages)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Position, view, sequence, with)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Halt, from, cause, peer, name, detail)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Lineup, unused, settings, order, trainers, weights, buffers)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Record, number, step, cursor, contributors, rejected, metrics,
                                   scores, late)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Commit, ticket, epoch, run, id, generation, record, counted,
                                   leader, released, lineup)

}  // namespace libatoll::coordinator
