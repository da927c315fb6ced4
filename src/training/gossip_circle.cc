#include "training/gossip_circle.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/log.h"

namespace libatoll::training {
namespace {

// Push-sum divides an update by the peer's weight, so this bounds the size of a step.
constexpr double kLeastWeight = 0.5;
constexpr double kLeastShare = 1.0 / 64;
// A neighbor that has not taken a share for so many exchanges is left out of the graph until it
// does.
constexpr std::int64_t kExchangesUntilAsleep = 16;
constexpr net::Duration kTimeUntilLapse = std::chrono::milliseconds(300);
// After so many, the round comes anyway, and a peer that still waits in its collective gets
// Mismatch.
constexpr int kMostLapsedSteps = 64;
constexpr int kMostBarrenExchanges = 10;
constexpr const char* kDropped = "its update holds NaN or infinity, or is too large";

}  // namespace

void check_graph(const topology::Topology& graph, GossipMethod method, int peers) {
  const bool corrects =
      method == GossipMethod::exact_diffusion || method == GossipMethod::gradient_tracking;
  if (corrects && !graph.is_symmetric(peers)) {
    throw std::invalid_argument(
        fmt::format("{} needs a symmetric topology, and {} is not for {} peers", to_string(method),
                    graph.description(), peers));
  }
  if (!graph.is_doubly_stochastic(peers) && method != GossipMethod::push_sum) {
    throw std::invalid_argument(fmt::format(
        "the columns of {} do not sum to 1, so some peers' data would count for more. Use weights "
        "whose columns do, or the method push-sum",
        graph.description()));
  }
}

Circle::Circle(Session& session, SharedModel& model, const GossipOptions& options)
    : session_(session),
      model_(model),
      options_(options),
      screen_(Screen::of(options)),
      mixer_(model.tensors().with(Role::trained), options, session.pool()),
      post_(session, mixer_.form(), mixer_.arrays()),
      graph_(options.topology) {}

void Circle::draw_graph() {
  std::vector<int> slots(peers_.size());
  std::ranges::transform(peers_, slots.begin(), [this](PeerId id) { return members_.at(id).slot; });
  graph_ = options_.topology.among(slots);
}

topology::Neighborhood Circle::neighbors() {
  const auto rank = std::ranges::find(peers_, session_.self().id) - peers_.begin();
  return graph_.at(static_cast<int>(rank), static_cast<int>(peers_.size()), exchanges_);
}

void Circle::locate() {
  model_.locate();
  mixer_.bind(model_.tensors().with(Role::trained));
}

// A commit that is repeated to a peer may name it by an id that it no longer has, or name peers who
// have gone since. Another round is then on its way.
void Circle::open(const coordinator::Commit& commit, std::int64_t exchanges) {
  peers_ = commit.lineup.trainers;
  members_.clear();
  for (const coordinator::Member& member : session_.view().members) members_[member.id] = member;
  if (std::ranges::count(peers_, session_.self().id) == 0 ||
      !std::ranges::all_of(peers_, [this](PeerId id) { return members_.contains(id); })) {
    peers_.clear();
  }
  lineup_ = peers_;
  pushed_at_.clear();
  has_sleepers_ = false;
  lapsed_steps_ = 0;
  post_.open(commit.epoch, peers_);
  exchanges_ = exchanges;
  weight_ = 1;
  prepared_ = false;
  locate();
  own_ = post_.blank();
  own_->idle = false;
  mixer_.restart(*own_);
  model_.tensors().written();
  if (peers_.empty()) return;
  draw_graph();
  check_graph(graph_, *options_.method, static_cast<int>(peers_.size()));
  look_ahead();
}

void Circle::repair() {
  idle_ = true;
  if (std::has_single_bit(++repairs_)) {
    log::warning("{} dropped its update, which held NaN or infinity or was too large{}",
                 session_.self().name, repairs_ > 1 ? fmt::format(" ({} so far)", repairs_) : "");
  }
  model_.repair();
  model_.mend_buffers();
}

void Circle::transform() {
  idle_ = false;
  if (options_.transform) mixer_.transform();
}

void Circle::prepare(bool outer_step) {
  const std::shared_ptr<Rumor> next = post_.blank();
  const double scale = 1 / std::max(weight_, has_sleepers_ ? 1 : kLeastWeight);
  if (!mixer_.prepare({scale, outer_step}, *next)) {
    mixer_.drop_update(*own_);
    repair();
    if (!mixer_.prepare({}, *next)) throw Error("the parameters are too large to be mixed");
  }
  next->idle = idle_;
  own_ = next;
}

void Circle::look_ahead() {
  if (options_.method == GossipMethod::push_sum) return;
  const topology::Neighborhood next = neighbors();
  for (const topology::Edge& edge : next.in) post_.request(peers_[edge.rank]);
  if (overlaps()) tell(next);
}

void Circle::tell(const topology::Neighborhood& neighbors) {
  for (const topology::Edge& edge : neighbors.out) post_.send(peers_[edge.rank], {own_});
}

// It is then in a call that this peer makes only after the exchange, as when it has skipped a step.
bool Circle::waits_elsewhere(PeerId id) {
  const Port* const port = session_.port(id);
  return !post_.is_arriving(id) && port != nullptr && port->holds_collective(session_.view().epoch);
}

bool Circle::ends_lapse() {
  prepared_ = false;
  return std::cmp_greater(session_.position().sequence, post_.lapsed_until()) ||
         ++lapsed_steps_ > kMostLapsedSteps;
}

// It also waits for a neighbor that has fallen behind, whose rumors would pile up here.
bool Circle::listen(const topology::Neighborhood& neighbors, const std::function<bool()>& gives_way,
                    Heard& heard) {
  std::vector<PeerId> awaited;
  net::Duration since = session_.env().now();
  const auto is_stuck = [&] {
    const auto elsewhere = [this](PeerId id) { return waits_elsewhere(id); };
    const auto entered = [this](PeerId id) {
      return !post_.has_closed(id) && session_.has_entered(id);
    };
    if (std::ranges::none_of(awaited, elsewhere) && std::ranges::none_of(peers_, entered))
      since = session_.env().now();
    return session_.env().now() - since > kTimeUntilLapse;
  };
  session_.drive(
      [&] {
        awaited.clear();
        for (const topology::Edge& edge : neighbors.in) {
          if (!post_.has(peers_[edge.rank])) awaited.push_back(peers_[edge.rank]);
        }
        for (const topology::Edge& edge : neighbors.out) {
          if (post_.unsent(peers_[edge.rank]) > 1) awaited.push_back(peers_[edge.rank]);
        }
        if (awaited.empty() || gives_way() || has_lapsed()) return Session::Progress::done;
        if (!is_stuck()) return Session::Progress::none;
        post_.lapse(static_cast<std::int64_t>(session_.position().sequence));
        return Session::Progress::done;
      },
      [&] {
        std::vector<std::string_view> names(awaited.size());
        std::ranges::transform(awaited, names.begin(), [this](PeerId id) {
          return std::string_view(members_.at(id).name);
        });
        return fmt::format("its neighbors {}", fmt::join(names, ", "));
      });
  if (!awaited.empty()) return false;
  // Many steps may have made up a difference by themselves, and the whole of it would overshoot.
  const double damping = overlaps() && *options_.sync_every > 1 ? 0.5 : 1;
  for (const topology::Edge& edge : neighbors.in) {
    heard.from.push_back(peers_[edge.rank]);
    heard.voices.push_back({post_.take(peers_[edge.rank]).rumor, damping * edge.weight});
  }
  return true;
}

void Circle::find_awake() {
  std::vector<PeerId> awake;
  has_sleepers_ = false;
  for (const PeerId id : lineup_) {
    const auto pushed = pushed_at_.find(id);
    const bool sleeps = pushed != pushed_at_.end() && post_.untaken(id) > 0 &&
                        exchanges_ - pushed->second > kExchangesUntilAsleep;
    has_sleepers_ |= sleeps;
    if (!sleeps && !post_.has_closed(id)) awake.push_back(id);
  }
  if (std::exchange(peers_, awake) != awake) draw_graph();
}

// Any shares keep the sum, so peers need not agree on the graph, and a neighbor that has yet to
// take its last share is passed over. Sleepers keep weight from the rest, who must mix with less.
void Circle::push() {
  find_awake();
  topology::Neighborhood around = neighbors();
  double column = around.self;
  for (const topology::Edge& edge : around.out) column += edge.weight;
  std::erase_if(around.out,
                [this](const auto& edge) { return post_.untaken(peers_[edge.rank]) > 0; });
  double wanted = 0;
  for (const topology::Edge& edge : around.out) wanted += weight_ * edge.weight / column;
  const double given = std::min(wanted, weight_ - kLeastWeight / (has_sleepers_ ? 2 : 1));
  if (given < std::min(wanted, kLeastShare) || given <= 0) return;
  const double scale = weight_ / column * given / wanted;
  for (const topology::Edge& edge : around.out) {
    const auto share = static_cast<float>(scale * edge.weight);
    if (share == 0) continue;
    post_.send(peers_[edge.rank], {own_, share});
    weight_ -= share;
    pushed_at_[peers_[edge.rank]] = exchanges_;
  }
}

Circle::Heard Circle::gather() {
  Heard heard;
  for (const auto& [id, member] : members_) {
    while (post_.has(id)) {
      auto [rumor, share] = post_.take(id);
      heard.from.push_back(id);
      heard.voices.push_back({std::move(rumor), share});
      weight_ += share;
    }
  }
  for (Mixer::Voice& voice : heard.voices) voice.weight /= weight_;
  return heard;
}

Round Circle::combine(Heard heard) {
  Round done;
  std::vector<Screen::Judgment> judgments(heard.voices.size());
  if (screen_ && !heard.voices.empty()) {
    const Subject subject{[this] {
                            locate();
                            return model_.tensors().with(Role::trained);
                          },
                          [this] { model_.tensors().written(); }};
    model_.tensors().written();
    judgments = screen_->judge(mixer_, *own_, heard.voices, subject, session_);
    locate();
  }
  std::vector<Mixer::Voice> kept;
  for (std::size_t i = 0; i < judgments.size(); ++i) {
    const std::string& name = members_.at(heard.from[i]).name;
    const auto [factor, score] = judgments[i];
    if (screen_ && std::isfinite(score)) done.scores[name] = score;
    if (factor > 0) kept.push_back({heard.voices[i].rumor, factor * heard.voices[i].weight});
    if (heard.voices[i].rumor->idle) {
      done.rejected[name] = kDropped;
    } else if (factor > 0) {
      done.contributors.push_back(name);
    } else {
      done.rejected[name] = fmt::format("its score, {:.3g}, is too low", score);
    }
  }

  // Where the rumor went out ahead, this is the first look at the update.
  const std::shared_ptr<Rumor> next = overlaps() ? post_.blank() : nullptr;
  for (int tries = 0; !mixer_.combine(*own_, kept, next.get()); ++tries) {
    if (tries == 2) throw Error("the parameters are too large to be mixed");
    mixer_.revert(*own_);
    tries == 0 ? repair() : kept.clear();
  }
  if (next) (own_ = next)->idle = idle_;
  prepared_ = false;
  idle_ ? void(done.rejected[session_.self().name] = kDropped)
        : void(done.contributors.insert(done.contributors.begin(), session_.self().name));
  return done;
}

void Circle::watch_for_divergence(const Heard& heard) {
  const auto is_idle = [](const Mixer::Voice& voice) { return voice.rumor->idle; };
  if (!idle_ || !std::ranges::all_of(heard.voices, is_idle)) {
    barren_exchanges_ = 0;
  } else if ((!heard.voices.empty() || size() == 1) &&
             ++barren_exchanges_ >= kMostBarrenExchanges) {
    throw Error(fmt::format("{} exchanges in a row had no usable update ({}: {})",
                            barren_exchanges_, session_.self().name, kDropped));
  }
}

std::optional<Round> Circle::exchange(const std::function<bool()>& gives_way) {
  post_.resume();
  locate();
  transform();
  // A compressed rumor is too coarse to go back to, so the start must outlive a bad update.
  if (overlaps() && options_.compression != Compression::none && !mixer_.is_sound()) {
    mixer_.drop_update(*own_);
    repair();
  }
  if (!overlaps())
    prepare(options_.method == GossipMethod::diloco && exchanges_ >= *options_.outer_warmup);
  prepared_ = true;
  Heard heard;
  if (options_.method == GossipMethod::push_sum) {
    push();
    session_.poll();
    session_.mailbox().pump(false, false);
    heard = gather();
  } else {
    const topology::Neighborhood around = neighbors();
    if (!overlaps()) tell(around);
    if (!listen(around, gives_way, heard)) {
      model_.tensors().written();
      return std::nullopt;
    }
  }
  Round done = combine(heard);
  done.number = ++exchanges_;
  model_.tensors().written();
  watch_for_divergence(heard);
  look_ahead();
  session_.mailbox().pump(false, false);
  done.bytes_sent = post_.take_bytes_sent();
  return done;
}

// A round would drop a model that is not finite, and with it all the work since the last one.
void Circle::close(std::int64_t step) {
  post_.resume();
  post_.close(step);
  locate();
  if (!prepared_) transform();
  if (!prepared_ || overlaps()) prepare(false);
  prepared_ = true;
  model_.mend_buffers();
  model_.tensors().written();
  lineup_.clear();
}

double Circle::drain(Wire& wire, std::span<const std::uint64_t> counts) {
  const std::vector<PeerId> ids = wire.participants();
  wire.drive([&] {
    const bool moved = session_.mailbox().pump(false, false);
    for (std::size_t rank = 0; rank < ids.size(); ++rank) {
      if (post_.expects(ids[rank], counts[rank]))
        return moved ? Wire::Progress::some : Wire::Progress::none;
    }
    return Wire::Progress::done;
  });
  if (Heard heard = gather(); !heard.voices.empty()) {
    locate();
    mixer_.restart(*(own_ = post_.blank()));
    combine(std::move(heard));
    model_.tensors().written();
    model_.locate();
  }
  return weight_;
}

}  // namespace libatoll::training
