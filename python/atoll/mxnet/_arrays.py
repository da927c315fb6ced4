"""MXNet's arrays, as NumPy's views of their memory. The engine computes behind Python's back, so
a view is read only once the pending writes are done, and written only once the reads are too."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.base import _LIB, check_call

from atoll._arrays import Hosted, check_like
from atoll._bfloat16 import RECORD, is_bfloat16

_HOST = mx.cpu()
_NOWHERE = np.empty(1)
# For the engine's C interface: a function that needs no GIL and has no effect, mxnet::Context, and
# FnProperty::kAsync.
_NOTHING = ctypes.CDLL(None).pthread_self
_HOST_CONTEXT = (ctypes.c_int32 * 2)(_HOST.device_typeid, 0)
_ON_THIS_THREAD = (ctypes.c_int * 1)(4)


class _Memory:
    """The base of a view, which keeps its array alive."""

    __slots__ = ("__array_interface__", "array")

    def __init__(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        # This also undoes the blocked layout in which oneDNN leaves a convolution's arrays.
        address = ctypes.c_void_p()
        check_call(_LIB.MXNDArrayGetData(array.handle, ctypes.byref(address)))
        self.array = array
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": dtype.str,
            "descr": dtype.descr if dtype.kind == "V" else None,
            "data": (address.value or _NOWHERE.ctypes.data, False),
        }


def _wait_to_write(array: Any) -> None:
    """Queues a write that does nothing, and waits for it. MXNDArrayWaitToWrite does the same on a
    worker, and so waits for a thread to wake even if the array is idle."""
    written = ctypes.byref(array.handle)
    arguments = (
        _NOTHING,
        None,
        None,
        _HOST_CONTEXT,
        None,
        0,
        written,
        1,
        _ON_THIS_THREAD,
        0,
        b"atoll",
    )
    check_call(_LIB.MXEnginePushSyncND(*arguments))
    check_call(_LIB.MXNDArrayWaitToRead(array.handle))


def _array_under(view: Any) -> Any:
    return view.base.array if type(view.base) is _Memory else None


class MXNet(Hosted):
    def dense(self, x: Any) -> Any:
        if type(x) is not mx.nd.NDArray and isinstance(x, mx.nd.sparse.BaseSparseNDArray):
            raise TypeError(f"Atoll takes dense arrays, not {x.stype}; pass x.tostype('default')")
        if x.context.device_type == "gpu":
            x = x.copyto(_HOST)
        check_call(_LIB.MXNDArrayWaitToRead(x.handle))
        return np.asarray(_Memory(x, x.shape, np.dtype(x.dtype)))

    def shares(self, x: Any, dense: Any) -> bool:
        if _array_under(dense) is not x:
            return False
        _wait_to_write(x)
        return True

    def label(self, x: Any) -> str:
        return "mxnet"

    def dtype(self, name: str) -> np.dtype[Any]:
        return RECORD if name == "bfloat16" else np.dtype(name)

    def make(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        shape, dtype = tuple(shape), RECORD if is_bfloat16(dtype) else dtype
        # Under the classic rules, no axes or a length of 0 would mean that the shape is unknown.
        with contextlib.nullcontext() if shape and all(shape) else mx.np_shape(True):
            array = mx.nd.ndarray.empty(shape, _HOST, dtype)
        return np.asarray(_Memory(array, shape, dtype))

    def present(self, result: Any, x: Any) -> Any:
        if (array := _array_under(result)) is None:
            made = self.make(result.shape, result.dtype)
            made[...] = result.view(made.dtype)
            array = _array_under(made)
        if x is None:
            return array.as_np_ndarray() if mx.util.is_np_array() else array
        if (context := x.context) != _HOST:
            array = array.copyto(context)
        return array.as_np_ndarray() if isinstance(x, mx.np.ndarray) else array

    def check_out(self, out: Any, x: Any) -> None:
        if out is x:
            return
        if not isinstance(out, mx.nd.NDArray):
            raise TypeError(f"out must be an NDArray, not {type(out).__name__}")
        check_like(out, x, ())

    def assign(self, out: Any, result: Any) -> None:
        if self.shares(out, view := self.dense(out)):
            view[...] = result
            return
        with mx.autograd.pause():
            self.present(result, None).as_nd_ndarray().copyto(out.as_nd_ndarray())


MXNET = MXNet()
