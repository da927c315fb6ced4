// A rule that is called alone.

#include "robust/call.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <stdexcept>

#include "robust/plan.h"
#include "robust/zeno.h"

namespace libatoll::robust {
namespace {

constexpr double kNoScore = std::numeric_limits<double>::quiet_NaN();

std::string form_of(const TensorView& tensor) {
  return fmt::format("{} of shape {} on {}", to_string(tensor.dtype), to_string(tensor.shape),
                     tensor.place.on_host() ? "the CPU" : fmt::format("GPU {}", tensor.place.gpu));
}

const std::byte* data_of(const TensorView& tensor, const std::string& name, const TensorView& out) {
  if (tensor.dtype != out.dtype || tensor.shape != out.shape || tensor.place.gpu != out.place.gpu) {
    throw std::invalid_argument(
        fmt::format("{} is {}, and the result is {}", name, form_of(tensor), form_of(out)));
  }
  const auto a = reinterpret_cast<std::uintptr_t>(tensor.data);
  const auto b = reinterpret_cast<std::uintptr_t>(out.data);
  if (std::max(a, b) - std::min(a, b) < out.bytes()) {
    throw std::invalid_argument(
        fmt::format("the result overlaps {}; give it its own memory", name));
  }
  return static_cast<const std::byte*>(tensor.data);
}

void check_context(const Rule& rule, const Context& context) {
  const bool scores = rule.kind() == Rule::Kind::zeno;
  const bool adapts = scores && !rule.steps().back().drop;
  const bool clips = std::ranges::any_of(rule.steps(), [](const Rule::Step& step) {
    return step.kind == Rule::Kind::centered_clip || step.kind == Rule::Kind::adaptive_clip;
  });
  const auto check = [&](const char* name, bool given, bool allowed, const char* needed_as) {
    if (given && !allowed) {
      throw std::invalid_argument(fmt::format("{} has no use for `{}`", rule.description(), name));
    }
    if (!given && allowed && needed_as != nullptr) {
      throw std::invalid_argument(
          fmt::format("{} needs `{}`, {}", rule.description(), name, needed_as));
    }
  };
  check("loss", static_cast<bool>(context.loss), scores, "a function to score with");
  check("at", context.at.has_value(), scores, "the parameters that the updates are for");
  check("reference", context.reference.has_value(), adapts, "a trusted update, or else `drop`");
  check("lr", context.lr.has_value(), scores, nullptr);
  check("center", context.center.has_value(), clips, nullptr);
  if (context.lr && !(*context.lr > 0 && std::isfinite(*context.lr))) {
    throw std::invalid_argument(fmt::format("lr must be positive and finite, not {}", *context.lr));
  }
}

class Call {
 public:
  Call(const Rule& rule, std::span<const TensorView> updates, const TensorView& out,
       const Context& context)
      : rule_(rule),
        context_(context),
        out_(out),
        updates_(rows_of(updates, out)),
        pool_(threads_for(context.threads)) {
    rule.check(updates.size());
    check_context(rule, context);
  }

  Explanation run(bool explained) {
    if (rule_.kind() != Rule::Kind::zeno) return aggregate(explained);
    at_ = finite(context_.at, "`at`");
    kernels::copy(out_.place, result(), at_, out_.bytes());
    before_ = context_.loss(out_);
    if (!std::isfinite(before_)) {
      throw std::invalid_argument(
          fmt::format("the loss at `at` is {}, so no update can be scored", before_));
    }
    const auto& drop = rule_.steps().back().drop;
    return drop ? drop_worst(*drop) : screen();
  }

 private:
  std::byte* result() const { return static_cast<std::byte*>(out_.data); }

  kernels::Rows rows(std::vector<const std::byte*> data) const {
    return {updates_.dtype, updates_.count, updates_.place, std::move(data)};
  }

  const std::byte* finite(const std::optional<TensorView>& tensor, const std::string& name) {
    if (!tensor) return nullptr;
    const std::byte* const data = data_of(*tensor, name, out_);
    if (!kernels::finite_rows(rows({data}), workspace_)[0]) {
      throw std::invalid_argument(name + " holds NaN or infinity");
    }
    return data;
  }

  std::vector<double> lengths(const kernels::Rows& of, const std::byte* origin = nullptr) {
    std::vector<double> all = kernels::squares(of, origin, workspace_);
    for (double& length : all) length = std::sqrt(length);
    return all;
  }

  // A coordinate rule finds out in its one pass whether the updates are finite, as they mostly are.
  Explanation aggregate(bool explained) {
    const std::size_t n = updates_.data.size();
    const Shard shard{updates_, finite(context_.center, "`center`")};
    const bool at_once = needs(rule_) == Needs::nothing && shards(rule_);
    Plan chosen = at_once ? plan(rule_, n, Measures(n)) : Plan{};
    if (!at_once || !apply(rule_, chosen, shard, result(), workspace_)) {
      chosen = plan(rule_, n, measure(rule_, shard, workspace_));
      if (chosen.dropped.size() == n) throw std::invalid_argument("no update is finite");
      apply(rule_, chosen, shard, result(), workspace_, &out_.shape);
    }
    if (explained && chosen.scores.empty()) {
      chosen.scores = lengths(updates_, result());
      for (const std::size_t i : chosen.dropped) chosen.scores[i] = kNoScore;
    }
    return {std::move(chosen.kept), std::move(chosen.scores)};
  }

  // Of the step along a weighted sum, whose length is this.
  double score(kernels::Rows terms, std::vector<double> weights, double length) {
    for (double& weight : weights) weight *= -context_.lr.value_or(zeno::kDefaultRate);
    terms.data.push_back(at_);
    weights.push_back(1);
    if (!kernels::blend(terms, {.mix = {weights}}, result(), workspace_)) return kNoScore;
    return zeno::score(before_, context_.loss(out_), length, rule_.steps().back().rho);
  }

  Explanation drop_worst(std::size_t drop) {
    Explanation found{.scores = lengths(updates_)};
    for (std::size_t i = 0; i < found.scores.size(); ++i) {
      const double length = found.scores[i];
      found.scores[i] =
          std::isfinite(length) ? score(rows({updates_.data[i]}), {1}, length) : kNoScore;
    }
    found.kept = zeno::best(found.scores, drop);
    if (found.kept.empty()) throw std::invalid_argument("no update has a finite score");
    kernels::Rows kept = rows({});
    for (const std::size_t i : found.kept) kept.data.push_back(updates_.data[i]);
    kernels::blend(kept, {}, result(), workspace_);
    return found;
  }

  Explanation screen() {
    const kernels::Rows trusted = rows({finite(context_.reference, "`reference`")});
    zeno::Reference reference{.length = lengths(trusted)[0]};
    reference.score = score(trusted, {1}, reference.length);
    if (!zeno::is_usable(reference)) {
      throw std::invalid_argument("`reference` has no finite score; check it and `lr`");
    }

    Explanation found;
    std::vector<zeno::Verdict> verdicts;
    std::vector<double> factors;
    for (const double length : lengths(updates_)) {
      const std::size_t i = verdicts.size();
      verdicts.push_back(zeno::judge(length, reference, [&](double factor) {
        return score(rows({updates_.data[i]}), {factor}, factor * length);
      }));
      found.scores.push_back(verdicts[i].score);
      factors.push_back(verdicts[i].passed ? verdicts[i].factor : 0);
      if (verdicts[i].passed) found.kept.push_back(i);
    }

    const auto write_sum = [&](double factor) {
      std::vector<double> weights = factors;
      for (double& weight : weights) weight *= factor;
      kernels::blend(updates_, {.mix = {weights}}, result(), workspace_);
    };
    const auto factor = zeno::settle(verdicts, reference.score, [&](double tried) {
      write_sum(tried);
      const kernels::Rows sum = rows({result()});
      return score(sum, {1}, lengths(sum)[0]);
    });
    if (factor) {
      write_sum(*factor);
    } else {
      found.kept.clear();
      kernels::copy(out_.place, result(), trusted.data[0], out_.bytes());
    }
    return found;
  }

  const Rule& rule_;
  const Context& context_;
  const TensorView& out_;
  kernels::Rows updates_;
  ThreadPool pool_;
  kernels::Workspace workspace_{pool_};
  const std::byte* at_ = nullptr;
  double before_ = 0;
};

}  // namespace

kernels::Rows rows_of(std::span<const TensorView> updates, const TensorView& out) {
  if (!is_floating(out.dtype)) {
    throw std::invalid_argument(
        fmt::format("updates must be floating, not {}", to_string(out.dtype)));
  }
  kernels::Rows rows{out.dtype, out.count(), out.place, {}};
  for (const TensorView& update : updates) {
    rows.data.push_back(data_of(update, fmt::format("update {}", rows.data.size()), out));
  }
  return rows;
}

void Rule::operator()(std::span<const TensorView> updates, const TensorView& out,
                      const Context& context) const {
  Call(*this, updates, out, context).run(false);
}

Explanation Rule::explain(std::span<const TensorView> updates, const TensorView& out,
                          const Context& context) const {
  return Call(*this, updates, out, context).run(true);
}

}  // namespace libatoll::robust
