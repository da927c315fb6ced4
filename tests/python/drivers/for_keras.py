"""Keras on the back end that KERAS_BACKEND names. Its arrays are that back end's own affair."""

import keras
import numpy as np

import atoll
from drivers import LR, MOMENTUM, for_numpy


class Driver(for_numpy.Driver):
    dtypes = ()

    def train(self, strategy, task, **options):
        model = keras.Layer()
        w = model.add_weight((2,), keras.initializers.Constant(task.start.astype("float32")))
        optimizer = keras.optimizers.SGD(LR, MOMENTUM)
        with getattr(atoll.keras, strategy)(**options).loop(model, optimizer) as run:
            for step in run.steps(task.steps):
                task.before(step)
                gradient = task.curvature * (self.weights(model) - task.target)
                optimizer.apply([keras.ops.convert_to_tensor(gradient, "float32")], [w])
                run.log(step=step)
                run.step()
        return run, self.weights(model)

    def weights(self, model):
        return np.array(model.get_weights()[0])
