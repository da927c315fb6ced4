#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "atoll/defense.h"
#include "group/wire.h"
#include "training/probe.h"

namespace libatoll::training {

/// The whole updates that an owner brings to an attempt: its own, and its guests'.
struct Offers {
  struct Update {
    std::string name;
    int slot = 0;
    bool guest = false;
    std::string flaw;  ///< Why it cannot be used. It still counts as one of the faulty.
    ReadUpdate read;   ///< Finite and padded, unless it has a flaw.
  };

  /// Why a guest has none. Unless it was only late, no update under its name counts, with any host.
  struct Absence {
    std::string reason;
    bool late = false;
  };

  std::vector<Update> updates;
  std::map<std::string, Absence> absent;
};

/// Makes a round's result by a robust rule, with the work divided among the owners.
class Defense {
 public:
  struct Finding {
    coordinator::Screening screening;
    bool has_result = false;
    std::vector<double> owners;  ///< By rank: 1 if its own update has a part in the result.
  };

  /// Gives nothing for the plain mean. `rate` is Zeno's unless the options have one. Throws
  /// std::invalid_argument for options that cannot work.
  static std::optional<Defense> of(const DefenseOptions& options, double weight,
                                   std::optional<double> rate);
  /// Throws std::invalid_argument for a rule that cannot work on updates of this codec.
  static void check(const DefenseOptions& options, Compression codec);
  /// For peers to compare.
  static std::string describe(const DefenseOptions& options);

  /// Whether it needs the caller's tensors in each round.
  bool scores() const { return static_cast<bool>(validation_.loss); }
  /// How many guests it withstands beside so many owners, of which some are known to be faulty.
  std::size_t guests_beside(std::size_t owners, std::size_t faulty = 0) const;

  /// Room for this owner's own update on the wire.
  std::byte* own(const Flat& form);
  /// Every owner of the wire calls it, and gets the same finding and result.
  Finding run(Wire& wire, const Flat& form, Offers offers, const Subject& subject);
  const std::byte* result(const Flat& form, std::size_t chunk) const {
    return result_.data() + form.offset(chunk);
  }

 private:
  Defense(robust::Rule rule, Validation validation)
      : rule_(std::move(rule)), validation_(std::move(validation)) {}

  robust::Rule rule_;
  Validation validation_;
  std::string in_force_;  // The rule as it last was, for as many updates as there were.
  Room own_;
  Room result_;
  Room aside_;
};

/// Runs a transform on the update that the tensors hold: `start` less their values, or with no
/// `start` the values themselves.
void transform_update(const Transform& transform, const Flat& tensors, const ReadValues& start);

}  // namespace libatoll::training
