// Turns options and environment variables into a session on the real machine.

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "atoll/group.h"
#include "base/hash.h"
#include "base/log.h"
#include "engines/stream/local_port.h"
#include "group/session.h"
#include "net/real/real_env.h"

namespace libatoll {
namespace {

using coordinator::Invite;

std::string setting(const std::string& given, const char* variable) {
  const char* value = std::getenv(variable);
  return !given.empty() || value == nullptr ? given : value;
}

// A file that is named like an invite may not be there yet, since peers may start before their
// coordinator. Anything else that is missing is a mistake.
Invite find_invite(net::Env& env, const std::string& text, const ConnectOptions& options) {
  const char* source = options.invite.empty() ? "ATOLL_INVITE" : "invite=";
  if (Invite::looks_like(text)) return Invite::decode(text, source);
  // A damaged invite is still mostly a secret.
  const bool may_be_secret =
      text.find("atoll1-") != std::string::npos && !text.ends_with(".invite");
  // A slash makes it a path, unless it starts as an invite does and is longer than any fingerprint.
  const bool like_a_path =
      text.find('/') != std::string::npos && !(text.starts_with("atoll1-") && text.size() > 128);
  if (may_be_secret && !like_a_path) {
    throw Refused(fmt::format("the invite in {} is mistyped; copy it again", source));
  }

  const net::Duration deadline = env.now() + net::from_seconds(options.timeout.count());
  for (bool first = true;; first = false) {
    if (const auto content = env.read_file(text, coordinator::kMaxInviteBytes)) {
      return Invite::decode(*content, text);
    }
    if (!text.ends_with(".invite")) {
      throw Refused(fmt::format("{} is neither an invite nor the path of a file: {}", source,
                                log::printable(text)));
    }
    if (env.now() >= deadline) throw Timeout("there is no invite at " + log::printable(text));
    if (first)
      log::warning("there is no invite at {}; waiting for `atoll serve` to write it", text);
    env.bell().wait(env.bell().count(), std::chrono::milliseconds(100));
    if (options.check_interrupt) options.check_interrupt();
  }
}

// A job that a cluster launcher started would otherwise train as so many groups of one.
void refuse_other_launchers() {
  for (const char* variable :
       {"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (std::strtol(setting({}, variable).c_str(), nullptr, 10) > 1) {
      throw Error(
          fmt::format("{} says that this is one of several processes, but there is no invite. "
                      "Use `atoll launch`, or run `atoll serve` and set ATOLL_INVITE",
                      variable));
    }
  }
}

// A spawned worker imports its parent's script, and inherits the variables that make that script a
// peer. This one says that they are taken, and by which process.
constexpr const char* kClaim = "ATOLL_CONNECTED";

std::string claim_on(const std::string& invite, const std::string& name) {
  const std::string both = invite + '\n' + name;
  return fmt::format("{:x}:", hash(std::as_bytes(std::span{both})));
}

bool claimed_by_a_parent(const std::string& claim) {
  const std::string held = setting({}, kClaim);
  return held.starts_with(claim) && held != claim + std::to_string(::getpid());
}

std::shared_ptr<void> hold(const std::string& claim) {
  ::setenv(kClaim, (claim + std::to_string(::getpid())).c_str(), 1);
  return {nullptr, [](void*) { ::unsetenv(kClaim); }};
}

// NCCL neither authenticates nor encrypts, so only a launcher that has started all peers as one job
// may make it the default.
DeviceLinks::Use use_of_nccl(const std::string& engine) {
  using Use = DeviceLinks::Use;
  if (engine.empty()) return setting({}, "ATOLL_ONE_JOB") == "1" ? Use::if_possible : Use::never;
  if (engine == "stream" || engine == "mpi" || engine == "gloo") return Use::never;
  if (engine != "nccl") {
    throw std::invalid_argument(fmt::format(
        "unknown engine '{}'; choose from stream, mpi, gloo, nccl", log::printable(engine)));
  }
  return Use::always;
}

std::shared_ptr<Session> open_session(const ConnectOptions& options) {
  log::configure(log::Level::warning);
  if (!(options.timeout.count() > 0 && options.timeout <= std::chrono::years(100))) {
    throw std::invalid_argument("timeout must be a positive number of seconds, and finite");
  }

  auto env = std::make_shared<net::RealEnv>();
  const std::string engine = setting(options.engine, "ATOLL_ENGINE");
  SessionOptions session{
      .name = setting(options.name, "ATOLL_NAME"),
      .engine = engine.empty() || engine == "nccl" ? "stream" : engine,
      .patience = net::from_seconds(options.timeout.count()),
      .check_interrupt = options.check_interrupt,
      .nccl = use_of_nccl(engine),
      .threads = std::min<std::size_t>(
          std::strtoul(setting({}, "OMP_NUM_THREADS").c_str(), nullptr, 10), usable_cores()),
      .forked = [depth = net::fork_depth()] { return net::fork_depth() != depth; }};
  if (session.nccl == DeviceLinks::Use::always) kernels::count_gpus();  // Throws if there are none.
  const std::string invite = setting(options.invite, "ATOLL_INVITE");
  if (invite.empty()) {
    refuse_other_launchers();
    if (!options.listen.empty() || !options.advertise.empty()) {
      throw std::invalid_argument("listen and advertise have no effect without an invite");
    }
    return Session::open(env, std::move(session), nullptr);
  }

  const std::string claim = claim_on(invite, session.name);
  if (options.invite.empty() && claimed_by_a_parent(claim)) {
    log::warning(
        "a parent of this process has joined the run with the same environment, so this "
        "one runs alone. To make it a peer, give it an ATOLL_NAME of its own");
    return Session::open(env, std::move(session), nullptr);
  }
  if (options.invite.empty()) session.claim = hold(claim);

  const std::string listen = setting(options.listen, "ATOLL_LISTEN");
  const std::string advertise = setting(options.advertise, "ATOLL_ADVERTISE");
  if (!listen.empty()) session.listen = net::Address::parse(listen, "ATOLL_LISTEN");
  if (!advertise.empty()) session.advertise = net::Address::parse(advertise, "ATOLL_ADVERTISE");
  session.invite = find_invite(*env, invite, options);
  // A run whose coordinator only this host can reach needs no open port.
  const bool one_host = std::ranges::all_of(session.invite->addresses, &net::Address::is_loopback);
  if (one_host && listen.empty() && advertise.empty()) session.listen.host = "127.0.0.1";
  if (!one_host && session.nccl == DeviceLinks::Use::if_possible)
    session.nccl = DeviceLinks::Use::never;
  auto local = options.shared_memory ? std::make_unique<engines::LocalPort>(*env) : nullptr;
  return Session::open(env, std::move(session), std::move(local));
}

bool same_settings(const ConnectOptions& a, const ConnectOptions& b) {
  const auto fits = [&](std::string ConnectOptions::* field) {
    return (a.*field).empty() || a.*field == b.*field;
  };
  return fits(&ConnectOptions::invite) && fits(&ConnectOptions::name) &&
         fits(&ConnectOptions::engine) && fits(&ConnectOptions::listen) &&
         fits(&ConnectOptions::advertise) && (a.shared_memory || !b.shared_memory);
}

}  // namespace

Group connect(const ConnectOptions& options) {
  static std::mutex mutex;
  static std::weak_ptr<Session> current;
  static ConnectOptions current_options;

  const std::lock_guard lock(mutex);
  if (auto session = current.lock(); session && !session->closed()) {
    // A forked child that connected again would take its parent's name from it.
    session->check_process();
    if (!same_settings(options, current_options)) {
      throw std::invalid_argument(
          "this process already has a group with other options; close it first");
    }
    return Group(std::move(session));
  }
  auto session = open_session(options);
  current = session;
  current_options = options;
  current_options.check_interrupt = nullptr;
  return Group(std::move(session));
}

}  // namespace libatoll
