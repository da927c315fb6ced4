#include "cli/standby.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>

#include "base/log.h"
#include "cli/hosted_coordinator.h"
#include "cli/term.h"
#include "net/real/endpoint.h"

namespace libatoll::cli {
namespace {

// A standby stays in the invites for this long after it went down, so that peers find it again.
constexpr std::chrono::seconds kListedFor = std::chrono::hours(24);
constexpr auto kLeastPatience = std::chrono::seconds(3);
constexpr auto kLongestNap = std::chrono::milliseconds(100);

class Standby {
 public:
  Standby(const CoordinatorOptions& options, const EtcdOptions& etcd, const Signals& signals)
      : signals_(signals),
        server_(options_for_serve(options)),
        silence_(net::from_seconds(options.silence)),
        prefix_(etcd.prefix.substr(0, etcd.prefix.find_last_not_of('/') + 1)),
        etcd_(etcd, options.silence),
        lock_(lock_folder(options.out)),
        folder_(coordinator::folder_shelf(files_, options.out)) {
    if (coordinator::Store(folder_).load_seat())
      throw Error(options.out + " holds a run that is not in etcd; use a new folder with --etcd");
    take_port();
  }

  int run() {
    try {
      enlist(patience());
    } catch (const EtcdSilent&) {
      if (!stopped()) throw;
    }
    while (!stopped() && !failed_) {
      try {
        look();
      } catch (const EtcdSilent& error) {
        if (!stopped()) note(log::Level::warning, fmt::format("{}; still trying", error.what()));
      }
      nap(std::clamp<Clock::duration>(silence_ / 20, kLongestNap, 10 * kLongestNap),
          [] { return false; });
    }
    return failed_ ? 1 : 0;
  }

 private:
  using Clock = Term::Clock;

  bool stopped() const { return signals_.pending({}); }

  Etcd::GiveUp patience() const {
    const auto time = std::max<Clock::duration>(silence_, kLeastPatience);
    return [this, limit = Clock::now() + time] { return stopped() || Clock::now() >= limit; };
  }

  void nap(Clock::duration time, const std::function<bool()>& woken) const {
    const Clock::time_point limit = Clock::now() + time;
    while (!woken() && Clock::now() < limit && !signals_.pending(kLongestNap)) {
    }
  }

  // Says what is so, unless that was the last thing said.
  void note(log::Level level, const std::string& text) {
    if (std::exchange(last_note_, text) != text) log::write(level, text);
  }

  // Invites name the port before anything listens on it, and must still be right after a restart.
  void take_port() {
    net::Address& listen = server_.listen;
    if (const auto kept = folder_->read(kStandbyFile); kept && listen.port == 0) {
      listen.port = net::Address::parse(':' + kept->substr(0, kept->find('\n')),
                                        folder_->place_of(kStandbyFile))
                        .port;
    }
    port_ = net::bind_socket(listen);
    listen.port = net::Endpoint::bound_to(port_.get()).address().port;
    folder_->write(kStandbyFile, fmt::format("{}\n", listen.port));
    own_ = files_.listen(listen, files_.make_identity(), [](auto) {})->addresses();
    if (const auto& advertise = server_.advertise)
      own_ = {{advertise->host, advertise->port != 0 ? advertise->port : listen.port}};
  }

  void enlist(const Etcd::GiveUp& give_up) {
    const Etcd::Lease lease = etcd_.grant(kListedFor.count(), give_up).first;
    for (const net::Address& address : own_)
      etcd_.put({prefix_ + "/addresses/" + address.to_string(), "", lease}, give_up);
    enlist_at_ = Clock::now() + kListedFor / 24;
  }

  std::vector<net::Address> others(const Etcd::GiveUp& give_up) {
    if (Clock::now() >= enlist_at_) enlist(give_up);
    std::vector<net::Address> found;
    for (const std::string& text : etcd_.list(prefix_ + "/addresses/", give_up)) {
      const auto address = net::Address::parse(text, "an address in etcd");
      if (std::ranges::count(own_, address) == 0) found.push_back(address);
    }
    return found;
  }

  void look() {
    const Etcd::GiveUp give_up = patience();
    const std::vector<net::Address> standbys = others(give_up);
    if (const auto term = Term::begin(etcd_, prefix_, server_.settings.silence, give_up))
      return lead(term, standbys);

    auto invite =
        coordinator::Store(std::make_shared<EtcdShelf>(etcd_, prefix_, give_up)).load_invite();
    if (!invite) return;  // The first leader is about to write it.
    invite->addresses = own_;
    invite->addresses.insert(invite->addresses.end(), standbys.begin(), standbys.end());
    if (const std::string text = invite->encode(); text != written_) {
      coordinator::Store(folder_).save(*invite);
      written_ = text;
    }
    note(log::Level::info,
         fmt::format("standing by at {} while another coordinator leads", describe(own_)));
    if (!std::exchange(explained_, true))
      explain_joining(folder_->place_of(coordinator::kInviteFile));
  }

  void lead(const std::shared_ptr<Term>& term, const std::vector<net::Address>& standbys) {
    written_.clear();
    coordinator::ServerOptions options = server_;
    options.shelf = term;
    std::optional<HostedCoordinator> coordinator;
    std::exception_ptr failure;
    try {
      coordinator.emplace(std::move(options), standbys);
      note(log::Level::info, fmt::format("leading the run, at {}", describe(own_)));
      if (!std::exchange(explained_, true)) explain_joining(coordinator->invite_path());
      hold(*term, *coordinator, standbys);
    } catch (const coordinator::Deposed& deposed) {
      if (!stopped())
        note(log::Level::warning,
             fmt::format("this coordinator stopped leading: {}", deposed.what()));
    } catch (const std::exception&) {
      failure = std::current_exception();
    }
    term->end();
    failed_ = coordinator && coordinator->failed();
    coordinator.reset();
    term->hand_over();
    if (failure) std::rethrow_exception(failure);
  }

  // Returns at a signal. Throws Deposed.
  void hold(Term& term, HostedCoordinator& coordinator, std::vector<net::Address> standbys) {
    while (!stopped()) {
      // This also throws if a write has failed, after which the server has closed its port.
      term.renew([this] { return stopped(); });
      const Clock::time_point due = Clock::now() + term.period();
      try {
        const auto late = [&] { return stopped() || term.over() || Clock::now() >= due; };
        if (auto now = others(late); now != standbys)
          coordinator.set_standbys(standbys = std::move(now));
      } catch (const EtcdSilent& error) {
        log::debug("{}", error.what());
      }
      nap(due - Clock::now(), [&] { return term.over(); });
    }
  }

  const Signals& signals_;
  coordinator::ServerOptions server_;
  Clock::duration silence_;
  std::string prefix_;
  Etcd etcd_;
  net::Fd lock_;
  net::RealEnv files_;  // Its loop never runs.
  std::shared_ptr<coordinator::Shelf> folder_;
  net::Fd port_;
  std::vector<net::Address> own_;
  Clock::time_point enlist_at_;
  std::string written_;  // The invite in the folder, unless a server has written one since.
  std::string last_note_;
  bool explained_ = false;
  bool failed_ = false;
};

}  // namespace

int stand_by(const CoordinatorOptions& options, const EtcdOptions& etcd, const Signals& signals) {
  // The HTTP library writes to sockets that etcd may have closed.
  ::signal(SIGPIPE, SIG_IGN);
  return Standby(options, etcd, signals).run();
}

}  // namespace libatoll::cli
