// Turns options and environment variables into a session on the real machine.

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "atoll/group.h"
#include "base/hash.h"
#include "base/log.h"
#include "engines/open_engine.h"
#include "engines/stream/local_port.h"
#include "group/session.h"
#include "launchers/bootstrap.h"
#include "net/real/real_env.h"

namespace libatoll {
namespace {

using coordinator::Invite;

// A launched job's coordinator listens before its invite is given out.
constexpr net::Duration kPatienceInAJob = std::chrono::seconds(20);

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

// A spawned worker imports its parent's script, and inherits the variables that make that script a
// peer. This one says that they are taken, and by which process.
constexpr const char* kClaim = "ATOLL_CONNECTED";

std::string claim_on(const std::string& run, const std::string& name) {
  const std::string both = run + '\n' + name;
  return fmt::format("{:x}:", hash(std::as_bytes(std::span{both})));
}

std::string claim_on(const launchers::Job& job) {
  return claim_on(job.launcher + job.id, std::to_string(job.rank));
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
DeviceLinks::Use use_of_nccl(const std::string& engine, bool one_job) {
  using Use = DeviceLinks::Use;
  if (engine.empty()) return one_job ? Use::if_possible : Use::never;
  if (engine == "stream" || engine == "mpi" || engine == "gloo") return Use::never;
  if (engine != "nccl") {
    throw std::invalid_argument(fmt::format(
        "unknown engine '{}'; choose from stream, mpi, gloo, nccl", log::printable(engine)));
  }
  kernels::count_gpus();  // Throws if there are none.
  return Use::always;
}

SessionOptions basic_options(const ConnectOptions& options) {
  return {.name = setting(options.name, "ATOLL_NAME"),
          .patience = net::from_seconds(options.timeout.count()),
          .check_interrupt = options.check_interrupt,
          .threads = std::min<std::size_t>(
              std::strtoul(setting({}, "OMP_NUM_THREADS").c_str(), nullptr, 10), usable_cores()),
          .forked = [depth = net::fork_depth()] { return net::fork_depth() != depth; }};
}

SessionOptions peer_options(const ConnectOptions& options, const std::string& engine,
                            bool one_job) {
  SessionOptions session = basic_options(options);
  session.nccl = use_of_nccl(engine, one_job);
  if (engine == "mpi" || engine == "gloo") session.engine = engine;
  const std::string listen = setting(options.listen, "ATOLL_LISTEN");
  const std::string advertise = setting(options.advertise, "ATOLL_ADVERTISE");
  if (!listen.empty()) session.listen = net::Address::parse(listen, "ATOLL_LISTEN");
  if (!advertise.empty()) session.advertise = net::Address::parse(advertise, "ATOLL_ADVERTISE");
  return session;
}

bool on_one_host(const Invite& invite) {
  return std::ranges::all_of(invite.addresses, &net::Address::is_loopback);
}

std::shared_ptr<Session> join(const std::shared_ptr<net::RealEnv>& env, SessionOptions session,
                              const ConnectOptions& options) {
  // A run whose coordinator only this host can reach needs no open port.
  if (on_one_host(*session.invite) && setting(options.listen, "ATOLL_LISTEN").empty() &&
      !session.advertise) {
    session.listen.host = "127.0.0.1";
  }
  if (options.shared_memory)
    session.local_port = [env] { return std::make_unique<engines::LocalPort>(*env); };
  env->set_relay({session.invite->addresses, session.invite->fingerprint});
  return Session::open(env, std::move(session));
}

std::shared_ptr<Session> run_alone(SessionOptions session) {
  return Session::open(std::make_shared<net::RealEnv>(), std::move(session));
}

std::shared_ptr<Session> join_by_invite(const std::string& invite, const ConnectOptions& options,
                                        const std::string& engine) {
  SessionOptions session = peer_options(options, engine, setting({}, "ATOLL_ONE_JOB") == "1");
  const std::string claim = claim_on(invite, session.name);
  if (options.invite.empty() && claimed_by_a_parent(claim)) {
    log::warning(
        "a parent of this process has joined the run with the same environment, so this "
        "one runs alone. To make it a peer, give it an ATOLL_NAME of its own");
    return run_alone(basic_options(options));
  }
  if (options.invite.empty()) session.claim = hold(claim);

  const auto env = std::make_shared<net::RealEnv>();
  session.invite = find_invite(*env, invite, options);
  if (!on_one_host(*session.invite) && session.nccl == DeviceLinks::Use::if_possible)
    session.nccl = DeviceLinks::Use::never;
  return join(env, std::move(session), options);
}

// The engine of a job that names none.
std::string default_engine(const launchers::Job& job) {
  if (!job.has_mpi) return "stream";
  try {
    if (launchers::start_mpi(job).threaded()) return engines::kMpiBetweenHosts;
    throw Error("MPI was started without MPI_THREAD_MULTIPLE, which the mpi engine needs");
  } catch (const Error& error) {
    // Many clusters offer PMI to every step, whether or not its program has a use for MPI.
    const auto level = job.launcher == "mpirun" ? log::Level::warning : log::Level::info;
    if (job.rank == 0) log::write(level, fmt::format("using the stream engine: {}", error.what()));
    return "stream";
  }
}

SessionOptions options_in_job(const launchers::Job& job, const ConnectOptions& options,
                              const std::string& engine) {
  SessionOptions session = peer_options(options, engine, true);
  if (job.size > 1 && !session.name.empty()) {
    throw std::invalid_argument(fmt::format(
        "under {} a peer is named for its rank; remove name= and ATOLL_NAME", job.launcher));
  }
  if (job.size > 1 && engine == "mpi" && !job.has_mpi) {
    throw std::invalid_argument(fmt::format(
        "{} did not start these peers as an MPI job. For the mpi engine, use mpirun, or srun with "
        "--mpi=pmix or --mpi=pmi2",
        job.launcher));
  }
  if (job.size > 1) session.name = launchers::peer_name(job.rank);
  if (session.threads == 0) session.threads = std::min(job.cores, usable_cores());
  session.patience = std::min(session.patience, kPatienceInAJob);
  return session;
}

std::shared_ptr<Session> join_job(const launchers::Job& job, const ConnectOptions& options,
                                  const std::string& engine) {
  SessionOptions session;
  std::exception_ptr failure;
  try {
    session = options_in_job(job, options, engine);
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  // No other process will take the place of one that never comes, so the whole start is bounded.
  const auto wait = std::make_shared<launchers::Wait>(options.timeout, options.check_interrupt);
  const auto bootstrap = std::make_shared<launchers::Bootstrap>(
      job, session.listen.host, session.advertise ? session.advertise->host : "", failure, *wait);
  if (engine.empty()) session.engine = default_engine(job);
  session.invite = bootstrap->invite();
  session.claim = std::make_shared<std::pair<std::shared_ptr<void>, std::shared_ptr<void>>>(
      hold(claim_on(job)), bootstrap);

  session.check_interrupt = [starting = std::weak_ptr(wait), check = options.check_interrupt] {
    if (const auto held = starting.lock()) return held->check("the other ranks to connect");
    if (check) check();
  };
  const auto env = std::make_shared<net::RealEnv>(job.node);
  std::shared_ptr<Session> joined;
  try {
    joined = join(env, std::move(session), options);
  } catch (const Timeout& error) {
    if (job.rank == 0) throw;
    throw Timeout(fmt::format("{} (rank 0 started the coordinator; see its output)", error.what()));
  }
  bootstrap->on_joined();
  return joined;
}

// The other launchers' ways to hand out an invite need all of their processes.
launchers::Job job_of_islands(const std::pair<int, int>& among) {
  if (among.second == 1) return {};
  std::optional<launchers::Job> job = launchers::find_torchrun_job();
  if (!job) {
    throw Error(
        "this job has several islands, and they need an invite, or the variables that torchrun "
        "sets: RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT");
  }
  std::tie(job->rank, job->size) = among;
  return *job;
}

std::shared_ptr<Session> open_session(const ConnectOptions& options) {
  log::configure(log::Level::warning);
  if (!(options.timeout.count() > 0 && options.timeout <= std::chrono::years(100))) {
    throw std::invalid_argument("timeout must be a positive number of seconds, and finite");
  }
  const std::string engine = setting(options.engine, "ATOLL_ENGINE");
  const std::string invite = setting(options.invite, "ATOLL_INVITE");
  if (!invite.empty()) return join_by_invite(invite, options, engine);

  const bool avoid_mpi = engine == "stream" || engine == "gloo" || engine == "nccl";
  const auto job = options.among ? job_of_islands(*options.among)
                                 : launchers::find_job(avoid_mpi).value_or(launchers::Job{});
  if (claimed_by_a_parent(claim_on(job))) {
    if (job.size > 1) log::warning("a parent of this process is its job's peer, so it runs alone");
    return run_alone(basic_options(options));
  }
  if (job.launcher.empty() && !(options.listen.empty() && options.advertise.empty()))
    throw std::invalid_argument("listen and advertise have no effect without an invite");
  // An engine in a module is opened even for one peer, so that a script fails where it is tried.
  if (job.size > 1 || engine == "mpi" || engine == "gloo" || (engine.empty() && job.has_mpi))
    return join_job(job, options, engine);
  SessionOptions session = basic_options(options);
  session.nccl = use_of_nccl(engine, false);
  return run_alone(std::move(session));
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
