#include "atoll/data_parallel.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "base/hash.h"
#include "base/log.h"
#include "base/scope.h"
#include "group/arrays.h"
#include "group/collectives.h"
#include "kernels/sparse.h"
#include "training/buckets.h"
#include "training/buffers.h"
#include "training/defense.h"
#include "training/handover.h"
#include "training/member.h"

// While the line-up of the last commit stands, a step's exchange runs ahead of its round, as plain
// collectives beside the backward pass. If every peer then enters with a finite result, the
// coordinator commits at once. Otherwise the round makes the same exchange in its attempts.

namespace libatoll {
namespace {

using namespace coordinator;
using training::Ballot;

constexpr const char* kBadGradients =
    "its gradients hold NaN or infinity, or are too large to add up";

// Replicas are compared early, when a loop's mistakes show, and then seldom.
bool is_checked(std::int64_t age) { return age == 1 || age == 4 || age == 32 || age % 256 == 0; }

void raise_if(const std::exception_ptr& error) {
  if (error) std::rethrow_exception(error);
}

}  // namespace

class DataParallel::Stepper final : public training::Member {
 public:
  Stepper(DataParallel* run, Group group, Model model, DataParallelOptions options)
      : Member(std::move(group), options.weight, options.checkpoint),
        run_(run),
        options_(std::move(options)),
        tensors_(std::move(model)),
        buckets_(std::in_place, tensors_, options_),
        defense_(training::Defense::of(options_.defense, options_.weight, std::nullopt)) {
    session_.require_owner();
    kernels::refuse_topk(options_.compression);
    if ((defense_ || options_.transform) && !options_.sparse.empty()) {
      throw std::invalid_argument("a defense or a transform takes only dense gradients");
    }
    capture_buffers();
  }

  void join() override {
    const Session::Turn turn(session_);
    holds_ = saver_.load(tensors_, options_).value_or(Standing{});
    if (!holds_.run.empty()) capture_buffers();
    age_ = holds_.round;
    steps_ = holds_.step;
    cursor_ = holds_.cursor;
    Report joining = report(false);
    joining.lockstep = {.on = true, .age = age_};
    joining.lockstep.finite = !first_not_finite();
    round(joining);
    take_place();
    if (state_ == State::member) saver_.restore_own(holds_);
  }

  void locate_buffers(std::vector<TensorView> buffers) {
    if (!buckets_ || !buckets_->any_given()) buffers_.rebind(std::move(buffers));
  }

  void ready(std::size_t index, Gradient gradient) {
    require_member();
    const bool first = !buckets_->any_given();
    spoiled_ |= !buckets_->add(index, std::move(gradient));
    if (first) open_step();
    if (!defense_ && !options_.transform) send_buckets(false);
  }

  Averaged average(const std::string& settings, const std::function<void(const Arrival&)>& sparse) {
    require_member();
    buckets_->require_all();
    if (!options_.sparse.empty() && !sparse) {
      throw std::invalid_argument("sparse gradients need an allocator for their means");
    }
    const ScopedValue allocator(allocate_sparse_, &sparse);
    const net::Duration start = session_.env().now();
    try {
      if (defense_ || options_.transform) buckets_->await_gradients();
      if (options_.transform) {
        training::transform_update(options_.transform, {buckets_->dense(), Compression::none}, {});
      }
      if (!defense_) send_buckets(true);
      if (!options_.sparse.empty()) {
        run_ahead([this](Wire& wire) { return gather_sparse(wire, lineup_.weights); });
      }
      const Session::Turn turn(session_);
      Result result = commit_step(settings);
      result.bytes_sent += bytes_ahead_;
      return apply(result, settings, start);
    } catch (...) {
      abandon();
      throw;
    }
  }

  void step() {
    require_member();
    note_step();
    ++steps_;
    if (std::exchange(unreported_, false) && options_.on_round) {
      const ScopedValue calling(in_callback_, true);
      options_.on_round(*run_);
    }
    stepped_at_ = cursor_;
    if (saver_.due()) save(false);
    heed_termination();
  }

  void finish() override {
    const Session::Turn turn(session_, ahead_.empty());
    ahead_.clear();
    Report leaving = report(true);
    leaving.cursor -= looping_ && cursor_ != last_pass_ ? 1 : 0;  // That pass took no step.
    leaving.unsure = !leaving.stopped;
    leaving.fingerprint = fingerprint();
    leaving.lockstep = {.on = true, .age = age_, .finite = !first_not_finite()};
    while (state_ == State::member) {
      record(round(leaving), 0);
      if (!std::exchange(replaced_, false)) continue;
      take_place();
      leaving.fingerprint = fingerprint();
      leaving.lockstep.age = age_;
    }
    buckets_.reset();
    require_finite();
    stepped_at_ = age_ == record_.number ? std::max(leaving.cursor, stepped_at_) : stepped_at_;
    save(true);
  }

  void abandon() override {
    Member::abandon();
    ahead_.clear();
  }

  std::int64_t step_count() const override { return steps_; }

  std::uint64_t fingerprint() {
    tensors_.locate();
    return training::fingerprint_of(tensors_.all());
  }

 private:
  Spec spec() const {
    Spec spec{{"the strategy", "DataParallel"},
              {"compression", std::string(to_string(options_.compression))},
              {"defense", training::Defense::describe(options_.defense)}};
    tensors_.describe(spec);
    spec.insert(spec.end(), {{"bucket_bytes", fmt::to_string(buckets_->bucket_bytes())},
                             {"sparse", fmt::format("[{}]", fmt::join(options_.sparse, ", "))}});
    return spec;
  }

  // Its model is now the one of the last commit.
  void take_place() {
    steps_ = record_.step;
    stepped_at_ = record_.cursor;
    age_ = met_at_ = record_.number;
    replaced_ = false;
  }

  void save(bool last) override {
    if (options_.checkpoint.folder.empty() || replaced_) return;
    const Session::Turn turn(session_);
    saver_.save({holds_.run, holds_.generation, age_, steps_, stepped_at_}, tensors_, options_,
                last);
  }

  void restate(Report& report, Occasion occasion) override {
    report.holds = {holds_.run, holds_.generation, age_, steps_, report.cursor};
    if (attempted_) report.lockstep.holds_result_of = 0;
    if (state_ != State::joining && occasion != Occasion::rejoined && !replaced_) return;
    report.spec = spec();
    report.lockstep.meets = true;
    if (replaced_) report.holds = {};
    // Holders whose buckets are in different orders are no replicas yet.
    if (!report.holds.run.empty())
      report.fingerprint = hash(std::as_bytes(std::span{buckets_->order()}), fingerprint());
  }

  std::optional<std::size_t> first_not_finite() {
    const std::vector<TensorView> trained = tensors_.with(Role::trained);
    for (std::size_t i = 0; i < trained.size(); ++i) {
      if (!std::isfinite(session_.devices().peak(trained[i], session_.pool()))) return i;
    }
    return std::nullopt;
  }

  void require_finite() {
    tensors_.locate();
    if (const auto index = first_not_finite()) {
      throw Error(log::printable(fmt::format(
          "the optimizer has made {} NaN or infinite, from finite gradients. Its rate may be too "
          "high, or its epsilon too small for the dtype",
          tensors_.name_of_trained(*index))));
    }
  }

  void capture_buffers() {
    buffers_.bind(tensors_.with(Role::buffer));
    buffers_.capture();
  }

  // Buffers are final once the forward pass is, so they go first.
  void open_step() {
    changed_ = buffers_.collect();
    spoiled_ |= !std::ranges::includes(lineup_.buffers, changed_);
    if (lineup_.buffers.empty() || defense_) return;
    run_ahead(
        [this](Wire& wire) { return average_buffers(wire, lineup_.buffers, lineup_.weights); });
  }

  // The last is left to this thread, which is about to wait for it.
  void send_buckets(bool end) {
    while (std::optional<Call> call = buckets_->next(end)) {
      std::map<void*, std::shared_ptr<kernels::Event>> written;  // By stream.
      for (std::size_t i = 0; i < call->in.size(); ++i) {
        Place& place = call->in[i].place;
        if (!written.contains(place.stream)) written[place.stream] = kernels::record(place);
        if (options_.stream != nullptr) place.stream = call->out[i].place.stream = options_.stream;
      }
      run_ahead(
          [this, call = *std::move(call), written = std::move(written)](Wire& wire) {
            for (const auto& [stream, event] : written) event->wait();
            return reduce(wire, call, lineup_.weights, true);
          },
          !end && !buckets_->all_out());
    }
  }

  void run_ahead(std::function<std::exception_ptr(Wire&)> exchange, bool at_once = true) {
    const auto job = std::make_shared<Job>();
    job->work = [this, exchange = std::move(exchange)] {
      const std::function<void()> check = [this] {
        if (session_.called_in()) throw Error("the line-up has changed");
      };
      const ScopedValue bounded(session_.bounds.check, &check);
      collectives::run(session_, *team_, [&](Wire& wire) {
        if (wire.size() != lineup_.trainers.size()) throw Error("the line-up has changed");
        const std::exception_ptr error = exchange(wire);
        bytes_ahead_ += wire.bytes_sent();
        return error;
      });
    };
    session_.dispatcher().submit(job, !at_once);
    ahead_.push_back(job);
  }

  // A peer alone has its means already, and only looks at them.
  std::exception_ptr reduce(Wire& wire, const Call& call, const std::vector<double>& weights,
                            bool ahead) {
    if (std::ranges::max(weights) <= 0) return nullptr;
    in_place_ = wire.size() == 1 && options_.compression == Compression::none;
    if (in_place_) {
      for (const TensorView& gradient : call.in) watch(gradient);
      return nullptr;
    }
    std::exception_ptr error;
    until_complete(call.in[0].place, [&] {
      error = collectives::perform(
          wire, call, {weights, &peak_, ahead, outgrows_cache(buckets_->total_bytes())});
    });
    return error;
  }

  void watch(const TensorView& values) {
    peak_ = std::max(peak_, session_.devices().peak(values, session_.pool()));
  }

  std::exception_ptr average_buffers(Wire& wire, const std::vector<std::uint32_t>& changed,
                                     const std::vector<double>& weights) {
    const auto first = std::ranges::find_if(weights, [](double weight) { return weight > 0; });
    if (changed.empty() || first == weights.end()) return nullptr;
    const std::exception_ptr error = collectives::perform(wire, {.form = "the model's buffers"});
    if (!error)
      buffers_.exchange(wire, changed, first - weights.begin(), training::shares_of(weights));
    wire.advance();
    return error;
  }

  std::exception_ptr gather_sparse(Wire& wire, const std::vector<double>& weights) {
    if (options_.sparse.empty() || std::ranges::max(weights) <= 0) return nullptr;
    const std::vector<TensorView> arrays = buckets_->sparse(weights[wire.rank()] > 0);
    averaged_.shares = training::shares_of(weights);
    averaged_.rows.assign(options_.sparse.size(), {});
    for (std::size_t i = 0; i < options_.sparse.size(); ++i) {
      watch(arrays[2 * i + 1]);
      const auto allocate = [&](const Arrival& arrival) {
        averaged_.rows[i].assign(arrival.rows.begin(), arrival.rows.end());
        (*allocate_sparse_)(arrival);
      };
      const Call call{.kind = Call::Kind::allgather,
                      .in = {arrays[2 * i], arrays[2 * i + 1]},
                      .allocate = allocate,
                      .form = "a sparse gradient",
                      .options = {.compression = options_.compression}};
      if (auto error = collectives::perform(wire, call)) return error;
    }
    return nullptr;
  }

  // Whether the values that were watched can go into a mean with no overflow on the way.
  bool peak_is_safe(const std::vector<double>& weights) const {
    const bool exact = options_.compression == Compression::none && Terms{weights}.even();
    const double largest = !exact && has_float16_ ? 65504 : std::numeric_limits<float>::max();
    return peak_ <= largest / static_cast<double>(2 * weights.size());
  }

  Ballot attempt(Wire& wire, const Begin& begin) override {
    attempted_ = true;
    if (begin.donor != 0) {
      replaced_ |= std::ranges::count(begin.fetchers, session_.self().id) > 0;
      if (state_ != State::joining) tensors_.locate();
      if (training::hand_over(wire, begin, tensors_, options_)) {
        tensors_.locate();
        capture_buffers();
      }
      std::vector<std::uint32_t> order = buckets_->order();
      training::hand_over(wire, begin, std::as_writable_bytes(std::span{order}));
      if (order != buckets_->order()) buckets_->arrange(order);
      // The donor's buffers are those of its open step, and a step with no result goes back.
      training::hand_over(wire, begin, buffers_.state());
      return {};
    }
    peak_ = 0;
    buffers_.forget_result();
    if (defense_) return defend(wire, begin);
    raise_if(average_buffers(wire, begin.changed_buffers, begin.weights));
    buckets_->rewind();
    while (const auto call = buckets_->next(true))
      raise_if(reduce(wire, *call, begin.weights, false));
    raise_if(gather_sparse(wire, begin.weights));
    if (begin.weights[wire.rank()] <= 0 || peak_is_safe(begin.weights) ||
        (options_.loss_is_scaled && options_.loss_is_scaled())) {
      return {};
    }
    return {Outcome::rejected, kBadGradients};
  }

  Ballot defend(Wire& wire, const Begin& begin) {
    const ScopedValue calling(in_callback_, true);
    training::Flat flat(buckets_->dense(), options_.compression);
    std::vector<float> values = flat.room();
    training::Offers offers;
    if (begin.weights[wire.rank()] > 0) {
      std::byte* const own = defense_->own(flat);
      for (std::size_t chunk = 0; chunk < flat.chunks(); ++chunk) {
        flat.read(chunk, values.data());
        watch(std::span{values}.first(flat.count(chunk)));
        flat.encode(chunk, values.data(), own + flat.offset(chunk));
      }
      offers.updates.push_back(
          {session_.self().name, session_.self().slot, false,
           peak_is_safe(begin.weights) ? "" : kBadGradients,
           [&flat, own](std::size_t chunk, std::byte*) { return own + flat.offset(chunk); }});
    }
    const training::Subject subject{[this] {
                                      tensors_.locate();
                                      return tensors_.with(Role::trained);
                                    },
                                    [this] { tensors_.written(); }};
    auto [screening, has_result, owners] = defense_->run(wire, flat, std::move(offers), subject);
    if (options_.defense.validation.loss) {
      buffers_.rebind(tensors_.with(Role::buffer));
      buffers_.put_back();
    }
    if (!has_result) return {.screening = std::move(screening)};

    peak_ = 0;
    in_place_ = false;
    flat.bind(buckets_->dense_means());
    for (std::size_t chunk = 0; chunk < flat.chunks(); ++chunk) {
      flat.decode(chunk, defense_->result(flat, chunk), values.data());
      watch(std::span{values}.first(flat.count(chunk)));
      flat.write(chunk, values.data());
    }
    if (peak_ > (has_float16_ ? 65504 : std::numeric_limits<float>::max()))
      return {Outcome::unsafe, "the defense's result holds NaN or infinity, or is too large"};
    raise_if(average_buffers(wire, begin.changed_buffers, owners));
    return {.screening = std::move(screening)};
  }

  Result round(const Report& report) {
    Result result = agree(report);
    if (!accept(result.commit) || report.leaving) return result;
    const Lineup& next = result.commit.lineup;
    if (next.trainers != lineup_.trainers) {
      team_ = session_.make_team(hash(std::as_bytes(std::span{next.trainers})) | 1, next.trainers);
    }
    lineup_ = next;
    return result;
  }

  // A round that only admits newcomers is followed by another, in which they take this step too.
  Result commit_step(const std::string& settings) {
    const bool whole = !defense_ && !spoiled_ && peak_is_safe(lineup_.weights) &&
                       std::ranges::none_of(ahead_, [](auto& job) { return bool{job->error}; });
    ahead_.clear();
    Report step = report(false);
    step.has_work = true;
    step.cursor -= looping_ ? 1 : 0;
    step.on_device = !defense_ && session_.devices().wanted(buckets_->place());
    std::ranges::set_union(lineup_.buffers, changed_, std::back_inserter(step.changed_buffers));
    step.lockstep = {
        .on = true,
        .age = age_,
        .between_steps = steps_ >= record_.step && !(looping_ && cursor_ == last_pass_),
        .holds_result_of = whole ? lineup_.trainers.size() : 0,
        .unused = buckets_->unused(),
        .settings = settings};
    if (age_ != met_at_ && is_checked(age_)) {
      tensors_.locate();
      step.fingerprint = training::fingerprint_of(tensors_.with(Role::trained));
      step.lockstep.finite = !first_not_finite();
    }
    if (!arranged_) step.lockstep.order = buckets_->order_seen();
    attempted_ = stale_ = false;
    while (true) {
      step.steps = steps_ + 1 - record_.step;
      Result result = round(step);
      if (result.commit.counted) return result;
      step.lockstep.holds_result_of = 0;
      step.fingerprint = 0;  // As the newcomers say.
      if (!std::exchange(replaced_, false) || age_ == record_.number) continue;

      // The run has gone on without this peer, whose gradients are of an older model.
      take_place();
      stale_ = true;
      step.usable = false;
      step.lockstep.age = age_;
      step.cursor = record_.cursor;
      cursor_ = record_.cursor + (looping_ ? 1 : 0);
    }
  }

  Averaged apply(const Result& result, const std::string& settings, net::Duration start) {
    const Lineup& lineup = result.commit.lineup;
    if (settings != lineup.settings && !stale_) {
      throw Mismatch(log::printable(fmt::format(
          "{} is not in step with the run: it has {}, where the run has {}. Every peer must make "
          "the "
          "same backward passes and optimizer steps, and one that joins late needs a per-step "
          "scheduler=",
          session_.self().name, settings, lineup.settings)));
    }
    averaged_.usable = !record_.contributors.empty();
    if (!averaged_.usable) require_finite();
    averaged_.in_place = in_place_;
    averaged_.unused = lineup.unused;
    if (averaged_.usable && !in_place_) buckets_->apply(session_.pool());
    if (!lineup.buffers.empty()) buffers_.apply();

    buckets_->clear();
    buckets_->arrange(lineup.order);
    arranged_ = unreported_ = true;
    age_ = record_.number;
    last_pass_ = cursor_;
    spoiled_ = false;
    peak_ = 0;
    bytes_ahead_ = 0;
    record(result, net::seconds(session_.env().now() - start));
    return std::exchange(averaged_, {});
  }

  DataParallel* run_;
  DataParallelOptions options_;
  training::Tensors tensors_;
  const bool has_float16_ =
      std::ranges::count(tensors_.with(Role::trained), DType::float16, &TensorView::dtype) > 0;
  std::optional<training::Buckets> buckets_;  // Freed on leaving.
  std::optional<training::Defense> defense_;
  training::Buffers buffers_;
  Lineup lineup_;
  std::shared_ptr<Team> team_;  // Of its trainers.
  std::int64_t steps_ = 0;
  std::int64_t age_ = 0;         // The last round that its model has been through.
  std::int64_t met_at_ = 0;      // Its age when it joined.
  std::int64_t last_pass_ = -1;  // Of the loop, in which there was a round.
  std::int64_t stepped_at_ = 0;  // The pass after the optimizer's last step.
  bool arranged_ = false;
  bool unreported_ = false;
  bool replaced_ = false;   // Its model has been overwritten since the last commit, or partly.
  bool attempted_ = false;  // So the exchange that ran ahead is undone.
  bool stale_ = false;

  // The open step. Its jobs write the last four.
  std::vector<std::shared_ptr<Job>> ahead_;
  std::vector<std::uint32_t> changed_;
  const std::function<void(const Arrival&)>* allocate_sparse_ = nullptr;
  bool spoiled_ = false;
  bool in_place_ = false;
  double peak_ = 0;
  std::uint64_t bytes_ahead_ = 0;
  Averaged averaged_;
};

DataParallel::DataParallel(Group group, Model model, DataParallelOptions options)
    : Run(std::make_unique<Stepper>(this, std::move(group), std::move(model), std::move(options))) {
  join();
}

DataParallel::~DataParallel() noexcept(false) { leave(); }  // NOLINT(bugprone-exception-escape)

DataParallel::Stepper& DataParallel::stepper() const { return static_cast<Stepper&>(member()); }

void DataParallel::locate_buffers(std::vector<TensorView> buffers) {
  stepper().locate_buffers(std::move(buffers));
}

void DataParallel::ready(std::size_t index, Gradient gradient) {
  stepper().ready(index, std::move(gradient));
}

Averaged DataParallel::average(const std::string& settings,
                               const std::function<void(const Arrival&)>& sparse) {
  return stepper().average(settings, sparse);
}

void DataParallel::step() { stepper().step(); }
std::uint64_t DataParallel::fingerprint() { return stepper().fingerprint(); }

}  // namespace libatoll
