"""TensorFlow's tensors, which are read where they lie in host memory and are never written to."""

import ctypes
import functools
from typing import Any

import numpy as np
import tensorflow as tf

from atoll._arrays import _ALIGNMENT, DTYPES, Hosted

SUPPORTED = frozenset(
    tf.as_dtype(name) for name in DTYPES.replace(",", "").split() if name != "and"
)
EagerTensor = tf.__internal__.EagerTensor
_from_dlpack = tf.experimental.dlpack.from_dlpack


def is_tensor(x: Any) -> bool:
    """Variables count, and so do those of Keras."""
    return isinstance(x, tf.__internal__.types.Tensor)


def is_variable(x: Any) -> bool:
    return is_tensor(x) and not isinstance(x, tf.Tensor)


def check_dtype(dtype: tf.DType) -> None:
    if dtype not in SUPPORTED:
        raise TypeError(f"Atoll does not take {dtype.name}; it takes {DTYPES}")


def _can_adopt(array: Any) -> bool:
    """TensorFlow's kernels end the process on memory that is not aligned."""
    try:
        first = ctypes.c_char.from_buffer(array.view("u2") if array.dtype.kind == "V" else array)
    except (TypeError, ValueError):  # It is read-only, empty or not dense.
        return False
    return ctypes.addressof(first) % _ALIGNMENT == 0


@functools.cache
def _has_gpu() -> bool:
    return bool(tf.config.list_physical_devices("GPU"))


class TensorFlow(Hosted):
    def dense(self, x: Any) -> Any:
        if type(x) is not EagerTensor:
            x = tf.convert_to_tensor(x)
            if tf.is_symbolic_tensor(x):
                raise TypeError(
                    "this tensor belongs to a graph and has no values yet. Only a group's "
                    "collectives, neighbor operations and messages work inside tf.function"
                )
        dense = np.asarray(x)
        if dense.dtype not in self._dtypes:
            check_dtype(x.dtype)
        return dense

    def label(self, x: Any) -> str:
        return "tensorflow"

    def present(self, result: Any, x: Any) -> Any:
        if _can_adopt(result):
            is_bfloat16 = result.dtype.kind == "V"
            tensor = _from_dlpack(self.export(result) if is_bfloat16 else result.__dlpack__())
        else:
            tensor = tf.constant(result)
        if _has_gpu() and type(x) is EagerTensor and "CPU" not in x.device:
            with tf.device(x.device):
                return tf.identity(tensor)
        return tensor

    def check_out(self, out: Any, x: Any) -> None:
        if not is_variable(out):
            raise TypeError(
                f"out must be a variable, not {type(out).__name__}: TensorFlow's tensors cannot "
                "be written to"
            )
        dtype, own = tf.as_dtype(x.dtype), tf.as_dtype(out.dtype)
        if own != dtype or not out.shape.is_compatible_with(x.shape):
            raise ValueError(
                f"out is {own.name} of shape {out.shape}, and the result is {dtype.name} of shape "
                f"{x.shape}"
            )

    def assign(self, out: Any, result: Any) -> None:
        if isinstance(out, np.ndarray):
            out[...] = result
        else:
            out.assign(self.present(result, None))


TENSORFLOW = TensorFlow()
