#include "engines/open_engine.h"

#include "engines/stream/stream_engine.h"

namespace libatoll::engines {

std::unique_ptr<Engine> open_engine(const std::string& name, EngineSetup setup) {
  if (name != "stream") throw std::invalid_argument("unknown engine " + name);
  return std::make_unique<StreamEngine>(setup.env, std::move(setup.identity), setup.listen,
                                        std::move(setup.local), std::move(setup.report));
}

}  // namespace libatoll::engines
