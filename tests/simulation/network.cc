// The simulated hosts' streams: delay, bandwidth, bounded buffers, cuts and resets.

#include <algorithm>
#include <utility>

#include "simulation/firewall.h"
#include "simulation/world.h"

namespace libatoll::sim {

using namespace std::chrono_literals;

// One direction of a stream.
struct Pipe : std::enable_shared_from_this<Pipe> {
  struct Segment {
    Duration sent;
    Duration due;
    std::vector<std::byte> bytes;  // Empty for the end.
  };

  Pipe(Host& from, Host& to) : writer(from), reader(to), world(from.world()) {}

  static void notify(Host& host, const std::weak_ptr<Task>& watcher) {
    host.post([watcher] {
      if (const auto ready = watcher.lock()) Task{*ready}();
    });
  }

  void push(std::span<const std::byte> bytes) {
    const auto sending =
        net::from_seconds(static_cast<double>(bytes.size()) / world.bytes_per_second);
    Duration& busy_until = world.busy_until(writer, reader);
    busy_until = std::max(busy_until, world.now()) + sending;
    const Duration due = busy_until + world.between(world.latency, 2 * world.latency);
    in_flight.push_back({busy_until, due, {bytes.begin(), bytes.end()}});
    held += bytes.size();
    if (in_flight.size() == 1) deliver_after(due - world.now());
  }

  void deliver_after(Duration delay) {
    world.schedule(delay, [self = shared_from_this()] { self->deliver(); });
  }

  void deliver() {
    if (muted || world.is_cut(writer, reader)) return deliver_after(200ms);
    while (!in_flight.empty() && in_flight.front().due <= world.now()) {
      ended |= in_flight.front().bytes.empty();
      delivered += in_flight.front().bytes.size();
      if (!ended) arrived.push_back(std::move(in_flight.front().bytes));
      in_flight.pop_front();
    }
    notify(reader, readable);
    if (!in_flight.empty()) deliver_after(in_flight.front().due - world.now());
  }

  net::Traffic traffic() const {
    const Duration queue = std::max(world.busy_until(writer, reader) - world.now(), Duration{});
    net::Traffic traffic{.least_round_trip = 2 * world.latency,
                         .round_trip = 3 * world.latency + queue,
                         .delivered = delivered,
                         .window = world.window,
                         .pace = world.bytes_per_second};
    for (const Segment& segment : in_flight) {
      (segment.sent > world.now() ? traffic.unsent : traffic.in_flight) += segment.bytes.size();
    }
    return traffic;
  }

  // What was on its way is lost.
  void reset() {
    for (Segment& segment : in_flight) segment.bytes.clear();
    push({});
  }

  Host& writer;
  Host& reader;
  World& world;
  std::deque<Segment> in_flight;
  std::deque<std::vector<std::byte>> arrived;
  std::size_t offset = 0;  // In the first that has arrived.
  std::size_t held = 0;
  std::uint64_t delivered = 0;
  bool muted = false;
  bool abandoned = false;  // By its reader.
  bool ended = false;
  bool writer_waits = false;
  std::weak_ptr<Task> readable;
  std::weak_ptr<Task> writable;
};

namespace {

std::map<const Host*, Firewall::Kind>& firewalls() {
  static std::map<const Host*, Firewall::Kind> standing;
  return standing;
}

bool is_behind(const Host* host, Firewall::Kind kind) {
  const auto found = firewalls().find(host);
  return found != firewalls().end() && found->second == kind;
}

class SimStream final : public net::Stream {
 public:
  SimStream(std::shared_ptr<Pipe> in, std::shared_ptr<Pipe> out, std::string own,
            std::string fingerprint)
      : in_(std::move(in)),
        out_(std::move(out)),
        own_(std::move(own)),
        fingerprint_(std::move(fingerprint)) {}

  // As in TCP, closing with bytes unread resets the stream.
  ~SimStream() override {
    in_->abandoned = true;
    in_->held > 0 ? out_->reset() : end_writing();
  }

  void watch(Task ready) override {
    in_->readable = out_->writable = ready_ = std::make_shared<Task>(std::move(ready));
  }

  std::size_t read(std::span<std::byte> into) override {
    Pipe& pipe = *in_;
    if (pipe.arrived.empty())
      return pipe.ended ? throw net::StreamClosed("its connection closed") : 0;
    const auto first = std::span{pipe.arrived.front()}.subspan(pipe.offset);
    const std::size_t bytes = std::min(first.size(), into.size());
    std::copy_n(first.begin(), bytes, into.begin());
    pipe.offset = bytes == first.size() ? 0 : pipe.offset + bytes;
    if (pipe.offset == 0) pipe.arrived.pop_front();
    pipe.held -= bytes;
    if (std::exchange(pipe.writer_waits, false)) Pipe::notify(pipe.writer, pipe.writable);
    return bytes;
  }

  std::size_t write(std::span<const std::byte> from) override {
    if (out_->abandoned && in_->ended) throw net::StreamClosed("its connection closed");
    World& world = out_->world;
    std::size_t bytes = std::min(from.size(), world.window - std::min(world.window, out_->held));
    out_->writer_waits = bytes == 0;
    if (bytes == 0) return 0;
    if (world.between(0, 7) == 0) bytes = world.between(1, static_cast<std::int64_t>(bytes));
    out_->push(from.first(bytes));
    world.note_write(bytes);
    return bytes;
  }

  void end_writing() override { out_->push({}); }

  // Each end shows its fingerprint, and the server only once it has seen the client's.
  void nest(net::Side side) override {
    side_ = side;
    shown_ = seen_ = 0;
  }

  bool handshake() override {
    const auto show = [this] {
      return complete(shown_, std::as_bytes(std::span{own_}), &SimStream::write);
    };
    const auto see = [this] {
      return complete(seen_, std::as_writable_bytes(std::span{fingerprint_}), &SimStream::read);
    };
    return side_ == net::Side::client ? show() && see() : see() && show();
  }

  const std::string& fingerprint() const override { return fingerprint_; }
  net::Traffic traffic() const override { return out_->traffic(); }

 private:
  template <class Bytes>
  bool complete(std::size_t& done, Bytes bytes, std::size_t (SimStream::*move)(Bytes)) {
    for (std::size_t moved = 1; done < bytes.size() && moved > 0; done += moved) {
      moved = (this->*move)(bytes.subspan(done));
    }
    return done == bytes.size();
  }

  std::shared_ptr<Pipe> in_;
  std::shared_ptr<Pipe> out_;
  std::string own_;
  std::string fingerprint_;
  std::shared_ptr<Task> ready_;
  net::Side side_ = net::Side::client;
  std::size_t shown_ = 0;
  std::size_t seen_ = 0;
};

}  // namespace

Firewall::Firewall(const Host& host, Kind kind) : host_(host) { firewalls()[&host] = kind; }
Firewall::~Firewall() { firewalls().erase(&host_); }

void Host::crash() {
  crashed_ = true;
  for (const auto& weak : pipes_) {
    if (const auto pipe = weak.lock()) pipe->reset();
  }
}

void Host::reset_streams_to(const Host& other) {
  for (const auto& weak : pipes_) {
    const auto pipe = weak.lock();
    if (pipe && (&pipe->reader == &other || &pipe->writer == &other)) pipe->reset();
  }
}

std::vector<std::shared_ptr<Pipe>> Host::pipes_to(const Host& other) const {
  std::vector<std::shared_ptr<Pipe>> found;
  for (const auto& weak : pipes_) {
    auto pipe = weak.lock();
    if (pipe && &pipe->reader == &other) found.push_back(std::move(pipe));
  }
  return found;
}

void Host::reset_stream_to(const Host& other, std::size_t number) const {
  pipes_to(other).at(number)->reset();
}

void Host::mute_stream_to(const Host& other, std::size_t number) const {
  pipes_to(other).at(number)->muted = true;
}

std::unique_ptr<net::Listener> Host::listen(
    const net::Address&, const net::Identity& identity,
    std::function<void(std::unique_ptr<net::Stream>)> accept) {
  struct SimListener : net::Listener {
    std::vector<net::Address> addresses() const override { return {address}; }
    net::Address address;
    std::shared_ptr<Port> port;
  };
  auto listener = std::make_unique<SimListener>();
  listener->address = {name_, 1};
  port_ = listener->port = std::make_shared<Port>(Port{identity.fingerprint, std::move(accept)});
  return listener;
}

net::Dialed Host::connect(Host* target, const net::Identity& identity,
                          const std::string& fingerprint) {
  const auto port = target != nullptr ? target->port_.lock() : nullptr;
  if (!port || crashed_ || target->crashed_ || is_behind(target, Firewall::Kind::refusing))
    return {.error = "Connection refused"};
  if (port->fingerprint != fingerprint)
    return {.error = "it has another key", .wrong_identity = true};

  const auto there = std::make_shared<Pipe>(*this, *target);
  const auto back = std::make_shared<Pipe>(*target, *this);
  for (Host* end : {this, target}) end->pipes_.insert(end->pipes_.end(), {there, back});
  auto theirs = std::make_shared<std::unique_ptr<net::Stream>>(
      std::make_unique<SimStream>(there, back, fingerprint, identity.fingerprint));
  target->on_loop(world_.latency, [weak = target->port_, theirs] {
    if (const auto listening = weak.lock()) listening->accept(std::move(*theirs));
  });
  return {std::make_unique<SimStream>(back, there, identity.fingerprint, fingerprint)};
}

std::unique_ptr<net::Pending> Host::dial(const std::vector<net::Address>& addresses,
                                         const net::Identity& identity,
                                         const std::string& fingerprint, Duration limit,
                                         std::function<void(net::Dialed)> done) {
  Host* target = addresses.empty() ? nullptr : world_.find(addresses[0].host);
  struct Dial : net::Pending {
    std::unique_ptr<net::Pending> timer;
    Task attempt;
  };
  auto dial = std::make_unique<Dial>();
  // As TCP does, it tries again while the way is cut.
  dial->attempt = [=, this, self = dial.get(), deadline = now() + limit, done = std::move(done)] {
    if (target == nullptr ||
        !(world_.is_cut(*this, *target) || is_behind(target, Firewall::Kind::dropping)))
      return done(connect(target, identity, fingerprint));
    if (now() >= deadline) return done({.error = "no answer"});
    self->timer = after(200ms, self->attempt);
  };
  dial->timer = after(world_.between(3 * world_.latency, 6 * world_.latency), dial->attempt);
  return dial;
}

}  // namespace libatoll::sim
