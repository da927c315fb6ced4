#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// What peers and the coordinator say to each other. Enumerations travel as numbers.

namespace libatoll::coordinator {

inline constexpr int kProtocolVersion = 1;
/// Size limits for a message before and after the invite is checked. The second must hold the list
/// of a model's tensors.
inline constexpr std::size_t kMaxHelloBytes = 16 << 10;
inline constexpr std::size_t kMaxMessageBytes = 32 << 20;

inline constexpr std::size_t kMostGuests = 1024;

/// Names one connection, so a peer that restarts has a new one. Later connections have higher ids.
using PeerId = std::uint64_t;
/// Names a view or an attempt at a round. Never reused; 0 is none.
using Epoch = std::uint64_t;
/// A peer numbers its requests, and answers carry the number.
using Ticket = std::uint64_t;

/// How to reach a peer and know that it is the one.
struct Contact {
  std::vector<std::string> addresses;
  std::string fingerprint;
  std::string host;
  std::string local_socket;  ///< Empty if it shares no memory.
  std::string local_token;
  std::string engine;       ///< The same on all peers of a run.
  std::string engine_note;  ///< What that engine tells its other ends.
};

struct Member {
  PeerId id = 0;
  std::string name;
  int slot = 0;
  Contact contact;
};

/// What a peer has done with one other, beside the collectives of the whole view.
struct Dealings {
  std::uint64_t collectives = 0;  ///< Of subgroups that hold both, completed in this view.
  std::uint64_t messages = 0;     ///< Sent to it or on their way, in any view.
};

/// How many plain collectives a peer has completed in a view.
struct Position {
  Epoch view = 0;
  std::uint64_t sequence = 0;
  std::map<PeerId, Dealings> with;
};

/// What peers must agree on to train together, as (name, value) in a fixed order.
using Spec = std::vector<std::pair<std::string, std::string>>;
/// Names the first difference, or gives nothing if there is none.
std::optional<std::string> difference(const Spec& own, const Spec& run);

/// What a peer of a data-parallel run adds to its report. Tensors go by their index among the
/// trained ones.
struct Lockstep {
  bool on = false;
  std::int64_t age = 0;        ///< The last round that its model has been through.
  bool meets = false;          ///< It joins or comes back, so this round takes no step.
  bool finite = true;          ///< Its model is, or was not looked at.
  bool between_steps = false;  ///< Its optimizer has stepped since then.
  /// It has made the step's exchange ahead of the round, among this many peers.
  std::size_t holds_result_of = 0;
  std::vector<std::uint32_t> unused;  ///< Ascending.
  std::vector<std::uint32_t> order;   ///< In which its gradients came, if that is news.
  std::string settings;
};

/// What a data-parallel commit says of its step, and of how the next is to go. In gossip it has
/// only the trainers.
struct Lineup {
  std::vector<std::uint32_t> unused;  ///< By every contributor.
  std::string settings;               ///< The most common, or the oldest peer's. So is the order.
  std::vector<std::uint32_t> order;
  std::vector<PeerId> trainers;
  std::vector<double> weights;
  std::vector<std::uint32_t> buffers;  ///< Those that have ever changed.
};

/// Names a committed state, together with its fingerprint.
struct Standing {
  std::string run;              ///< The run's id. Empty for fresh weights.
  std::int64_t generation = 0;  ///< Rises each time that the run goes back to a checkpoint.
  std::int64_t round = 0;
  std::int64_t step = 0;
  std::int64_t cursor = 0;
};

/// How long a round waits for slow peers, and how fast this one is.
struct Pace {
  bool timed = false;           ///< Otherwise it waits for every live peer.
  int quorum = 0;               ///< 0 is half of the members.
  std::optional<double> grace;  ///< In seconds. With none it follows the rounds' length.
  double step_seconds = 0;      ///< 0 if it has taken no step.
  double round_seconds = 0;     ///< That all the steps of a round would take.
  bool gossips = false;         ///< Its run has a round only when there is cause for one.
  bool overlaps = false;        ///< It trains on while it is in a round.
  bool summons = false;         ///< It has such a cause, and the others are to come at once.
};

/// Where a peer stands in training as it enters a round.
struct Report {
  int run = -1;    ///< -1 asks to join a run, with `spec`.
  int passed = 0;  ///< How many runs it is through with.
  Spec spec;       ///< May be empty if it has been a member since the last commit.
  Standing holds;
  std::uint64_t fingerprint = 0;
  Epoch heard = 0;              ///< Its last commit.
  Epoch voted = 0;              ///< The attempt whose result it holds.
  bool follows = false;         ///< It can fetch the state while the others train.
  std::int64_t caught_up = -1;  ///< The round up to which it has done that.
  double patience = 0;          ///< For a peer that holds the model to come, in seconds.
  bool usable = true;      ///< Its own model could found a run; or, in a step, its gradients count.
  bool on_device = false;  ///< It would exchange through NCCL.
  bool island = false;     ///< Its ranks would exchange over links of their own.
  bool has_work = false;
  bool full = false;      ///< It took all the steps of a round.
  bool ripe = true;       ///< The rounds since its fragment's last were full too.
  bool draining = false;  ///< It leaves, but has work in more fragments than this round's.
  std::int64_t steps = 0;
  std::int64_t cursor = 0;  ///< The next number that its loop would get.
  double weight = 1;
  bool leaving = false;
  bool unsure = false;   ///< It leaves, and its cursor may be behind for steps that it skipped.
  bool patient = false;  ///< It leaves, but would wait for others to reach its cursor.
  bool stopped = false;  ///< It leaves on request, before its end.
  bool urgent = false;   ///< It cannot wait for the others to finish their steps.
  Pace pace;
  std::map<std::string, double> metrics;
  std::vector<std::uint32_t> changed_buffers;
  Lockstep lockstep;
  std::size_t guest_room = 0;  ///< How many guests its defense withstands.
};

/// What a defense made of a round's updates. All owners find the same.
struct Screening {
  std::vector<std::string> guests;  ///< Those whose updates were kept.
  std::map<std::string, std::string> rejected;
  std::map<std::string, double> scores;  ///< Those that are finite.
  std::set<std::string> late;            ///< The guests that were rejected only for that.
};

/// A committed round.
struct Record {
  std::int64_t number = 0;
  std::int64_t step = 0;
  std::int64_t cursor = 0;
  std::vector<std::string> contributors;
  std::map<std::string, std::string> rejected;
  std::map<std::string, double> metrics;
  std::map<std::string, double> scores;
  std::set<std::string> late;
};

struct Commit {
  Ticket ticket = 0;
  Epoch epoch = 0;  ///< 0 if the run had finished, and there was no attempt.
  int run = -1;     ///< -1 for an atomic block.
  std::string id;
  std::int64_t generation = 0;
  Record record;
  bool counted = false;  ///< Somebody brought work, so the record is of a new round.
  PeerId leader = 0;
  bool released = false;  ///< The peer is no longer in the run.
  Lineup lineup;
};

// From a peer.

/// What an invite allows.
struct Grant {
  std::string invite;  ///< Names the invite. Empty for the one that the coordinator wrote.
  bool guest = false;
  std::string name;          ///< If set, the only one.
  std::int64_t expires = 0;  ///< In seconds since 1970, or 0 for never.
};

struct Hello {
  int version = kProtocolVersion;
  std::string secret;
  std::string name;  ///< Empty lets the coordinator choose.
  Contact contact;
  PeerId resumes = 0;              ///< Its id, if only its connection is new.
  std::optional<int> former_slot;  ///< It was removed from the run, and comes back.
  bool repeated = false;           ///< It has said this before, with the same key.
  std::string bans;                ///< It comes only to ban the peer of this name.
  Grant grant;                     ///< Never sent: the coordinator reads it from the secret.
};

enum class Purpose : std::uint8_t { heal, atomic, train };

struct Enter {
  Ticket ticket = 0;
  Purpose purpose = Purpose::heal;
  Position at;
  Report report;
};

enum class Outcome : std::uint8_t {
  ok,
  retry,     ///< A peer was lost; or, in a round, NCCL failed.
  failed,    ///< The voter's own code threw.
  rejected,  ///< The voter's update must be left out.
  unsafe,    ///< Applying the result would overflow.
  damaged,   ///< The donor's own state is not what it was.
  away,      ///< The attempt needs the voter's training thread, which did not come.
};

struct Vote {
  Epoch epoch = 0;
  Outcome outcome = Outcome::ok;
  std::string reason;
  Position at;
  Screening screening;
};

/// The peer takes back its last request, if it is open, and drops out of `run`, unless that is -1.
/// A Dismissal confirms it.
struct Withdraw {
  Ticket ticket = 0;
  int run = -1;
  Position at;
};

/// The peer gave up the collective at this position.
struct Abandon {
  Position at;
};

/// The peer may wait for these alone, so it must hear whenever one of them halts.
struct Follow {
  std::vector<PeerId> peers;
};

struct Broken {
  PeerId peer = 0;
  std::string reason;
  bool had_worked = false;
  bool silent = false;  ///< This end heard nothing for too long, and so closed the link.
};

/// The coordinator asks whether a peer is alive, and the peer sends the same back.
struct Probe {
  std::uint64_t number = 0;
};

struct Bye {
  Position at;
};

/// A host asks that some of its guests be called in.
struct Summons {
  std::int64_t round = 0;
  std::vector<PeerId> guests;
};

/// A host has dropped one of its guests.
struct Expulsion {
  PeerId guest = 0;
  std::string reason;
};

/// What a peer has said that still holds, and how far it has heard, for a coordinator that has
/// restarted.
struct Recap {
  Epoch view = 0;
  Follow follow;
  std::optional<Abandon> abandon;
  std::vector<Broken> broken;
  std::optional<Withdraw> withdraw;
  std::optional<Enter> request;
  Epoch attempt = 0;  ///< At that request.
  std::optional<Vote> vote;
  Spec spec;
  Commit commit;  ///< Of its last round.
};

using FromPeer = std::variant<Hello, Enter, Vote, Withdraw, Abandon, Follow, Broken, Probe, Bye,
                              Recap, Summons, Expulsion>;

// To a peer.

struct Welcome {
  PeerId id = 0;
  std::string name;
  int slot = 0;
  std::string run_id;
  double silence = 0;
  bool resumed = false;  ///< It was in the stored view, and must send a Recap.
  bool guest = false;
};

/// The members in rank order. Epoch 0 tells a peer that it is not among them yet, and what the
/// view would be with it.
struct View {
  Epoch epoch = 0;
  std::vector<Member> members;
  int slots = 0;
  std::vector<Member> visitors;  ///< Outside the view, but to be linked with its members.
};

/// One more visitor.
struct Introduction {
  Member member;
};

/// Where the run's coordinators are, those that stand by included.
struct Addresses {
  std::vector<std::string> addresses;
};

/// Never sent: a peer's own word to its engine that the coordinator is gone, until the next
/// Welcome.
struct Outage {
  std::string reason;
};

/// Says why a request waits.
struct Notice {
  std::string text;
};

/// In the order in which they best explain a failure.
enum class Cause : std::uint8_t { died, left, entered, abandoned, replaced };

/// The view's plain collectives cannot complete, from this one on.
struct Halt {
  Position from;
  Cause cause = Cause::died;
  PeerId peer = 0;
  std::string name;
  std::string detail;
};

/// Starts an attempt, and ends any earlier one for this ticket. Only the first two fields apply to
/// an atomic block.
struct Begin {
  Ticket ticket = 0;
  Epoch epoch = 0;
  std::vector<PeerId> participants;
  std::vector<double> weights;  ///< By participant; 0 contributes nothing.
  PeerId donor = 0;
  std::vector<PeerId> fetchers;
  bool founding = false;
  std::int64_t number = 0;  ///< Of the round, if it commits.
  bool full = false;
  std::vector<std::uint32_t> changed_buffers;
  bool on_device = false;  ///< All participants would.
  bool islands = false;    ///< Likewise.
  PeerId furthest = 0;     ///< The contributor that took the most steps.
  bool ripe = false;       ///< Some contributor's fragment is.
  std::int64_t step = 0;   ///< The run's, before this round.
};

/// The others wait: enter the round after this one at the next step.
struct CallIn {
  std::int64_t round = 0;
  bool patient = false;  ///< In gossip: only a newcomer waits, so the peers may agree on a step.
};

/// Closes a request: fetch the state from these while they train, and then enter again.
struct Behind {
  Ticket ticket = 0;
  std::int64_t generation = 0;
  std::int64_t round = 0;
  std::vector<PeerId> donors;
};

/// Those who may ask this peer for the state from now on.
struct Followers {
  std::vector<PeerId> peers;
};

/// All of a host's guests.
struct Guests {
  std::vector<Member> members;
};

/// Closes a guest's request. The commit's epoch is 0 if the run had finished.
struct Lodging {
  Ticket ticket = 0;
  Member host;
  Spec spec;
  Commit commit;
  int slots = 0;
};

/// Why a guest is sent away to connect anew between two runs.
inline constexpr const char* kNextRun = "it starts another run";

/// Tells guests of a round. It is released if the owners have left the run.
struct Bulletin {
  Commit commit;
  int slots = 0;
};

enum class Failure : std::uint8_t {
  error,
  mismatch,
  refused,
  timeout,
  removed,  ///< It may connect anew.
  again,    ///< It should enter the round anew, as it stands now.
};

/// The request failed. Ticket 0 means that the peer is out, and its connection closes.
struct Dismissal {
  Ticket ticket = 0;
  Failure failure = Failure::error;
  std::string reason;
};

inline Dismissal removal(const std::string& reason, Failure failure = Failure::removed) {
  return {0, failure, "this peer was removed from the run: " + reason};
}

using ToPeer =
    std::variant<Welcome, View, Halt, Begin, Commit, Dismissal, Probe, Introduction, Addresses,
                 Outage, Notice, CallIn, Behind, Followers, Guests, Lodging, Bulletin>;

/// An answer that goes to many is encoded once, and each one's ticket travels beside it.
void stamp(ToPeer& message, Ticket ticket);

std::string encode(const FromPeer& message);
std::string encode(const ToPeer& message);

/// These throw Error. A Hello of another version comes back with only its version set.
FromPeer decode_from_peer(std::string_view text);
ToPeer decode_to_peer(std::string_view text);

}  // namespace libatoll::coordinator
