#include "group/mailbox.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "atoll/error.h"
#include "base/log.h"
#include "group/session.h"

namespace libatoll {
namespace {

using coordinator::PeerId;

// So that one link starves neither the others nor a collective.
constexpr int kFramesAtOnce = 4;

template <class Action>
std::exception_ptr thrown_by(Action action) {
  try {
    action();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

void Mailbox::post(std::shared_ptr<Job> job) {
  const std::lock_guard lock(mutex_);
  posted_.push_back(std::move(job));
  ++unfinished_;
}

Errand* Mailbox::set_errand(Errand* errand) {
  const std::lock_guard lock(errand_mutex_);
  return errand_.exchange(errand);
}

void Mailbox::serve(net::Kind kind, Errand* service) {
  const std::lock_guard lock(errand_mutex_);
  service != nullptr ? void(services_[kind] = service) : void(services_.erase(kind));
  serving_ = !services_.empty();
}

void Mailbox::follow_view() {
  const std::lock_guard lock(errand_mutex_);
  for (const auto& [kind, service] : services_) service->follow_view();
  serving_ = !services_.empty();
}

void Mailbox::finish(const std::shared_ptr<Job>& job, std::exception_ptr error) {
  --unfinished_;
  ++finished_;
  session_.dispatcher().finish(*job, std::move(error));
}

void Mailbox::admit() {
  if (!busy()) return;
  std::unique_lock lock(mutex_);
  const auto jobs = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& job : jobs) {
    if (const auto error = thrown_by([&] { address(job); })) finish(job, error);
  }
}

void Mailbox::address(std::shared_ptr<Job> job) {
  session_.require_membership();
  const std::vector<PeerId>& members = job->team->members();
  if (const std::string fault = description::fault_in(job->call, members.size()); !fault.empty()) {
    throw std::invalid_argument(fault);
  }
  const PeerId id = members[job->call.peer];
  Correspondent& peer = peers_[id];
  if (job->call.kind == Call::Kind::send) {
    peer.outbox.emplace_back(std::move(job), session_.view().epoch);
    ++session_.dealings(id).messages;
  } else {
    session_.follow({&id, 1});
    peer.asking.push_back(std::move(job));
    match(peer);
  }
}

bool Mailbox::send(PeerId id, Correspondent& peer) {
  const bool to_self = id == session_.self().id;
  Port* const port = to_self || peer.outbox.empty() ? nullptr : session_.port(id);
  int frames = 0;
  for (; (to_self || port != nullptr) && !peer.outbox.empty() && frames < kFramesAtOnce; ++frames) {
    Sending& message = peer.outbox.front();
    const net::Frame own = to_self ? net::Frame(message.bytes()) : net::Frame();
    std::byte* const room = to_self ? own.payload().data() : port->link().reserve(message.bytes());
    if (room == nullptr) break;
    const std::byte* payload = nullptr;
    const net::Header header = message.next(room, &payload);
    to_self ? take(id, header, payload) : port->link().send(header, payload);
    if (!message.finished()) continue;
    const std::shared_ptr<Job> job = message.give_up();
    peer.outbox.pop_front();
    job ? finish(job) : void(--unfinished_);
  }
  return frames > 0;
}

bool Mailbox::receive(PeerId id, Correspondent& peer, bool dig) {
  const auto wanted = [&] {
    return !peer.asking.empty() || (!peer.inbox.empty() && peer.inbox.back().reader());
  };
  Port* const port = id != session_.self().id && wanted() ? session_.port(id) : nullptr;
  int frames = 0;
  while (port != nullptr && frames < kFramesAtOnce && wanted() &&
         port->deliver(session_.view().epoch, dig))
    ++frames;
  return frames > 0;
}

Listening::Listening(Mailbox& mailbox, Errand* errand)
    : mailbox_(mailbox), earlier_(mailbox.set_errand(errand)) {}

Listening::~Listening() { mailbox_.set_errand(earlier_); }

void Mailbox::take(PeerId from, const net::Header& header, const std::byte* payload) {
  if (header.kind == net::Kind::state) {
    const std::lock_guard lock(errand_mutex_);
    if (errand_ != nullptr) errand_.load()->take(from, header, {payload, header.bytes});
    return;
  }
  if (is_served(header.kind)) {
    const std::lock_guard lock(errand_mutex_);
    if (const auto found = services_.find(header.kind); found != services_.end())
      found->second->take(from, header, {payload, header.bytes});
    return;
  }
  Correspondent& peer = peers_[from];
  if (peer.inbox.empty() || peer.inbox.back().complete()) {
    peer.inbox.emplace_back(header);
    if (header.epoch < first_view_) peer.inbox.back().discard();
  }
  Letter& letter = peer.inbox.back();
  if (unclaimed_ > kMostUnclaimed && !letter.reader() && !letter.discarded()) {
    throw Error(log::printable(fmt::format(
        "over {} GiB of messages wait for a recv, and one from {} is in the way of this call",
        kMostUnclaimed >> 30, session_.name_of(from))));
  }
  unclaimed_ -= letter.bytes_held();
  const bool fits = letter.take(header, payload);
  unclaimed_ += letter.bytes_held();
  if (!fits) throw Error(session_.name_of(from) + " sent a frame that does not fit its message");
  if (letter.complete() || letter.cut_short()) ++peer.ended;
  const bool unread = !letter.reader();
  settle(peer, std::prev(peer.inbox.end()));
  if (unread) match(peer);
}

// A recv that may time out takes only a whole message, so that it never loses one.
void Mailbox::match(Correspondent& peer) {
  for (auto asked = peer.asking.begin(); asked != peer.asking.end();) {
    const std::shared_ptr<Job> job = *asked;
    const auto letter =
        std::ranges::find_if(peer.inbox, [&](auto& one) { return one.is_for(*job); });
    if (letter == peer.inbox.end()) {
      ++asked;
      continue;
    }
    if (job->deadline && !letter->complete()) return;
    asked = peer.asking.erase(asked);
    unclaimed_ -= letter->bytes_held();
    const auto error = thrown_by([&] { letter->open(job); });
    unclaimed_ += letter->bytes_held();
    error ? finish(job, error) : settle(peer, letter);
  }
}

void Mailbox::settle(Correspondent& peer, std::list<Letter>::iterator letter) {
  const bool delivered = letter->complete() && (letter->reader() || letter->discarded());
  if (!delivered && !letter->cut_short()) return;
  std::exception_ptr error;
  if (letter->cut_short()) {
    error = std::make_exception_ptr(Error("the sender gave up the message halfway"));
  } else if (letter->reader()) {
    error = thrown_by([&] { letter->close(); });
  }
  unclaimed_ -= letter->bytes_held();
  const std::shared_ptr<Job> job = letter->discard();
  peer.inbox.erase(letter);
  if (job) finish(job, error);
}

template <class Reason>
void Mailbox::fail(PeerId id, Correspondent& peer, Reason reason) {
  const auto fails = [&](std::shared_ptr<Job> job) {  // NOLINT(*-unnecessary-value-param)
    const std::exception_ptr error = job ? reason(*job) : nullptr;
    if (error) finish(job, error);
    return error != nullptr;
  };
  std::erase_if(peer.asking, fails);
  if (!peer.inbox.empty() && peer.inbox.back().reader()) {
    Letter& letter = peer.inbox.back();
    if (const std::exception_ptr error = reason(*letter.reader())) {
      const std::shared_ptr<Job> job =
          letter.reader()->cancelled ? letter.take_back() : letter.discard();
      unclaimed_ += letter.bytes_held();
      finish(job, error);
    }
  }
  std::erase_if(peer.outbox, [&](Sending& message) {
    if (!fails(message.job())) return false;
    message.give_up();
    // Word that the rest will not come is still to be sent.
    message.begun() ? void(++unfinished_) : void(--session_.dealings(id).messages);
    return !message.begun();
  });
}

void Mailbox::check(PeerId id, const Correspondent& peer, const Job& job, bool dead) {
  const bool sends = job.call.kind == Call::Kind::send;
  if (job.cancelled) throw Error("the call was cancelled");
  if (job.team->closed) throw Error("the subgroup was closed before the call was done");
  if (sends || dead) session_.check_present(id);
  if (!sends) session_.check_sender(id, peer.ended, job.waiters > 0);
  if (!job.deadline) return;
  if (session_.env().now() >= *job.deadline) {
    throw Timeout(log::printable(
        fmt::format("{} timed out waiting for {}", sends ? "send" : "recv", session_.name_of(id))));
  }
  wake_by(*job.deadline);
}

bool Mailbox::pump(bool exchanging, bool stalled) {
  bool sweep = stalled;
  deadline_.reset();
  if (!busy() && !sweep) return false;
  const std::size_t finished = finished_;
  admit();
  bool any = false;
  if (errand_is_due) {
    const std::lock_guard lock(errand_mutex_);
    any = errand_ != nullptr && errand_.load()->pump(!exchanging);
  }
  if (serving_) {
    const std::lock_guard lock(errand_mutex_);
    for (const auto& [kind, service] : services_) any |= service->pump(!exchanging || stalled);
    serving_ = std::ranges::any_of(services_, [](auto& one) { return !one.second->idle(); });
  }
  for (auto& [id, peer] : peers_) {
    if (peer.outbox.empty() && peer.asking.empty() && peer.inbox.empty()) continue;
    // Read first: its last frames come before it.
    const Port* const port = id != session_.self().id ? session_.port(id) : nullptr;
    const bool closed = port != nullptr && port->link().closed();
    const bool sent = send(id, peer);
    const bool received = receive(id, peer, !exchanging || stalled || closed);
    any |= sent || received;
    // Two peers that send to each other before they receive must not wait for ever.
    sweep |= !sent && !peer.outbox.empty();
    const std::size_t before = finished_;
    fail(id, peer, [&, &id = id, &peer = peer](const Job& job) {
      const bool moving = job.call.kind == Call::Kind::send ? sent : received;
      if (moving && !job.cancelled && !job.deadline) return std::exception_ptr();
      return thrown_by([&] { check(id, peer, job, closed && !moving); });
    });
    if (finished_ != before) match(peer);  // Another recv may take what one has left.
  }
  for (std::size_t i = 0; sweep && i < session_.everyone()->members().size(); ++i) {
    const PeerId id = session_.everyone()->members()[i];
    Port* const port = id != session_.self().id ? session_.port(id) : nullptr;
    any |= port != nullptr && unclaimed_ < kMostUnclaimed &&
           port->deliver(session_.view().epoch, !exchanging);
  }
  return any || finished_ != finished;
}

std::string Mailbox::awaited() const {
  std::set<std::string> names;
  for (const auto& [id, peer] : peers_) {
    const auto blocked = [](const std::shared_ptr<Job>& job) { return job && job->waiters > 0; };
    if (std::ranges::any_of(peer.asking, blocked) ||
        std::ranges::any_of(peer.outbox, blocked, &Sending::job)) {
      names.insert(session_.name_of(id));
    }
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

void Mailbox::fail_all(const std::exception_ptr& error) {
  {
    const std::lock_guard lock(errand_mutex_);
    errand_is_due = serving_ = false;
    for (const auto& [kind, service] : services_) service->fail(error);
  }
  std::unique_lock lock(mutex_);
  const auto jobs = std::exchange(posted_, {});
  lock.unlock();
  for (const auto& job : jobs) finish(job, error);
  for (auto& [id, peer] : peers_) {
    fail(id, peer, [&](const Job&) { return error; });
    unfinished_ -= static_cast<int>(std::exchange(peer.outbox, {}).size());
  }
}

void Mailbox::restart() {
  first_view_ = session_.view().epoch;
  {
    const std::lock_guard lock(errand_mutex_);
    serving_ = !services_.empty();
  }
  auto error = std::make_exception_ptr(Error("the group healed before the call was done"));
  for (auto& [id, peer] : peers_) {
    fail(id, peer, [&](const Job&) { return error; });
    for (auto letter = peer.inbox.begin(); letter != peer.inbox.end();) {
      if (letter->epoch() < first_view_) {
        unclaimed_ -= letter->bytes_held();
        letter->discard();
      }
      settle(peer, letter++);
    }
  }
}

void Mailbox::forget(PeerId id) {
  const auto found = peers_.find(id);
  if (found == peers_.end()) return;
  Correspondent& peer = found->second;
  const std::string name = session_.name_of(id);
  auto error = std::make_exception_ptr(PeerLost(log::printable("lost " + name), {name}));
  fail(id, peer, [&](const Job&) { return error; });
  unfinished_ -= static_cast<int>(peer.outbox.size());
  for (const Letter& letter : peer.inbox) unclaimed_ -= letter.bytes_held();
  peers_.erase(found);
}

}  // namespace libatoll
