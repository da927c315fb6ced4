import dataclasses
import itertools
import tempfile
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import atoll
from atoll._jax import JAX
from drivers import LR, MOMENTUM, example_accuracy, for_numpy, raises

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 2)

OPTIMIZER = optax.sgd(LR, MOMENTUM)


@jax.jit
def update(params, state, gradients):
    changes, state = OPTIMIZER.update(gradients, state, params)
    return optax.apply_updates(params, changes), state


class Driver(for_numpy.Driver):
    writable = False

    def array(self, values, dtype):
        return jax.device_put(values.astype(jnp.dtype(dtype)))

    def values(self, x):
        return np.asarray(x).astype(float)

    def optimizer(self, params):
        return update, OPTIMIZER.init(params)


@partial(jax.tree_util.register_dataclass, data_fields=["w", "rest"], meta_fields=["name"])
@dataclasses.dataclass
class Layer:
    w: object
    rest: object
    name: str = "layer"


def full(value, dtype="float32", size=4):
    return jax.device_put(np.full(size, value, jnp.dtype(dtype)))


def same(tree, expected):
    assert jax.tree.structure(tree) == jax.tree.structure(expected)
    for one, other in zip(jax.tree.leaves(tree), jax.tree.leaves(expected), strict=True):
        assert isinstance(one, jax.Array) and one.dtype == other.dtype
        np.testing.assert_array_equal(np.asarray(one, float), np.asarray(other, float))


def check_registered_nodes_keep_their_classes():
    def tree(k):
        adam = optax.ScaleByAdamState(full(k, "int32", ()), full(2 * k), full(3 * k))
        return Layer(full(k, "bfloat16"), [Layer(full(4 * k), None, "inner"), adam, {}])

    def peer(group):
        same(group.allreduce(tree(group.rank + 1)), tree(3))
        group.send(tree(5), 1 - group.rank)
        assert group.recv(1 - group.rank).keys() == {"w", "rest"}

    atoll.spawn(peer, 2)


def check_a_result_lies_where_its_input_did():
    mesh = jax.sharding.Mesh(jax.devices(), "x")
    split = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))

    def peer(group):
        for place, dtype in itertools.product([jax.devices()[1], split], ["float32", "float64"]):
            x = jax.device_put(np.arange(4, dtype=dtype), place)
            total = group.allreduce(x)
            assert total.sharding == x.sharding and total.committed
            same(total, jax.device_put(2 * np.arange(4, dtype=dtype)))
        assert not group.allreduce(full(1)).committed
        # One row cannot be divided between two devices.
        row = group.reduce_scatter(jax.device_put(np.arange(2.0), split))
        same(row, full(2 * group.rank, "float64", 1))

    atoll.spawn(peer, 2)


def check_the_core_works_in_the_arrays_own_memory():
    for dtype in "bfloat16", "float32", "float64":
        x = full(1, dtype, 4096)
        room = JAX.empty(view := JAX.dense(x))
        assert view.ctypes.data == x.unsafe_buffer_pointer()
        assert room.ctypes.data == JAX.present(room, x).unsafe_buffer_pointer()


def check_what_has_no_values_is_refused():
    def peer(group):
        for transformed in jax.jit, jax.vmap, jax.grad:
            with raises(TypeError, "jax.jit"):
                transformed(group.allreduce)(full(1))
        with raises(TypeError, "key_data"):
            group.allreduce(jax.random.key(0))
        with atoll.DiLoCo(full(0), sync_every=100) as run, raises(TypeError, "jax.jit"):
            jax.jit(run.step)(run.params)

    atoll.spawn(peer, 1)


def check_no_array_is_written_to():
    """Large enough for JAX to adopt the memory, and with a transform and Zeno, which write."""
    size = 4096

    def peer(strategy, group):
        seen = []

        def keep(x):
            seen.append((x, np.array(x)))
            return x

        zeno = atoll.robust.Zeno(lambda w, _: np.square(keep(w) - 9).sum(), [0], drop=0)
        options = {"defense": zeno, "transform": atoll.faults.Scale(2)}
        if strategy == "DataParallel":
            options |= {"update": lambda w, state, g: (w - g, state), "lr": 1}
        else:
            options |= {"sync_every": 1}
        with getattr(atoll, strategy)(keep(full(group.rank, size=size)), **options) as run:
            for step in run.steps(3):
                keep(run.step(keep(full(step + group.rank + 1, size=size))))
        assert len(seen) > 7 and all((np.asarray(x) == then).all() for x, then in seen)

    for strategy in Driver.strategies:
        atoll.spawn(partial(peer, strategy), 2)


def check_donated_dataclasses_train_and_resume():
    @partial(jax.jit, donate_argnums=0)
    def advance(layer, by):
        return Layer(layer.w + by.astype("bfloat16"), layer.rest + 1)

    def peer(strategy, folder, steps, group):
        start, by = Layer(full(0, "bfloat16"), full(0, "int32")), full(2 * group.rank + 1)
        if strategy == "DiLoCo":
            run = atoll.DiLoCo(start, sync_every=2, compression="none", checkpoint=folder)
        else:
            run = atoll.DataParallel(
                start, lambda w, _, g: (advance(w, g.w), None), checkpoint=folder
            )
        with run:
            for _ in run.steps(steps):
                local = strategy == "DiLoCo"
                run.step(advance(run.params, by) if local else Layer(by.astype("bfloat16"), None))
        same(run.params, Layer(full(2 * steps, "bfloat16"), full(steps, "int32")))

    for strategy in "DiLoCo", "DataParallel":
        with tempfile.TemporaryDirectory() as folder:
            for steps in 4, 6:
                atoll.spawn(partial(peer, strategy, folder, steps), 2)


def check_the_example_learns():
    assert example_accuracy("jax_fashion.py") == "100.0%"
