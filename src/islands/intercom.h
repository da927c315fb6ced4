#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <thread>

#include "atoll/island.h"
#include "engines/engine.h"
#include "net/real/real_env.h"

namespace libatoll::islands {

using Bytes = std::span<const std::byte>;
using Note = nlohmann::json;

struct Request {
  std::uint8_t what = 0;
  std::uint32_t of = 0;
  std::uint64_t at = 0;
  std::uint64_t count = 0;
  Bytes payload;
  std::size_t from = 0;  ///< Set on arrival.
};

struct Answer {
  std::uint64_t value = 0;
  Bytes payload;  ///< At most net::kChunkBytes.
};

/// The links among an island's ranks. Requests are answered in order by a thread of the rank that
/// is asked, whatever its training thread does. Notes go from one training thread to another.
///
/// Once any rank fails, dies or falls silent, every call that would wait throws, on all ranks.
/// Any thread may call it, but only the training thread hears notes.
class Intercom {
 public:
  /// Must not wait for another rank. Its payload may lie in `room`. An exception fails the island.
  using Handler = std::function<Answer(const Request&, std::span<std::byte> room)>;

  /// A collective. Throws Error if the ranks cannot reach each other.
  explicit Intercom(const IslandOptions& options);
  ~Intercom();
  Intercom(const Intercom&) = delete;
  Intercom& operator=(const Intercom&) = delete;

  std::size_t rank() const { return rank_; }
  std::size_t size() const { return ends_.size(); }
  const std::vector<std::string>& hosts() const { return hosts_; }
  double silence() const { return silence_; }
  void set_silence(double seconds) { silence_ = seconds; }
  /// Before the first request can come. It is not called after close().
  void serve(Handler handler);
  /// Runs once, on the intercom's thread, if the island fails other than by fail().
  void on_failure(std::function<void()> action);

  /// The answer goes to the start of `into` and to `value`, which must last until settle() returns
  /// or throws.
  void ask(std::size_t to, const Request& request, std::span<std::byte> into = {},
           std::uint64_t* value = nullptr);
  /// Waits for the answers to all that has been asked.
  void settle();
  std::uint64_t call(std::size_t to, const Request& request, std::span<std::byte> into = {});
  /// On all ranks at once.
  std::vector<std::uint64_t> call_all(const Request& request);
  /// A request that gets no answer, and so never waits.
  void notify(std::size_t to, const Request& request);

  void tell(std::size_t to, const Note& note);
  /// To all other ranks.
  void tell_all(const Note& note);
  /// A long wait is logged if `expected` says what for.
  Note hear(std::size_t from, std::string_view expected = {});
  /// A collective, which gives every rank's note.
  std::vector<Note> gather(const Note& own);

  /// Fails the island with the exception that is being handled, if there is one.
  void fail();
  /// Throws if it has failed.
  void check();
  bool has_failed();
  /// Delivers what was sent, and ends the thread. The others then no longer watch this rank.
  void close();
  bool forked() const { return net::fork_depth() != depth_; }

 private:
  enum class Says : std::uint8_t { more, request, notice, answer, note, pulse, failure, bye };
  enum class Fault : std::uint8_t { lost, error, mismatch, refused, timeout, invalid };
  struct Failure {
    Fault fault;
    std::size_t rank;
    std::string text;
  };
  struct Question {
    std::span<std::byte> into;
    std::uint64_t* value;
  };
  struct End {
    std::mutex asking;   // Keeps questions in the order of their requests.
    std::mutex sending;  // Guards the link and the backlog.
    std::shared_ptr<engines::Link> link;
    std::deque<net::Frame> backlog;

    // These two are the thread's.
    std::vector<std::byte> partial;
    net::Duration unheard{};

    // These are under mutex_.
    std::deque<Question> questions;
    std::uint64_t answered = 0;
    std::deque<std::vector<std::byte>> notes;
    bool gone = false;
  };
  using Lock = std::unique_lock<std::mutex>;

  void link_up(const IslandOptions& options);
  void send(std::size_t to, Says says, const Request& message);
  bool flush(End& end);
  void pulse();
  void run();
  bool read(std::size_t from, net::Duration passed);
  void take(std::size_t from, const net::Header& header, Bytes payload);
  Failure cause() const;
  void fail(Failure failure);
  template <class Done>
  void await(Lock& lock, const End& end, Done done);
  [[noreturn]] void raise() const;

  const unsigned depth_ = net::fork_depth();
  const std::size_t rank_;
  const std::function<void()> check_interrupt_;
  std::vector<std::string> hosts_;
  std::atomic<double> silence_ = 60;  // Until the run's is known.
  net::RealEnv env_;
  std::unique_ptr<engines::Engine> engine_;
  std::vector<End> ends_;
  net::FramePool frames_;
  std::vector<std::byte> room_ = std::vector<std::byte>(net::kChunkBytes);
  std::unique_ptr<net::Pending> pulsing_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;

  std::mutex mutex_;  // Guards the rest.
  std::condition_variable changed_;
  Handler handler_;
  std::function<void()> on_failure_;
  std::optional<Failure> failure_;
};

/// How a rank's address travels to other ranks.
Note note_of(const coordinator::Contact& contact, const net::Identity& identity);
coordinator::Contact contact_of(const Note& note);

}  // namespace libatoll::islands
