#include "engines/open_engine.h"

#include "engines/gloo/engine.h"
#include "engines/mpi/engine.h"
#include "engines/stream/stream_engine.h"

namespace libatoll::engines {

std::unique_ptr<Engine> open_engine(const std::string& name, EngineSetup setup) {
  if (name == "gloo") return gloo::open(std::move(setup));
  if (name == "mpi") setup.local.reset();
  if (name == "mpi" || name == kMpiBetweenHosts) return mpi::open(std::move(setup));
  if (name != "stream") throw std::invalid_argument("unknown engine " + name);
  return std::make_unique<StreamEngine>(setup.env, std::move(setup.identity), setup.listen,
                                        std::move(setup.local), std::move(setup.report),
                                        setup.tunnels);
}

}  // namespace libatoll::engines
