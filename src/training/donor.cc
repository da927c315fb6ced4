#include "training/donor.h"

#include "kernels/sparse.h"
#include "training/host.h"
#include "training/pieces.h"

namespace libatoll::training {
namespace {

constexpr std::size_t kMostQuestions = 1024;
// So that the training thread, which may want the session, never waits long.
constexpr int kAnswersAtOnce = 4;

}  // namespace

Donor::Donor(Session& session, SharedModel& model, const std::int64_t& round, Host* host)
    : session_(session), model_(model), round_(round), host_(host) {
  session_.mailbox().set_errand(this);
}

Donor::~Donor() {
  if (session_.options().forked()) return;
  session_.mailbox().set_errand(nullptr);
  session_.mailbox().errand_is_due = false;
}

void Donor::take(coordinator::PeerId from, const net::Header& header, std::span<const std::byte>) {
  std::deque<net::Header>& open = questions_[from];
  if (header.sequence <= static_cast<std::uint64_t>(Says::wants_result) &&
      open.size() < kMostQuestions)
    open.push_back(header);
}

bool Donor::pump(bool dig) {
  bool any = host_ != nullptr && host_->pump();
  for (const coordinator::PeerId id : session_.followers()) {
    Port* const port = session_.port(id);
    if (port == nullptr) continue;
    std::deque<net::Header>& open = questions_[id];
    while (open.size() < kMostQuestions && port->deliver(session_.view().epoch, dig)) any = true;
    for (int i = 0;
         i < kAnswersAtOnce && !open.empty() && answer(model_, round_, port->link(), open.front());
         ++i) {
      open.pop_front();
      any = true;
    }
  }
  // A question may come before the coordinator's word that its sender follows.
  std::erase_if(questions_, [this](const auto& one) {
    const Port* const port = session_.port(one.first);
    return one.second.empty() || port == nullptr || port->link().closed();
  });
  return any;
}

bool answer(SharedModel& model, std::int64_t round, engines::Link& link,
            const net::Header& question) {
  using Kind = SharedModel::Applied::Kind;
  kernels::Replica& replica = model.replica();
  const auto from = static_cast<std::int64_t>(question.epoch);
  const bool wants_result = question.sequence == static_cast<std::uint64_t>(Says::wants_result);
  const std::int64_t needs = from + (wants_result ? 1 : 0);
  std::byte* const room = round < needs ? nullptr : link.reserve(net::kChunkBytes);
  if (room == nullptr) return false;

  const std::size_t index = question.part;
  const SharedModel::Applied& applied = model.applied();
  const std::size_t chunks = applied.copy.empty() ? replica.chunks() : applied.copy.size();
  const bool has_it = !wants_result ? index < count_pieces(replica)
                                    : applied.kind == Kind::nothing ||
                                          (applied.kind != Kind::gone && index < chunks);
  if (round > needs || model.spoiled() || !has_it) {
    link.send(state_header(wants_result ? Says::result_gone : Says::piece_gone, from, round), room);
  } else if (!wants_result) {
    const Piece piece(replica, index);
    replica.read_state(piece.shared, {room, piece.bytes});
    const auto momentum = read_piece(replica, piece.momentum, {room + piece.bytes, piece.bytes});
    link.send(state_header(Says::piece, from, index, piece.bytes + momentum.size()), room);
  } else if (applied.kind == Kind::nothing) {
    link.send(state_header(Says::no_result, from, index), room);
  } else {
    const Says what = applied.kind == Kind::plain ? Says::plain_result : Says::momentum_result;
    const auto all = applied.copy.empty()
                         ? std::span{replica.result(index), replica.chunk_bytes(index)}
                         : std::span{applied.copy[index]};
    const auto bytes = kernels::filled(model.codec(), all);
    link.send(state_header(what, from, index, bytes.size()), bytes.data());
  }
  return true;
}

}  // namespace libatoll::training
