"""A small network learns Fashion-MNIST with MXNet's Gluon.

atoll launch -n 3 build/mxnet/bin/python examples/mxnet_fashion.py \\
    --data /usr/share/datasets/fashion-mnist
"""

import fashion
import mxnet as mx
from mxnet import autograd, gluon, nd

import atoll

arguments = fashion.options(__doc__)
training, validation = fashion.split(fashion.load(arguments.data, "train"))

net = gluon.nn.HybridSequential()
net.add(gluon.nn.Dense(128, "relu", in_units=28 * 28), gluon.nn.Dense(10, in_units=128))
net.initialize(mx.init.Xavier())
net.hybridize()
trainer = gluon.Trainer(net.collect_params(), "adam", {"learning_rate": 1e-3})
cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()


def losses(net, batch):
    x, y = batch
    return cross_entropy(net(nd.array(x)), nd.array(y))


slot = atoll.connect().slot
zeno = atoll.robust.Zeno(
    lambda net, batch: losses(net, batch).mean(),
    fashion.batches(validation, size=256),
    drop=1,
    rho=0,
)
options = {
    "defense": zeno if arguments.zeno else None,
    "transform": fashion.fault(arguments, slot),
    "checkpoint": arguments.checkpoint,
}
if arguments.strategy == "data-parallel":
    run = atoll.mxnet.DataParallel(net, trainer, **options)
elif arguments.strategy == "gossip":
    run = atoll.mxnet.Gossip(net, trainer, sync_every=10, **options)
else:
    run = atoll.mxnet.DiLoCo(net, trainer, sync_every=50, **options)

with run:
    batches = fashion.batches(training, slot, run.slots)
    for step in run.steps(arguments.steps):
        fashion.die_if_due(arguments, slot, step)
        with autograd.record():
            loss = losses(net, next(batches))
        loss.backward()
        trainer.step(fashion.BATCH)
        run.log(loss=loss.mean())

x, y = fashion.load(arguments.data, "t10k")
fashion.report(run, (net(nd.array(fashion.scaled(x))).asnumpy().argmax(1) == y).mean())
