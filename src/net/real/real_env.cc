#include "net/real/real_env.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <openssl/rand.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>

#include "atoll/error.h"
#include "net/real/tcp.h"

namespace libatoll::net {

const TlsContext& RealEnv::context_for(const Identity& identity) {
  return contexts_.try_emplace(identity.fingerprint, identity).first->second;
}

std::unique_ptr<Listener> RealEnv::listen(const Address& address, const Identity& identity,
                                          std::function<void(std::unique_ptr<Stream>)> accept) {
  return listen_tls(loop_, context_for(identity), address, std::move(accept));
}

std::unique_ptr<Pending> RealEnv::dial(const std::vector<Address>& addresses,
                                       const Identity& identity, const std::string& fingerprint,
                                       Duration limit, std::function<void(Dialed)> done) {
  // The relay moves with the coordinator, whose client is the first to know where.
  if (relay() != nullptr && relay()->fingerprint == fingerprint)
    set_relay({addresses, fingerprint});
  return dial_tls(loop_, context_for(identity), addresses, fingerprint, limit, std::move(done));
}

std::string RealEnv::random_hex(std::size_t bytes) {
  std::vector<unsigned char> random(bytes);
  if (RAND_bytes(random.data(), static_cast<int>(bytes)) != 1) {
    throw Error("the system gave no random bytes");
  }
  return to_hex(random);
}

std::string RealEnv::host_id() const {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  struct stat network{};
  ::stat("/proc/self/ns/net", &network);
  return fmt::format("{}/{}/{}", boot.empty() ? name.data() : boot, network.st_ino, node_);
}

std::optional<std::string> RealEnv::read_file(const std::string& path, std::size_t limit) {
  const Fd fd([&] { return ::open(path.c_str(), O_RDONLY | O_CLOEXEC); });
  if (!fd && errno == ENOENT) return std::nullopt;
  std::string content;
  std::array<char, 16 << 10> block{};
  for (ssize_t moved = 1; moved != 0;) {
    moved = fd ? ::read(fd.get(), block.data(), block.size()) : -1;
    if (moved < 0) throw Error(fmt::format("cannot read {}: {}", path, last_error()));
    content.append(block.data(), moved);
    if (content.size() > limit) {
      throw Error(fmt::format("cannot read {}: it is over the limit of {} bytes", path, limit));
    }
  }
  return content;
}

void RealEnv::write_file(const std::string& path, const std::string& content) {
  const auto require = [&](bool worked) {
    if (!worked) throw Error(fmt::format("cannot write {}: {}", path, last_error()));
  };
  const std::string draft = path + ".new";
  ::unlink(draft.c_str());
  const Fd file(
      [&] { return ::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600); });
  require(bool{file});
  for (std::string_view rest = content; !rest.empty();) {
    const ssize_t moved = ::write(file.get(), rest.data(), rest.size());
    require(moved > 0);
    rest.remove_prefix(moved);
  }
  require(::fdatasync(file.get()) == 0 && ::rename(draft.c_str(), path.c_str()) == 0);

  // The new name is durable only once the folder is.
  const auto folder = std::filesystem::absolute(path).parent_path();
  const Fd parent([&] { return ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  require(parent && (::fsync(parent.get()) == 0 || errno == EINVAL));
}

}  // namespace libatoll::net
