#include "engines/gloo/mesh.h"

#include <gloo/transport/pair.h>

#include <deque>

#include "atoll/error.h"

namespace libatoll::engines::gloo {
namespace {

constexpr int kOther = GlooConnection::kOther;

struct MeshContext final : ::gloo::Context {
  explicit MeshContext(const std::shared_ptr<Mesh>& mesh) : Context(mesh->rank, mesh->size) {
    transportContext_ = mesh;
  }
};

}  // namespace

// Operations are awaited in the order in which they were begun.
class Mesh::MeshBuffer final : public Buffer {
 public:
  MeshBuffer(Mesh& mesh, void* data, std::size_t bytes)
      : Buffer(data, bytes), mesh_(mesh), by_rank_(mesh.size) {}

  void send(int to, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    with(to).send(kOther, slot, offset, bytes);
    sends_.push_back(to);
  }
  void recv(int from, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    with(from).recv(kOther, slot, offset, bytes);
    receives_.push_back(from);
  }
  void recv(std::vector<int>, std::uint64_t, std::size_t, std::size_t) override {
    throw Error("a Gloo collective asked to receive from any peer");
  }

  bool waitSend(int* to, std::chrono::milliseconds) override {
    return wait(sends_, to, [](Buffer& buffer) { return buffer.waitSend(kForEver); });
  }
  bool waitRecv(int* from, std::chrono::milliseconds) override {
    return wait(receives_, from, [](Buffer& buffer) { return buffer.waitRecv(kForEver); });
  }
  void abortWaitSend() override { mesh_.stop(); }
  void abortWaitRecv() override { mesh_.stop(); }

 private:
  Buffer& with(int other) {
    GlooConnection& connection = mesh_.connection(other);
    if (!by_rank_[other]) by_rank_[other] = connection.wrap(ptr, size);
    return *by_rank_[other];
  }

  bool wait(std::deque<int>& open, int* other, bool (*until_done)(Buffer&)) {
    if (other != nullptr) *other = open.at(0);
    Buffer& buffer = with(open.at(0));
    open.pop_front();
    mesh_.set_awaited(&buffer);
    try {
      until_done(buffer);
    } catch (...) {
      mesh_.set_awaited(nullptr);
      throw;
    }
    mesh_.set_awaited(nullptr);
    return true;
  }

  Mesh& mesh_;
  std::vector<std::unique_ptr<Buffer>> by_rank_;
  std::deque<int> sends_;
  std::deque<int> receives_;
};

Mesh::Mesh(int own, std::vector<std::shared_ptr<Connection>> connections)
    : Context(own, static_cast<int>(connections.size())), connections_(std::move(connections)) {}

// All peers go through their pairs in one order, so none waits for another that waits for it.
std::shared_ptr<::gloo::Context> Mesh::open(const std::shared_ptr<Mesh>& mesh) {
  for (int other = 0; other < mesh->size; ++other) {
    if (other != mesh->rank) mesh->connection(other).connect();
  }
  return std::make_shared<MeshContext>(mesh);
}

GlooConnection& Mesh::connection(int other) {
  busy_with_ = other;
  return static_cast<GlooConnection&>(*connections_[other]);
}

std::unique_ptr<Buffer> Mesh::createUnboundBuffer(void* data, std::size_t bytes) {
  return std::make_unique<MeshBuffer>(*this, data, bytes);
}

void Mesh::set_awaited(Buffer* buffer) {
  const std::lock_guard lock(stopping_);
  awaited_ = stopped_ ? nullptr : buffer;
  if (stopped_) throw Error("the collective was given up");
}

void Mesh::stop() {
  const std::lock_guard lock(stopping_);
  stopped_ = true;
  for (const auto& one : connections_) {
    if (one) static_cast<GlooConnection&>(*one).interrupt();
  }
  if (awaited_ == nullptr) return;
  awaited_->abortWaitSend();
  awaited_->abortWaitRecv();
}

}  // namespace libatoll::engines::gloo
