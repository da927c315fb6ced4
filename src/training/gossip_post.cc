#include "training/gossip_post.h"

#include <algorithm>
#include <bit>

#include "base/bytes.h"

// A frame has the line-up's epoch. Its sequence is the word in the lowest byte, and for a chunk
// also the rumor's `idle` in the next and the share in the upper four. Its part is a chunk or a
// step.

namespace libatoll::training {
namespace {

constexpr std::uint64_t kMostUntaken = 2;
// So that the training thread, which may want the session, never waits long.
constexpr int kChunksAtOnce = 4;

}  // namespace

Post::Post(Session& session, const Flat& form, std::size_t arrays)
    : session_(session),
      form_(form),
      chunks_(arrays * form.chunks()),
      bytes_(arrays * form.layout().wire_bytes()) {
  resume();
}

Post::~Post() {
  if (!session_.options().forked()) session_.mailbox().serve(net::Kind::gossip, nullptr);
}

void Post::open(coordinator::Epoch epoch, std::span<const PeerId> peers) {
  epoch_ = epoch;
  meeting_step_ = lapsed_until_ = kNever;
  routes_.clear();
  for (const PeerId id : peers) {
    if (id != session_.self().id) routes_[id];
  }
  resume();
  for (const auto& [from, frame] : std::exchange(early_, {}))
    take(from, frame.header(), frame.payload());
}

void Post::heed(Word word, std::int64_t number) {
  std::atomic<std::int64_t>& soonest = word == Word::lapse ? lapsed_until_ : meeting_step_;
  soonest = std::min<std::int64_t>(soonest, number);
}

void Post::tell_all(Word word, std::int64_t number) {
  heed(word, number);
  for (auto& [id, route] : routes_) route.notes.emplace_back(word, number);
}

void Post::propose(std::int64_t step) { tell_all(Word::proposal, step); }
void Post::lapse(std::int64_t collective) { tell_all(Word::lapse, collective); }
void Post::close(std::int64_t step) { tell_all(Word::closing, step); }

bool Post::has_closed(PeerId id) const { return routes_.contains(id) && routes_.at(id).closed; }

std::shared_ptr<Rumor> Post::blank() {
  const auto spare = std::ranges::find(pool_, 1, &std::shared_ptr<Rumor>::use_count);
  return spare != pool_.end() ? *spare : pool_.emplace_back(std::make_shared<Rumor>(bytes_));
}

void Post::send(PeerId to, Delivery delivery) {
  Route& route = routes_.at(to);
  if (route.closed) return;
  route.outbox.push_back(std::move(delivery));
  ++route.sent;
}

std::uint64_t Post::sent(PeerId to) const { return routes_.contains(to) ? routes_.at(to).sent : 0; }

std::uint64_t Post::untaken(PeerId to) const { return sent(to) - routes_.at(to).receipts; }

bool Post::expects(PeerId from, std::uint64_t count) const {
  return routes_.contains(from) && routes_.at(from).received < count;
}

bool Post::has(PeerId from) const {
  const auto found = routes_.find(from);
  return found != routes_.end() &&
         found->second.inbox.size() > (found->second.chunks_in > 0 ? 1 : 0);
}

void Post::request(PeerId from) { routes_.at(from).notes.emplace_back(Word::request, 0); }

Post::Delivery Post::take(PeerId from) {
  Route& route = routes_.at(from);
  Delivery delivery = std::move(route.inbox.front());
  route.inbox.pop_front();
  route.notes.emplace_back(Word::receipt, 0);
  return delivery;
}

std::span<std::byte> Post::chunk_of(const Rumor& rumor, std::size_t index) const {
  const std::size_t chunk = index % form_.chunks();
  const std::size_t start = index / form_.chunks() * form_.layout().wire_bytes();
  return {rumor.memory.data() + start + form_.offset(chunk), form_.bytes(chunk)};
}

bool Post::send_some(Route& route, engines::Link& link) {
  bool any = false;
  for (std::byte* room = nullptr; !route.notes.empty() && (room = link.reserve(0)) != nullptr;) {
    const auto [word, step] = route.notes.front();
    link.send({0, net::Kind::gossip, epoch_, static_cast<std::uint64_t>(word), step}, room);
    route.notes.pop_front();
    any = true;
  }
  for (int i = 0; i < kChunksAtOnce && !route.outbox.empty(); ++i) {
    const auto& [rumor, share] = route.outbox.front();
    const std::span chunk = chunk_of(*rumor, route.chunks_out);
    const std::uint64_t number = route.sent - route.outbox.size();
    const auto [round_trip, speed] = link.figures();
    const bool is_early = share == 0 && number >= route.requests;
    if (number - route.receipts >= kMostUntaken ||
        (is_early &&
         static_cast<double>(route.chunks_out * net::kChunkBytes) > round_trip * speed) ||
        link.reserve(chunk.size()) == nullptr) {
      break;
    }
    const std::uint64_t words =
        std::uint64_t{std::bit_cast<std::uint32_t>(share)} << 32 | (rumor->idle ? 0x100 : 0);
    link.send({static_cast<std::uint32_t>(chunk.size()), net::Kind::gossip, epoch_, words,
               route.chunks_out},
              chunk.data());
    bytes_sent_ += sizeof(net::Header) + chunk.size();
    any = true;
    route.chunks_out = (route.chunks_out + 1) % chunks_;
    if (route.chunks_out == 0) route.outbox.pop_front();
  }
  return any;
}

bool Post::pump(bool dig) {
  bool any = false;
  for (auto& [id, route] : routes_) {
    Port* const port = session_.port(id);
    if (port == nullptr) continue;
    any |= send_some(route, port->link());
    for (int i = 0; i < kChunksAtOnce && port->deliver(session_.view().epoch, dig); ++i) any = true;
  }
  return any;
}

void Post::take(PeerId from, const net::Header& header, std::span<const std::byte> payload) {
  if (header.epoch > epoch_) early_.emplace_back(from, copy_of(header, payload.data()));
  if (header.epoch != epoch_ || !routes_.contains(from)) return;
  Route& route = routes_.at(from);
  const auto word = static_cast<Word>(header.sequence & 0xff);
  if (word == Word::chunk) return take_chunk(from, header, payload);
  if (word == Word::request) return void(++route.requests);
  if (word == Word::receipt) return void(++route.receipts);

  heed(word, static_cast<std::int64_t>(header.part));
  if (word != Word::closing) return;
  route.closed = true;
  std::erase_if(route.outbox, [](const Delivery& one) { return one.share == 0; });
}

void Post::take_chunk(PeerId from, const net::Header& header, std::span<const std::byte> payload) {
  Route& route = routes_.at(from);
  if (header.part != route.chunks_in ||
      payload.size() != form_.bytes(route.chunks_in % form_.chunks())) {
    throw Error(session_.name_of(from) + " sent a frame that does not fit the model");
  }
  if (route.chunks_in == 0) {
    route.inbox.push_back(
        {blank(), std::bit_cast<float>(static_cast<std::uint32_t>(header.sequence >> 32))});
    route.inbox.back().rumor->idle = (header.sequence & 0x100) != 0;
  }
  copy_bytes(chunk_of(*route.inbox.back().rumor, route.chunks_in).data(), payload);
  route.chunks_in = (route.chunks_in + 1) % chunks_;
  if (route.chunks_in == 0) ++route.received;
}

}  // namespace libatoll::training
