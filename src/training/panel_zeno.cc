// Zeno. All owners get one batch, so each can score the updates that it holds, and no update
// travels but into the sum.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/bytes.h"
#include "base/log.h"
#include "base/scope.h"
#include "group/direct_reduce.h"
#include "kernels/convert.h"
#include "robust/zeno.h"
#include "training/handover.h"
#include "training/panel.h"

namespace libatoll::training {
namespace {

namespace zeno = robust::zeno;

// In lengths of the longest owner's update. A loss does not see every way in which one can be huge.
constexpr double kLongestOfAGuest = 100;
constexpr double kUnscored = std::numeric_limits<double>::quiet_NaN();

// The sum of the candidates, each times its weight. A holder adds its own up before it sends them,
// and one that has only its own update sends that as it is.
class WeightedSum final : public Reduction {
 public:
  WeightedSum(Panel& panel, std::span<const double> weights)
      : panel_(panel), form_(panel.form), contributes_(panel.wire.size()) {
    std::vector<std::vector<std::pair<const Candidate*, double>>> terms(panel.wire.size());
    for (std::size_t i = 0; const Candidate& one : panel.candidates) {
      if (const double weight = weights[i++]; weight > 0)
        terms[one.holder].emplace_back(&one, weight);
    }
    for (std::size_t rank = 0; rank < terms.size(); ++rank) {
      if (terms[rank].empty()) continue;
      const bool as_it_is = terms[rank].size() == 1 && !terms[rank][0].first->guest &&
                            std::isnormal(static_cast<float>(terms[rank][0].second));
      contributes_[rank] = true;
      shares_.push_back(as_it_is ? static_cast<float>(terms[rank][0].second) : 1);
      if (rank == panel.wire.rank()) as_it_is_ = as_it_is;
    }
    for (const auto& [one, weight] : terms[panel.wire.rank()])
      terms_.emplace_back(one->read, weight);
  }

  void run() { reduce_directly(panel_.wire, *this, contributes_); }

 private:
  std::size_t chunks() const override { return form_.chunks(); }
  std::size_t bytes(std::size_t chunk) const override { return form_.bytes(chunk); }
  Compression codec() const override { return form_.layout().codec(); }

  const std::byte* contribution(std::size_t chunk, std::byte* room) override {
    std::byte* const wire = room != nullptr ? room : wire_.data();
    if (as_it_is_) return terms_[0].first(chunk, wire);
    if (panel_.stack(terms_, chunk, wire)) return wire;
    std::ranges::fill(sum_, 0);
    for (const auto& [read, weight] : terms_)
      form_.add(chunk, read(chunk, wire), weight, sum_.data());
    form_.encode(chunk, sum_.data(), wire);
    return wire;
  }
  void combine(std::size_t chunk, std::span<const std::byte* const> parts) override {
    kernels::combine(parts, shares_, form_.layout().chunk(chunk),
                     panel_.result + form_.offset(chunk));
  }
  const std::byte* result(std::size_t chunk, std::byte* /*room*/) const override {
    return panel_.result + form_.offset(chunk);
  }
  void receive(std::size_t chunk, std::span<const std::byte> result) override {
    copy_bytes(panel_.result + form_.offset(chunk), result);
  }

  Panel& panel_;
  const Flat& form_;
  std::vector<bool> contributes_;
  std::vector<float> shares_;
  Panel::Terms terms_;
  bool as_it_is_ = false;
  std::vector<float> sum_ = form_.room();
  std::vector<std::byte> wire_ = std::vector<std::byte>(kernels::kMaxChunkBytes);
};

void add_up(Panel& panel, const std::vector<double>& weights) {
  if (!weights.empty() && std::ranges::max(weights) > 0) WeightedSum(panel, weights).run();
}

class Scoring {
 public:
  Scoring(Panel& panel, const robust::Rule::Step& rule, double rate, Probe& probe)
      : panel_(panel), all_(panel.candidates), rule_(rule), rate_(rate), probe_(probe) {}

  void drop_worst() {
    const std::vector<zeno::Reference> scored = score_guests_whole(score_owners());
    std::vector<double> scores(all_.size());
    for (std::size_t i = 0; i < all_.size(); ++i) all_[i].score = scores[i] = scored[i].score;
    const std::vector<std::size_t> kept = zeno::best(scores, *rule_.drop);
    std::vector<double> weights(all_.size());
    for (const std::size_t i : kept) weights[i] = 1 / static_cast<double>(kept.size());
    unsummed = weights;
    reject_the_rest(weights, fmt::format("among the {} lowest", *rule_.drop));
  }

  // An owner's update may be bad too, so the reference is the best of theirs.
  void screen() {
    const std::vector<zeno::Reference> owners = score_owners();
    std::optional<std::size_t> best;
    for (std::size_t i = 0; i < all_.size(); ++i) {
      if (zeno::is_usable(owners[i]) && (!best || owners[i].score > owners[*best].score)) best = i;
    }
    std::vector<double> weights(all_.size());
    if (!best) {
      for (Candidate& one : all_) {
        if (one.flaw.empty())
          one.rejection = "no owner's update has a finite score, to compare it with";
      }
      return;
    }

    const std::vector<zeno::Verdict> verdicts = judge_all(owners, owners[*best]);
    std::vector<double> trusted(all_.size());
    double trusted_score = 0;
    double passed = 0;
    double passed_owners = 0;
    for (std::size_t i = 0; i < all_.size(); ++i) {
      all_[i].score = verdicts[i].score;
      if (!verdicts[i].passed) continue;
      weights[i] = verdicts[i].factor;
      passed += 1;
      if (all_[i].guest) continue;
      trusted[i] = verdicts[i].factor;
      trusted_score += verdicts[i].score;
      passed_owners += 1;
    }
    if (passed_owners == 0) trusted[*best] = 1;
    trusted_score = passed_owners > 0 ? trusted_score / passed_owners : owners[*best].score;

    if (passed == passed_owners || !settle(verdicts, weights, passed, trusted_score)) {
      for (std::size_t i = 0; i < all_.size(); ++i) {
        if (weights[i] > trusted[i])
          all_[i].rejection = "it passed, but the owners' updates did better without the guests'";
      }
      weights = scaled(trusted, 1 / std::max(passed_owners, 1.0));
      unsummed = weights;
    }
    reject_the_rest(
        weights, fmt::format("too low beside {}'s {:.3g}", all_[*best].name, owners[*best].score));
  }

  /// The weights of the result, unless it is made already.
  std::vector<double> unsummed;

 private:
  enum class Trust : std::uint8_t { owner, none };

  static std::vector<double> scaled(std::vector<double> weights, double factor) {
    for (double& weight : weights) weight *= factor;
    return weights;
  }

  double length_of(const ReadUpdate& update) {
    const Flat& form = panel_.form;
    std::vector<std::byte> wire(kernels::kMaxChunkBytes);
    double square = 0;
    for (std::size_t chunk = 0; chunk < form.chunks(); ++chunk)
      square += kernels::square_sum(form.layout().chunk(chunk), update(chunk, wire.data()));
    return std::sqrt(square);
  }

  // A loss that fails at an untrusted point, and not at the start, fails by that update's fault.
  double score(const ReadUpdate& update, double factor, double length, Trust trust) {
    // Scoring is slow, so it looks for the coordinator's word in between.
    panel_.wire.drive([] { return Wire::Progress::done; });
    if (!before_) before_ = probe_.loss_at_start();
    try {
      return zeno::score(*before_, probe_.loss_after(update, rate_ * factor), factor * length,
                         rule_.rho);
    } catch (const std::exception& error) {
      if (trust == Trust::owner) throw;
      log::debug("the loss failed at a guest's update: {}", error.what());
    }
    probe_.loss_at_start();
    return kUnscored;
  }

  std::vector<zeno::Reference> share(const std::vector<zeno::Reference>& own) {
    std::vector<double> table;
    for (const auto& [length, score] : own) table.insert(table.end(), {length, score});
    panel_.share(table, 2);
    std::vector<zeno::Reference> all;
    for (std::size_t i = 0; i < table.size(); i += 2) all.push_back({table[i], table[i + 1]});
    return all;
  }

  std::vector<zeno::Reference> score_owners() {
    std::vector<zeno::Reference> scored(all_.size(), {kUnscored, kUnscored});
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const Candidate& one = all_[i];
      if (!panel_.holds(one) || !one.flaw.empty() || one.guest) continue;
      scored[i].length = length_of(one.read);
      scored[i].score = score(one.read, 1, scored[i].length, Trust::owner);
    }
    return share(scored);
  }

  std::vector<zeno::Reference> score_guests_whole(std::vector<zeno::Reference> scored) {
    if (std::ranges::none_of(all_, &Candidate::guest)) return scored;
    double limit = 0;
    for (const zeno::Reference& owner : scored)
      limit = std::fmax(limit, kLongestOfAGuest * owner.length);
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const Candidate& one = all_[i];
      if (!panel_.holds(one) || !one.flaw.empty() || !one.guest) continue;
      const double length = scored[i].length = length_of(one.read);
      if (length <= limit) scored[i].score = score(one.read, 1, length, Trust::none);
    }
    scored = share(scored);
    for (std::size_t i = 0; i < all_.size(); ++i) {
      if (scored[i].length > limit)
        all_[i].rejection =
            fmt::format("its update is over {:g} times as long as any owner's", kLongestOfAGuest);
    }
    return scored;
  }

  std::vector<zeno::Verdict> judge_all(std::vector<zeno::Reference> scored,
                                       const zeno::Reference& reference) {
    bool news = false;
    for (std::size_t i = 0; i < all_.size(); ++i) {
      const Candidate& one = all_[i];
      auto& [length, score] = scored[i];
      const bool anew = one.flaw.empty() && (one.guest || zeno::clip_factor(length, reference) < 1);
      if (anew && panel_.holds(one)) {
        if (one.guest) length = length_of(one.read);
        score = this->score(one.read, zeno::clip_factor(length, reference), length, Trust::none);
      }
      news |= anew;
    }
    if (news) scored = share(scored);
    std::vector<zeno::Verdict> verdicts;
    verdicts.reserve(scored.size());
    for (const zeno::Reference& one : scored)
      verdicts.push_back(zeno::judge(one.length, reference, [&](double) { return one.score; }));
    return verdicts;
  }

  // Makes the result with the guests in it, and says whether that will do. The first owner decides.
  bool settle(const std::vector<zeno::Verdict>& verdicts, const std::vector<double>& factors,
              double count, double trusted_score) {
    add_up(panel_, scaled(factors, 1 / count));
    std::vector<double> choice;
    if (panel_.wire.rank() == 0) {
      const ReadUpdate mean = [this](std::size_t chunk, std::byte*) {
        return panel_.result + panel_.form.offset(chunk);
      };
      const double length = rule_.rho > 0 ? length_of(mean) : 0;
      const auto score_sum = [&](double factor) {
        return score(mean, factor * count, length, Trust::none);
      };
      if (const auto factor = zeno::settle(verdicts, trusted_score, score_sum)) choice = {*factor};
    }
    choice = panel_.gather(choice).front();
    if (!choice.empty() && choice[0] != 1 / count) add_up(panel_, scaled(factors, choice[0]));
    return !choice.empty();
  }

  void reject_the_rest(const std::vector<double>& weights, const std::string& why) {
    for (std::size_t i = 0; Candidate & one : all_) {
      if (weights[i++] > 0 || !one.rejection.empty()) continue;
      one.rejection = std::isfinite(one.score)
                          ? fmt::format("its score, {:.3g}, is {}", one.score, why)
                          : "its score is not finite";
    }
  }

  Panel& panel_;
  std::vector<Candidate>& all_;
  const robust::Rule::Step& rule_;
  const double rate_;
  Probe& probe_;
  std::optional<double> before_;
};

std::vector<double> weigh(Panel& panel, const robust::Rule& zeno, const Validation& validation,
                          const Subject& subject, Room& aside) {
  const ScopedValue scoring_now(panel.wire.session().scoring, true);
  const double rate = validation.rate();
  if (!(rate >= 0 && std::isfinite(rate)))
    throw std::invalid_argument(fmt::format("Zeno cannot score a step at the rate {}", rate));
  if (validation.batch.save) {
    std::vector<std::size_t> others(panel.wire.size() - 1);
    std::iota(others.begin(), others.end(), 1);
    pass_on(panel.wire, 0, others, validation.batch);
  }

  Probe probe(subject, panel.form.layout().codec(), validation.loss, aside);
  Scoring scoring(panel, zeno.steps().back(), rate, probe);
  try {
    zeno.steps().back().drop ? scoring.drop_worst() : scoring.screen();
  } catch (...) {
    probe.restore();
    throw;
  }
  probe.restore();
  return std::move(scoring.unsummed);
}

}  // namespace

// The sum is most of the traffic, and needs none of the caller's tensors.
void screen_by_loss(Panel& panel, const robust::Rule& zeno, const Validation& validation,
                    const Subject& subject, Room& aside) {
  std::vector<double> weights;
  subject.attend([&] { weights = weigh(panel, zeno, validation, subject, aside); });
  add_up(panel, weights);
}

}  // namespace libatoll::training
