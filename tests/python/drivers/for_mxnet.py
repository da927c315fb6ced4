import tempfile
from functools import partial

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import atoll
from drivers import DTYPES, LR, MOMENTUM, Base, example_accuracy, raises

BFLOAT16 = np.dtype([("bfloat16", np.uint16)])


class Point(gluon.Block):
    def __init__(self, start):
        super().__init__()
        self.w = self.params.get("w", shape=start.shape)
        self.initialize(mx.init.Zero())
        self.w.set_data(nd.array(start))


class Driver(Base):
    dtypes = tuple(dtype for dtype in DTYPES if dtype != "int16")  # MXNet has none.

    def array(self, values, dtype):
        if dtype == "bfloat16":
            return nd.amp_cast(nd.array(values), dtype=BFLOAT16)
        return nd.array(values, dtype=dtype)

    def values(self, x):
        if x.dtype == BFLOAT16:
            bits = x.asnumpy().view(np.uint16)
            return (bits.astype(np.uint32) << 16).view(np.float32).astype(float)
        return x.asnumpy().astype(float)

    def dtype(self, x):
        return "bfloat16" if x.dtype == BFLOAT16 else super().dtype(x)

    def train(self, strategy, task, **options):
        net, target = Point(task.start), nd.array(task.target)
        settings = {"learning_rate": LR, "momentum": MOMENTUM}
        trainer = gluon.Trainer(net.collect_params(), "sgd", settings)
        with getattr(atoll.mxnet, strategy)(net, trainer, **options) as run:
            batch_size = 1 + run.slot
            for step in run.steps(task.steps):
                task.before(step)
                run.log(step=nd.array([step]))
                with autograd.record():
                    loss = batch_size * task.curvature / 2 * (net.w.data() - target).square().sum()
                loss.backward()
                trainer.step(batch_size)
        return run, self.weights(net)

    def weights(self, model):
        return self.values(model.w.data())


def slow_zero():
    """It keeps the engine busy for far longer than a call takes to start."""
    x = nd.ones((300, 300))
    for _ in range(20):
        x = nd.dot(x, x) / 300
    return x[0, :1] * 0


def check_calls_are_ordered_with_the_engine():
    def peer(group):
        x = nd.zeros(4)
        x += slow_zero() + 1
        assert group.allreduce(x).asnumpy().tolist() == [2] * 4, "it missed a pending write"
        before = x + slow_zero()
        group.allreduce(x, out=x)
        assert before.asnumpy().tolist() == [1] * 4, "it overtook a pending read"
        assert x.asnumpy().tolist() == [2] * 4
        with raises(mx.MXNetError, "positive"):
            group.allreduce(nd.random.normal(0, -1, 4))

    atoll.spawn(peer, 2)


def check_other_kinds_of_arrays():
    def peer(group):
        convolution = gluon.nn.Conv2D(16, 3, in_channels=16)
        convolution.initialize()
        blocked = convolution(nd.random.uniform(shape=(1, 16, 4, 4)))
        for x in blocked, convolution.weight.data(), nd.arange(8)[3:], nd.ones(2, mx.cpu(1)):
            copy = group.allreduce(x)
            assert copy.context == x.context and (copy.asnumpy() == x.asnumpy()).all()
        for x in mx.np.ones(2), mx.np.array(3.0):
            copy = group.allreduce(x)
            assert type(copy) is mx.np.ndarray and copy.asnumpy().tolist() == x.asnumpy().tolist()
        with raises(TypeError, "tostype"):
            group.allreduce(nd.ones((2, 2)).tostype("row_sparse"))

    atoll.spawn(peer, 1)


def small_net(slot):
    """It has what oneDNN reorders, running statistics, and a frozen parameter."""
    net = gluon.nn.HybridSequential()
    net.add(gluon.nn.Conv2D(16, 3), gluon.nn.BatchNorm(), gluon.nn.Dense(1))
    net.initialize(mx.init.Zero())
    net(nd.ones((1, 16, 4, 4)))
    random = np.random.default_rng(slot)
    for parameter in net[0].weight, net[2].weight, net[2].bias:
        parameter.set_data(nd.array(random.normal(0, 0.1, parameter.shape)))
    net[0].bias.grad_req = net[2].bias.grad_req = "null"
    net.hybridize()
    return net


def batch_for(*seed):
    return nd.array(np.random.default_rng(seed).normal(1, 1, (4, 16, 4, 4)))


def train_small_net(strategy, steps, options, group):
    net, schedule = small_net(group.slot), mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.01)
    trainer = gluon.Trainer(
        net.collect_params(), "adam", {"lr_scheduler": schedule, "learning_rate": 0.01}
    )
    if strategy == "DiLoCo":
        options = options | {"sync_every": 2, "compression": "none", "grace": None}
    with getattr(atoll.mxnet, strategy)(net, trainer, **options) as run:
        for step in run.steps(steps):
            with autograd.record():
                loss = net(batch_for(run.slot, step)).square()
            loss.backward()
            trainer.step(4)
    assert "_update" not in vars(trainer)
    values = [p.data().asnumpy().ravel() for p in net._collect_params_with_prefix().values()]
    return np.concatenate([*values, [trainer.learning_rate]])


def check_a_hybrid_net_resumes_and_is_unharmed_by_scoring():
    for strategy in "DiLoCo", "DataParallel":

        def train(steps, strategy=strategy, **options):
            first, second = atoll.spawn(partial(train_small_net, strategy, steps, options), 2)
            np.testing.assert_array_equal(first, second)
            return first

        straight = train(6)
        assert straight[-1] == 0.0025
        with tempfile.TemporaryDirectory() as folder:
            train(4, checkpoint=folder)
            np.testing.assert_array_equal(train(6, checkpoint=folder), straight)
        zeno = atoll.robust.Zeno(lambda net, x: net(x).square().mean(), [batch_for(9)], drop=0)
        np.testing.assert_allclose(train(6, defense=zeno), straight, atol=1e-4)


def check_a_schedule_keeps_the_runs_step_on_a_peer_with_no_state():
    with tempfile.TemporaryDirectory() as folder:
        atoll.spawn(partial(train_small_net, "DiLoCo", 4, {"checkpoint": folder}), 1)
        ends = atoll.spawn(partial(train_small_net, "DiLoCo", 6, {"checkpoint": folder}), 2)
    assert [end[-1] for end in ends] == [0.0025] * 2


def check_sparse_stale_and_clipped_gradients():
    def peer(group):
        net = gluon.nn.Sequential()
        net.add(gluon.nn.Embedding(3, 1, sparse_grad=True), Point(np.zeros(1)), Point(np.ones(1)))
        net[0].initialize(mx.init.Zero())
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1, "wd": 0.5})
        with atoll.mxnet.DataParallel(net, trainer):
            with raises(UserWarning, "has not been updated"):
                trainer.step(1)
            with autograd.record():
                loss = 4 * net[0](nd.array([group.rank]))
                loss = loss + 8 * net[1].w.data() if group.rank else loss
            loss.backward()
            trainer.allreduce_grads()
            net[1].w.grad()[:] = net[1].w.grad().clip(0, 3)
            trainer.update(2, ignore_stale_grad=True)
        return [p.data().asnumpy().ravel().tolist() for p in net.collect_params().values()]

    ends = atoll.spawn(peer, 2)
    assert ends == [[[-1, -1, 0], [-1.5], [1]]] * 2, ends


def check_wrong_uses_are_named():
    def peer(group):
        lazy = gluon.nn.Dense(1)
        lazy.initialize()
        with raises(ValueError, "weight has no values yet"):
            atoll.mxnet.DiLoCo(lazy, gluon.Trainer(lazy.collect_params(), "sgd")).__enter__()
        net = small_net(0)
        with raises(ValueError, "kvstore"):
            atoll.mxnet.DiLoCo(net, gluon.Trainer(net.collect_params(), "sgd", kvstore="dist_sync"))
        trainer = gluon.Trainer(net.collect_params(), "sgd")
        atoll.mxnet.Gossip(net, trainer)
        with raises(atoll.Error, "`with` block"):
            trainer.step(1)
        with atoll.mxnet.DiLoCo(net, trainer), raises(atoll.Error, "2.bias was frozen"):
            net[2].bias.grad_req = "write"
            trainer.step(1)

    atoll.spawn(peer, 1)


def check_the_example_learns():
    assert example_accuracy("mxnet_fashion.py") == "100.0%"


def check_a_net_of_the_numpy_interface_resumes():
    def peer(strategy, folder, steps, group):
        with mx.np_shape(True), mx.util.np_array(True):
            net = gluon.nn.Dense(1, use_bias=False, in_units=1)
            net.initialize(mx.init.Zero())
            trainer = gluon.Trainer(
                net.collect_params(), "sgd", {"learning_rate": 1, "momentum": 0.5}
            )
            with getattr(atoll.mxnet, strategy)(net, trainer, checkpoint=folder) as run:
                for _ in run.steps(steps):
                    with autograd.record():
                        loss = net(mx.np.full((2, 1), 2.0 * group.rank + 1))
                    loss.backward()
                    run.log(loss=loss.mean())
                    trainer.step(2)
            return net.weight.data().item()

    for strategy in "Gossip", "DataParallel":
        with tempfile.TemporaryDirectory() as folder:
            ends = [atoll.spawn(partial(peer, strategy, folder, steps), 2) for steps in (1, 2)]
        assert ends == [[-2, -2], [-5, -5]], ends
