#include "coordinator/server.h"

#include <openssl/crypto.h>

#include "atoll/error.h"
#include "base/log.h"

namespace libatoll::coordinator {
namespace {

constexpr auto kHelloTime = std::chrono::seconds(10);
// Of connections that have shown no valid invite. The oldest makes room.
constexpr std::size_t kMostStrangers = 256;

bool same_secret(const std::string& a, const std::string& b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

net::Frame frame_of(const ToPeer& message) { return net::Frame::of_text(encode(message)); }

}  // namespace

Server::Server(net::Env& env, ServerOptions options)
    : env_(env), options_(std::move(options)), store_(env, options_.folder) {
  std::optional<Seat> seat = store_.load_seat();
  if (!seat) seat = Seat{env_.make_identity()};
  std::optional<Ledger> ledger = store_.load_ledger();
  if (!ledger) ledger = Ledger{.run_id = env_.random_hex(8)};
  if (!options_.names.empty()) ledger->slots.clear();
  for (int slot = 0; const std::string& name : options_.names) ledger->slots[name] = slot++;
  const std::optional<Invite> earlier = store_.load_invite();

  net::Address address = options_.listen;
  if (address.port == 0) address.port = seat->port;
  listener_ = env_.listen(address, seat->identity, [this](std::unique_ptr<net::Stream> stream) {
    accept(std::move(stream));
  });
  invite_.addresses = listener_->addresses();
  seat->port = invite_.addresses.front().port;
  if (const auto& advertise = options_.advertise) {
    invite_.addresses = {{advertise->host, advertise->port != 0 ? advertise->port : seat->port}};
  }
  invite_.fingerprint = seat->identity.fingerprint;
  const bool still_valid = earlier && earlier->fingerprint == invite_.fingerprint;
  invite_.secret = still_valid ? earlier->secret : env_.random_hex(16);

  store_.save(*seat);
  store_.save(*ledger);
  store_.save(invite_);
  machine_ = std::make_unique<Machine>(options_.settings, std::move(*ledger));
}

void Server::accept(std::unique_ptr<net::Stream> stream) {
  if (strangers_.size() == kMostStrangers) drop(*strangers_.begin(), "too many strangers");
  const PeerId id = ++last_id_;
  strangers_.insert(id);
  Connection& connection = connections_[id];
  connection.deadline = env_.after(kHelloTime, [this, id] { drop(id, "it showed no invite"); });
  connection.channel = net::Channel::open(
      env_, std::move(stream), {kMaxHelloBytes, kHelloTime},
      {.frame = [this, id](const net::Frame& frame) { receive(id, frame); },
       .closed = [this, id](const std::string& reason) { drop(id, reason); },
       .farewell = [](const std::string& reason) { return frame_of(removal(reason)); }});
}

void Server::receive(PeerId id, const net::Frame& frame) {
  FromPeer message;
  try {
    message = decode_from_peer(frame.text());
  } catch (const Error& error) {
    return drop(id, error.what());
  }
  auto* hello = std::get_if<Hello>(&message);
  if (connections_.at(id).admitted == (hello != nullptr)) return drop(id, "it broke the protocol");
  if (hello != nullptr) return greet(id, std::move(*hello));
  carry_out(machine_->on_message(id, std::move(message)));
}

void Server::greet(PeerId id, Hello hello) {
  std::string refusal;
  if (hello.version != kProtocolVersion) {
    refusal = fmt::format(
        "this peer speaks protocol version {} and the coordinator version {}; install the same "
        "version of Atoll on both",
        hello.version, kProtocolVersion);
  } else if (!same_secret(hello.secret, invite_.secret)) {
    refusal =
        "the coordinator does not accept this invite: it is wrong or was revoked. Ask for "
        "the current one";
  }
  if (!refusal.empty()) {
    log::info("refused a connection: {}", refusal);
    return send_last(id, {0, Failure::refused, refusal});
  }

  Connection& connection = connections_.at(id);
  connection.admitted = true;
  connection.deadline.reset();
  strangers_.erase(id);
  connection.channel->set_limits({kMaxMessageBytes, net::from_seconds(options_.settings.silence)});
  hello.contact.fingerprint = connection.channel->fingerprint();
  carry_out(machine_->on_message(id, std::move(hello)));
}

void Server::drop(PeerId id, const std::string& reason) {
  const Connection connection = std::move(connections_.extract(id).mapped());
  strangers_.erase(id);
  connection.channel->close();
  if (connection.admitted) carry_out(machine_->on_lost(id, reason));
  when_idle(std::exchange(on_idle_, nullptr));
}

void Server::when_idle(net::Task task) {
  on_idle_ = std::move(task);
  if (connections_.empty() && on_idle_) std::exchange(on_idle_, nullptr)();
}

void Server::send_last(PeerId id, const Dismissal& dismissal) {
  net::Channel& channel = *connections_.at(id).channel;
  channel.send(frame_of(dismissal));
  channel.finish();
}

void Server::carry_out(const Output& output) {
  if (!listener_) return;
  try {
    if (output.store) store_.save(machine_->ledger());
  } catch (const Error& error) {
    listener_.reset();
    const std::string reason = std::string("the coordinator stopped: ") + error.what();
    for (const auto& [id, connection] : connections_) send_last(id, {0, Failure::error, reason});
    if (options_.on_failure) options_.on_failure(reason);
    return;
  }

  for (const auto& [id, message] : output.messages) {
    const auto found = connections_.find(id);
    if (found != connections_.end()) found->second.channel->send(frame_of(message));
  }
  for (const PeerId id : output.disconnect) {
    const auto found = connections_.find(id);
    if (found != connections_.end()) found->second.channel->finish();
  }
  for (const Output::Timer& timer : output.timers) {
    timers_[timer.run] = env_.after(net::from_seconds(timer.seconds), [this, run = timer.run] {
      carry_out(machine_->on_timer(run));
    });
  }
  for (const Output::Note& note : output.notes) {
    log::write(note.warning ? log::Level::warning : log::Level::info, note.text);
  }
}

}  // namespace libatoll::coordinator
