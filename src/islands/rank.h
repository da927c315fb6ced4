#pragma once

#include "islands/crossing.h"
#include "islands/make_rank.h"
#include "islands/shards.h"
#include "islands/stand_in.h"
#include "training/stepper.h"

namespace libatoll::islands {

/// One rank's place in a run. The first rank also has the island's peer, an ordinary trainer of a
/// StandIn. At each call the ranks meet, the first makes that call of the peer while the others
/// follow its orders, and then all take over where the peer stands.
class Rank final : public training::Member, public training::Stepper {
 public:
  Rank(DiLoCo* run, Group group, Model model, const DiLoCoOptions& options, MakePeer make_peer);
  ~Rank() override;
  Rank(const Rank&) = delete;
  Rank& operator=(const Rank&) = delete;

  void join() override;
  void finish() override;
  void abandon() override;
  std::optional<std::int64_t> next_step(std::int64_t total) override;
  std::int64_t step_count() const override { return step_count_; }
  int slots() const override { return slots_; }

  void step() override;
  void swap_shared(bool in) override;
  bool is_aloft() const override { return aloft_; }
  void await_flight() override;
  bool parameters_moved() override;
  std::uint64_t fingerprint() const override { return fingerprint_; }

 private:
  enum class Call : std::uint8_t { join, next_step, step, await_flight, parameters_moved, finish };
  enum class Order : std::uint8_t {
    locate,
    send_in,
    take_out,
    repair,
    take_batch,
    score,
    announce,
    save,
    go_on,
  };

  void require_own_turn(std::string_view what) const override;
  void restate(coordinator::Report& /*report*/, Occasion /*occasion*/) override {}
  training::Ballot attempt(Wire& wire, const coordinator::Begin& begin) override;
  void save(bool /*last*/) override {}

  Answer handle(const Request& request, std::span<std::byte> room);
  Note meet(Call call, std::int64_t argument = 0);
  Note obey(Order order, const Note& detail);
  void adopt(const Note& standing);
  void restore_own();
  void part();

  // For the first rank.
  void await_ranks(const Note& own);
  Note lead(Call call, std::int64_t argument);
  void make_peer();
  Validation shared_validation();
  std::vector<Note> command(Order order, const Note& detail);
  Note standing(bool afresh);
  void save_ranks(bool last);

  DiLoCo* run_;
  DiLoCoOptions options_;
  Intercom& intercom_;
  Atlas atlas_;
  Depot depot_;
  Shards shards_;
  Bridge bridge_;
  std::vector<std::byte> buffers_;  // The shared ones.
  std::int64_t step_count_ = 0;
  std::atomic<int> slots_ = 0;
  std::atomic<std::uint64_t> fingerprint_ = 0;
  bool aloft_ = false;
  bool swapped_ = false;
  bool meeting_ = false;

  MakePeer make_peer_;
  std::optional<StandIn> stand_in_;
  std::optional<Crossing> crossing_;
  std::unique_ptr<training::Sharer> peer_;
  // The last commit and round that the ranks know of.
  std::optional<std::pair<coordinator::Epoch, std::int64_t>> told_;
};

}  // namespace libatoll::islands
