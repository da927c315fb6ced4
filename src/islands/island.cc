#include "atoll/island.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "base/log.h"
#include "group/session.h"
#include "islands/intercom.h"

namespace libatoll {
namespace {

using islands::Intercom;

std::shared_ptr<Intercom> link_ranks(const IslandOptions& options) {
  if (options.rank < 0 || options.rank >= options.size ||
      (options.size > 1 && !options.allgather)) {
    throw std::invalid_argument(
        "an island needs a rank from 0 to below its size, and a way to allgather");
  }
  log::configure(log::Level::warning);
  // A forked child has none of the threads that the destructor would wait for.
  return {new Intercom(options), [](Intercom* made) {
            if (!made->forked()) delete made;
          }};
}

Group group_of(Intercom& intercom, const IslandOptions& options) try {
  if (intercom.rank() == 0) {
    Group group = options.connect ? options.connect() : connect();
    const double silence = group.session().self().silence;
    intercom.set_silence(silence);
    intercom.tell_all(islands::Note::array({group.name(), group.slot(), silence}));
    return group;
  }
  const islands::Note said = intercom.hear(0);
  intercom.set_silence(said.at(2).get<double>());
  return Group(
      Session::open(std::make_shared<net::RealEnv>(),
                    {.name = said.at(0).get<std::string>(),
                     .check_interrupt = options.check_interrupt,
                     .threads = 1,
                     .forked = [depth = net::fork_depth()] { return net::fork_depth() != depth; },
                     .slot = said.at(1).get<int>()}));
} catch (...) {
  intercom.fail();
  throw;
}

}  // namespace

Island::Island(const IslandOptions& options)
    : intercom_(link_ranks(options)), group_(group_of(*intercom_, options)) {}

void Island::fail() const {
  intercom_->fail();
  intercom_->close();
}

std::string Island::suffix() const {
  return fmt::format(".rank-{}-of-{}", intercom_->rank(), intercom_->size());
}

}  // namespace libatoll
