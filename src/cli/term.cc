#include "cli/term.h"

#include <cmath>

namespace libatoll::cli {
namespace {

using coordinator::Deposed;

constexpr auto kTimeToHandOver = std::chrono::seconds(1);

std::string leader_key(const std::string& prefix) { return prefix + "/leader"; }
std::string file_key(const std::string& prefix, const std::string& name) {
  return prefix + "/files/" + name;
}
std::string file_place(const std::string& prefix, const std::string& name) {
  return "etcd's key " + file_key(prefix, name);
}

}  // namespace

std::optional<std::string> EtcdShelf::read(const std::string& name) {
  return etcd_.get(file_key(prefix_, name), give_up_);
}

void EtcdShelf::write(const std::string& name, const std::string& /*text*/) {
  throw Deposed("only the leading coordinator may write " + place_of(name));
}

std::string EtcdShelf::place_of(const std::string& name) const { return file_place(prefix_, name); }

std::shared_ptr<Term> Term::begin(Etcd& etcd, const std::string& prefix, double silence,
                                  const Etcd::GiveUp& give_up) {
  const std::string key = leader_key(prefix);
  if (etcd.get(key, give_up)) return nullptr;
  const Clock::time_point asked = Clock::now();
  const auto [lease, seconds] = etcd.grant(std::lround(std::ceil(silence)), give_up);
  const std::shared_ptr<Term> term(new Term(etcd, prefix, lease, std::chrono::seconds(seconds)));
  term->extend(asked);
  const std::string first = term->mark(0);
  return etcd.put_if(key, std::nullopt, {{key, first, lease}}, give_up) == first ? term : nullptr;
}

// etcd counts from a later moment than `asked`. The last tenth is for the server to stop in.
void Term::extend(Clock::time_point asked) { ends_ = asked + length_ - length_ / 10; }

template <class Action>
auto Term::within_term(Action action) {
  try {
    if (over()) throw Deposed("its lease ran out");
    // Renewals can go on where writes cannot, as when etcd is full.
    const Clock::time_point limit = Clock::now() + length_;
    return action([&] { return over() || Clock::now() >= limit; });
  } catch (const Error& error) {
    const std::lock_guard lock(mutex_);
    if (why_ended_.empty()) why_ended_ = error.what();
    end();
    throw Deposed(why_ended_);
  }
}

std::optional<std::string> Term::read(const std::string& name) {
  return within_term(
      [&](const Etcd::GiveUp& late) { return etcd_.get(file_key(prefix_, name), late); });
}

void Term::write(const std::string& name, const std::string& text) {
  within_term([&](const Etcd::GiveUp& late) {
    const std::string key = leader_key(prefix_);
    const std::string next = mark(writes_ + 1);
    if (etcd_.put_if(key, mark(writes_), {{key, next, lease_}, {file_key(prefix_, name), text}},
                     late) != next)
      throw Deposed("etcd refused its write, since it no longer holds the lease");
    ++writes_;
  });
}

std::string Term::place_of(const std::string& name) const { return file_place(prefix_, name); }

void Term::renew(const Etcd::GiveUp& give_up) {
  within_term([&](const Etcd::GiveUp& late) {
    const auto stop = [&] { return late() || give_up(); };
    const Clock::time_point asked = Clock::now();
    // A member that wrongly thinks itself etcd's leader renews leases, but a read needs a majority.
    if (!etcd_.renew(lease_, stop) ||
        !etcd_.get(leader_key(prefix_), stop).value_or("").starts_with(lease_ + ' ')) {
      throw Deposed("it no longer holds the lease");
    }
    extend(asked);
  });
}

void Term::hand_over() {
  end();
  const Clock::time_point limit = Clock::now() + kTimeToHandOver;
  try {
    etcd_.revoke(lease_, [&] { return Clock::now() >= limit; });
  } catch (const EtcdSilent&) {  // NOLINT(bugprone-empty-catch): it expires, if it has not yet.
  }
}

}  // namespace libatoll::cli
