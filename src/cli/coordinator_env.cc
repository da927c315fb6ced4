#include "cli/coordinator_env.h"

namespace libatoll::cli {

class CoordinatorEnv::CountedStream final : public net::Stream {
 public:
  CountedStream(CoordinatorEnv& env, std::unique_ptr<net::Stream> stream)
      : env_(env), stream_(std::move(stream)) {
    ++env_.connections_;
  }
  ~CountedStream() override {
    --env_.connections_;
    env_.when_idle(std::move(env_.on_idle_));
  }

  void watch(net::Task ready) override { stream_->watch(std::move(ready)); }
  std::size_t read(std::span<std::byte> into) override { return stream_->read(into); }
  std::size_t write(std::span<const std::byte> from) override { return stream_->write(from); }
  void end_writing() override { stream_->end_writing(); }
  const std::string& fingerprint() const override { return stream_->fingerprint(); }

 private:
  CoordinatorEnv& env_;
  std::unique_ptr<net::Stream> stream_;
};

void CoordinatorEnv::when_idle(net::Task task) {
  on_idle_ = std::move(task);
  if (connections_ == 0 && on_idle_) std::exchange(on_idle_, nullptr)();
}

std::unique_ptr<net::Listener> CoordinatorEnv::listen(
    const net::Address& address, const net::Identity& identity,
    std::function<void(std::unique_ptr<net::Stream>)> accept) {
  return ForwardingEnv::listen(address, identity, [this, accept = std::move(accept)](auto stream) {
    accept(std::make_unique<CountedStream>(*this, std::move(stream)));
  });
}

std::optional<std::string> CoordinatorEnv::read_file(const std::string& path, std::size_t limit) {
  if (!in_memory_) return ForwardingEnv::read_file(path, limit);
  const auto found = files_.find(path);
  return found != files_.end() ? std::optional{found->second} : std::nullopt;
}

void CoordinatorEnv::write_file(const std::string& path, const std::string& content) {
  if (!in_memory_) return ForwardingEnv::write_file(path, content);
  files_[path] = content;
}

}  // namespace libatoll::cli
