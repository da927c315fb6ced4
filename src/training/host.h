#pragma once

#include <atomic>
#include <map>

#include "training/defense.h"
#include "training/shared_model.h"
#include "training/spool.h"

namespace libatoll::training {

/// An owner's side of its guests: it answers their downloads, checks their updates and keeps them
/// on disk, and decides how long a round waits for them. It believes nothing that they say.
///
/// Like a Donor, it belongs to whichever thread drives the session.
class Host {
 public:
  /// How long the owners' steps take, and what guests get beyond that, in seconds.
  struct Timing {
    double round = 0;
    double grace = 0;
  };

  /// `round` always says which round the model is of. Both must outlive it. With `calls_early`,
  /// a guest that was slow is called in before the next round.
  Host(Session& session, SharedModel& model, const std::int64_t& round, bool calls_early);

  /// Says whether anything moved.
  bool pump();
  /// Calls in the slow guests that need this long to answer and upload.
  void call_early(double seconds_left);
  /// The longest that any of those needs, or less than zero. For any thread.
  double lead() const { return lead_; }
  /// Whether a guest waits for shelve_frozen(). For any thread.
  bool wants_frozen() const { return wants_frozen_; }
  /// Copies the frozen tensors for the guests, if one has asked.
  void shelve_frozen();
  /// Waits for the updates of the open round, and adds them.
  void collect(Wire& wire, const Timing& timing, Offers& offers);
  /// A guest that was dropped is brought up in each round, until a committed one has named it.
  void note(const coordinator::Record& record);
  /// Waits while the guests fetch the last round.
  void see_off();

 private:
  // Keeps rounds from waiting for a time, which doubles with each miss.
  struct Penalty {
    void note(bool missed, double wait, net::Duration now);

    int misses = 0;
    net::Duration until{};
  };
  struct Guest {
    coordinator::Member member;
    std::size_t shelf = 0;  // Which update's room in the spool is its own.
    std::int64_t holds = -1;
    net::Duration heard{};
    std::size_t questions = 0;  // In this round.

    // Its last update.
    std::int64_t from = -1;
    std::size_t chunks = 0;
    std::optional<net::Duration> uploading;  // Since when.
    bool complete = false;
    std::string flaw;

    std::optional<net::Duration> called;  // In this round.
    bool slow = false;
    double lead = 0;
    bool proven = false;  // It has delivered in time.
    Penalty penalty;
  };

  struct Dropped {
    std::string reason;
    bool offered = false;  // To an attempt.
  };

  void update_list();
  void copy_frozen();
  /// These throw Misconduct.
  bool serve(Guest& guest, engines::Link& link);
  bool take(Guest& guest, engines::Link& link, const net::Header& header,
            std::span<const std::byte> payload);
  void take_chunk(Guest& guest, const net::Header& header, std::span<const std::byte> payload);
  bool answer_extra(engines::Link& link, const net::Header& question);

  bool has_delivered(const Guest& guest) const { return guest.from == round_ && guest.complete; }
  /// Of an update from that round.
  const Flat& form_from(std::int64_t round) const { return forms_[round % forms_.size()]; }
  std::size_t upload_bytes() const { return form_from(round_).layout().wire_bytes(); }
  bool is_near(const Guest& guest) const;
  double allowance() const;
  void call(const std::function<bool(const Guest&)>& due);
  void wait_for_updates(Wire& wire, const Timing& timing);

  Session& session_;
  SharedModel& model_;
  const std::int64_t& round_;
  const bool calls_early_;
  const std::vector<Flat> forms_;     // By fragment.
  const std::size_t most_questions_;  // Of one guest in one round.

  std::map<coordinator::PeerId, Guest> guests_;
  std::set<coordinator::PeerId> expelled_;
  std::map<std::string, Dropped> dropped_;
  std::set<std::string> gone_;  // While this round waited for them.
  Penalty newcomers_;           // They share one, since a guest can always come back as another.
  std::uint64_t list_ = 0;
  std::int64_t open_round_ = -1;
  bool waited_ = false;  // In this round, after which no update is taken.
  std::atomic<double> lead_ = -1;
  net::Duration pumped_{};
  net::Duration pause_{};  // Before the pump that is under way, if it was a long one.

  Spool updates_;
  std::vector<float> values_;
  std::vector<std::byte> summary_;
  Spool frozen_;
  std::vector<std::size_t> frozen_offsets_;  // Empty until a guest has asked for one.
  std::atomic<bool> wants_frozen_ = false;
};

}  // namespace libatoll::training
