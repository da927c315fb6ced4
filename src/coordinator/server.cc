#include "coordinator/server.h"

#include <ctime>

#include "atoll/error.h"
#include "base/log.h"
#include "coordinator/grants.h"

namespace libatoll::coordinator {
namespace {

constexpr auto kHelloTime = std::chrono::seconds(10);
// Of connections that have shown no valid invite. The oldest makes room.
constexpr std::size_t kMostStrangers = 1024;
// Peers give up a coordinator that has been silent for 0.7 of the silence at the soonest.
constexpr double kShareOfSilenceAsleep = 0.6;

// Of what a guest has not read.
constexpr std::size_t kMostUnsentToAGuest = 1 << 20;
constexpr const char* kLaunchNonce = "0";

net::Frame frame_of(const ToPeer& message) { return net::Frame::of_text(encode(message)); }

}  // namespace

bool Server::Allowance::spend(net::Duration now) {
  left = std::min(most, left + per_second * net::seconds(now - std::exchange(counted, now)));
  if (left < 1) return false;
  left -= 1;
  return true;
}

Server::Server(net::Env& env, ServerOptions options)
    : env_(env),
      options_(std::move(options)),
      store_(options_.shelf ? options_.shelf : folder_shelf(env, options_.folder)) {
  std::optional<Seat> seat = store_.load_seat();
  if (!seat) seat = Seat{env_.make_identity()};
  std::optional<Ledger> ledger = store_.load_ledger();
  if (!ledger) ledger = Ledger{.run_id = env_.random_hex(8)};
  if (!options_.names.empty()) {
    ledger->slots.clear();
    for (const std::string& name : options_.names) ledger->holders.erase(name);
    ledger->present.clear();  // The peers of an earlier launch ended with it.
  }
  for (int slot = 0; const std::string& name : options_.names) ledger->slots[name] = slot++;
  const std::optional<Invite> earlier = store_.load_invite();

  net::Address address = options_.listen;
  if (address.port == 0) address.port = seat->port;
  listener_ = env_.listen(address, seat->identity, [this](std::unique_ptr<net::Stream> stream) {
    accept(std::move(stream));
  });
  seat->port = listener_->addresses().front().port;
  invite_.addresses = listener_->advertised(options_.advertise);
  invite_.fingerprint = seat->identity.fingerprint;
  const bool still_valid = earlier && earlier->fingerprint == invite_.fingerprint;
  invite_.secret = still_valid ? earlier->secret : env_.random_hex(16);

  if (!still_valid) ledger->closed.clear();
  for (const std::string& name : options_.settings.guests)
    claim_name(*ledger, name, *read_grant(guest_invite().secret, invite_));
  own_addresses_ = invite_.addresses.size();

  store_.save(*seat);
  store_.save(invite_);
  if (options_.shelf) Store(folder_shelf(env_, options_.folder)).save(invite_);
  start_machine(*std::move(ledger));
  watch_clock();
}

Invite Server::guest_invite() const {
  return derive_invite(invite_, {.guest = true}, kLaunchNonce);
}

void Server::start_machine(Ledger ledger) {
  ++ledger.starts;
  store_.save(ledger);
  awake_at_ = env_.now();
  machine_ = std::make_unique<Machine>(options_.settings, std::move(ledger));
  carry_out(machine_->start());
  for (const std::string& name : ended_) carry_out(machine_->on_process_ended(name));
}

void Server::watch_clock() {
  ticking_ = env_.after(net::from_seconds(options_.settings.silence / 10), [this] {
    has_slept();
    if (listener_) watch_clock();
  });
}

// The peers of a coordinator that was frozen have hung up on it, and are not lost for that. It
// starts anew, so that they can come back.
bool Server::has_slept() {
  const double asleep = net::seconds(env_.now() - std::exchange(awake_at_, env_.now()));
  if (!listener_ || asleep < kShareOfSilenceAsleep * options_.settings.silence) return false;
  log::warning("the coordinator stood still for {:.1f} s; waiting for its peers to return", asleep);
  close_all();
  guard([this] { start_machine(machine_->ledger()); });
  return true;
}

void Server::close_all() {
  for (const auto& [call, connection] : connections_) {
    connection.channel->close();
    if (connection.peer != 0) relay_.dismiss(connection.channel->fingerprint());
  }
  connections_.clear();
  calls_.clear();
  strangers_.clear();
  unstored_.clear();
  timers_.clear();
}

void Server::on_process_ended(const std::string& name) {
  has_slept();
  ended_.push_back(name);
  carry_out(machine_->on_process_ended(name));
}

void Server::set_standbys(const std::vector<net::Address>& standbys) {
  invite_.addresses.resize(own_addresses_);
  invite_.addresses.insert(invite_.addresses.end(), standbys.begin(), standbys.end());
  if (!guard([this] { Store(folder_shelf(env_, options_.folder)).save(invite_); })) return;
  for (const auto& [id, call] : calls_) send_addresses(call);
}

void Server::send_addresses(Call call) {
  Addresses news;
  for (const net::Address& one : invite_.addresses) news.addresses.push_back(one.to_string());
  connections_.at(call).channel->send(frame_of(news));
}

void Server::accept(std::unique_ptr<net::Stream> stream) {
  has_slept();
  if (strangers_.size() == kMostStrangers) drop(*strangers_.begin(), "too many strangers");
  const Call call = ++last_call_;
  strangers_.insert(call);
  Connection& connection = connections_[call];
  connection.deadline = env_.after(kHelloTime, [this, call] { drop(call, "it showed no invite"); });
  // It gets no heartbeats, which would tell one whose request was lost to go on waiting.
  connection.channel = net::Channel::open(
      env_, std::move(stream), {kMaxHelloBytes, kHelloTime, false},
      {.frame = [this, call](const net::Frame& frame) { receive(call, frame); },
       .closed = [this, call](const std::string& reason) { drop(call, reason); },
       .farewell = [](const std::string& reason) { return frame_of(removal(reason)); }});
}

void Server::receive(Call call, const net::Frame& frame) {
  if (has_slept()) return;
  if (frame.header().kind == net::Kind::tunnel && strangers_.erase(call) > 0) {
    relay_.serve(connections_.extract(call).mapped().channel, frame,
                 net::from_seconds(options_.settings.silence));
    return when_idle(std::exchange(on_idle_, nullptr));
  }
  if (auto& messages = connections_.at(call).messages; messages && !messages->spend(env_.now())) {
    log::warning("dropped a guest that floods the coordinator");
    return send_last(call, removal("it floods the coordinator", Failure::refused));
  }
  FromPeer message;
  try {
    message = decode_from_peer(frame.text());
  } catch (const Error& error) {
    return drop(call, error.what());
  }
  auto* hello = std::get_if<Hello>(&message);
  const PeerId id = connections_.at(call).peer;
  if ((id != 0) == (hello != nullptr)) return drop(call, "it broke the protocol");
  if (hello != nullptr) return greet(call, std::move(*hello));
  carry_out(machine_->on_message(id, std::move(message)));
}

void Server::greet(Call call, Hello hello) {
  std::string refusal;
  const std::optional<Grant> grant = read_grant(hello.secret, invite_);
  if (hello.version != kProtocolVersion) {
    refusal = fmt::format(
        "this peer speaks protocol version {} and the coordinator version {}; install the same "
        "version of Atoll on both",
        hello.version, kProtocolVersion);
  } else if (!grant) {
    refusal =
        "the coordinator does not accept this invite: it is wrong or was revoked. Ask for "
        "the current one";
  }
  if (!refusal.empty()) {
    log::info("refused a connection: {}", refusal);
    return send_last(call, {0, Failure::refused, refusal});
  }

  hello.grant = *grant;
  if (hello.name.empty()) hello.name = grant->name;
  if (grant->guest && !guest_arrivals_.spend(env_.now()))
    return send_last(call, removal("too many guests are connecting at once"));
  hello.contact.fingerprint = connections_.at(call).channel->fingerprint();
  const std::string& key = hello.contact.fingerprint;
  PeerId id = machine_->expects(key);
  if (const auto old = calls_.find(id != 0 ? id : hello.resumes);
      old != calls_.end() && connections_.at(old->second).channel->fingerprint() == key) {
    drop(old->second, "it lost its connection");
    if (!connections_.contains(call)) return;
  }
  // A key never gets a second id: the others may know it by the first, though it has not heard
  // that.
  if (id == 0 && hello.repeated)
    return send_last(call, removal("it lost its connection to the coordinator"));
  if (id == 0 && grant->expires != 0 && std::time(nullptr) >= grant->expires)
    return send_last(call, {0, Failure::refused, "this invite has expired. Ask for a new one"});
  if (id == 0) id = ((ledger().starts - 1) << 32) + call;

  Connection& connection = connections_.at(call);
  connection.peer = id;
  connection.deadline.reset();
  calls_[id] = call;
  grant->guest ? relay_.admit_guest(key) : relay_.admit(key);
  if (grant->guest) connection.messages = {32, 2};
  strangers_.erase(call);
  connection.channel->set_limits({grant->guest ? kMaxHelloBytes : kMaxMessageBytes,
                                  net::from_seconds(options_.settings.silence)});
  if (options_.shelf) send_addresses(call);
  carry_out(machine_->on_message(id, std::move(hello)));
}

void Server::drop(Call call, const std::string& reason) {
  if (has_slept()) return;
  const Connection connection = std::move(connections_.extract(call).mapped());
  strangers_.erase(call);
  calls_.erase(connection.peer);
  connection.channel->close();
  if (connection.peer != 0) {
    relay_.dismiss(connection.channel->fingerprint());
    carry_out(machine_->on_lost(connection.peer, reason));
  }
  when_idle(std::exchange(on_idle_, nullptr));
}

void Server::when_idle(net::Task task) {
  on_idle_ = std::move(task);
  if (connections_.empty() && on_idle_) std::exchange(on_idle_, nullptr)();
}

void Server::send_last(Call call, const Dismissal& dismissal) {
  net::Channel& channel = *connections_.at(call).channel;
  channel.send(frame_of(dismissal));
  channel.finish();
}

void Server::carry_out(Output output) {
  if (!listener_) return;
  for (const Output::Timer& timer : output.timers) {
    timers_[timer.run] = env_.after(net::from_seconds(timer.seconds), [this, run = timer.run] {
      if (!has_slept()) carry_out(machine_->on_timer(run));
    });
  }
  if (!output.store && unstored_.empty()) return announce(output);
  if (unstored_.empty()) flushing_ = env_.after({}, [this] { flush(); });
  unstored_.push_back(std::move(output));
}

void Server::flush() {
  if (has_slept() || !guard([this] { store_.save(ledger()); })) return;
  for (const Output& output : std::exchange(unstored_, {})) announce(output);
}

// Gives false, and stops the server, if the store fails.
bool Server::guard(const std::function<void()>& store) {
  if (!listener_) return false;
  try {
    store();
    return true;
  } catch (const Deposed& error) {
    listener_.reset();
    close_all();
    if (options_.on_deposed) options_.on_deposed(error.what());
  } catch (const Error& error) {
    listener_.reset();
    const std::string reason = std::string("the coordinator stopped: ") + error.what();
    for (const auto& [call, one] : connections_) send_last(call, {0, Failure::error, reason});
    if (options_.on_failure) options_.on_failure(reason);
  }
  return false;
}

void Server::announce(const Output& output) {
  for (const Output::Letter& letter : output.letters) {
    const std::string text = encode(letter.message);
    for (const auto& [id, ticket] : letter.to) {
      const auto found = calls_.find(id);
      if (found == calls_.end()) continue;
      net::Frame frame = net::Frame::of_text(text);
      frame.header().sequence = ticket;
      const Connection& connection = connections_.at(found->second);
      net::Channel& channel = *connection.channel;
      if (connection.messages && channel.blocked() && channel.queued() > kMostUnsentToAGuest)
        channel.finish();
      channel.send(std::move(frame));
    }
  }
  for (const PeerId id : output.disconnect) {
    const auto found = calls_.find(id);
    if (found != calls_.end()) connections_.at(found->second).channel->finish();
  }
  for (const Output::Note& note : output.notes) {
    log::write(note.warning ? log::Level::warning : log::Level::info, note.text);
  }
}

}  // namespace libatoll::coordinator
