import jax
import jax.numpy as jnp
import numpy as np
import optax

from drivers import LR, MOMENTUM, for_numpy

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
