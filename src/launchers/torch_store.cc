// The protocol is that of torch/csrc/distributed/c10d: a byte that names the query, numbers in the
// host's order, and each text after its length in 64 bits.

#include "launchers/torch_store.h"

#include <fmt/core.h>
#include <netdb.h>
#include <poll.h>

#include "atoll/error.h"
#include "coordinator/invite.h"
#include "net/real/endpoint.h"

namespace libatoll::launchers {
namespace {

enum class Query : std::uint8_t { validate = 0, set = 1, get = 3, check = 5 };
constexpr std::uint32_t kMagic = 0x3C85F7CE;
constexpr std::uint8_t kPresent = 0;

template <class Number>
std::string encode(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string encode_text(const std::string& text) {
  return encode<std::uint64_t>(text.size()) + text;
}
std::string encode_key(const std::string& key) { return encode_text("/atoll/" + key); }

class TorchStore final : public Board {
 public:
  TorchStore(const net::Address& address, Wait& wait)
      : name_("PyTorch's store at " + address.to_string()), wait_(wait) {
    const addrinfo hints{.ai_flags = AI_NUMERICSERV, .ai_socktype = SOCK_STREAM};
    addrinfo* all = nullptr;
    const std::string port = std::to_string(address.port);
    if (const int error = ::getaddrinfo(address.host.c_str(), port.c_str(), &hints, &all))
      throw Error(fmt::format("cannot find {}: {}", name_, ::gai_strerror(error)));
    const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(all, ::freeaddrinfo);

    int error = 0;
    for (const addrinfo* one = all; one != nullptr; one = one->ai_next) {
      error = dial(*one);
      if (error == 0) break;
    }
    if (error != 0) {
      throw Error(
          fmt::format("cannot reach {} ({}). Start the job with torchrun, or call "
                      "torch.distributed.init_process_group() before connect()",
                      name_, std::generic_category().message(error)));
    }
    net::disable_nagle(fd_.get());
    send(encode(Query::validate) + encode(kMagic));
  }

  // The store does not answer a set, and may drop one whose sender has hung up.
  void set(const std::string& key, const std::string& text) override {
    send(encode(Query::set) + encode_key(key) + encode_text(text));
    has(key);
  }

  std::string get(const std::string& key) override {
    if (!has(key)) return {};
    send(encode(Query::get) + encode_key(key));
    const auto length = receive<std::uint64_t>();
    if (length > coordinator::kMaxInviteBytes)
      throw Error(name_ + " gave an answer that is too long");
    std::string text(length, '\0');
    receive(text.data(), text.size());
    return text;
  }

 private:
  // Gives the error number.
  int dial(const addrinfo& to) {
    fd_ = net::Fd(
        [&] { return ::socket(to.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
    if (!fd_ || (::connect(fd_.get(), to.ai_addr, to.ai_addrlen) != 0 && errno != EINPROGRESS))
      return errno;
    wait_.until_ready(fd_.get(), POLLOUT, name_);
    int error = 0;
    socklen_t length = sizeof(error);
    ::getsockopt(fd_.get(), SOL_SOCKET, SO_ERROR, &error, &length);
    return error;
  }

  bool has(const std::string& key) {
    send(encode(Query::check) + encode<std::uint64_t>(1) + encode_key(key));
    return receive<std::uint8_t>() == kPresent;
  }

  void send(std::string_view bytes) {
    while (!bytes.empty()) {
      wait_.until_ready(fd_.get(), POLLOUT, name_);
      bytes.remove_prefix(moved(::send(fd_.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL)));
    }
  }

  void receive(void* into, std::size_t bytes) {
    for (std::size_t filled = 0; filled < bytes;) {
      wait_.until_ready(fd_.get(), POLLIN, name_);
      filled += moved(::recv(fd_.get(), static_cast<char*>(into) + filled, bytes - filled, 0));
    }
  }

  template <class Number>
  Number receive() {
    Number number{};
    receive(&number, sizeof(number));
    return number;
  }

  std::size_t moved(ssize_t result) const {
    if (result > 0) return result;
    if (result < 0 && errno == EAGAIN) return 0;
    throw Error(fmt::format("lost {}: {}", name_, result < 0 ? net::last_error() : "it hung up"));
  }

  std::string name_;
  Wait& wait_;
  net::Fd fd_;
};

}  // namespace

std::unique_ptr<Board> open_torch_store(const net::Address& address, Wait& wait) {
  return std::make_unique<TorchStore>(address, wait);
}

}  // namespace libatoll::launchers
