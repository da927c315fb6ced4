#pragma once

// Every rule but Zeno, in three steps that let each owner hold only some columns of the updates:
//
//   Measures sum = measure(rule, shard, workspace);  // On each shard. Then add them all up.
//   Plan chosen = plan(rule, updates, sum);          // The same wherever the sum has the same
//   bits. apply(rule, chosen, shard, out, workspace);      // On each shard.
//
// A shard may be any range of columns, or none, so an owner can also take its part piece by piece.
// A rule that is called alone is the case of one shard.

#include <cstddef>
#include <span>
#include <vector>

#include "atoll/robust.h"
#include "kernels/columns.h"

namespace libatoll::robust {

/// The same columns of every update, in the order that breaks ties.
struct Shard {
  kernels::Rows updates;
  /// Those columns of Context::center, or null for zeros.
  const std::byte* center = nullptr;
};

/// What a rule must know of the whole updates, beside which of them are finite.
enum class Needs { nothing, lengths, gram };
Needs needs(const Rule& rule);

/// Whether apply() on parts of the columns gives the parts of the result. Custom needs all columns.
bool shards(const Rule& rule);

/// Numbers that add up over shards. First comes one for each update, which is not zero if it is not
/// finite. Then its squared length, or the lower triangle of the Gram matrix of the updates and the
/// center, as the rule needs. All are finite unless float64 updates overflow them.
using Measures = std::vector<double>;
std::size_t measures_size(const Rule& rule, std::size_t updates);
Measures measure(const Rule& rule, const Shard& shard, kernels::Workspace& workspace);
/// Throws std::invalid_argument if their sizes differ.
void add(Measures& sum, std::span<const double> more);

struct Plan {
  /// The updates that are not finite, or so large that their squares are not. If that is all of
  /// them, there is no result.
  std::vector<std::size_t> dropped;
  /// Those that have a part in the result.
  std::vector<std::size_t> kept;
  /// As in Explanation. Empty for Mean, Median, TrimmedMean and Custom, which rank nothing.
  std::vector<double> scores;
  /// On the kept updates and, if it mixes them, the center after those.
  kernels::Blend blend;
};

/// Throws what rule.check(updates) does, so shrink the rule first where that is wanted.
Plan plan(const Rule& rule, std::size_t updates, std::span<const double> measures);

/// Writes the shard's columns of the result, of which there must be one. Custom's function gets
/// tensors of this `shape`, or flat ones if it is null; what it writes is not checked. Returns
/// false if a value was not finite, which measure() would have found.
bool apply(const Rule& rule, const Plan& plan, const Shard& shard, std::byte* out,
           kernels::Workspace& workspace, const Shape* shape = nullptr);

}  // namespace libatoll::robust
