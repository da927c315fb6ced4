import mxnet as mx
import numpy as np
from mxnet import autograd, gluon, nd

import atoll
from drivers import DTYPES, LR, MOMENTUM, Base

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
