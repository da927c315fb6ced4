#include "engines/gloo/collectives.h"

#include <gloo/allgatherv.h>
#include <gloo/allreduce.h>
#include <gloo/alltoallv.h>
#include <gloo/broadcast.h>

#include "base/thread.h"
#include "engines/gloo/mesh.h"

namespace libatoll::engines::gloo {
namespace {

using Kind = NativeCall::Kind;
using Context = std::shared_ptr<::gloo::Context>;

// Gloo folds two arrays at a time with Atoll's kernel, and rounds each result to the array's type.
bool reduces_exactly(const NativeCall& call) {
  if (call.peers.size() == 2 || call.op == Op::min || call.op == Op::max) return true;
  return !is_floating(call.dtype) || (call.op == Op::sum && size_of(call.dtype) > 2);
}

template <class Count>
std::vector<Count> lengths(std::span<const std::size_t> offsets) {
  std::vector<Count> all;
  for (std::size_t rank = 1; rank < offsets.size(); ++rank)
    all.push_back(offsets[rank] - offsets[rank - 1]);
  return all;
}

// Gloo takes no pointer to const.
std::byte* input_of(const NativeCall& call) { return const_cast<std::byte*>(call.in); }

template <class Element>
void allreduce(const NativeCall& call, const Context& context, const Collective::Reduce& reduce) {
  ::gloo::AllreduceOptions options(context);
  const std::size_t count = call.largest / sizeof(Element);
  if (call.in != call.out) options.setInput(reinterpret_cast<Element*>(input_of(call)), count);
  options.setOutput(reinterpret_cast<Element*>(call.out), count);
  options.setReduceFunction(reduce);
  ::gloo::allreduce(options);
}

void run(const NativeCall& call, const Context& context, const Collective::Reduce& reduce) {
  if (call.kind == Kind::broadcast) {
    ::gloo::BroadcastOptions options(context);
    if (call.rank == call.root && call.in != call.out)
      options.setInput(input_of(call), call.largest);
    options.setOutput(call.out, call.largest);
    options.setRoot(static_cast<int>(call.root));
    return ::gloo::broadcast(options);
  }
  if (call.kind == Kind::allgather) {
    ::gloo::AllgathervOptions options(context);
    const auto parts = lengths<std::size_t>(call.out_offsets);
    options.setInput(input_of(call), parts[call.rank]);
    options.setOutput(call.out, parts);
    return ::gloo::allgatherv(options);
  }
  if (call.kind == Kind::alltoall) {
    ::gloo::AlltoallvOptions options(context);
    options.setInput(input_of(call), lengths<std::int64_t>(call.in_offsets));
    options.setOutput(call.out, lengths<std::int64_t>(call.out_offsets));
    return ::gloo::alltoallv(options);
  }
  switch (size_of(call.dtype)) {
    case 1:
      return allreduce<std::uint8_t>(call, context, reduce);
    case 2:
      return allreduce<std::uint16_t>(call, context, reduce);
    case 4:
      return allreduce<std::uint32_t>(call, context, reduce);
    default:
      return allreduce<std::uint64_t>(call, context, reduce);
  }
}

// Destroying a Gloo buffer waits until Gloo's own thread has let go of it. So once this thread has
// ended, nothing touches the arrays.
class RunningCollective final : public Collective {
 public:
  RunningCollective(const NativeCall& call, std::vector<std::shared_ptr<Connection>> connections,
                    Reduce reduce, net::Task finished)
      : mesh_(std::make_shared<Mesh>(static_cast<int>(call.rank), std::move(connections))) {
    thread_ = start_thread(
        "atoll-gloo", [this, call, reduce = std::move(reduce), finished = std::move(finished)] {
          try {
            run(call, Mesh::open(mesh_), reduce);
            state_ = State::done;
          } catch (const std::exception& error) {
            reason_ = error.what();
            state_ = State::failed;
          }
          finished();
        });
  }

  ~RunningCollective() override {
    if (state_ == State::running) mesh_->stop();
    thread_.join();
  }

  State state() const override { return state_; }
  std::pair<std::size_t, std::string> failure() const override {
    return {mesh_->busy_with(), reason_};
  }

 private:
  std::shared_ptr<Mesh> mesh_;
  std::string reason_;
  std::atomic<State> state_ = State::running;
  std::thread thread_;
};

}  // namespace

// Gloo has no reduce-scatter, and its reduce needs room for a result on every peer.
bool offers(const NativeCall& call) {
  if (call.largest == 0 || call.kind == Kind::reduce || call.kind == Kind::reduce_scatter)
    return false;
  return call.kind != Kind::allreduce || reduces_exactly(call);
}

std::unique_ptr<Collective> start_collective(const NativeCall& call,
                                             std::vector<std::shared_ptr<Connection>> connections,
                                             Collective::Reduce reduce, net::Task finished) {
  return std::make_unique<RunningCollective>(call, std::move(connections), std::move(reduce),
                                             std::move(finished));
}

}  // namespace libatoll::engines::gloo
