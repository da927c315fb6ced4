#include <fmt/core.h>

#include <map>

#include "atoll/error.h"
#include "base/log.h"
#include "net/real/endpoint.h"
#include "net/real/tcp.h"

namespace libatoll::net {
namespace {

constexpr auto kHandshakeTime = std::chrono::seconds(10);
constexpr std::size_t kMostHandshakes = 256;

Fd listen_on(const Address& address) {
  Fd fd = bind_socket(address);
  if (::listen(fd.get(), SOMAXCONN) == 0) return fd;
  const std::string reason = last_error();
  throw Error(fmt::format("cannot listen on {}: {}", address.to_string(), reason));
}

class TlsListener final : public Listener {
 public:
  TlsListener(Loop& loop, TlsContext context, const Address& address,
              std::function<void(std::unique_ptr<Stream>)> accept)
      : loop_(loop),
        context_(std::move(context)),
        accept_(std::move(accept)),
        acceptor_(loop, listen_on(address), [this](Fd fd) { greet(std::move(fd)); }) {}

  std::vector<Address> addresses() const override {
    const Address bound = Endpoint::bound_to(acceptor_.fd()).address();
    if (!bound.is_wildcard()) return {bound};
    std::vector<Address> all;
    for (auto& host : interface_hosts(bound.host == "::")) all.push_back({host, bound.port});
    return all;
  }

 private:
  struct Handshake {
    std::unique_ptr<TlsStream> stream;
    std::unique_ptr<Pending> deadline;
  };

  void greet(Fd fd) {
    if (handshakes_.size() == kMostHandshakes) handshakes_.erase(handshakes_.begin());
    disable_nagle(fd.get());
    const std::uint64_t id = next_++;
    Handshake& handshake = handshakes_[id];
    handshake.stream = std::make_unique<TlsStream>(
        context_, std::make_unique<Socket>(loop_, std::move(fd)), Side::server);
    handshake.stream->watch([this, id] { advance(id); });
    handshake.deadline = loop_.after(kHandshakeTime, [this, id] { handshakes_.erase(id); });
    advance(id);
  }

  void advance(std::uint64_t id) {
    try {
      if (!handshakes_.at(id).stream->handshake()) return;
    } catch (const StreamClosed& closed) {
      log::debug("dropped a connection during its handshake: {}", closed.what());
      handshakes_.erase(id);
      return;
    }
    auto stream = std::move(handshakes_.extract(id).mapped().stream);
    stream->watch({});
    accept_(std::move(stream));
  }

  Loop& loop_;
  TlsContext context_;
  std::function<void(std::unique_ptr<Stream>)> accept_;
  std::map<std::uint64_t, Handshake> handshakes_;  // Oldest first.
  std::uint64_t next_ = 0;
  Acceptor acceptor_;
};

}  // namespace

std::unique_ptr<Listener> listen_tls(Loop& loop, TlsContext context, const Address& address,
                                     std::function<void(std::unique_ptr<Stream>)> accept) {
  return std::make_unique<TlsListener>(loop, std::move(context), address, std::move(accept));
}

}  // namespace libatoll::net
