"""What is special to TensorFlow. The driver of the shared suite runs each `check_`."""

import functools
import threading

import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

import atoll
from atoll import topology
from drivers import DTYPES

N = 3
graph = functools.partial(tf.function, autograph=False)
UNEVEN = np.array([[0.5, 0.5, 0.0], [0.0, 0.25, 0.75], [0.125, 0.25, 0.625]])


def on_peers(count):
    return lambda check: lambda: atoll.spawn(check, count) and None


def rows_of(x, parts, index):
    ends = np.cumsum([0, *(len(part) for part in np.array_split(range(x.shape[0]), parts))])
    return x[ends[index] : ends[index + 1]]


def mixed(weights):
    return lambda xs, r: tf.tensordot(tf.constant(weights[r]), tf.stack(xs), 1)


# Each call, and what it gives rank r in terms of every peer's input.
CALLS = {
    "sum": (lambda g, x: g.allreduce(x), lambda xs, r: tf.add_n(xs)),
    "mean": (lambda g, x: g.allreduce(x, "mean"), lambda xs, r: tf.reduce_mean(xs, 0)),
    "max": (lambda g, x: g.allreduce(x, "max"), lambda xs, r: tf.reduce_max(xs, 0)),
    "prod": (lambda g, x: g.allreduce(x, "prod"), lambda xs, r: xs[0] * xs[1] * xs[2]),
    "reduce": (
        lambda g, x: g.reduce(x, 1, "mean"),
        lambda xs, r: tf.reduce_mean(xs, 0) * float(r == 1),
    ),
    "broadcast": (lambda g, x: g.broadcast(x, tf.constant(2)), lambda xs, r: xs[2]),
    "reduce_scatter": (
        lambda g, x: g.reduce_scatter(x, "min"),
        lambda xs, r: rows_of(tf.reduce_min(xs, 0), N, r),
    ),
    "allgather": (
        lambda g, x: g.allgather(x[: g.rank]),
        lambda xs, r: tf.concat([x[:k] for k, x in enumerate(xs)], 0),
    ),
    "allgather of scalars": (
        lambda g, x: g.allgather_async(x[0, 0]).wait(),
        lambda xs, r: tf.stack([x[0, 0] for x in xs]),
    ),
    "alltoall": (
        lambda g, x: g.alltoall(x, tf.constant([1, 0, 3]))[0],
        lambda xs, r: tf.concat([tf.split(x, [1, 0, 3])[r] for x in xs], 0),
    ),
    "neighbor_allreduce": (
        lambda g, x: g.neighbor_allreduce(x, topology.from_matrix(UNEVEN)),
        mixed(UNEVEN),
    ),
    "neighbor_allgather": (
        lambda g, x: g.neighbor_allgather(x, src_ranks=[(g.rank + 2) % N, (g.rank + 1) % N]),
        lambda xs, r: tf.concat([xs[(r + 2) % N], xs[(r + 1) % N]], 0),
    ),
}


def check_values_and_gradients_equal_those_of_one_process():
    # Small integers, so that there are ties and zeros.
    inputs = np.random.default_rng(0).integers(-2, 3, (N, 4, 2)).astype(np.float64)

    def loss(y, rank):
        return tf.reduce_sum(tf.sin(y * (rank + 1.0)) * tf.cumsum(tf.ones_like(y)))

    def peer(group):
        def everything(x):
            with tf.GradientTape(persistent=True) as tape:
                ys = {name: call(group, x) for name, (call, _) in CALLS.items()}
                losses = {name: loss(y, group.rank) for name, y in ys.items()}
            return {name: (ys[name], tape.gradient(losses[name], x)) for name in ys}

        x = tf.Variable(inputs[group.rank])
        return everything(x), graph(everything)(x)

    results = atoll.spawn(peer, N)
    xs = [tf.Variable(x) for x in inputs]
    for name, (_, whole) in CALLS.items():
        with tf.GradientTape() as tape:
            ys = [whole(xs, rank) for rank in range(N)]
            total = tf.add_n([loss(y, rank) for rank, y in enumerate(ys)])
        dxs = tape.gradient(total, xs, unconnected_gradients="zero")
        for rank in range(N):
            for found in results[rank]:
                assert_allclose(found[name][0], ys[rank], atol=1e-6, err_msg=name)
                assert_allclose(found[name][1], dxs[rank], atol=1e-6, err_msg=name)


@on_peers(2)
def check_every_dtype_goes_through_a_graph(group):
    xs = {name: tf.cast([group.rank, 0, 1], name) for name in DTYPES}
    xs["empty"], xs["scalar"] = tf.zeros([0, 2]), tf.constant(group.rank)

    @tf.function  # With AutoGraph, as users have it.
    def call(xs):
        ys = group.allreduce(xs, "max")
        assert all(ys[key].shape == x.shape for key, x in xs.items())
        return ys

    for ys in call(xs), group.allreduce(xs, "max"):
        for name in DTYPES:
            assert ys[name].dtype == name
            assert_array_equal(tf.cast(ys[name], tf.int32), [1, 0, 1])
        assert ys["empty"].shape == (0, 2)
        assert ys["scalar"].shape == () and ys["scalar"] == 1


@on_peers(2)
def check_calls_keep_the_order_of_the_program(group):
    """The calls are independent, and each peer's inputs become ready in another order."""
    counter = tf.Variable(0.0)
    slow = tf.Variable(tf.eye(200))

    def late(value, when):
        return value * (slow @ slow @ slow)[0, 0] if when else value

    @graph
    def nested(x):
        counter.assign_add(1)
        return group.allreduce(x)

    @graph
    def step(x):
        first = group.allreduce(late(x, group.rank == 0))
        second = nested(late(10 * x, group.rank == 1))
        third = tf.cond(counter > 0, lambda: group.allreduce(100 * x), lambda: x)
        group.barrier()
        body = lambda i, y: (i + 1, y + group.allreduce(1000 * x))  # noqa: E731
        return first, second, third, tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]

    @graph
    def two(x, y):
        first, second = group.allreduce(x), group.allreduce(y)
        return late(first, group.rank == 0) + 10 * late(second, group.rank == 1)

    one, other = tf.constant(1.0), tf.constant(2.0)
    for _ in range(10):
        assert list(step(one)) == [2, 20, 200, 4000]
        with tf.GradientTape() as tape:
            tape.watch([one, other])
            loss = two(one, other)
        assert tape.gradient(loss, [one, other]) == [2, 20]


@on_peers(2)
def check_gradients_pass_loops_and_branches_and_have_gradients(group):
    @graph
    def through_control_flow(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.while_loop(lambda i, _: i < 2, lambda i, y: (i + 1, group.allreduce(y)), (0, x))
            z = tf.cond(x > 0, lambda: group.allreduce(y[1]), lambda: y[1])
        return tape.gradient(z, x)

    assert through_control_flow(tf.constant(1.0)) == 8
    x = tf.Variable(1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as tape:
            loss = group.allreduce(x) ** 3
        slope = tape.gradient(loss, x)
    assert slope == 24 and outer.gradient(slope, x) == 48


@on_peers(4)
def check_a_step_that_is_a_variable_moves_the_graph(group):
    step, x = tf.Variable(0), tf.Variable(float(group.rank))

    @tf.function
    def mix():
        group.neighbor_allreduce(x, topology.one_peer(), step=step, out=x)
        step.assign_add(1)

    mix()
    assert x == topology.one_peer().matrix(4, 0)[group.rank] @ np.arange(4)
    mix()
    assert x == 1.5


@on_peers(2)
def check_only_variables_are_written(group):
    x = tf.fill([1 << 18], group.rank + 1.0)
    variable = tf.Variable(x)
    read = variable.value()
    assert group.allreduce(variable, out=variable) is variable
    assert_array_equal(variable, 3)
    result = group.allreduce(x)
    variable.assign(result)
    variable.assign_add(x)
    assert_array_equal(result, 3)
    assert_array_equal([x, read], group.rank + 1)
    for call in lambda: group.allreduce(x, out=x), graph(lambda: group.allreduce(x, out=x)):
        with pytest.raises(TypeError, match="cannot be written to"):
            call()
    own = tf.Variable(5.0)
    graph(lambda: [group.reduce(1.0 + own, 1, out=own), None][1])()
    assert own == [5, 12][group.rank]
    assert_array_equal(group.allreduce(x[1:4]), [3, 3, 3])  # A slice is not aligned.


@on_peers(2)
def check_a_graph_sends_and_receives(group):
    other, into = 1 - group.rank, tf.Variable([0, 0])

    @graph
    def swap(x):
        group.send({"rows": x[: group.rank + 1], "pair": [7, 8] + 0 * into}, other, tag=3)
        return group.recv(other, 3, out={"rows": tf.TensorSpec([None]), "pair": into})["rows"]

    assert_array_equal(swap(tf.constant([1.0, 2.0])), [1, 2][: other + 1])
    assert_array_equal(into, [7, 8])
    group.send(tf.ones(3), other)
    with pytest.raises(atoll.Mismatch, match=r"shape \(3,\), and out has float32 of shape \(2,\)"):
        group.recv(other, out=tf.TensorSpec([2]))


@on_peers(2)
def check_a_distributed_tape_averages_and_keeps_slices_sparse(group):
    table = tf.Variable(tf.fill([5, 2], group.rank + 1.0))
    scale, unused = tf.Variable(group.rank + 3.0), tf.Variable(tf.constant(group.rank, tf.uint32))
    atoll.tensorflow.broadcast_variables([table, scale, unused], root=1)
    assert (table[0, 0], scale, unused) == (2, 4, 1)
    sources = {"table": table, "scale": scale, "unused": tf.Variable(0.0)}

    def gradients(dense):
        tape = atoll.tensorflow.DistributedGradientTape(tf.GradientTape(), sparse_as_dense=dense)
        with tape:
            loss = scale * tf.reduce_sum(tf.gather(table, [[0], [0, 3]][group.rank]))
        return tape.gradient(loss, sources)

    for found in gradients(False), tf.function(gradients)(False), gradients(True):
        assert found["scale"] == 6 and found["unused"] is None
        assert_array_equal(tf.convert_to_tensor(found["table"])[:, 0], [4, 0, 0, 2, 0])
    assert_array_equal(gradients(False)["table"].indices, [0, 0, 3])
    assert isinstance(gradients(True)["table"], tf.Tensor)


def check_a_graph_outlives_a_lost_peer():
    ready = threading.Barrier(3)

    def peer(group):
        @graph
        def mean(x):
            return tf.cond(x >= 0, lambda: group.allreduce(x, "mean"), lambda: x)

        x = tf.constant(2.0 * group.rank)
        assert mean(x) == 2
        ready.wait()
        if group.slot == 2:
            return group.close()
        with pytest.raises(atoll.PeerLost), atoll.tensorflow.unwrap_errors():
            mean(x)
        assert group.atomic(lambda: mean(x)) == 1
        assert mean.experimental_get_tracing_count() == 1

    atoll.spawn(peer, 3)


@on_peers(1)
def check_what_a_graph_cannot_do_is_refused(group):
    x = tf.ones(2)
    for error, text, call in (
        (atoll.Error, "inside atomic", lambda: group.atomic(lambda: group.allreduce(x))),
        (atoll.Error, "_async", lambda: group.send_async(x, 0)),
        (TypeError, "TensorSpecs as out=", lambda: group.recv(0)),
        (TypeError, "does not take string", lambda: group.allreduce(tf.constant("a"))),
        (TypeError, "not RaggedTensor", lambda: group.allreduce(tf.ragged.constant([[1], []]))),
        (TypeError, "no option 'name'", lambda: group.allreduce(x, name="x")),
        (TypeError, "no values yet", lambda: group.window(2 * x, topology.ring())),
    ):
        with pytest.raises(error, match=text):
            graph(call)()
    with pytest.raises(atoll.Error, match="XLA cannot compile"):
        graph(lambda: group.allreduce(x), jit_compile=True)()


@on_peers(5)
def check_more_spawned_peers_than_threads_are_refused(group):
    with pytest.raises(atoll.Error, match="TF_NUM_INTEROP_THREADS=5"):
        graph(group.barrier)()


@on_peers(2)
def check_the_neutral_classes_take_tensors(group):
    start = tf.zeros(4096)
    with atoll.DiLoCo(start, sync_every=1, compression="none") as run:
        local = run.params + (group.rank + 1.0)
        first = run.step(local)
        run.step(first + 1)
    assert_array_equal(
        [start, local - group.rank, first, run.params],
        [start + value for value in (0, 1, 1.5, 2.5)],
    )
