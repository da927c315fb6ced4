#include "training/gossip_screen.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/scope.h"
#include "robust/zeno.h"

namespace libatoll::training {
namespace {

using RuleKind = robust::Rule::Kind;

double distance(Mixer& mixer, const Rumor& own, const Rumor& theirs,
                kernels::Workspace& workspace) {
  const Flat& form = mixer.form();
  std::vector<float> values = form.room();
  double square = 0;
  for (std::size_t chunk = 0; chunk < form.chunks(); ++chunk) {
    mixer.difference(own, theirs, chunk, values.data());
    const kernels::Rows row{.count = form.count(chunk),
                            .data = {reinterpret_cast<const std::byte*>(values.data())}};
    square += kernels::squares(row, nullptr, workspace)[0];
  }
  return std::sqrt(square);
}

}  // namespace

std::optional<Screen> Screen::of(const GossipOptions& options) {
  const DefenseOptions& defense = options.defense;
  if (!Defense::of(defense, 1, 1)) return std::nullopt;
  Screen screen(defense);
  const robust::Rule::Step& rule = screen.rule();
  const bool clips = rule.kind == RuleKind::centered_clip && rule.iterations == 1;
  if (defense.rule->steps().size() > 1 || (!clips && rule.kind != RuleKind::zeno)) {
    throw std::invalid_argument(fmt::format(
        "a peer has too few neighbors for {}. Gossip takes CenteredClip(radius) or Zeno",
        defense.rule->description()));
  }
  if (options.method == GossipMethod::exact_diffusion ||
      options.method == GossipMethod::gradient_tracking) {
    throw std::invalid_argument(
        fmt::format("{} needs both ends of an edge to mix alike, so it takes no defense",
                    to_string(*options.method)));
  }
  if (options.method == GossipMethod::push_sum && rule.drop)
    throw std::invalid_argument("in push-sum, parameters arrive one by one; leave Zeno's drop out");
  if (defense.validation.rate)
    throw std::invalid_argument("in gossip, Zeno scores the whole step, and takes no rate");
  return screen;
}

// Clipping is that of Gaucher et al. (arXiv 2410.10418). Zeno scores the step that a neighbor's
// weight would make. With no `drop` it must do no harm, which is the test of Zeno++ (Xie et al.,
// arXiv 1903.07020), on the loss itself in place of its slope.
std::vector<Screen::Judgment> Screen::judge(Mixer& mixer, const Rumor& own,
                                            std::span<const Mixer::Voice> voices,
                                            const Subject& subject, Session& session) const {
  kernels::Workspace workspace(session.pool());
  std::vector<Judgment> judgments;
  if (rule().kind == RuleKind::centered_clip) {
    for (const Mixer::Voice& voice : voices) {
      const double length = distance(mixer, own, *voice.rumor, workspace);
      judgments.push_back({length > rule().radius ? rule().radius / length : 1, length});
    }
    return judgments;
  }

  const ScopedValue scoring(session.scoring, true);
  const Validation& validation = options_.validation;
  if (validation.batch.save) validation.batch.save();
  const Flat& form = mixer.form();
  std::vector<float> values = form.room();
  std::vector<double> scores;
  Room aside;
  Probe probe(subject, form.layout().codec(), validation.loss, aside);
  try {
    const double before = probe.loss_at_start();
    for (const Mixer::Voice& voice : voices) {
      const ReadUpdate update = [&](std::size_t chunk, std::byte* room) {
        mixer.difference(own, *voice.rumor, chunk, values.data());
        form.encode(chunk, values.data(), room);
        return room;
      };
      const double length = rule().rho > 0 ? distance(mixer, own, *voice.rumor, workspace) : 0;
      scores.push_back(robust::zeno::score(before, probe.loss_after(update, voice.weight),
                                           voice.weight * length, rule().rho));
    }
  } catch (...) {
    probe.restore();
    throw;
  }
  probe.restore();

  for (const double score : scores)
    judgments.push_back({!rule().drop && score >= 0 ? 1.0 : 0.0, score});
  if (!rule().drop) return judgments;
  scores.push_back(0);  // Staying where it is.
  for (const std::size_t kept : robust::zeno::best(scores, std::min(*rule().drop, voices.size()))) {
    if (kept < voices.size()) judgments[kept].factor = 1;
  }
  return judgments;
}

// The last round may be far behind, so neither a radius around it nor a short step from it says
// much. The models themselves are compared.
Defense Screen::for_round(std::size_t models) const {
  if (rule().kind == RuleKind::centered_clip) return *Defense::of({robust::Median()}, 1, 1);
  const std::size_t most = std::max<std::size_t>(models, 1) - 1;
  const auto drop = static_cast<int>(std::min(rule().drop.value_or(most), most));
  return *Defense::of({robust::Zeno({drop, 0}), options_.validation}, 1, 1);
}

}  // namespace libatoll::training
