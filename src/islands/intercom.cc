#include "islands/intercom.h"

#include <nlohmann/json.hpp>

#include "base/bytes.h"
#include "base/log.h"
#include "base/thread.h"
#include "engines/stream/stream_engine.h"

namespace libatoll::islands {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kMostQuestions = 8;
constexpr net::Duration kTick = 100ms;
constexpr net::Duration kTimeToLink = 60s;
constexpr net::Duration kTimeToDeliver = 2s;
constexpr net::Duration kFirstComplaint = 30s;
// Shared memory has no heartbeats, so the intercom sends its own, on every kind of link.
constexpr double kSilenceOfStreams = 3600;

}  // namespace

Note note_of(const coordinator::Contact& c, const net::Identity& identity) {
  return Note::array({c.addresses, identity.fingerprint, c.host, c.local_socket, c.local_token});
}

coordinator::Contact contact_of(const Note& note) {
  const auto text = [&](std::size_t i) { return note.at(i).get<std::string>(); };
  return {note.at(0).get<std::vector<std::string>>(), text(1), text(2), text(3), text(4)};
}

Intercom::Intercom(const IslandOptions& options)
    : rank_(options.rank), check_interrupt_(options.check_interrupt), ends_(options.size) {
  hosts_ = {env_.host_id()};
  if (size() == 1) return;
  try {
    link_up(options);
    env_.post([this] { pulse(); });
    thread_ = start_thread("atoll-island", [this] { run(); });
  } catch (...) {
    env_.stop();
    pulsing_.reset();
    throw;
  }
}

Intercom::~Intercom() { close(); }

void Intercom::link_up(const IslandOptions& options) {
  const auto allgather = [&](const std::string& own) {
    std::vector<std::string> all = options.allgather(own);
    if (all.size() != size() || all[rank_] != own)
      throw std::invalid_argument("an island's allgather must give every rank's text, by rank");
    return all;
  };
  hosts_ = allgather(env_.host_id());
  const bool one_host = std::ranges::count(hosts_, hosts_[0]) == std::ssize(hosts_);
  const net::Identity identity = env_.make_identity();
  engine_ = std::make_unique<engines::StreamEngine>(
      env_, identity, net::Address{one_host ? "127.0.0.1" : ""},
      std::make_unique<engines::LocalPort>(env_), [this](const coordinator::Broken& broken) {
        if (broken.had_worked) return;  // What it sent last is still to be read.
        fail({Fault::lost, broken.peer - 1,
              fmt::format("rank {} of this island cannot reach rank {}: {}", rank_, broken.peer - 1,
                          broken.reason)});
      });
  coordinator::View view{.epoch = 1};
  for (const std::string& text : allgather(note_of(engine_->contact({}), identity).dump())) {
    const std::size_t rank = view.members.size();
    view.members.push_back(
        {rank + 1, fmt::format("rank {}", rank), 0, contact_of(Note::parse(text))});
  }
  engine_->observe(coordinator::Welcome{.id = rank_ + 1, .silence = kSilenceOfStreams});
  engine_->observe(view);
  env_.start();

  const net::Duration deadline = env_.now() + kTimeToLink;
  for (std::size_t rank = 0; rank < size();) {
    const std::uint32_t seen = env_.bell().count();
    if (const auto link = engine_->link(rank + 1); link || rank == rank_) {
      const std::lock_guard lock(ends_[rank].sending);
      ends_[rank++].link = link;
      continue;
    }
    check();
    if (env_.now() > deadline)
      throw Timeout(fmt::format("rank {} of this island cannot reach rank {}", rank_, rank));
    env_.bell().wait(seen, kTick);
    if (check_interrupt_) check_interrupt_();
  }
}

void Intercom::serve(Handler handler) {
  const Lock lock(mutex_);
  handler_ = std::move(handler);
}

void Intercom::on_failure(std::function<void()> action) {
  const Lock lock(mutex_);
  on_failure_ = std::move(action);
}

// Nobody waits for room on a link, so two ranks that answer each other cannot block each other.
void Intercom::send(std::size_t to, Says says, const Request& message) {
  End& end = ends_[to];
  const std::lock_guard lock(end.sending);
  Bytes rest = message.payload;
  while (end.link) {
    const Bytes piece = rest.first(std::min(rest.size(), net::kChunkBytes));
    rest = rest.subspan(piece.size());
    const auto tag = static_cast<std::uint64_t>(rest.empty() ? says : Says::more);
    const net::Header header{
        static_cast<std::uint32_t>(piece.size()), net::Kind::message,
        tag | std::uint64_t{message.what} << 8 | std::uint64_t{message.of} << 32, message.at,
        message.count};
    if (const std::byte* room = end.backlog.empty() ? end.link->reserve(piece.size()) : nullptr) {
      end.link->send(header, piece.empty() ? room : piece.data());
    } else if (says != Says::pulse) {
      const net::Frame& frame = end.backlog.emplace_back(frames_.take(piece.size()));
      frame.header() = header;
      copy_bytes(frame.payload().data(), piece);
    }
    if (rest.empty()) return;
  }
}

// Says whether nothing is left that could be sent.
bool Intercom::flush(End& end) {
  const std::lock_guard lock(end.sending);
  for (; !end.backlog.empty(); end.backlog.pop_front()) {
    net::Frame& frame = end.backlog.front();
    if (end.link->reserve(frame.header().bytes) == nullptr) return end.link->closed();
    end.link->send(frame.header(), frame.payload().data());
    frames_.give(std::move(frame));
  }
  return true;
}

// On the loop, which no long request holds up.
void Intercom::pulse() {
  for (std::size_t rank = 0; rank < size(); ++rank) {
    if (flush(ends_[rank])) send(rank, Says::pulse, {});
  }
  pulsing_ = env_.after(std::min(2 * kTick, net::from_seconds(silence_ / 8)), [this] { pulse(); });
}

void Intercom::run() {
  net::Duration before = env_.now();
  while (!closing_) {
    const std::uint32_t seen = env_.bell().count();
    // Time in which this thread was busy or frozen is not the others' silence.
    const net::Duration now = env_.now();
    const net::Duration passed = std::min(now - std::exchange(before, now), 2 * kTick);
    bool any = false;
    try {
      for (std::size_t rank = 0; rank < size(); ++rank) any |= rank != rank_ && read(rank, passed);
    } catch (...) {
      fail(cause());
    }
    if (Lock lock(mutex_); failure_) {
      const std::function<void()> action = std::exchange(on_failure_, {});
      lock.unlock();
      if (action) action();
      return;
    }
    if (!any) env_.bell().wait(seen, kTick);
  }
}

bool Intercom::read(std::size_t from, net::Duration passed) {
  End& end = ends_[from];
  flush(end);
  Lock lock(end.sending);
  const bool closed = end.link->closed();  // Read first: its last frames come before it.
  const std::byte* payload = nullptr;
  if (const net::Header* header = end.link->peek(&payload)) {
    lock.unlock();
    end.unheard = {};
    take(from, *header, {payload, header->bytes});
    lock.lock();
    end.link->release();
    return true;
  }
  lock.unlock();
  end.unheard += passed;
  if (end.gone) return false;
  if (closed) {
    fail({Fault::lost, from, fmt::format("rank {} of this island has died", from)});
  } else if (net::seconds(end.unheard) > silence_) {
    fail({Fault::lost, from,
          fmt::format("rank {} of this island has been silent for {:g} s", from, silence())});
  }
  return false;
}

void Intercom::take(std::size_t from, const net::Header& header, Bytes payload) {
  End& end = ends_[from];
  const auto says = static_cast<Says>(header.epoch & 0xff);
  if (says == Says::more || !end.partial.empty()) {
    end.partial.insert(end.partial.end(), payload.begin(), payload.end());
    if (says == Says::more) return;
    payload = end.partial;
  }
  const Request message{static_cast<std::uint8_t>(header.epoch >> 8),
                        static_cast<std::uint32_t>(header.epoch >> 32),
                        header.sequence,
                        header.part,
                        payload,
                        from};
  Lock lock(mutex_);
  if (failure_ || says == Says::pulse) return;
  if (says == Says::request || says == Says::notice) {
    lock.unlock();
    const Answer answer = handler_(message, room_);
    if (says == Says::request)
      send(from, Says::answer, {.at = answer.value, .payload = answer.payload});
  } else if (says == Says::failure) {
    lock.unlock();
    fail({static_cast<Fault>(message.what), message.at,
          std::string(reinterpret_cast<const char*>(payload.data()), payload.size())});
  } else if (says == Says::answer) {
    if (end.questions.empty() || end.questions.front().into.size() < payload.size())
      throw Error(fmt::format("rank {} sent an answer that fits no question", from));
    const auto [into, value] = end.questions.front();
    copy_bytes(into.data(), payload);
    if (value != nullptr) *value = message.at;
    end.questions.pop_front();
    ++end.answered;
  } else if (says == Says::note) {
    end.notes.emplace_back(payload.begin(), payload.end());
  } else {
    end.gone = true;
  }
  end.partial.clear();
  if (lock) changed_.notify_all();
}

// No answer is written once the island has failed, so whoever this throws at may free its room.
template <class Done>
void Intercom::await(Lock& lock, const End& end, Done done) {
  changed_.wait(lock, [&] { return failure_ || end.gone || done(); });
  if (!failure_ && !done()) {
    const std::size_t rank = &end - ends_.data();
    lock.unlock();
    fail({Fault::lost, rank, fmt::format("rank {} of this island has left the run", rank)});
    lock.lock();
  }
  if (failure_) raise();
}

void Intercom::ask(std::size_t to, const Request& request, std::span<std::byte> into,
                   std::uint64_t* value) {
  if (to == rank_) {
    check();
    Request own = request;
    own.from = rank_;
    try {
      const Answer answer = handler_(own, into);
      if (answer.payload.data() != into.data()) copy_bytes(into.data(), answer.payload);
      if (value != nullptr) *value = answer.value;
    } catch (...) {
      fail(cause());
      throw;
    }
    return;
  }
  End& end = ends_[to];
  const std::lock_guard order(end.asking);
  Lock lock(mutex_);
  await(lock, end, [&] { return end.questions.size() < kMostQuestions; });
  end.questions.push_back({into, value});
  lock.unlock();
  send(to, Says::request, request);
}

void Intercom::settle() {
  Lock lock(mutex_);
  for (const End& end : ends_) {
    await(lock, end,
          [&end, asked = end.answered + end.questions.size()] { return end.answered >= asked; });
  }
}

std::uint64_t Intercom::call(std::size_t to, const Request& request, std::span<std::byte> into) {
  std::uint64_t value = 0;
  ask(to, request, into, &value);
  const End& end = ends_[to];
  Lock lock(mutex_);
  await(lock, end,
        [&end, asked = end.answered + end.questions.size()] { return end.answered >= asked; });
  return value;
}

std::vector<std::uint64_t> Intercom::call_all(const Request& request) {
  std::vector<std::uint64_t> values(size());
  for (std::size_t i = 1; i <= size(); ++i) {
    const std::size_t rank = (rank_ + i) % size();
    ask(rank, request, {}, &values[rank]);
  }
  settle();
  return values;
}

void Intercom::notify(std::size_t to, const Request& request) {
  to == rank_ ? ask(to, request) : send(to, Says::notice, request);
}

void Intercom::tell(std::size_t to, const Note& note) {
  const std::vector<std::uint8_t> bytes = Note::to_cbor(note);
  send(to, Says::note, {.payload = std::as_bytes(std::span{bytes})});
}

void Intercom::tell_all(const Note& note) {
  const std::vector<std::uint8_t> bytes = Note::to_cbor(note);
  for (std::size_t rank = 0; rank < size(); ++rank)
    send(rank, Says::note, {.payload = std::as_bytes(std::span{bytes})});
}

Note Intercom::hear(std::size_t from, std::string_view expected) {
  End& end = ends_[from];
  const net::Duration start = env_.now();
  net::Duration complaint = kFirstComplaint;
  Lock lock(mutex_);
  const auto news = [&] { return !end.notes.empty() || end.gone || failure_; };
  while (!changed_.wait_for(lock, kTick, news)) {
    lock.unlock();
    if (check_interrupt_) check_interrupt_();
    if (!expected.empty() && env_.now() - start >= complaint) {
      log::warning("this island has waited {:.0f} s for its rank {} to {}", net::seconds(complaint),
                   from, expected);
      complaint *= 2;
    }
    lock.lock();
  }
  if (end.notes.empty()) await(lock, end, [] { return false; });
  const std::vector<std::byte> bytes = std::move(end.notes.front());
  end.notes.pop_front();
  lock.unlock();
  const auto* first = reinterpret_cast<const std::uint8_t*>(bytes.data());
  return Note::from_cbor(first, first + bytes.size());
}

std::vector<Note> Intercom::gather(const Note& own) {
  tell_all(own);
  std::vector<Note> all;
  all.reserve(size());
  for (std::size_t rank = 0; rank < size(); ++rank) all.push_back(rank == rank_ ? own : hear(rank));
  return all;
}

Intercom::Failure Intercom::cause() const {
  Failure failure{Fault::lost, rank_,
                  fmt::format("rank {} of this island has left the run by an error", rank_)};
  const auto as = [&](Fault fault, const std::exception& error) {
    failure.fault = fault;
    failure.text = rank_ == 0 ? error.what() : fmt::format("{} (on rank {})", error.what(), rank_);
  };
  try {
    if (std::current_exception()) throw;
  } catch (const Mismatch& error) {
    as(Fault::mismatch, error);
  } catch (const Refused& error) {
    as(Fault::refused, error);
  } catch (const Timeout& error) {
    as(Fault::timeout, error);
  } catch (const Error& error) {
    as(Fault::error, error);
  } catch (const std::invalid_argument& error) {
    as(Fault::invalid, error);
  } catch (const std::exception& error) {
    const std::string_view text = error.what();  // The last line of a traceback.
    failure.text += fmt::format(": {}", text.substr(text.rfind('\n', text.size() - 2) + 1));
  } catch (...) {
    log::debug("an island's rank fails by an exception of no known type");
  }
  return failure;
}

void Intercom::fail() {
  on_failure({});
  fail(cause());
}

// Each rank passes it on, so that nobody takes that rank's leaving for the cause.
void Intercom::fail(Failure failure) {
  {
    const Lock lock(mutex_);
    if (failure_) return;
    failure_ = failure;
    changed_.notify_all();
  }
  for (std::size_t rank = 0; rank < size(); ++rank) {
    send(rank, Says::failure,
         {.what = static_cast<std::uint8_t>(failure.fault),
          .at = failure.rank,
          .payload = std::as_bytes(std::span{failure.text})});
  }
  env_.bell().ring();
}

void Intercom::check() {
  const Lock lock(mutex_);
  if (failure_) raise();
}

bool Intercom::has_failed() {
  const Lock lock(mutex_);
  return failure_.has_value();
}

void Intercom::raise() const {
  const std::string text = log::printable(failure_->text);
  switch (failure_->fault) {
    case Fault::lost:
      throw PeerLost(text, {fmt::format("rank {}", failure_->rank)});
    case Fault::mismatch:
      throw Mismatch(text);
    case Fault::refused:
      throw Refused(text);
    case Fault::timeout:
      throw Timeout(text);
    case Fault::invalid:
      throw std::invalid_argument(text);
    default:
      throw Error(text);
  }
}

void Intercom::close() {
  if (closing_.exchange(true) || !thread_.joinable()) return;
  env_.bell().ring();
  thread_.join();
  const net::Duration deadline = env_.now() + kTimeToDeliver;
  const auto await_bell = [&](const auto& done) {
    for (std::uint32_t seen = env_.bell().count(); !done() && env_.now() < deadline;
         seen = env_.bell().count()) {
      env_.bell().wait(seen, kTick);
    }
  };
  for (std::size_t rank = 0; rank < size(); ++rank) send(rank, Says::bye, {});
  for (End& end : ends_) await_bell([&] { return flush(end); });
  engine_->drain();
  await_bell([&] { return engine_->drained(); });
  env_.stop();
  pulsing_.reset();
  for (End& end : ends_) {
    const std::lock_guard lock(end.sending);
    end.link.reset();
    end.backlog.clear();
  }
  engine_.reset();
  const Lock lock(mutex_);
  for (End& end : ends_) end.gone = true;
  changed_.notify_all();
}

}  // namespace libatoll::islands
