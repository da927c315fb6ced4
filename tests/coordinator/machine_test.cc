#include "coordinator/machine.h"

#include <gtest/gtest.h>

namespace libatoll::coordinator {
namespace {

template <class Message>
std::vector<std::pair<PeerId, Message>> all(const Output& output) {
  std::vector<std::pair<PeerId, Message>> found;
  for (const auto& [to, message] : output.letters) {
    if (!std::holds_alternative<Message>(message)) continue;
    for (const auto& [id, ticket] : to) found.emplace_back(id, std::get<Message>(message));
  }
  return found;
}

// Peers 1, 2 and 3, who have founded a run.
class FoundedRun : public testing::Test {
 protected:
  void SetUp() override {
    for (const PeerId id : {1, 2, 3}) machine.on_message(id, Hello{});
    ASSERT_EQ(all<Commit>(vote_all(enter_all({7, 7, 7}, -1))).size(), 3);
  }

  Begin enter_all(const std::vector<std::uint64_t>& fingerprints, int run = 0) {
    Output output;
    for (PeerId id = 1; id <= fingerprints.size(); ++id) {
      const Report report{.run = run,
                          .holds = {run == 0 ? "run" : ""},
                          .fingerprint = fingerprints[id - 1],
                          .has_work = run == 0,
                          .steps = 5};
      output = machine.on_message(id, Enter{1, Purpose::train, {}, report});
    }
    return all<Begin>(output).at(0).second;
  }

  Output vote_all(const Begin& begin) {
    Output output;
    for (const PeerId id : begin.participants) output = machine.on_message(id, Vote{begin.epoch});
    return output;
  }

  Machine machine{{.peers = 3}, {.run_id = "run"}};
};

TEST_F(FoundedRun, TheMajorityRepairsADivergedPeerAndLeavesItsUpdateOut) {
  const Begin begin = enter_all({8, 7, 7});
  EXPECT_EQ(begin.donor, 2);
  EXPECT_EQ(begin.fetchers, std::vector<PeerId>{1});
  EXPECT_EQ(begin.weights, (std::vector<double>{0, 1, 1}));
  EXPECT_TRUE(all<Commit>(vote_all(begin)).at(0).second.record.rejected.contains("peer-0"));
}

TEST_F(FoundedRun, ADivergedPeerNeverBecomesTheDonor) {
  enter_all({8, 7, 7});
  EXPECT_EQ(all<Begin>(machine.on_lost(2, "gone")).at(0).second.donor, 3);
  EXPECT_EQ(all<Dismissal>(machine.on_lost(3, "gone")).at(0).second.failure, Failure::again);
}

TEST_F(FoundedRun, AVoteForAnEarlierAttemptCommitsNothing) {
  const Begin first = enter_all({7, 7, 7});
  machine.on_message(1, Vote{first.epoch});
  const Begin second = all<Begin>(machine.on_lost(3, "gone")).at(0).second;
  EXPECT_GT(second.epoch, first.epoch);
  machine.on_message(2, Vote{second.epoch});
  EXPECT_TRUE(all<Commit>(machine.on_message(1, Vote{first.epoch})).empty());

  const Output output = machine.on_message(1, Vote{second.epoch});
  EXPECT_EQ(all<Commit>(output).at(0).second.record.contributors.size(), 2);
  EXPECT_TRUE(output.store);
  EXPECT_EQ(machine.ledger().runs.at(0).step, 5);
}

TEST_F(FoundedRun, ARoundCommitsIfEverySurvivorHoldsTheResult) {
  const Begin begin = enter_all({7, 7, 7});
  machine.on_message(1, Vote{begin.epoch});
  machine.on_message(2, Vote{begin.epoch});
  EXPECT_EQ(all<Commit>(machine.on_lost(3, "gone")).at(0).second.record.contributors.size(), 3);
}

TEST_F(FoundedRun, ARoundInWhichNcclFailsGoesAgainWithoutIt) {
  Output output;
  for (const PeerId id : {1, 2, 3}) {
    output = machine.on_message(
        id, Enter{2,
                  Purpose::train,
                  {},
                  {.run = 0, .holds = {"run"}, .on_device = true, .has_work = true}});
  }
  const Begin first = all<Begin>(output).at(0).second;
  EXPECT_TRUE(first.on_device);
  const Begin second =
      all<Begin>(machine.on_message(2, Vote{first.epoch, Outcome::retry})).at(0).second;
  EXPECT_FALSE(second.on_device);
  EXPECT_EQ(second.weights, first.weights);
}

TEST_F(FoundedRun, ARestartReusesNoEpoch) {
  const Epoch last = enter_all({7, 7, 7}).epoch;
  Machine restarted({}, machine.ledger());
  restarted.on_message(4, Hello{});
  const Output output = restarted.on_timer(-1);
  EXPECT_GT(all<View>(output).at(0).second.epoch, last);
  EXPECT_TRUE(output.store);
}

TEST_F(FoundedRun, ThePeerWithTheMostBrokenLinksGoesOnceAllEndsHaveAnswered) {
  machine.on_message(2, Broken{1, "no answer"});
  const Probe probe = all<Probe>(machine.on_message(3, Broken{1, "no answer"})).at(0).second;
  EXPECT_TRUE(machine.on_message(2, probe).disconnect.empty());
  EXPECT_TRUE(machine.on_message(3, probe).disconnect.empty());
  EXPECT_EQ(machine.on_message(1, probe).disconnect, std::vector<PeerId>{1});
}

TEST_F(FoundedRun, OfTwoEndsTheOneThatWasSilentGoes) {
  const Probe probe = all<Probe>(machine.on_message(2, Broken{3, "closed"})).at(0).second;
  machine.on_message(3, Broken{.peer = 2, .silent = true});
  machine.on_message(3, probe);
  EXPECT_EQ(machine.on_message(2, probe).disconnect, std::vector<PeerId>{2});
}

TEST_F(FoundedRun, OfTwoEndsTheOneThatWasReportedFirstGoes) {
  const Probe probe = all<Probe>(machine.on_message(3, Broken{2, "reset"})).at(0).second;
  machine.on_message(2, Broken{3, "closed"});
  machine.on_message(3, probe);
  EXPECT_EQ(machine.on_message(2, probe).disconnect, std::vector<PeerId>{2});
}

TEST_F(FoundedRun, NewcomersThatCannotReachAHolderGoInItsPlace) {
  Probe probe;
  for (const PeerId id : {4, 5}) {
    machine.on_message(id, Hello{});
    probe = all<Probe>(machine.on_message(id, Broken{1, "no answer"})).at(0).second;
  }
  machine.on_message(4, probe);
  machine.on_message(5, probe);
  EXPECT_EQ(machine.on_message(1, probe).disconnect, (std::vector<PeerId>{5, 4}));
}

TEST_F(FoundedRun, ALinkThatBrokeBecauseOneEndDiedCostsNobodyElse) {
  const Probe probe = all<Probe>(machine.on_message(3, Broken{1, "closed"})).at(0).second;
  EXPECT_TRUE(machine.on_message(3, probe).disconnect.empty());
  EXPECT_EQ(machine.on_lost(1, "gone").disconnect, std::vector<PeerId>{1});
}

TEST_F(FoundedRun, APeerThatReturnsUnderItsNameReplacesItself) {
  const Output output = machine.on_message(4, Hello{.name = "peer-1"});
  EXPECT_EQ(output.disconnect, std::vector<PeerId>{2});
  EXPECT_EQ(all<Welcome>(output).at(0).second.slot, 1);
}

TEST_F(FoundedRun, ANewcomerThatWithdrawsJustAfterItsCommitIsNotWaitedFor) {
  machine.on_message(4, Hello{});
  machine.on_message(4, Enter{1, Purpose::train});
  ASSERT_EQ(all<Commit>(vote_all(enter_all({7, 7, 7}))).size(), 4);
  machine.on_message(4, Withdraw{.ticket = 2});
  EXPECT_EQ(enter_all({7, 7, 7}).participants.size(), 3);
}

}  // namespace
}  // namespace libatoll::coordinator
