"""Keras on the back end that KERAS_BACKEND names. Each `check_` has threads as peers, and most fit
a linear model whose right weights NumPy gives."""

import tempfile
import threading
import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import atoll
from atoll.keras import AverageMetrics, DataParallel, DiLoCo, DistributedOptimizer, Gossip

BACKEND = keras.config.backend()
BATCH, STEPS, RATE = 4, 4, 0.1
PLAIN = {"outer_lr": 1, "outer_momentum": 0, "compression": "none", "grace": None}
TRUTH = np.array([[1.0], [-2.0], [0.5]], np.float32)


def data(slot, steps=STEPS):
    x = np.random.default_rng(slot).normal(size=(steps * BATCH, 3)).astype(np.float32)
    return x, x @ TRUTH


def linear(slot, optimizer=None, **compiling):
    """Slot 0 starts from zeros, and so does the run."""
    initializer = keras.initializers.Constant(slot)
    model = keras.Sequential(
        [keras.Input([3]), keras.layers.Dense(1, use_bias=False, kernel_initializer=initializer)]
    )
    model.compile(optimizer or keras.optimizers.SGD(RATE), "mse", **compiling)
    return model


def fit(model, slot, *callbacks, steps=STEPS, **options):
    options = {"batch_size": BATCH, "shuffle": False, "verbose": 0, **options}
    return model.fit(*data(slot, steps), callbacks=list(callbacks), **options).history


def batch(slot, step):
    return [part[step % STEPS * BATCH :][:BATCH] for part in data(slot)]


def gradient(w, slot, step):
    x, y = batch(slot, step)
    return 2 * x.T @ (x @ w - y) / BATCH


def averaged(steps, every=1, slots=lambda step: (0, 1), rate=lambda step: RATE, w=0 * TRUTH):
    """Local SGD, which with `every=1` is data parallel."""
    for first in range(0, steps, every):
        ends = []
        for slot in slots(first):
            own = w
            for step in range(first, min(first + every, steps)):
                own = own - rate(step) * gradient(own, slot, step)
            ends.append(own)
        w = np.mean(ends, 0)
    return w


def kernel(model):
    return model.get_weights()[0]


def assert_all(kernels, expected):
    for one in kernels:
        assert_array_equal(one, kernels[0])
    assert_allclose(kernels[0], expected, atol=1e-5)


def error_of(w, slot):
    x, y = data(slot)
    return np.mean((x @ w - y) ** 2)


def check_a_distributed_optimizer_takes_the_mean_step():
    schedule = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.5)

    def peer(group):
        optimizer = DistributedOptimizer(keras.optimizers.SGD(schedule))
        model = linear(group.slot, optimizer, jit_compile=BACKEND != "torch")
        slot = group.slot
        history = fit(model, slot, AverageMetrics(), epochs=2, validation_data=data(slot))
        assert optimizer.data_parallel.run.last_round.step == 2 * STEPS
        return kernel(model), history

    kernels, histories = zip(*atoll.spawn(peer, 2), strict=True)
    w = averaged(2 * STEPS, rate=lambda step: RATE * 0.5**step)
    assert_all(kernels, w)
    assert histories[0] == histories[1]
    assert_allclose(histories[0]["val_loss"][1], (error_of(w, 0) + error_of(w, 1)) / 2, rtol=1e-4)


def check_outside_a_run_a_distributed_optimizer_is_an_allreduce():
    def peer(group):
        model = linear(group.slot, DistributedOptimizer(keras.optimizers.SGD(RATE)))
        atoll.keras.broadcast_variables(model.variables)
        model.train_on_batch(*batch(group.slot, 0))
        fit(model, group.slot)
        model.train_on_batch(*batch(group.slot, 0))
        return kernel(model)

    assert_all(atoll.spawn(peer, 2), averaged(STEPS + 1, w=averaged(1)))


def check_diloco_validates_the_shared_model_and_commits_the_last_steps():
    def peer(group):
        model = linear(group.slot)
        diloco = DiLoCo(sync_every=3, **PLAIN)
        history = fit(model, group.slot, diloco, epochs=2, validation_data=data(7))
        assert diloco.run.finished
        return kernel(model), history["val_loss"]

    kernels, losses = zip(*atoll.spawn(peer, 2), strict=True)
    assert_all(kernels, averaged(8, every=3))
    expected = [error_of(averaged(steps, every=3), 7) for steps in (3, 8)]
    assert_allclose(losses, [expected] * 2, rtol=1e-4)


def check_gossip_mixes_between_executions():
    def peer(group):
        model = linear(group.slot, steps_per_execution=2)
        fit(model, group.slot, Gossip(method="adapt-then-combine", sync_every=2))
        return kernel(model)

    assert_all(atoll.spawn(peer, 2), averaged(STEPS, every=2))


def own_step(model, optimizer):
    """A compiled step, as each back end's users write it."""
    variables = model.trainable_variables
    mse = lambda y, predicted: keras.ops.mean((predicted - y) ** 2)  # noqa: E731
    if BACKEND == "jax":
        import jax

        @jax.jit
        def step(state, x, y):
            trainable, others, own = state
            loss = lambda values: mse(y, model.stateless_call(values, others, x)[0])  # noqa: E731
            trainable, own = optimizer.stateless_apply(own, jax.grad(loss)(trainable), trainable)
            return trainable, others, own

    elif BACKEND == "tensorflow":
        import tensorflow as tf

        @tf.function
        def step(state, x, y):
            with tf.GradientTape() as tape:
                loss = mse(y, model(x))
            optimizer.apply(tape.gradient(loss, variables), variables)

    else:
        import torch

        def step(state, x, y):
            loss = mse(torch.from_numpy(y), model(x))
            with torch.no_grad():
                optimizer.apply(torch.autograd.grad(loss, [variables[0].value]), variables)

    return step


def check_a_loop_of_your_own():
    def peer(group):
        model, optimizer = linear(group.slot), keras.optimizers.SGD(RATE)
        step, kernels = own_step(model, optimizer), []
        with DataParallel().loop(model, optimizer) as run:
            state = run.state if BACKEND == "jax" else None
            for number in run.steps(3):
                state = run.step(step(state, *batch(group.slot, number)))
        kernels.append(kernel(model))
        step = own_step(model, optimizer)
        with DiLoCo(sync_every=2, **PLAIN).loop(model, optimizer) as run:
            state = run.state if BACKEND == "jax" else None
            for number in run.steps(3):
                state = run.step(step(state, *batch(group.slot, number)))
        return [*kernels, kernel(model)]

    first, second = zip(*atoll.spawn(peer, 2), strict=True)
    assert_all(first, averaged(3))
    assert_all(second, averaged(3, every=2, w=averaged(3)))

    def forgetful(group):
        model = linear(0)
        step = own_step(model, model.optimizer)
        with pytest.raises(atoll.Error, match="applied twice"), DataParallel().loop(model) as run:
            step(run.state if BACKEND == "jax" else None, *batch(0, 0))
            run.step(step(run.state if BACKEND == "jax" else None, *batch(0, 0)))

    atoll.spawn(forgetful, 1)


def check_a_peer_whose_fit_raises_holds_nobody_up():
    done = threading.Barrier(2, timeout=100)

    class Failing(keras.utils.PyDataset):
        num_batches = STEPS
        armed = False

        def __getitem__(self, index):
            if self.armed and index == 0:
                raise OSError("the disk is gone")
            return tuple(batch(1, index))

    def peer(group):
        model = linear(group.slot)
        if group.slot == 0:
            fit(model, 0, DiLoCo(sync_every=1, **PLAIN), epochs=2)
        else:
            failing, diloco = Failing(), DiLoCo(sync_every=1, **PLAIN)
            arm = keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: setattr(failing, "armed", True)
            )
            with pytest.raises(Exception, match="the disk is gone"):
                model.fit(failing, epochs=2, shuffle=False, verbose=0, callbacks=[diloco, arm])
            assert "evaluate" not in vars(model)
        done.wait()
        return kernel(model)

    expected = averaged(2 * STEPS, slots=lambda step: (0, 1) if step < STEPS else (0,))
    assert_all(atoll.spawn(peer, 2)[:1], expected)


def check_an_overflow_of_a_scaled_loss_skips_only_that_peer():
    def peer(group):
        model = keras.Sequential([keras.Input([3])])
        zeros = {"use_bias": False, "kernel_initializer": "zeros", "dtype": "mixed_float16"}
        model.add(keras.layers.Dense(1, **zeros))
        sgd = keras.optimizers.SGD(RATE)
        scaled = keras.optimizers.LossScaleOptimizer(sgd, 16.0)
        model.compile(DistributedOptimizer(scaled), "mse")
        x, y = data(group.slot)
        model.fit(x, y + 1e6 * group.slot, BATCH, shuffle=False, verbose=0)
        assert scaled.dynamic_scale.numpy() == [16, 1][group.slot]
        assert scaled.iterations.numpy() == STEPS
        return kernel(model)

    kernels = atoll.spawn(peer, 2)
    assert_array_equal(*kernels)
    expected = averaged(STEPS, slots=lambda _: (0,), rate=lambda _: RATE / 2)
    assert_allclose(kernels[0], expected, atol=5e-3)


def check_statistics_are_averaged_and_seeds_are_not():
    class Unbuilt(keras.Model):
        def __init__(self, slot):
            super().__init__()
            self.norm = keras.layers.BatchNormalization(momentum=0.5)
            self.drop = keras.layers.Dropout(0.5, seed=slot + 10)
            self.table = keras.layers.Embedding(4, 3, dtype="bfloat16")
            self.frozen = keras.layers.Dense(1, trainable=False)

        def call(self, x, training=False):
            rows = self.table(keras.ops.cast(x[:, 0] > 0, "int32"))
            x = self.drop(self.norm(x, training=training), training=training)
            return self.frozen(x + keras.ops.cast(rows, "float32"))

    def peer(group):
        model = Unbuilt(group.slot)
        model.compile(DistributedOptimizer("sgd"), "mse")
        fit(model, group.slot, steps=1)
        assert model.drop.seed_generator.state.numpy()[0] == group.slot + 10
        return model.get_weights()

    first, second = atoll.spawn(peer, 2)
    for pair in zip(first, second, strict=True):
        assert_array_equal(*pair)
    assert_allclose(first[2], (data(0, 1)[0] + data(1, 1)[0]).mean(0) / 4, atol=1e-6)


def check_zeno_leaves_out_a_faulty_peer():
    def loss(model, pair):
        return keras.ops.mean((model(pair[0]) - pair[1]) ** 2)

    def peer(group, strategy, options):
        model = linear(group.slot)
        callback = strategy(
            defense=atoll.robust.Zeno(loss, [data(7)], drop=1),
            transform=(lambda update: -10 * update) if group.slot == 1 else None,
            **options,
        )
        fit(model, group.slot, callback)
        assert list(callback.run.last_round.rejected) == [f"peer-{1}"]
        return kernel(model)

    for strategy, options in (DataParallel, {}), (DiLoCo, {"sync_every": 2, **PLAIN}):
        kernels = atoll.spawn(lambda group: peer(group, strategy, options), 2)  # noqa: B023
        assert_all(kernels, averaged(STEPS, slots=lambda _: (0,)))


def check_a_checkpoint_resumes_in_the_middle_of_an_epoch():
    def train(strategy, folder=None, stop=None):
        def peer(group):
            model = keras.Sequential(
                [
                    keras.Input([3]),
                    keras.layers.Dropout(0.25, seed=1),
                    keras.layers.Dense(1, kernel_initializer="zeros"),
                ]
            )
            schedule = keras.optimizers.schedules.ExponentialDecay(RATE, 1, 0.9)
            model.compile(keras.optimizers.SGD(schedule, momentum=0.9), "mse")
            callback = strategy(
                checkpoint=folder,
                on_round=lambda run: run.last_round.step == stop and run.stop(),
            )
            x, y = (np.concatenate([part] * STEPS) for part in batch(0, 0))
            options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
            history = model.fit(x, y, epochs=4, initial_epoch=1, callbacks=callback, **options)
            return kernel(model), history.epoch

        return atoll.spawn(peer, 1)[0]

    # The shared cases resume each strategy on each back end, so one is enough where steps compile.
    strategies = [lambda **options: DiLoCo(sync_every=2, **options), DataParallel]
    for strategy in strategies[: 2 if BACKEND == "torch" else 1]:
        with tempfile.TemporaryDirectory() as folder:
            assert train(strategy, folder, stop=6)[1] == [1, 2]
            resumed, epochs = train(strategy, folder)
            assert epochs == [2, 3]
            assert_array_equal(resumed, train(strategy)[0])


def check_early_stopping_ends_all_peers_with_one_model():
    def peer(group):
        model = linear(group.slot)
        stop = keras.callbacks.EarlyStopping("loss", mode="max", restore_best_weights=True)
        history = fit(
            model, group.slot, stop, AverageMetrics(), DiLoCo(sync_every=3, **PLAIN), epochs=9
        )
        assert len(history["loss"]) == 2
        return kernel(model)

    assert_all(atoll.spawn(peer, 2), averaged(3, every=3))


def check_uneven_epochs_do_not_hang():
    def peer(group):
        model = linear(group.slot)
        fit(model, group.slot, DataParallel(), AverageMetrics(), steps=2 + group.slot, epochs=2)
        return kernel(model)

    with pytest.warns(UserWarning, match="this peer's own"):
        assert_array_equal(*atoll.spawn(peer, 2))


def check_nan_is_repaired_in_a_streaming_run():
    def peer(group):
        model = linear(group.slot, keras.optimizers.Adam(RATE))
        x, y = data(group.slot, 12)
        y[0] = [y[0], [np.nan]][group.slot]
        diloco = DiLoCo(sync_every=4, fragments=2, overlap=1, grace=None)
        model.fit(x, y, BATCH, shuffle=False, verbose=0, callbacks=[diloco])
        assert len(diloco.run.last_round.contributors) == 2
        assert model.optimizer.iterations.numpy() == 12
        return kernel(model)

    first, second = atoll.spawn(peer, 2)
    assert_array_equal(first, second)
    assert error_of(first, 7) < error_of(0 * first, 7) / 2


def check_a_saved_model_has_a_plain_optimizer():
    def peer(group):
        model = linear(0, DistributedOptimizer(keras.optimizers.Adam(RATE)))
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            path = Path(folder) / "model.keras"
            fit(model, 0, keras.callbacks.ModelCheckpoint(path, save_freq=3))
            loaded = keras.models.load_model(path)
        assert not hasattr(loaded.optimizer, "data_parallel")
        assert loaded.optimizer.iterations.numpy() == 3

    atoll.spawn(peer, 1)


def check_what_cannot_work_is_refused():
    def peer(group):
        with pytest.raises(TypeError, match="no option 'sync_every'"):
            DistributedOptimizer("sgd", sync_every=2)
        ema = keras.optimizers.SGD(use_ema=True)
        backup = keras.callbacks.BackupAndRestore("unused")
        for text, model, callbacks in (
            ("meet after every step", linear(0, steps_per_execution=2), [DataParallel()]),
            ("syncs every 2 steps", linear(0, steps_per_execution=4), [DiLoCo(sync_every=2)]),
            ("two strategies", linear(0, DistributedOptimizer("sgd")), [DiLoCo()]),
            ("use_ema", linear(0, ema), [Gossip()]),
            ("use checkpoint=", linear(0), [DiLoCo(), backup]),
        ):
            with pytest.raises((ValueError, atoll.Error), match=text):
                fit(model, 0, *callbacks)
        model = linear(0, keras.optimizers.LossScaleOptimizer(DistributedOptimizer("sgd")))
        with pytest.raises(atoll.Error, match="would skip this mean"):
            model.train_on_batch(*batch(0, 0))
        model = linear(0, DistributedOptimizer("sgd", weight=2))
        with pytest.raises(atoll.Error, match="weight= needs a run"):
            model.train_on_batch(*batch(0, 0))

    atoll.spawn(peer, 1)


def meet(invite, strategy, folder, late):
    """The first peer idles along until the late one is in the run. Both stop two epochs later."""
    steps, ends, came, together = 7, [], [], []
    model = linear(int(late), keras.optimizers.Adam(RATE))

    def on_round(run):
        if len(run.last_round.contributors) == 2:
            together.append(run.last_round.step)
        elif not late:
            Path(folder, "begun").touch()
            time.sleep(0.1)

    def on_epoch_end(epoch, logs):
        ends.append(int(model.optimizer.iterations.numpy()))
        assert ends[-1] == (epoch + 1) * steps
        model.stop_training = bool(together) and ends[-1] > together[0] + steps

    watch = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: came.append(int(model.optimizer.iterations.numpy())),
        on_epoch_end=on_epoch_end,
    )
    options = {"sync_every": 3, **PLAIN} if strategy == "DiLoCo" else {}
    with atoll.connect(invite):
        callback = getattr(atoll.keras, strategy)(on_round=on_round, **options)
        history = fit(model, int(late), callback, AverageMetrics(), watch, steps=steps, epochs=999)
    return {
        "kernel": kernel(model).tolist(),
        "iterations": ends[-1],
        "came_at": came[0],
        "epoch_ends": ends,
        "contributors": len(callback.run.last_round.contributors),
        "last_loss": history["loss"][-1],
    }
