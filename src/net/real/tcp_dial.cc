#include <fmt/format.h>

#include <algorithm>
#include <list>

#include "net/real/endpoint.h"
#include "net/real/tcp.h"

namespace libatoll::net {
namespace {

class Dial final : public Pending {
 public:
  Dial(Loop& loop, TlsContext context, const std::vector<Address>& addresses,
       std::string fingerprint, Duration limit, std::function<void(Dialed)> done)
      : loop_(loop),
        context_(std::move(context)),
        fingerprint_(std::move(fingerprint)),
        done_(std::move(done)) {
    for (const Address& address : addresses) {
      const auto at = attempts_.insert(attempts_.end(), Attempt{.address = address});
      at->lookup = loop_.resolve(address.host, [this, at](const auto& hosts, const auto& error) {
        for (const std::string& host : hosts) connect({host, at->address.port});
        drop(at, hosts.empty() ? error : "");
      });
    }
    deadline_ = loop_.after(addresses.empty() ? Duration{} : limit, [this] {
      for (const Attempt& attempt : attempts_) note(attempt.address, "no answer");
      finish(nullptr);
    });
  }

 private:
  // It holds a lookup, then a socket that is connecting, then a stream in its handshake.
  struct Attempt {
    Address address;
    std::unique_ptr<Pending> lookup;
    std::unique_ptr<Socket> socket;
    std::unique_ptr<TlsStream> stream;
  };
  using Iterator = std::list<Attempt>::iterator;

  void connect(const Address& address) {
    tried_.push_back(address);
    const Endpoint endpoint = Endpoint::of(address);
    Fd fd = endpoint.open_socket();
    if (!fd ||
        (::connect(fd.get(), endpoint.get(), endpoint.length) != 0 && errno != EINPROGRESS)) {
      return note(address, last_error());
    }
    disable_nagle(fd.get());
    const auto at = attempts_.insert(attempts_.end(), Attempt{.address = address});
    at->socket = std::make_unique<Socket>(loop_, std::move(fd));
    at->socket->watch([this, at] { advance(at); });
    at->socket->await_writable();
  }

  void advance(Iterator at) {
    if (at->socket) {
      int error = 0;
      socklen_t length = sizeof(error);
      ::getsockopt(at->socket->fd(), SOL_SOCKET, SO_ERROR, &error, &length);
      if (error != 0) return drop(at, std::generic_category().message(error));
      at->stream = std::make_unique<TlsStream>(context_, std::move(at->socket), Side::client);
    }
    try {
      if (!at->stream->handshake()) return;
    } catch (const StreamClosed& closed) {
      return drop(at, closed.what());
    }
    if (at->stream->fingerprint() != fingerprint_) {
      strangers_.push_back(at->address);
      return drop(at, "it has another key");
    }
    at->stream->watch({});
    finish(std::move(at->stream));
  }

  void note(const Address& address, const std::string& error) {
    errors_.push_back(fmt::format("{}: {}", address.to_string(), error));
  }

  void drop(Iterator at, const std::string& error) {
    if (!error.empty()) note(at->address, error);
    attempts_.erase(at);
    if (attempts_.empty()) finish(nullptr);
  }

  void finish(std::unique_ptr<Stream> stream) {
    attempts_.clear();
    deadline_.reset();
    const auto done = std::move(done_);
    const bool wrong_identity = !stream && met_another();
    done({std::move(stream), fmt::format("{}", fmt::join(errors_, "; ")), wrong_identity});
  }

  // Among other addresses, one that this host has too, as of loopback or a container bridge, is
  // only a guess that the other end is here.
  bool met_another() const {
    return !strangers_.empty() &&
           (!std::ranges::all_of(strangers_, is_own) || std::ranges::all_of(tried_, is_own));
  }

  Loop& loop_;
  TlsContext context_;
  std::string fingerprint_;
  std::function<void(Dialed)> done_;
  std::list<Attempt> attempts_;
  std::unique_ptr<Pending> deadline_;
  std::vector<std::string> errors_;
  std::vector<Address> tried_;
  std::vector<Address> strangers_;  // Those that answered with another key.
};

}  // namespace

std::unique_ptr<Pending> dial_tls(Loop& loop, TlsContext context,
                                  const std::vector<Address>& addresses, std::string fingerprint,
                                  Duration limit, std::function<void(Dialed)> done) {
  return std::make_unique<Dial>(loop, std::move(context), addresses, std::move(fingerprint), limit,
                                std::move(done));
}

}  // namespace libatoll::net
