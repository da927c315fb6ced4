"""JAX's arrays, which are read where they lie in host memory and are never written to."""

import sys
from typing import Any

import jax
import numpy as np

from atoll._arrays import NUMPY, Hosted


class Jax(Hosted):
    def dense(self, x: Any) -> Any:
        refuse_tracer(x)
        if not isinstance(x.dtype, np.dtype):
            raise TypeError(f"Atoll does not take {x.dtype}; pass jax.random.key_data(key)")
        return NUMPY.dense(np.asarray(x))

    def label(self, x: Any) -> str:
        return "jax"

    def present(self, result: Any, x: Any) -> Any:
        if x is not None and (adopted := _adopt(result, x)) is not None:
            return adopted
        # An array that was not tied to a device gives one that is not, so jit compiles only once.
        place = _place(x, result.shape) if x is not None and x.committed else None
        array = jax.device_put(result, place)
        if array.dtype != result.dtype:
            raise TypeError(f"JAX would cut {result.dtype} to {array.dtype}; set jax_enable_x64")
        return array

    def check_out(self, out: Any, x: Any) -> None:
        raise TypeError("JAX arrays cannot be written to; leave out= away and use the result")


def _adopt(result: Any, x: Any) -> Any:
    """The last step of device_put, whose Python before it would add a sixth to an all-reduce of
    1 MiB. That step is not public, so this gives None if it has changed, as for any other case."""
    alike = result.shape == x.shape and result.dtype == x.dtype and result.itemsize < 8
    if not alike or type(x.sharding) is not jax.sharding.SingleDeviceSharding:
        return None
    try:
        put = sys.modules["jaxlib.xla_client"].batched_device_put
        return put(x.aval, x.sharding, [result], [*x.sharding.device_set], committed=x.committed)
    except (LookupError, AttributeError, TypeError):
        return None


def _place(x: Any, shape: tuple[int, ...]) -> Any:
    """Where `x` lies, or its first device if this shape cannot be divided in the same way."""
    if shape != x.shape:
        try:
            x.sharding.shard_shape(shape)
        except ValueError:
            return min(x.devices(), key=lambda device: device.id)
    return x.sharding


def refuse_tracer(x: Any) -> None:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(
            "Atoll cannot run under jax.jit, grad, vmap or another transformation, where an "
            "array has no values yet. Call it on what the transformed function returns"
        )


JAX = Jax()
