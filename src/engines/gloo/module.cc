#include "engines/gloo/module.h"

#include <cstring>

#include "engines/gloo/collectives.h"
#include "engines/gloo/connection.h"
#include "engines/gloo/pipe.h"

namespace libatoll::engines::gloo {
namespace {

class LoadedModule final : public Module {
 public:
  std::unique_ptr<Device> open_device(const std::string& host) const override {
    return std::make_unique<GlooDevice>(host);
  }

  std::unique_ptr<ThreadedPipe> open_pipe(std::shared_ptr<Connection> connection, std::size_t bytes,
                                          ThreadedPipe::Handlers handlers) const override {
    return std::make_unique<GlooPipe>(std::static_pointer_cast<GlooConnection>(connection), bytes,
                                      std::move(handlers));
  }

  bool offers(const NativeCall& call) const override { return gloo::offers(call); }
  std::unique_ptr<Collective> start(const NativeCall& call,
                                    std::vector<std::shared_ptr<Connection>> connections,
                                    Collective::Reduce reduce, net::Task finished) const override {
    return start_collective(call, std::move(connections), std::move(reduce), std::move(finished));
  }
};

}  // namespace
}  // namespace libatoll::engines::gloo

extern "C" [[gnu::visibility("default")]] const void* atoll_gloo_module(const char* version) {
  if (std::strcmp(version, ATOLL_VERSION) != 0) return nullptr;
  static const libatoll::engines::gloo::LoadedModule module;
  return static_cast<const libatoll::engines::gloo::Module*>(&module);
}
