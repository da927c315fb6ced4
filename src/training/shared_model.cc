#include "training/shared_model.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "base/bytes.h"
#include "base/hash.h"
#include "base/log.h"
#include "group/transfer.h"
#include "training/updates.h"

namespace libatoll::training {
namespace {

using coordinator::Outcome;
using kernels::Verdict;

constexpr const char* kNotFinite = "its update holds NaN or infinity";
constexpr const char* kTooLarge = "its update is so large that the outer step would overflow";
constexpr const char* kGuestsTooLarge = "with the guests' updates the outer step would overflow";

const char* describe_flaw(Verdict verdict) {
  return verdict == Verdict::overflow ? kTooLarge : kNotFinite;
}

}  // namespace

std::span<const std::byte> read_piece(kernels::Replica& replica, std::size_t offset,
                                      std::span<std::byte> room) {
  replica.read_state(offset, room);
  const bool zeros =
      room[0] == std::byte{} && std::memcmp(room.data(), room.data() + 1, room.size() - 1) == 0;
  return room.first(zeros ? 0 : room.size());
}

SharedModel::SharedModel(Model model, const DiLoCoOptions& options, Session& session)
    : session_(session),
      links_(session.devices()),
      compression_(options.compression),
      fragments_(options.fragments),
      tensors_(std::move(model)) {
  bind();
  auto residence = kernels::Residence::automatic;
  if (options.offload) {
    if (trained_.empty() || trained_.front().place.on_host()) {
      throw std::invalid_argument("offload has no effect on a model that is not on a GPU");
    }
    residence = *options.offload ? kernels::Residence::host : kernels::Residence::device;
  }
  replica_ = kernels::make_replica(trained_, options.compression, session.pool(), residence,
                                   {fragments_, options.overlap > 0});
  capture();
}

void SharedModel::bind() {
  trained_ = tensors_.with(Role::trained);
  frozen_.bind(tensors_.with(Role::frozen));
  buffers_.bind(tensors_.with(Role::buffer));
}

void SharedModel::locate() {
  tensors_.locate();
  bind();
  replica_->bind(trained_);
}

void SharedModel::capture() {
  usable_ = replica_->capture();
  buffers_.capture();
  frozen_.capture();
  fetched_ = false;
}

std::uint64_t SharedModel::fingerprint() {
  const std::array parts{replica_->fingerprint(), buffers_.fingerprint(), frozen_.fingerprint()};
  return hash(std::as_bytes(std::span{parts}));
}

bool SharedModel::verify() {
  fetched_ |= !replica_->verify();
  return !fetched_;
}

// A fetcher may have the large part already, and lack only buffers or frozen tensors.
void SharedModel::donate(Wire& wire, std::span<const std::size_t> fetchers) {
  std::uint64_t own = replica_->fingerprint();
  hand_out(wire, wire.rank(), fetchers, std::as_writable_bytes(std::span{&own, 1}));
  std::vector<Outgoing> outgoing;
  for (const std::size_t rank : fetchers) {
    std::uint64_t theirs = 0;
    hand_out(wire, rank, std::array{wire.rank()}, std::as_writable_bytes(std::span{&theirs, 1}));
    if (theirs == own) continue;
    log::info("the round waits while {} fetches the state", wire.name(rank));
    outgoing.push_back(
        {rank, replica_->state_bytes(), std::bind_front(&read_piece, std::ref(*replica_))});
  }
  transfer(wire, outgoing, {});
  hand_out(wire, wire.rank(), fetchers, buffers_.state());
  frozen_.donate(wire, fetchers, std::bind_front(&SharedModel::attend, this));
}

void SharedModel::fetch(Wire& wire, std::size_t donor) {
  fetched_ = true;
  applied_ = {};
  const std::array self{wire.rank()};
  std::uint64_t own = replica_->fingerprint();
  std::uint64_t wanted = 0;
  hand_out(wire, wire.rank(), std::array{donor}, std::as_writable_bytes(std::span{&own, 1}));
  hand_out(wire, donor, self, std::as_writable_bytes(std::span{&wanted, 1}));
  if (own != wanted) {
    const Incoming state{donor, replica_->state_bytes(),
                         std::bind_front(&kernels::Replica::write_state, replica_.get())};
    transfer(wire, {}, {&state, 1});
  }
  hand_out(wire, donor, self, buffers_.state());
  frozen_.fetch(wire, donor, std::bind_front(&SharedModel::attend, this));
}

// Gives false if this peer was to give a state that is damaged.
bool SharedModel::transfer_state(Wire& wire, const coordinator::Begin& begin) {
  const std::size_t donor = wire.rank_of(begin.donor);
  std::vector<std::size_t> fetchers;
  fetchers.reserve(begin.fetchers.size());
  for (const coordinator::PeerId id : begin.fetchers) fetchers.push_back(wire.rank_of(id));

  if (wire.rank() == donor) {
    // A founder whose own donor was lost starts again from its own model.
    if (begin.founding && fetched_) capture();
    if (fetchers.empty()) return true;
    if (!begin.founding && !verify()) return false;
    donate(wire, fetchers);
  } else if (std::ranges::count(fetchers, wire.rank()) > 0) {
    fetch(wire, donor);
  }
  return true;
}

std::size_t SharedModel::summary_bytes() {
  return (frozen_.hashes().size() + 1) * sizeof(std::uint64_t) + buffers_.state().size();
}

std::vector<std::byte> SharedModel::summary() {
  std::vector<std::uint64_t> hashes = frozen_.hashes();
  hashes.push_back(fingerprint());
  const auto head = std::as_bytes(std::span{hashes});
  std::vector<std::byte> bytes(summary_bytes());
  copy_bytes(bytes.data(), head);
  copy_bytes(bytes.data() + head.size(), buffers_.state());
  return bytes;
}

bool SharedModel::adopt(std::span<const std::byte> summary, const Frozen::Fetch& fetch) {
  fetched_ = true;
  std::vector<std::uint64_t> hashes(frozen_.hashes().size() + 1);
  const auto head = std::as_writable_bytes(std::span{hashes});
  copy_bytes(head.data(), summary.first(head.size()));
  copy_bytes(buffers_.state().data(), summary.subspan(head.size()));
  frozen_.adopt(hashes, fetch);
  return fingerprint() == hashes.back();
}

kernels::Fragment SharedModel::fragment_of(std::int64_t round) const {
  return {trained_, index_of(round), fragments_};
}

bool SharedModel::is_followed() const {
  return !session_.followers().empty() || !session_.guests().empty();
}

void SharedModel::keep_result(bool wanted) {
  if (applied_.kind <= Applied::Kind::nothing || !applied_.copy.empty()) return;
  for (std::size_t i = 0; wanted && i < replica_->chunks(); ++i) {
    const std::byte* const bytes = replica_->result(i);
    applied_.copy.emplace_back(bytes, bytes + replica_->chunk_bytes(i));
  }
  if (applied_.copy.empty())
    applied_ = {replica_->chunks() == 0 ? Applied::Kind::nothing : Applied::Kind::gone};
}

void SharedModel::select(std::int64_t round) {
  if (!frozen_round_) applied_ = {};
  round_ = round;
  replica_->select(index_of(round));
}

// The next round may open at once, so followers would have no time to fetch the last result.
void SharedModel::freeze(std::int64_t round, Attend attend) {
  keep_result(is_followed());
  frozen_round_ = round;
  attend_ = std::move(attend);
  select(round);
  replica_->freeze();
}

void SharedModel::attend(const std::function<void()>& use) {
  if (!attend_) return use();
  attend_([&] {
    locate();
    buffers_.set_aside();
    const auto finish = [this] {
      put_back();
      tensors_.written();
    };
    try {
      use();
    } catch (...) {
      finish();
      throw;
    }
    finish();
  });
}

ReadValues SharedModel::shared_values(std::int64_t round) {
  const std::size_t origin = fragment_of(round).first * kernels::kBlock;
  return [this, origin, flat = form(round)](std::size_t chunk, float* values) {
    replica_->read_state((origin + flat.first(chunk)) * sizeof(float),
                         std::as_writable_bytes(std::span{values, flat.count(chunk)}));
  };
}

void SharedModel::transform(const Transform& transform, std::int64_t round) {
  transform_update(transform, form(round), shared_values(round));
  tensors_.written();
  locate();
}

void SharedModel::rewind() {
  locate();
  aside_ ? replica_->restore() : replica_->swap_in();
  aside_ = true;
  tensors_.written();
}

void SharedModel::put_back() {
  if (!std::exchange(aside_, false)) return;
  locate();
  replica_->swap_out();
  buffers_.put_back();
  tensors_.written();
  locate();
}

// Gives the weights of the owners whose updates count, or none if there is no result. Until the
// guests' updates are here, they may still need the last result.
std::vector<double> SharedModel::defend(Wire& wire, const kernels::OuterStep& step, bool contribute,
                                        const Guard& guard, Ballot& ballot) {
  if (fetched_ &&
      !attend_) {  // Locating the tensors again would lose frozen ones that have just come.
    tensors_.written();
    locate();
  }
  Offers offers;
  guard.add_guests(offers);
  select(round_);
  const Flat flat = form(round_);
  replica_->begin(step, contribute);
  if (contribute) {
    std::byte* const own = guard.defense.own(flat);
    Verdict verdict = Verdict::ok;
    for (std::size_t chunk = 0; chunk < flat.chunks() && verdict == Verdict::ok; ++chunk)
      verdict = replica_->encode(chunk, own + flat.offset(chunk));
    ballot.own_update_bad = verdict != Verdict::ok;
    const coordinator::Welcome& self = wire.session().self();
    offers.updates.push_back(
        {self.name, self.slot, false, ballot.own_update_bad ? describe_flaw(verdict) : "",
         [&flat, own](std::size_t chunk, std::byte*) { return own + flat.offset(chunk); }});
  }

  const Subject subject{[this] {
                          locate();
                          return fragment_of(round_).views;
                        },
                        [this] { tensors_.written(); }, shared_values(round_), [this] { rewind(); },
                        std::bind_front(&SharedModel::attend, this)};
  Defense::Finding finding;
  try {
    finding = guard.defense.run(wire, flat, std::move(offers), subject);
  } catch (...) {
    put_back();
    throw;
  }
  if (!guard.leaves_point || fragments_ > 1) put_back();
  if (aside_) locate();
  if (!attend_) buffers_.put_back();
  ballot.screening = std::move(finding.screening);
  if (!finding.has_result) return {};
  replica_->begin(step, false);
  for (std::size_t chunk = 0; chunk < flat.chunks(); ++chunk)
    replica_->receive(chunk, guard.defense.result(flat, chunk));
  return finding.owners;
}

Ballot SharedModel::attempt(Wire& wire, const coordinator::Begin& begin,
                            const kernels::OuterStep& step, const Guard* guard) {
  put_back();
  result_ = Applied::Kind::nothing;
  const bool contribute = begin.weights.at(wire.rank()) > 0;
  if (contribute && !buffers_.changes_are_finite()) return {Outcome::rejected, kNotFinite};
  if (contribute && index_of(frozen_round_.value_or(begin.number)) != index_of(begin.number))
    return {Outcome::rejected, "its update is of another fragment"};
  round_ = begin.number;
  if (!transfer_state(wire, begin)) return {Outcome::damaged};
  if (std::ranges::max(begin.weights) <= 0) return {};

  Ballot ballot;
  std::vector<double> weights = begin.weights;
  if (guard != nullptr) {
    weights = defend(wire, step, contribute, *guard, ballot);
    // Every owner finds the same, and no guest may cost them their work.
    if (!weights.empty() && !ballot.screening.guests.empty() && !replica_->result_is_safe()) {
      const auto blame = [guard, first = ballot.screening.rejected](Offers& offers) {
        guard->add_guests(offers);
        for (const Offers::Update& one : std::exchange(offers.updates, {})) {
          offers.absent[one.name] = {first.contains(one.name) ? first.at(one.name)
                                                              : kGuestsTooLarge};
        }
      };
      put_back();
      weights = defend(wire, step, contribute, {guard->defense, blame}, ballot);
    }
    if (weights.empty()) return ballot;
  } else {
    select(round_);
    const Verdict verdict =
        exchange_updates(wire, links_, *replica_, compression_, begin, step, shares_of(weights));
    if (verdict != Verdict::ok) return {Outcome::rejected, describe_flaw(verdict)};
  }

  // Buffers come only from owners whose updates count.
  std::size_t source = wire.rank_of(begin.furthest);
  if (weights[source] <= 0) source = std::ranges::max_element(weights) - weights.begin();
  buffers_.forget_result();
  if (weights[source] > 0)
    buffers_.exchange(wire, begin.changed_buffers, source, shares_of(weights));
  if (!replica_->result_is_safe()) {
    return {Outcome::unsafe, guard != nullptr
                                 ? "the defense's result holds NaN or infinity, or is too large"
                                 : "the outer step on the mean of the updates would overflow"};
  }
  result_ = step.plain ? Applied::Kind::plain : Applied::Kind::momentum;
  return ballot;
}

void SharedModel::commit(bool counted) {
  advance(counted);
  land(kernels::Landing::whole);
}

void SharedModel::advance(bool counted) {
  fetched_ = false;
  const Applied::Kind result = std::exchange(result_, Applied::Kind::nothing);
  if (counted) applied_ = {result};
  stepped_ = counted && result != Applied::Kind::nothing;
  if (!stepped_) return;
  replica_->apply();
  buffers_.adopt_result();
}

void SharedModel::land(kernels::Landing how) {
  using kernels::Landing;
  const bool stepped = std::exchange(stepped_, false);
  if (how == Landing::blend && !stepped) how = Landing::fragment;
  const bool is_there = stepped && !frozen_round_ && (fragments_ == 1 || how != Landing::whole);
  if (!is_there) replica_->land(how);
  how == Landing::blend ? buffers_.restore_untouched() : buffers_.restore();
  aside_ = false;
  frozen_round_.reset();
  attend_ = nullptr;
  tensors_.written();
}

void SharedModel::settle_feedback(const coordinator::Record& record) {
  const std::string& name = session_.self().name;
  const bool counted = std::ranges::count(record.contributors, name) > 0;
  if (counted || record.rejected.contains(name)) replica_->settle_feedback(counted);
}

void SharedModel::mend_buffers() {
  buffers_.collect();
  if (!buffers_.changes_are_finite()) buffers_.restore();
}

// That may take the memory of the last result.
void SharedModel::swap_in() {
  keep_result(is_followed());
  locate();
  replica_->swap_in();
  buffers_.swap_in();
  tensors_.written();
}

void SharedModel::swap_out() {
  locate();
  replica_->swap_out();
  buffers_.swap_out();
  tensors_.written();
}

}  // namespace libatoll::training
