#include "training/defense.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/log.h"
#include "training/member.h"
#include "training/panel.h"

namespace libatoll::training {
namespace {

bool is_plain(const DefenseOptions& options) {
  return !options.rule ||
         (options.rule->kind() == robust::Rule::Kind::mean && options.rule->steps().size() == 1);
}

}  // namespace

std::optional<Defense> Defense::of(const DefenseOptions& options, double weight,
                                   std::optional<double> rate) {
  Validation validation = options.validation;
  const bool scores = options.rule && options.rule->kind() == robust::Rule::Kind::zeno;
  if (!scores && (validation.loss || validation.rate || validation.batch.save))
    throw std::invalid_argument("validation has no effect on a rule other than Zeno");
  if (is_plain(options)) return std::nullopt;
  require(weight == 0 || weight == 1,
          "a robust rule weighs all updates alike, so weight must be 1, or 0 for no update",
          weight);
  if (scores && !validation.loss)
    throw std::invalid_argument("an owner's Zeno needs `loss`, to score the updates with");
  if (scores && !validation.rate) {
    if (!rate) throw std::invalid_argument("in data parallel, Zeno needs the optimizer's rate");
    validation.rate = [rate = *rate] { return rate; };
  }
  return Defense(*options.rule, std::move(validation));
}

void Defense::check(const DefenseOptions& options, Compression codec) {
  using Kind = robust::Rule::Kind;
  if (codec != Compression::topk || !options.rule) return;
  if (options.rule->kind() != Kind::median && options.rule->kind() != Kind::trimmed_mean) return;
  throw std::invalid_argument(fmt::format(
      "{} cannot be used with topk: most updates are zero at each coordinate, so it would give "
      "zeros. Use int4, or Zeno, Krum, GeometricMedian or CenteredClip",
      options.rule->description()));
}

std::string Defense::describe(const DefenseOptions& options) {
  if (is_plain(options)) return "none";
  return options.rule->description() + (options.validation.batch.save ? " with data" : "");
}

std::size_t Defense::guests_beside(std::size_t owners, std::size_t faulty) const {
  std::size_t guests = coordinator::kMostGuests;
  while (guests > 0 && rule_.tolerates(owners + guests) < guests + faulty)
    guests = std::max(rule_.tolerates(owners + guests), faulty) - faulty;
  return guests;
}

std::byte* Defense::own(const Flat& form) { return own_.fit(form.layout().wire_bytes()); }

Defense::Finding Defense::run(Wire& wire, const Flat& form, Offers offers, const Subject& subject) {
  Panel panel(wire, form, std::move(offers), result_.fit(form.layout().wire_bytes()));
  std::vector<Candidate>& all = panel.candidates;

  std::size_t owners = 0;
  std::size_t faulty = 0;
  for (const Candidate& one : all) {
    owners += one.guest ? 0 : 1;
    faulty += one.guest || one.flaw.empty() ? 0 : 1;
  }
  const std::size_t guests = owners < all.size() ? guests_beside(owners, faulty) : 0;
  std::size_t room = guests;
  std::erase_if(all, [&](const Candidate& one) {
    if (!one.guest || std::exchange(room, std::max<std::size_t>(room, 1) - 1) > 0) return false;
    panel.absent[one.name].reason =
        fmt::format("{} withstands only {} guests beside {} sound owners' updates",
                    rule_.description(), guests, owners - faulty);
    return true;
  });

  if (std::ranges::any_of(all, [](const Candidate& one) { return one.flaw.empty(); })) {
    const robust::Rule rule = rule_.shrunk_to(all.size());
    const std::string text = rule.description();
    if (std::exchange(in_force_, text) != text && text != rule_.description() && wire.rank() == 0) {
      log::warning("{} is for more updates than {}, so rounds use {} until more come",
                   rule_.description(), all.size(), text);
    }
    rule.kind() == robust::Rule::Kind::zeno
        ? screen_by_loss(panel, rule, validation_, subject, aside_)
        : aggregate_in_shards(panel, rule);
  }

  Finding finding{.owners = std::vector<double>(wire.size())};
  for (const auto& [name, absence] : panel.absent) {
    finding.screening.rejected[name] = absence.reason;
    if (absence.late) finding.screening.late.insert(name);
  }
  for (const Candidate& one : all) {
    if (std::isfinite(one.score)) finding.screening.scores[one.name] = one.score;
    if (!one.rejection.empty()) {
      finding.screening.rejected[one.name] = one.rejection;
    } else if (one.guest) {
      finding.screening.guests.push_back(one.name);
    } else {
      finding.owners[one.holder] = 1;
    }
    finding.has_result |= one.rejection.empty();
  }
  return finding;
}

void transform_update(const Transform& transform, const Flat& tensors, const ReadValues& start) {
  std::vector<float> update(tensors.total());
  std::vector<float> values = tensors.room();
  std::vector<float> origin = tensors.room();
  const auto reflect = [&](std::size_t chunk) {
    if (!start) return;
    start(chunk, origin.data());
    std::ranges::transform(origin, values, values.begin(), std::minus{});
  };
  for (std::size_t chunk = 0; chunk < tensors.chunks(); ++chunk) {
    tensors.read(chunk, values.data());
    reflect(chunk);
    tensors.pack(chunk, values.data(), update.data());
  }
  transform(update);
  for (std::size_t chunk = 0; chunk < tensors.chunks(); ++chunk) {
    tensors.unpack(chunk, update.data(), values.data());
    reflect(chunk);
    tensors.write(chunk, values.data());
  }
}

}  // namespace libatoll::training
