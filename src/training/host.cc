#include "training/host.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/bytes.h"
#include "base/log.h"
#include "kernels/convert.h"
#include "kernels/sparse.h"
#include "training/donor.h"
#include "training/pieces.h"

namespace libatoll::training {
namespace {

// So that no guest keeps the others, or the training thread, waiting.
constexpr int kFramesOfAGuestAtOnce = 4;
// The slowest link that a round waits for, and the slowest that is not dropped, in bytes a second.
constexpr double kSlowLink = 1e6;
constexpr double kTrickle = kSlowLink / 16;
// A round waits for a newcomer whose whole download would fit its deadline on this link.
constexpr double kModestLink = 2.5e6;
// A guest that has held a round up is not waited for until so many times as long has passed.
constexpr double kRestPerWait = 4;
constexpr int kMostDoublings = 8;

constexpr const char* kLate = "it was late: its update was not complete by the deadline";
constexpr const char* kWentAway = "it was late: it went away while the round waited for it";

struct Misconduct {
  std::string what;
};

// That a whole download takes.
std::size_t count_questions(SharedModel& model) {
  std::size_t count = count_pieces(model.replica()) + model.replica().chunks() +
                      ExtraPiece::count(model.summary_bytes());
  for (const TensorView& view : model.frozen().views()) count += ExtraPiece::count(view.bytes());
  return count;
}

std::vector<Flat> forms_of(const SharedModel& model) {
  std::vector<Flat> forms;
  while (forms.size() < model.fragments()) forms.push_back(model.form(std::ssize(forms) + 1));
  return forms;
}

}  // namespace

void Host::Penalty::note(bool missed, double wait, net::Duration now) {
  misses = std::clamp(misses + (missed ? 1 : -1), 0, kMostDoublings);
  until = std::max(until, now + net::from_seconds(std::ldexp(kRestPerWait * wait, misses - 1)));
}

Host::Host(Session& session, SharedModel& model, const std::int64_t& round, bool calls_early)
    : session_(session),
      model_(model),
      round_(round),
      calls_early_(calls_early),
      forms_(forms_of(model)),
      most_questions_(4 * count_questions(model) + 1024) {}

void Host::update_list() {
  if (std::exchange(open_round_, round_) != round_) {
    waited_ = false;
    gone_.clear();
    summary_.clear();
    lead_ = -1;
    for (auto& [id, guest] : guests_) {
      guest.questions = 0;
      guest.called.reset();
      if (guest.slow) lead_ = std::max<double>(lead_, guest.lead);
    }
  }
  if (std::exchange(list_, session_.guests_version()) == session_.guests_version()) return;

  std::set<coordinator::PeerId> listed;
  for (const coordinator::Member& member : session_.guests()) listed.insert(member.id);
  std::erase_if(expelled_, [&](coordinator::PeerId id) { return !listed.contains(id); });
  std::erase_if(guests_, [&](const auto& one) { return !listed.contains(one.first); });
  std::set<std::size_t> taken;
  for (const auto& [id, guest] : guests_) taken.insert(guest.shelf);
  for (std::size_t shelf = 0; const coordinator::Member& member : session_.guests()) {
    if (guests_.contains(member.id) || expelled_.contains(member.id)) continue;
    while (taken.contains(shelf)) ++shelf;
    guests_[member.id] = {.member = member, .shelf = shelf++, .heard = session_.env().now()};
  }
}

bool Host::pump() {
  update_list();
  const net::Duration gap = session_.env().now() - std::exchange(pumped_, session_.env().now());
  pause_ = gap > 2 * Session::kInterruptPeriod ? gap : net::Duration{};
  bool any = false;
  for (auto one = guests_.begin(); one != guests_.end();) {
    auto& [id, guest] = *one;
    try {
      if (const auto link = session_.engine()->link(id)) any |= serve(guest, *link);
      ++one;
    } catch (const Misconduct& misconduct) {
      log::warning("dropped the guest {}: {}", guest.member.name, misconduct.what);
      if (dropped_.size() < coordinator::kMostGuests)
        dropped_[guest.member.name] = {"dropped: " + misconduct.what};
      session_.tell(coordinator::Expulsion{id, misconduct.what});
      expelled_.insert(id);
      one = guests_.erase(one);
      any = true;
    }
  }
  return any;
}

bool Host::serve(Guest& guest, engines::Link& link) {
  const net::Duration now = session_.env().now();
  int frames = 0;
  for (const std::byte* payload = nullptr; frames < kFramesOfAGuestAtOnce; ++frames) {
    const net::Header* const header = link.peek(&payload);
    if (header == nullptr || !take(guest, link, *header, {payload, header->bytes})) break;
    link.release();
    guest.heard = now;
  }

  // The time in which this peer did not read is not the guest's.
  if (guest.uploading) *guest.uploading += pause_;
  const double limit = 3 * session_.self().silence + static_cast<double>(upload_bytes()) / kTrickle;
  if (guest.uploading && frames == 0 && net::seconds(now - *guest.uploading) > limit) {
    throw Misconduct{fmt::format("it trickles: its update was not complete after {:.0f} s", limit)};
  }
  return frames > 0;
}

// Gives false if the frame must wait.
bool Host::take(Guest& guest, engines::Link& link, const net::Header& header,
                std::span<const std::byte> payload) {
  const auto what = static_cast<Says>(header.sequence);
  if (header.kind != net::Kind::state ||
      header.sequence > static_cast<std::uint64_t>(Says::update) ||
      (what != Says::update && !payload.empty())) {
    throw Misconduct{"it sent a frame that no guest may send"};
  }
  // The coordinator may have told it of a commit that this peer is about to apply.
  if (header.epoch > static_cast<std::uint64_t>(round_) + 1)
    throw Misconduct{
        fmt::format("it spoke of round {}, when the run was at {}", header.epoch, round_)};
  const auto round = static_cast<std::int64_t>(header.epoch);
  if (round > round_) return false;
  if (what == Says::update || what == Says::bad_update) {
    take_chunk(guest, header, payload);
    return true;
  }

  guest.uploading.reset();
  if (guest.questions > most_questions_)
    throw Misconduct{fmt::format("it floods: it asked {} times in one round", guest.questions)};
  if (what == Says::holds) {
    guest.holds = round;
  } else if (what <= Says::wants_result ? !answer(model_, round_, link, header)
                                        : !answer_extra(link, header)) {
    return false;
  }
  ++guest.questions;
  return true;
}

void Host::take_chunk(Guest& guest, const net::Header& header, std::span<const std::byte> payload) {
  const auto from = static_cast<std::int64_t>(header.epoch);
  const Flat& form = form_from(from);
  const bool gives_up = header.sequence == static_cast<std::uint64_t>(Says::bad_update);
  if (from > guest.from) {
    guest.from = from;
    guest.chunks = 0;
    guest.complete = false;
    guest.flaw.clear();
    guest.uploading = session_.env().now();
  }
  if (from < guest.from || guest.complete)
    throw Misconduct{"it floods: it sent more than one update for a round"};
  if (!gives_up && (header.part != guest.chunks || guest.chunks == form.chunks() ||
                    payload.size() != update_bytes(form.layout().chunk(guest.chunks)))) {
    throw Misconduct{fmt::format("its update has the wrong size: part {} has {} bytes", header.part,
                                 payload.size())};
  }
  if (!gives_up && form.layout().codec() == Compression::topk &&
      !kernels::sparse::is_update(form.layout().chunk(guest.chunks), payload))
    throw Misconduct{fmt::format("part {} of its update is malformed", header.part)};

  if (gives_up) {
    guest.flaw = "its update holds NaN or infinity, or would overflow";
  } else if (guest.flaw.empty() && from == round_ && !waited_) {
    values_.resize(form.count(guest.chunks));
    form.decode(guest.chunks, payload.data(), values_.data());
    const auto* const values = reinterpret_cast<const std::byte*>(values_.data());
    if (!std::isfinite(kernels::peak(DType::float32, values, form.count(guest.chunks)))) {
      guest.flaw = "its update holds NaN or infinity";
    } else if (!form.is_padded(guest.chunks, values_.data())) {
      throw Misconduct{"its update has the wrong size: it has values where the model has none"};
    }
    try {
      updates_.write(guest.shelf * upload_bytes() + form.offset(guest.chunks), payload);
    } catch (const Error& error) {
      log::warning("{}", error.what());
      guest.flaw = "its host had no room for its update";
    }
  } else if (guest.flaw.empty()) {
    guest.flaw = kLate;
  }
  guest.complete = gives_up || ++guest.chunks == form.chunks();
  if (!guest.complete) return;
  guest.uploading.reset();
  guest.slow = calls_early_ && guest.called.has_value();
  if (guest.called) guest.lead = 1.25 * net::seconds(session_.env().now() - *guest.called);
}

bool Host::answer_extra(engines::Link& link, const net::Header& question) {
  const bool frozen = question.sequence == static_cast<std::uint64_t>(Says::wants_frozen);
  if (frozen && frozen_offsets_.empty()) wants_frozen_ = true;
  std::byte* const room =
      frozen && frozen_offsets_.empty() ? nullptr : link.reserve(net::kChunkBytes);
  if (room == nullptr) return false;
  const auto round = static_cast<std::int64_t>(question.epoch);
  if (!frozen && (round != round_ || model_.spoiled())) {
    link.send(state_header(Says::summary_gone, round, question.part), room);
    return true;
  }

  if (summary_.empty() && !frozen) summary_ = model_.summary();
  const ExtraPiece piece = ExtraPiece::of(question.part);
  if (piece.tensor >= (frozen ? frozen_offsets_.size() - 1 : 1))
    throw Misconduct{"it asked for a tensor that the model does not have"};
  const std::size_t total =
      frozen ? frozen_offsets_[piece.tensor + 1] - frozen_offsets_[piece.tensor] : summary_.size();
  if (piece.offset() >= total) throw Misconduct{"it asked for bytes that the model does not have"};
  const std::size_t bytes = piece.bytes(total);
  if (frozen) frozen_.read(frozen_offsets_[piece.tensor] + piece.offset(), {room, bytes});
  link.send(state_header(frozen ? Says::frozen : Says::summary, round, question.part, bytes),
            frozen ? room : summary_.data() + piece.offset());
  return true;
}

// The caller's tensors may move while it trains, so guests get them from a copy.
void Host::shelve_frozen() {
  if (wants_frozen_) model_.attend([this] { copy_frozen(); });
}

void Host::copy_frozen() {
  wants_frozen_ = false;
  model_.locate();
  std::vector<std::size_t> offsets{0};
  std::vector<std::byte> staging(net::kChunkBytes);
  try {
    for (const TensorView& view : model_.frozen().views()) {
      for (std::size_t done = 0; done < view.bytes(); done += staging.size()) {
        const auto part = std::span{staging}.first(std::min(staging.size(), view.bytes() - done));
        kernels::copy(view.place, part.data(), static_cast<const std::byte*>(view.data) + done,
                      part.size());
        frozen_.write(offsets.back() + done, part);
      }
      offsets.push_back(offsets.back() + view.bytes());
    }
    frozen_offsets_ = std::move(offsets);
  } catch (const Error& error) {
    log::warning("guests cannot get the frozen tensors: {}", error.what());
  }
}

// One that is still fetching a large state has nothing to bring.
bool Host::is_near(const Guest& guest) const {
  return (guest.holds >= 0 && guest.holds + 1 >= round_) ||
         static_cast<double>(model_.replica().state_bytes()) <= kModestLink * allowance();
}

// For a step, a result's download and an update's upload.
double Host::allowance() const {
  return session_.self().silence + 2 * static_cast<double>(upload_bytes()) / kSlowLink;
}

void Host::call(const std::function<bool(const Guest&)>& due) {
  coordinator::Summons summons{.round = round_};
  double lead = -1;
  for (auto& [id, guest] : guests_) {
    if (guest.called || has_delivered(guest)) continue;
    if (due(guest)) {
      guest.called = session_.env().now();
      summons.guests.push_back(id);
    } else if (guest.slow) {
      lead = std::max(lead, guest.lead);
    }
  }
  lead_ = lead;
  if (!summons.guests.empty()) session_.tell(std::move(summons));
}

void Host::call_early(double seconds_left) {
  update_list();
  call([&](const Guest& guest) { return guest.slow && guest.lead >= seconds_left; });
}

// Only those that are here at its start are waited for, so it ends within the grace and allowance.
void Host::wait_for_updates(Wire& wire, const Timing& timing) {
  const net::Duration start = session_.env().now();
  const double silence = session_.self().silence;
  std::map<coordinator::PeerId, std::pair<std::string, double>> waits;
  for (const auto& [id, guest] : guests_) {
    if (is_near(guest) && start >= (guest.proven ? guest.penalty : newcomers_).until)
      waits[id] = {guest.member.name, 0};
  }
  wire.drive([&] {
    const bool moved = pump();
    shelve_frozen();
    const net::Duration now = session_.env().now();
    const double waited = net::seconds(now - start);
    call([&](const Guest& guest) { return waited >= timing.grace || guest.slow; });
    bool any = false;
    for (auto& [id, wait] : waits) {
      const auto found = guests_.find(id);
      if (found == guests_.end() || has_delivered(found->second)) continue;
      if (const auto called = found->second.called) {
        const net::Duration since = std::max(*called, start);
        if (net::seconds(now - since) > allowance() ||
            net::seconds(now - std::max(since, found->second.heard)) > silence) {
          continue;
        }
      }
      wait.second = waited;
      any = true;
    }
    return !any ? Wire::Progress::done : moved ? Wire::Progress::some : Wire::Progress::none;
  });

  const net::Duration now = session_.env().now();
  double longest_miss = 0;
  double longest_excess = 0;
  for (const auto& [id, wait] : waits) {
    const auto& [name, seconds] = wait;
    const auto found = guests_.find(id);
    const bool missed = found == guests_.end() || !has_delivered(found->second);
    const bool excessive = missed || seconds > timing.grace + std::max(silence, timing.round / 4);
    if (missed) longest_miss = std::max(longest_miss, seconds);
    if (excessive) longest_excess = std::max(longest_excess, seconds);
    if (found == guests_.end()) {
      gone_.insert(name);
      continue;
    }
    Guest& guest = found->second;
    guest.penalty.note(missed, excessive ? seconds : 0, now);
    if (missed) guest.lead = std::max(2 * guest.lead, seconds);
    guest.slow |= calls_early_ && missed;
  }
  if (start >= newcomers_.until || longest_excess > 0)
    newcomers_.note(longest_miss > 0, longest_excess, now);
}

void Host::collect(Wire& wire, const Timing& timing, Offers& offers) {
  update_list();
  if (upload_bytes() == 0) return;
  if (!waited_) wait_for_updates(wire, timing);
  waited_ = true;
  for (const std::string& name : gone_) offers.absent[name] = {kWentAway, true};
  for (auto& [id, guest] : guests_) {
    if (!has_delivered(guest) || guest.flaw == kLate) {
      if (guest.holds >= 0 || is_near(guest)) offers.absent[guest.member.name] = {kLate, true};
      continue;
    }
    guest.proven = true;
    const auto read = [this, start = guest.shelf * upload_bytes()](std::size_t chunk,
                                                                   std::byte* room) {
      const Flat& form = form_from(round_);
      updates_.read(start + form.offset(chunk), {room, update_bytes(form.layout().chunk(chunk))});
      return room;
    };
    offers.updates.push_back({guest.member.name, guest.member.slot, true, guest.flaw, read});
  }
  for (auto& [name, dropped] : dropped_) {
    offers.absent[name] = {dropped.reason};
    dropped.offered = true;
  }
}

void Host::note(const coordinator::Record& record) {
  std::erase_if(dropped_, [&](const auto& one) {
    const auto named = record.rejected.find(one.first);
    return one.second.offered && named != record.rejected.end() &&
           named->second == one.second.reason;
  });
}

void Host::see_off() {
  const net::Duration start = session_.env().now();
  session_.drive(
      [&] {
        const bool moved = pump();
        shelve_frozen();
        const net::Duration now = session_.env().now();
        const bool any = std::ranges::any_of(guests_, [&](const auto& one) {
          const Guest& guest = one.second;
          return guest.holds != round_ && is_near(guest) &&
                 net::seconds(now - std::max(start, guest.heard)) <= session_.self().silence;
        });
        if (!any || net::seconds(now - start) > allowance()) return Session::Progress::done;
        return moved ? Session::Progress::some : Session::Progress::none;
      },
      [] { return "its guests to fetch the last round"; });
}

}  // namespace libatoll::training
