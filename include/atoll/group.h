#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "atoll/error.h"
#include "atoll/tensor.h"

namespace libatoll {

class Session;

/// An empty text is taken from the environment variable named beside it.
struct ConnectOptions {
  std::string invite;     ///< ATOLL_INVITE: an invite or the path of one. With none, run alone.
  std::string name;       ///< ATOLL_NAME. With none, the coordinator gives one.
  std::string engine;     ///< ATOLL_ENGINE: "stream", or "nccl" for GPU tensors.
  std::string listen;     ///< ATOLL_LISTEN: HOST:PORT, where other peers call this one.
  std::string advertise;  ///< ATOLL_ADVERTISE: HOST:PORT, as the others must dial it.
  /// How long to wait for the invite's file and for the coordinator.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// False uses TLS even between peers on one host.
  bool shared_memory = true;
  /// Runs about ten times a second on a thread that waits in Atoll. It may throw to end the call.
  std::function<void()> check_interrupt;
};

/// The peers that this process works with.
///
/// Copies share one connection, which closes with the last of them. One thread at a time may call
/// it; a second gets an Error. A forked child cannot use it.
///
/// Every peer makes the same calls in the same order. If their arguments differ, all throw Mismatch
/// and the group stays usable. If a peer is lost, the call throws PeerLost and its output is
/// undefined. Results have the same bits on every peer.
class Group {
 public:
  explicit Group(std::shared_ptr<Session> session) : session_(std::move(session)) {}

  /// These change when the group heals.
  int rank() const;
  int size() const;
  int local_rank() const;
  int local_size() const;

  /// These do not.
  const std::string& name() const;
  int slot() const;
  std::string_view engine() const;

  /// `out` has room for the values of `in`, in the same place, and may be `in.data`.
  void allreduce(const TensorView& in, void* out, Op op = Op::sum);
  void broadcast(const TensorView& in, void* out, int root = 0);
  /// Joins on axis 0, whose length may differ by peer. `allocate` gives room for the result.
  void allgather(const TensorView& in, const std::function<void*(const Shape&)>& allocate);
  void barrier();

  /// In place.
  void allreduce(const TensorView& values, Op op = Op::sum) { allreduce(values, values.data, op); }
  void broadcast(const TensorView& values, int root = 0) { broadcast(values, values.data, root); }

  template <class T, std::size_t N>
  std::vector<std::remove_const_t<T>> allgather(std::span<T, N> values) {
    std::vector<std::remove_const_t<T>> all;
    auto* first = const_cast<std::remove_const_t<T>*>(values.data());
    allgather(std::span{first, values.size()}, [&all](const Shape& shape) {
      all.resize(shape[0]);
      return all.data();
    });
    return all;
  }

  /// Runs `block` until every surviving peer has finished it in one view, and gives its result.
  ///
  /// A collective that works in place inside it writes only on commit, so the block can run again
  /// on the same input; that memory must outlive the call. If the block throws on some peers only,
  /// it throws there, they leave the view, and the rest run it again.
  template <class Block>
  auto atomic(Block block) {
    if constexpr (std::is_void_v<std::invoke_result_t<Block>>) {
      run_atomic(block);
    } else {
      std::optional<std::invoke_result_t<Block>> result;
      run_atomic([&] { result.emplace(block()); });
      return std::move(*result);
    }
  }
  bool in_atomic() const;
  /// Runs `action` once the enclosing atomic block commits, or now if there is none.
  void on_commit(std::function<void()> action);

  /// Once every live peer has called it: drops the lost, and admits those who wait.
  void heal();

  /// Delivers what this peer has sent, and leaves. Safe on any thread, and more than once.
  void close();
  bool closed() const;

  Session& session() const { return *session_; }

 private:
  void run_atomic(const std::function<void()>& block);

  std::shared_ptr<Session> session_;
};

/// Joins the run that the invite names, or makes a group of one. Waits until the run has started
/// and has let this peer in. If the process has an open group, gives that one, and refuses options
/// that it could not apply.
Group connect(const ConnectOptions& options = {});

}  // namespace libatoll
