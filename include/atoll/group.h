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

#include "atoll/call.h"
#include "atoll/error.h"
#include "atoll/tensor.h"

namespace libatoll {

class Team;
class Window;
struct WindowArrays;
namespace topology {
class Topology;
}

/// An empty text is taken from the environment variable named beside it.
struct ConnectOptions {
  std::string invite;     ///< ATOLL_INVITE: an invite or the path of one. With none, see connect().
  std::string name;       ///< ATOLL_NAME. With none, the coordinator gives one.
  std::string engine;     ///< ATOLL_ENGINE: "stream", "mpi", "gloo", or "nccl" for GPU tensors.
  std::string listen;     ///< ATOLL_LISTEN: HOST:PORT, where other peers call this one.
  std::string advertise;  ///< ATOLL_ADVERTISE: HOST:PORT, as the others must dial it.
  /// How long to wait for the invite's file, the coordinator, and a launcher's other ranks.
  std::chrono::duration<double> timeout = std::chrono::minutes(10);
  /// False uses TLS even between peers on one host.
  bool shared_memory = true;
  /// Runs about ten times a second on a thread that waits in Atoll. It may throw to end the call.
  std::function<void()> check_interrupt;
  /// For a launcher's job of which only the islands' first ranks connect: this one's number among
  /// them, and how many they are. It has no effect with an invite.
  std::optional<std::pair<int, int>> among;
};

/// The peers that this process works with.
///
/// Copies and subgroups share one connection, which closes with the last of them. One thread at a
/// time may be in a blocking collective; a second gets an Error. A forked child cannot use it.
///
/// Every peer calls the same collectives in the same order, and they run in that order, blocking or
/// not. If their arguments differ, all throw Mismatch and the group stays usable. If a peer is
/// lost, the call throws PeerLost and its output is undefined. Results have the same bits on every
/// peer. Messages go their own way beside the collectives, and any thread may send and receive.
///
/// A blocking call borrows its arrays until it returns, and an async one until its handle is done.
class Group {
 public:
  explicit Group(std::shared_ptr<Session> session, std::shared_ptr<Team> team = nullptr);

  /// These change when the group heals.
  int rank() const;
  int size() const;
  int local_rank() const;
  int local_size() const;

  /// These do not.
  const std::string& name() const;
  int slot() const;
  /// A guest can only train with DiLoCo. Its rank is -1 and its size 0.
  bool is_guest() const;
  std::string_view engine() const;

  void call(const Call& call);
  Handle start(Call call);

  /// In place.
  void allreduce(const TensorView& values, Op op = Op::sum, const CallOptions& options = {});
  void reduce(const TensorView& values, int root = 0, Op op = Op::sum,
              const CallOptions& options = {});
  void broadcast(const TensorView& values, int root = 0, const CallOptions& options = {});
  void barrier(const CallOptions& options = {});
  void send(const TensorView& values, int to, std::int64_t tag = 0,
            const CallOptions& options = {});

  Handle allreduce_async(const TensorView& values, Op op = Op::sum,
                         const CallOptions& options = {});
  Handle reduce_async(const TensorView& values, int root = 0, Op op = Op::sum,
                      const CallOptions& options = {});
  Handle broadcast_async(const TensorView& values, int root = 0, const CallOptions& options = {});
  Handle barrier_async(const CallOptions& options = {});
  Handle send_async(const TensorView& values, int to, std::int64_t tag = 0,
                    const CallOptions& options = {});

  /// These give a new vector.
  template <class T, std::size_t N>
  auto allgather(std::span<T, N> values, const CallOptions& options = {}) {
    return fetch<T>({.kind = Call::Kind::allgather, .in = {input(values)}, .options = options});
  }
  template <class T, std::size_t N>
  auto reduce_scatter(std::span<T, N> values, Op op = Op::sum, const CallOptions& options = {}) {
    return fetch<T>(
        {.kind = Call::Kind::reduce_scatter, .in = {input(values)}, .op = op, .options = options});
  }
  template <class T, std::size_t N>
  auto alltoall(std::span<T, N> values, const std::vector<std::int64_t>& splits = {},
                const CallOptions& options = {}) {
    return fetch<T>({.kind = Call::Kind::alltoall,
                     .in = {input(values)},
                     .splits = splits,
                     .options = options});
  }
  template <class T>
  auto recv(int source, std::int64_t tag = 0, const CallOptions& options = {}) {
    return fetch<T>({.kind = Call::Kind::recv, .peer = source, .tag = tag, .options = options});
  }

  template <class T, std::size_t N>
  auto allgather_async(std::span<T, N> values, const CallOptions& options = {}) {
    return promise<T>({.kind = Call::Kind::allgather, .in = {input(values)}, .options = options});
  }
  template <class T, std::size_t N>
  auto reduce_scatter_async(std::span<T, N> values, Op op = Op::sum,
                            const CallOptions& options = {}) {
    return promise<T>(
        {.kind = Call::Kind::reduce_scatter, .in = {input(values)}, .op = op, .options = options});
  }
  template <class T, std::size_t N>
  auto alltoall_async(std::span<T, N> values, const std::vector<std::int64_t>& splits = {},
                      const CallOptions& options = {}) {
    return promise<T>({.kind = Call::Kind::alltoall,
                       .in = {input(values)},
                       .splits = splits,
                       .options = options});
  }
  template <class T>
  auto recv_async(int source, std::int64_t tag = 0, const CallOptions& options = {}) {
    return promise<T>({.kind = Call::Kind::recv, .peer = source, .tag = tag, .options = options});
  }

  /// Collectives in which a peer waits only for its neighbors. Neighbors whose calls differ throw
  /// Mismatch, the others get their results, and the group stays usable.
  ///
  /// The first two work in place. The others give the in-neighbors' values end to end.
  void neighbor_allreduce(const TensorView& values, const Neighbors& neighbors,
                          const CallOptions& options = {});
  Handle neighbor_allreduce_async(const TensorView& values, const Neighbors& neighbors,
                                  const CallOptions& options = {});
  template <class T, std::size_t N>
  auto neighbor_allgather(std::span<T, N> values, const Neighbors& neighbors,
                          const CallOptions& options = {}) {
    return fetch<T>(gathering(input(values), neighbors, options));
  }
  template <class T, std::size_t N>
  auto neighbor_allgather_async(std::span<T, N> values, const Neighbors& neighbors,
                                const CallOptions& options = {}) {
    return promise<T>(gathering(input(values), neighbors, options));
  }

  /// A collective. Peers that give one color form a subgroup, ranked by `key` and then as here. One
  /// that gives none gets none.
  ///
  /// A subgroup's calls need only its own members. When the whole group heals, it drops those that
  /// were lost. It cannot heal, run an atomic block or train by itself.
  std::optional<Group> split(std::optional<std::int64_t> color, std::int64_t key = 0,
                             const CallOptions& options = {});
  /// The subgroup of these ranks, in this order. Only they call it, with one `label`, which tells
  /// it from others of the same members. It waits for none of them.
  Group subgroup(std::span<const int> ranks, std::string_view label = {});

  /// A collective, which opens a window (atoll/window.h) for arrays like `x`. Its buffers start as
  /// copies of `x`, or as `zero`. A topology that varies stands for its mean over a period.
  Window window(const WindowArrays& x, const topology::Topology& topology, bool zero = false,
                const CallOptions& options = {});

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
  /// Whether this thread is in such a block.
  bool in_atomic() const;
  /// Runs `action` once the enclosing atomic block commits, or now if there is none.
  void on_commit(std::function<void()> action);

  /// Once every live peer has called it: drops the lost, and admits those who wait. Messages
  /// that nobody has received are dropped too.
  void heal();

  /// Delivers what this peer has sent, and leaves. Calls that are not done fail. Safe on any
  /// thread, and more than once. On a subgroup it closes only that.
  void close();
  bool closed() const;

  Session& session() const { return *session_; }
  /// Throws Error, which says that a subgroup cannot do `what`.
  void require_whole(std::string_view what) const;

 private:
  template <class T, std::size_t N>
  static TensorView input(std::span<T, N> values) {
    return std::span{const_cast<std::remove_const_t<T>*>(values.data()), values.size()};
  }
  template <class T, class Value = std::remove_const_t<T>>
  std::vector<Value> fetch(Call made) {
    std::vector<Value> values;
    made.allocate = Future<Value>::allocator(values);
    call(made);
    return values;
  }
  template <class T>
  auto promise(Call made) {
    return Future<std::remove_const_t<T>>([&](auto allocate) {
      made.allocate = std::move(allocate);
      return start(std::move(made));
    });
  }
  static Call gathering(const TensorView& values, const Neighbors& neighbors,
                        const CallOptions& options);
  void require_open() const;
  Handle submit(Call call, bool will_wait);
  void run_atomic(const std::function<void()>& block);

  std::shared_ptr<Session> session_;
  std::shared_ptr<Team> team_;
};

/// Joins the run that the invite names; else the job of torchrun, mpirun or srun; else makes a
/// group of one. Waits until the run has started and has let this peer in. If the process has an
/// open group, gives that one, and refuses options that it could not apply.
Group connect(const ConnectOptions& options = {});

/// Runs `program` on `peers` threads of this process, each a peer of one new group, and returns
/// when all have. Rethrows the error that came first. `check_interrupt` is as in ConnectOptions.
void spawn(const std::function<void(Group&)>& program, int peers,
           const std::function<void()>& check_interrupt = {});

}  // namespace libatoll
