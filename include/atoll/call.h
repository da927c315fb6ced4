#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "atoll/tensor.h"
#include "atoll/topology.h"

namespace libatoll {

class Session;
struct Job;

struct CallOptions {
  /// How floating arrays travel. Every peer still gets the same bits.
  Compression compression = Compression::none;
  /// Counted from the call. A collective that times out needs Group::heal(); a message does not.
  std::optional<std::chrono::duration<double>> timeout;
  Algorithm algorithm = Algorithm::automatic;
};

/// With whom a neighbor operation deals: as a topology says, or as this peer says for one call.
struct Neighbors {
  Neighbors() = default;
  /// A topology that varies needs the step.
  Neighbors(topology::Topology graph, std::optional<std::int64_t> at_step = {})
      : graph(std::move(graph)), step(at_step) {}
  /// The weights of `out` are factors on what each receiver gets, so usually 1. Any finite weights
  /// and any order will do. One peer's `out` must match the others' `in`.
  Neighbors(topology::Neighborhood own) : given(std::move(own)) {}

  /// For neighbor_allreduce: the same graph between hosts, which are numbered as they first appear
  /// among the ranks. Each host mixes the mean of its peers, and they all get the result.
  Neighbors between_hosts() const {
    Neighbors copy = *this;
    copy.two_level = true;
    return copy;
  }

  std::optional<topology::Topology> graph;
  std::optional<std::int64_t> step;
  topology::Neighborhood given;
  bool two_level = false;
};

/// A result whose shapes have just become known.
struct Arrival {
  /// The allocator sets each one's `data`, and for a message its `place`.
  std::span<TensorView> arrays;
  /// For a message: the sender's Call::form.
  std::string_view form;
  /// For alltoall: how many rows of the first array come from each rank.
  std::span<const std::int64_t> rows;
};

/// Throws Mismatch unless it is one array of that dtype.
const TensorView& only_array(const Arrival& arrival, DType dtype);

/// Any operation of a group, on any number of arrays, which travel as one message. They may differ
/// in dtype, and lie on the host or on one GPU. Group's named functions are short forms of this.
struct Call {
  enum class Kind : std::uint8_t {
    barrier,
    allreduce,
    reduce,          ///< Only the root has a result.
    reduce_scatter,  ///< Each rank gets its share of the rows. The first ranks take the odd ones.
    broadcast,
    allgather,           ///< Joins on axis 0, whose length may differ by peer.
    alltoall,            ///< Sends each rank its share of the rows, and joins what comes on axis 0.
    send,                ///< Done once the bytes have left the arrays.
    recv,                ///< Takes the oldest message with the tag.
    neighbor_allreduce,  ///< The weighted sum of its own and its in-neighbors' values.
    neighbor_allgather,  ///< Joins its in-neighbors' arrays on axis 0, as allgather does.
  };

  Kind kind = Kind::barrier;
  std::vector<TensorView> in;
  /// Optional, for allreduce, neighbor_allreduce, reduce and broadcast: arrays like `in`, which
  /// they may be. For recv: arrays like those that are sent.
  std::vector<TensorView> out;
  /// Gives room for the result if `out` is empty. It runs at most once, on any thread, and must not
  /// call the group.
  std::function<void(const Arrival&)> allocate;

  Op op = Op::sum;
  int peer = 0;  ///< The rank of the root, the destination or the source.
  std::int64_t tag = 0;
  /// For alltoall: how many rows go to each rank, if not equal shares.
  std::vector<std::int64_t> splits;
  /// What the arrays are to the caller, such as their names. In a collective, peers must agree.
  std::string form;
  Neighbors neighbors;
  CallOptions options;
};

/// A call that runs on the communication thread. Its arrays must stay valid and untouched until it
/// is done. The destructor waits for that, unless it is a recv or an exception is passing through:
/// then it cancels the call.
class [[nodiscard]] Handle {
 public:
  Handle(std::shared_ptr<Session> session, std::shared_ptr<Job> job);
  Handle(Handle&&) = default;
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  /// Whether it has finished or failed.
  bool done() const;
  /// Throws what the blocking call would have. Safe on any thread, and more than once.
  void wait() const;
  /// Makes it fail unless it is done, as a timeout does, and waits until its arrays are free.
  void cancel() const;

 private:
  std::shared_ptr<Session> session_;
  std::shared_ptr<Job> job_;
  int exceptions_at_start_;
};

/// A handle on a call that gives a new vector.
template <class T>
class [[nodiscard]] Future {
 public:
  /// `start` gets an allocator, and gives the call's handle.
  template <class Start>
  explicit Future(Start start)
      : values_(std::make_unique<std::vector<T>>()), handle_(start(allocator(*values_))) {}
  Future(Future&&) = default;

  bool done() const { return handle_.done(); }
  void cancel() const { handle_.cancel(); }
  std::vector<T>& wait() const {
    handle_.wait();
    return *values_;
  }

  static std::function<void(const Arrival&)> allocator(std::vector<T>& values) {
    return [&values](const Arrival& arrival) {
      values.resize(only_array(arrival, dtype_of<T>()).count());
      arrival.arrays[0].data = values.data();
    };
  }

 private:
  std::unique_ptr<std::vector<T>> values_;
  Handle handle_;
};

}  // namespace libatoll
