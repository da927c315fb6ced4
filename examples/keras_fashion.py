"""A small network learns Fashion-MNIST with Keras, on the back end that KERAS_BACKEND names.

atoll launch -n 3 examples/keras_fashion.py --data /usr/share/datasets/fashion-mnist
"""

import fashion
import keras

import atoll.keras

EPOCHS = 5
arguments = fashion.options(__doc__)
training, validation = fashion.split(fashion.load(arguments.data, "train"))
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def loss(model, batch):
    x, y = batch
    return cross_entropy(y, model(x))


group = atoll.connect()
zeno = atoll.robust.Zeno(loss, fashion.batches(validation, size=256), drop=1, rho=0)
options = {
    "defense": zeno if arguments.zeno else None,
    "transform": fashion.fault(arguments, group.slot),
    "checkpoint": arguments.checkpoint,
}
if arguments.strategy == "data-parallel":
    strategy = atoll.keras.DataParallel(**options)
elif arguments.strategy == "gossip":
    strategy = atoll.keras.Gossip(sync_every=10, **options)
else:
    strategy = atoll.keras.DiLoCo(sync_every=50, **options)

keras.utils.set_random_seed(0)
model = keras.Sequential(
    [keras.Input([28 * 28]), keras.layers.Dense(128, activation="relu"), keras.layers.Dense(10)]
)
model.compile(keras.optimizers.Adam(1e-3), cross_entropy, metrics=["accuracy"])


class Trouble(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        self.first = epoch * self.params["steps"]

    def on_train_batch_begin(self, batch, logs=None):
        fashion.die_if_due(arguments, group.slot, self.first + batch)


model.fit(
    fashion.batches(training, group.slot, max(group.size, group.slot + 1)),
    epochs=EPOCHS,
    steps_per_epoch=arguments.steps // EPOCHS,
    shuffle=False,
    callbacks=[strategy, atoll.keras.AverageMetrics(), Trouble()],
    verbose=2 if group.slot == 0 else 0,
)

x, y = fashion.load(arguments.data, "t10k")
fashion.report(strategy.run, model.evaluate(fashion.scaled(x), y, 1000, verbose=0)[1])
