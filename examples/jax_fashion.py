"""A small network learns Fashion-MNIST with JAX and Optax.

atoll launch -n 3 examples/jax_fashion.py --data /usr/share/datasets/fashion-mnist
"""

import fashion
import jax
import numpy as np
import optax

import atoll

RATE = 1e-3
arguments = fashion.options(__doc__)
training, validation = fashion.split(fashion.load(arguments.data, "train"))
optimizer = optax.adam(RATE)


def layer(inputs, outputs):
    weights = np.random.default_rng(0).normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
    return jax.device_put({"w": weights.astype("float32"), "b": np.zeros(outputs, "float32")})


@jax.jit
def logits(params, x):
    hidden = jax.nn.relu(x @ params[0]["w"] + params[0]["b"])
    return hidden @ params[1]["w"] + params[1]["b"]


@jax.jit
def loss(params, batch):
    x, y = batch
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, x), y).mean()


@jax.jit
def update(params, state, gradients):
    changes, state = optimizer.update(gradients, state, params)
    return optax.apply_updates(params, changes), state


gradients_at = jax.jit(jax.grad(loss))
params = [layer(28 * 28, 128), layer(128, 10)]
slot = atoll.connect().slot
zeno = atoll.robust.Zeno(loss, fashion.batches(validation, size=256), drop=1, rho=0)
options = {
    "state": optimizer.init(params),
    "defense": zeno if arguments.zeno else None,
    "transform": fashion.fault(arguments, slot),
    "checkpoint": arguments.checkpoint,
}
if arguments.strategy == "data-parallel":
    run = atoll.DataParallel(params, update, lr=RATE if arguments.zeno else None, **options)
elif arguments.strategy == "gossip":
    run = atoll.Gossip(params, sync_every=10, **options)
else:
    run = atoll.DiLoCo(params, sync_every=50, **options)

with run:
    batches = fashion.batches(training, slot, run.slots)
    for step in run.steps(arguments.steps):
        fashion.die_if_due(arguments, slot, step)
        gradients = gradients_at(run.params, next(batches))
        if arguments.strategy == "data-parallel":
            run.step(gradients)
        else:
            run.step(*update(run.params, run.state, gradients))

x, y = fashion.load(arguments.data, "t10k")
fashion.report(run, (np.asarray(logits(run.params, fashion.scaled(x))).argmax(1) == y).mean())
