#pragma once

// The owners of one attempt at a defended round, and the updates before them.

#include <limits>
#include <span>

#include "kernels/columns.h"
#include "training/defense.h"

namespace libatoll::training {

struct Candidate : Offers::Update {
  std::size_t holder = 0;  ///< Only that rank can read it.
  double score = std::numeric_limits<double>::quiet_NaN();
  std::string rejection;  ///< Empty if it is kept.
};

/// All owners make the same calls in the same order.
class Panel {
 public:
  /// Tells all owners of all offers.
  Panel(Wire& wire, const Flat& form, Offers offers, std::byte* result);

  bool holds(const Candidate& candidate) const { return candidate.holder == wire.rank(); }

  /// Gives every rank's bytes or numbers, in one hop.
  std::vector<std::string> gather(std::string own);
  std::vector<std::vector<double>> gather(std::span<const double> own);
  /// Each holder fills in `width` numbers for each of its candidates, and all get all.
  void share(std::vector<double>& table, std::size_t width);

  /// Candidates that this owner can read, each with a weight.
  using Terms = std::vector<std::pair<ReadUpdate, double>>;
  /// With topk, writes a chunk of their sum as layers, if so many fit, and says whether it did.
  bool stack(const Terms& terms, std::size_t chunk, std::byte* to);

  Wire& wire;
  const Flat& form;
  std::byte* const result;
  kernels::Workspace workspace;
  std::vector<Candidate> candidates;  ///< In slot order.
  std::map<std::string, Offers::Absence> absent;

 private:
  std::vector<std::byte> room_;
};

/// These score the candidates, reject some, and write the result unless that is all. At least one
/// has no flaw, and the rule fits their number.
void aggregate_in_shards(Panel& panel, const robust::Rule& rule);
void screen_by_loss(Panel& panel, const robust::Rule& zeno, const Validation& validation,
                    const Subject& subject, Room& aside);

}  // namespace libatoll::training
