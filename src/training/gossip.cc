#include "atoll/gossip.h"

#include <fmt/format.h>

#include <array>

#include "base/log.h"
#include "base/scope.h"
#include "group/collectives.h"
#include "kernels/sparse.h"
#include "training/gossip_circle.h"
#include "training/sharer.h"

namespace libatoll {
namespace {

using namespace coordinator;
using training::Ballot;
using training::require;

constexpr std::array<std::string_view, 6> kGossipMethods{
    "adapt-while-combine", "adapt-then-combine", "exact-diffusion",
    "gradient-tracking",   "push-sum",           "diloco"};

// A round that can wait is proposed for at most so many steps ahead, or one exchange.
constexpr std::int64_t kMostNotice = 256;

struct GaveUp : Error {
  GaveUp() : Error("this peer got SIGTERM, and the others did not come to its round") {}
};

// Fills in every default.
GossipOptions completed(GossipOptions o) {
  kernels::refuse_topk(o.compression);
  o.method = o.method.value_or(o.sync_every > 1 ? GossipMethod::adapt_then_combine
                                                : GossipMethod::adapt_while_combine);
  const DiLoCoOptions usual;
  const bool outer = o.method == GossipMethod::diloco;
  const bool waits = o.method != GossipMethod::push_sum;
  if (!outer && (o.outer_lr || o.outer_momentum || o.outer_warmup))
    throw std::invalid_argument("outer_lr, outer_momentum and outer_warmup need the method diloco");
  if (waits && (o.quorum || o.grace))
    throw std::invalid_argument("quorum and grace need the method push-sum");
  o.sync_every = o.sync_every.value_or(outer ? usual.sync_every.steps() : 1);
  require(*o.sync_every >= 1, "sync_every must be at least 1", static_cast<double>(*o.sync_every));
  require(o.average_every.value_or(1) >= 1, "average_every must be at least 1",
          static_cast<double>(o.average_every.value_or(1)));
  o.outer_lr = o.outer_lr.value_or(usual.outer_lr);
  o.outer_momentum = o.outer_momentum.value_or(usual.outer_momentum);
  training::check_outer_step(*o.outer_lr, *o.outer_momentum, o.outer_warmup);
  o.outer_warmup = training::warmup_rounds(o.outer_warmup, *o.sync_every);
  o.grace = o.grace.value_or(waits ? Grace::none() : Grace::automatic());
  training::check_pace(o.quorum, *o.grace);
  return o;
}

}  // namespace

GossipMethod parse_gossip_method(std::string_view name) {
  const auto* const found = std::ranges::find(kGossipMethods, name);
  if (found != kGossipMethods.end())
    return static_cast<GossipMethod>(found - kGossipMethods.begin());
  throw std::invalid_argument(
      fmt::format("{:?} is no method of gossip; use {}", name, fmt::join(kGossipMethods, ", ")));
}

std::string_view to_string(GossipMethod method) {
  return kGossipMethods.at(static_cast<std::size_t>(method));
}

/// Says when a peer exchanges with its neighbors, and when it meets all the others in a round.
class Gossip::Peer final : public training::Sharer {
 public:
  Peer(Gossip* run, Group group, Model model, GossipOptions options)
      : Sharer(std::move(group), 1, options.checkpoint),
        run_(run),
        options_(completed(std::move(options))) {
    session_.require_owner();
    const Session::Turn turn(session_);
    check_topology();
    share(std::move(model), {.compression = Compression::none});
    circle_.emplace(session_, *model_, options_);
  }

  void join() override {
    round(false);
    if (state_ != State::member) return circle_.reset();
    if (options_.method != GossipMethod::diloco) return;
    Tracked momentum = Tracked::of({circle_->mixer().momentum()});
    momentum.settled = true;
    saver_.track("outer-momentum", std::move(momentum));
  }

  void step() {
    require_member();
    note_step();
    ++steps_;
    const bool averages = options_.average_every && phase() % *options_.average_every == 0;
    const bool exchanges = phase() % *options_.sync_every == 0 &&
                           (!averages || options_.method == GossipMethod::diloco);
    const bool is_wanted = session_.is_asked() || saver_.due();
    bool meets = must_meet() || (is_wanted && (!in_step() || circle_->size() == 1));
    exchanged_ = false;
    try {
      if (is_wanted && !meets) propose_round();
      if (!meets && circle_->has_lapsed()) {
        const Session::Turn turn(session_);
        meets = circle_->ends_lapse();
      } else if (!meets && exchanges && !exchange()) {
        meets = must_meet() && !training::Termination::requested();
      }
    } catch (const Error&) {
      // The round finds the way back in, or else saves.
      meets = session_.is_out() && !session_.closed();
      if (!meets) {
        abandon();
        throw;
      }
    } catch (...) {
      abandon();
      throw;
    }
    summons_ = meets;
    if (meets || averages) unless_terminated([this] { round(false); });
    heed_termination();
  }

  void finish() override {
    summons_ = !finished_;
    exchanged_ = true;
    unless_terminated([this] { Sharer::finish(); });
    circle_.reset();
  }

  void abandon() override {
    Member::abandon();
    circle_.reset();
  }

  std::int64_t step_count() const override { return phase() - lag_; }

  std::optional<Round> last_exchange() const {
    const std::lock_guard lock(exchange_mutex_);
    return last_exchange_;
  }

 private:
  /// Says when to exchange. It is the same on all peers after a round.
  std::int64_t phase() const { return Sharer::step_count(); }
  /// Whether every peer makes each exchange at the same step.
  bool in_step() const { return options_.method != GossipMethod::push_sum; }

  // A graph that suits two peers may not suit more, and the run must not end when they come.
  void check_topology() const {
    const topology::Topology& graph = options_.topology;
    if (graph.size() > 0 && session_.self().slot >= graph.size()) {
      throw std::invalid_argument(
          fmt::format("the topology is for slots 0 to {}, and this peer has slot {}",
                      graph.size() - 1, session_.self().slot));
    }
    const int peers = graph.size() > 0 ? graph.size() : session_.everyone()->size.load();
    training::check_graph(graph, *options_.method, peers);
    if (graph.size() == 0 && !graph.description().starts_with("from_"))
      training::check_graph(graph, *options_.method, 5);
  }

  Spec spec() const override {
    const auto& every = options_.average_every;
    Spec spec{{"the strategy", "Gossip"},
              {"method", std::string(to_string(*options_.method))},
              {"topology", options_.topology.description()},
              {"sync_every", fmt::to_string(*options_.sync_every)},
              {"average_every", every ? fmt::to_string(*every) : "none"},
              {"outer_lr", fmt::to_string(*options_.outer_lr)},
              {"outer_momentum", fmt::to_string(*options_.outer_momentum)},
              {"outer_warmup", fmt::to_string(*options_.outer_warmup)},
              {"compression", std::string(to_string(options_.compression))},
              {"defense", training::Defense::describe(options_.defense)}};
    training::describe_pace(spec, options_.quorum, *options_.grace);
    model_->describe(spec);
    return spec;
  }

  bool must_meet() {
    return session_.called_in() || circle_->size() == 0 ||
           (in_step() && steps_ >= circle_->post().meeting_step());
  }

  // The step is one that no peer can have passed, so all stop at it, and their collectives match.
  void propose_round() {
    if (circle_->post().meeting_step() != training::Post::kNever) return;
    const std::int64_t every = *options_.sync_every;
    const auto exchanges = std::clamp<std::int64_t>(kMostNotice / every, 1,
                                                    static_cast<std::int64_t>(circle_->size()));
    const Session::Turn turn(session_);
    circle_->post().propose(steps_ - phase() % every + (exchanges + 1) * every);
  }

  bool exchange() {
    const net::Duration start = session_.env().now();
    const Session::Turn turn(session_);
    const ScopedValue calling(in_callback_, true);
    std::optional<Round> done =
        circle_->exchange([this] { return must_meet() || training::Termination::requested(); });
    if (!done && training::Termination::requested()) circle_->post().propose(steps_);
    if (!done) return false;
    done->step = step_count();
    done->seconds = net::seconds(session_.env().now() - start);
    done->generation = holds_.generation;
    const std::lock_guard lock(exchange_mutex_);
    last_exchange_ = std::move(done);
    return exchanged_ = true;
  }

  template <class Action>
  void unless_terminated(Action action) {
    try {
      action();
    } catch (const GaveUp&) {
      if (!has_loop_) training::Termination::conclude();
    }
  }

  // After SIGTERM it waits only a while for the others to come. They have most of its work.
  Result persist(Report& report) override {
    const std::function<void()>& outer = *session_.bounds.check;
    const double patience = report.has_work ? session_.self().silence : 0;
    const std::function<void()> check = [&, since = session_.env().now()]() mutable {
      outer();
      const net::Duration now = session_.env().now();
      if (!training::Termination::requested() || attempted_ || state_ != State::member) since = now;
      if (net::seconds(now - since) > std::max(patience, 1.0)) throw GaveUp();
    };
    const ScopedValue bounded(session_.bounds.check, &check);
    attempted_ = false;
    return Sharer::persist(report);
  }

  // With steps since the last round, the next has failed, and this peer's model is all there is. In
  // a generation of its own, it cannot pass for what the others may have committed.
  void save(bool last) override {
    if (steps_ > 0 && saver_.has_folder()) {
      model_->locate();
      model_->capture();
      holds_ = {holds_.run, holds_.generation + 1, holds_.round + 1, step_count(), cursor_};
    }
    Sharer::save(last);
  }

  // A peer that ends early waits for the final model, unless it was stopped.
  Report standing(bool leaving) override {
    const bool joining = state_ == State::joining;
    const bool gossiped = circle_->size() > 0;
    if (!joining && (gossiped || steps_ > 0)) circle_->close(steps_ + (exchanged_ ? 1 : 0));
    if (!joining) model_->locate();  // This may log.
    Report report = Member::report(leaving);
    report.on_device = !circle_->screen() && model_->wants_nccl();
    report.pace = pace(*options_.grace, options_.quorum);
    report.pace.gossips = true;
    if (joining) return report;
    report_work(report);
    report.steps = std::max<std::int64_t>(steps_ - lag_, 0);
    if (in_step()) entered_ = Standing{.round = holds_.round, .step = step_count()};
    report.unsure = leaving && !report.stopped;
    report.pace.summons = !gossiped && !leaving;
    if (in_step() || !gossiped) return report;
    report.has_work = true;  // Its weight may hold the others' work.
    report.full = true;
    report.pace.summons = report.urgent = summons_;
    return report;
  }

  // Each tells each other whether it wants a checkpoint, and how many rumors it has sent it.
  std::vector<std::uint64_t> compare_notes(Wire& wire) {
    const training::Post& post = circle_->post();
    std::vector<std::array<std::int64_t, 3>> told;
    for (const PeerId id : wire.participants()) {
      told.push_back({saver_.due() ? 1 : 0, static_cast<std::int64_t>(post.epoch()),
                      static_cast<std::int64_t>(post.sent(id))});
    }
    auto heard = told;
    share_rows(wire, Call::Kind::alltoall, {told.data(), DType::int64, {std::ssize(told), 3}},
               heard.data());
    std::vector<std::uint64_t> counts;
    saves_ = false;
    for (const auto& [saves, epoch, count] : heard) {
      saves_ |= saves != 0;
      counts.push_back(std::cmp_equal(epoch, post.epoch()) ? count : 0);
    }
    return counts;
  }

  static void share_rows(Wire& wire, Call::Kind kind, const TensorView& rows, void* result) {
    const auto allocate = [result](const Arrival& arrival) { arrival.arrays[0].data = result; };
    if (auto error = collectives::perform(wire, {.kind = kind, .in = {rows}, .allocate = allocate}))
      std::rethrow_exception(error);
  }

  Ballot attempt(Wire& wire, const Begin& asked) override {
    const ScopedValue calling(in_callback_, true);
    attempted_ = true;
    Begin begin = asked;
    const std::vector<std::uint64_t> counts = compare_notes(wire);
    if (!in_step()) {
      double weight = circle_->drain(wire, counts);
      std::vector<double> weights(wire.size());
      share_rows(wire, Call::Kind::allgather, std::span{&weight, 1}, weights.data());
      std::ranges::transform(begin.weights, weights, begin.weights.begin(), std::multiplies());
    }
    if (!circle_->screen()) return model_->attempt(wire, begin, {}, nullptr);
    training::Defense defense = circle_->screen()->for_round(
        std::ranges::count_if(begin.weights, [](double weight) { return weight > 0; }));
    const training::SharedModel::Guard guard{defense, [](training::Offers&) {}};
    return model_->attempt(wire, begin, {}, &guard);
  }

  bool is_short() const override { return !in_step(); }
  std::string fate_of_steps() const override { return "it goes on from the others' mean"; }
  bool wants_checkpoint() const override { return saves_; }

  // A peer that is a few steps behind keeps its place in the loop and its schedule, since skipping
  // a pass could skip a collective.
  void committed(const Commit& commit) override {
    const bool keeps_place = entered_ && state_ == State::member &&
                             entered_->round + (commit.counted ? 1 : 0) == record_.number;
    lag_ = keeps_place ? std::max<std::int64_t>(record_.step - entered_->step, 0) : 0;
    if (state_ == State::member) circle_->open(commit, record_.step / *options_.sync_every);
  }

  void announce() override {
    const ScopedValue calling(in_callback_, true);
    if (options_.on_round) options_.on_round(*run_);
  }

  Gossip* run_;
  const GossipOptions options_;
  std::optional<training::Circle> circle_;  // Freed on leaving.
  bool exchanged_ = false;                  // All that this step needed.
  bool summons_ = false;                    // The round is not one that all come to by themselves.
  std::optional<Standing> entered_;         // Its last round, if it is in step.
  std::int64_t lag_ = 0;
  bool saves_ = false;
  bool attempted_ = false;  // The round that it is in.
  mutable std::mutex exchange_mutex_;
  std::optional<Round> last_exchange_;
};

Gossip::Gossip(Group group, Model model, GossipOptions options)
    : Run(std::make_unique<Peer>(this, std::move(group), std::move(model), std::move(options))) {
  join();
}

Gossip::~Gossip() noexcept(false) { leave(); }  // NOLINT(bugprone-exception-escape)

Gossip::Peer& Gossip::peer() const { return static_cast<Peer&>(member()); }

void Gossip::step() { peer().step(); }
std::optional<Round> Gossip::last_exchange() const { return peer().last_exchange(); }
std::uint64_t Gossip::fingerprint() const { return peer().fingerprint(); }

}  // namespace libatoll
