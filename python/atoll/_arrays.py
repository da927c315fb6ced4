"""How each framework's arrays are handed to the core, which takes only dense row-major memory."""

import ctypes
import importlib
import math
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from atoll._bfloat16 import export_bfloat16, is_bfloat16, numpy_dtype
from atoll._core import recycled

T = TypeVar("T")

RECYCLED_FROM = 512 << 10
DTYPES = "float16, bfloat16, float32, float64, int8, uint8, int16, int32, int64 and bool"
_ALIGNMENT = 64


class Lane(Protocol):
    """The CUDA stream that a call runs on."""

    stream: int

    def allocating(self) -> AbstractContextManager[None]:
        """Arrays that are made inside, on any thread, are safe for the call and for its caller."""


class Framework(Protocol):
    def dense(self, x: Any) -> Any:
        """`x` itself if the core can use it as it is, and else a copy that it can."""

    def shares(self, x: Any, dense: Any) -> bool:
        """Whether the core may now write to `x` through `dense`, which is another object."""

    def export(self, dense: Any) -> Any:
        """What the core reads a dense array through, once."""

    def stream(self, dense: Any) -> int:
        """The CUDA stream that work on it is ordered on, or 0."""

    def lane(self, dense: Any, background: bool) -> Lane | None:
        """None on the host. The call's work comes after what was queued for the array so far."""

    def label(self, x: Any) -> str:
        """Tells a receiver what to make."""

    def empty(self, dense: Any, shape: Sequence[int] | None = None) -> Any:
        """A new dense array like this one."""

    def present(self, result: Any, x: T) -> T:
        """A new array as the type that the caller gave."""

    def check_out(self, out: Any, x: Any) -> None:
        """Raises unless `out` can take a result like `x`."""

    def assign(self, out: Any, result: Any) -> None:
        """Writes through a view of any layout."""

    def touch(self, out: Any) -> None:
        """Notes that the core has written to it."""


def aligned(shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
    """A new array on a cache line. A large one takes the memory of one that was freed."""
    size = math.prod(shape) * dtype.itemsize
    if size >= RECYCLED_FROM:
        return np.ndarray(shape, dtype, recycled(size))
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    offset = -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % _ALIGNMENT
    return np.ndarray(shape, dtype, raw, offset)


def check_like(out: Any, x: Any, strides: Sequence[int]) -> None:
    if out.shape != x.shape or out.dtype != x.dtype:
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, "
            f"and the result is {x.dtype} of shape {tuple(x.shape)}"
        )
    axes = zip(strides, out.shape, strict=False)
    if 0 in strides and 0 not in out.shape and any(n > 1 for stride, n in axes if stride == 0):
        raise ValueError("out is expanded, so its elements share memory; pass a copy of it")


class NumPy:
    """NumPy's arrays and scalars, and Python's numbers."""

    _dtypes = frozenset(map(np.dtype, ["f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "?"]))

    def dense(self, x: Any) -> Any:
        if type(x) is np.ndarray and x.flags.c_contiguous and x.dtype in self._dtypes:
            return x
        if isinstance(x, np.ma.MaskedArray):
            raise TypeError("Atoll would ignore this array's mask; pass x.filled(value)")
        dtype = np.asarray(x).dtype
        if is_bfloat16(dtype):
            return np.asarray(x, order="C")
        if isinstance(x, int) and dtype not in self._dtypes:
            raise ValueError("a Python integer must fit in int64")
        if dtype.newbyteorder("=") not in self._dtypes:
            raise TypeError(f"Atoll does not take {dtype}; it takes {DTYPES}")
        return np.asarray(x, dtype=dtype.newbyteorder("="), order="C")

    def shares(self, x: Any, dense: Any) -> bool:
        return False

    def export(self, dense: Any) -> Any:
        return dense if dense.dtype.kind != "V" else export_bfloat16(dense)

    def stream(self, dense: Any) -> int:
        return 0

    def lane(self, dense: Any, background: bool) -> None:
        return None

    def label(self, x: Any) -> str:
        if isinstance(x, np.ndarray):
            return "array"
        return "scalar" if isinstance(x, np.generic) else "number"

    def empty(self, dense: Any, shape: Sequence[int] | None = None) -> Any:
        if dense.nbytes < RECYCLED_FROM:
            return np.empty(dense.shape if shape is None else shape, dense.dtype)
        return aligned(dense.shape if shape is None else shape, dense.dtype)

    def present(self, result: Any, x: Any) -> Any:
        if result.ndim > 0 or isinstance(x, np.ndarray):
            return result
        return result[()] if isinstance(x, np.generic) else result.item()

    def check_out(self, out: Any, x: Any) -> None:
        if not isinstance(out, np.ndarray):
            raise TypeError(f"out must be a NumPy array, not {type(out).__name__}")
        if not out.flags.writeable:
            raise ValueError("out is read-only")
        if out is not x or not out.flags.c_contiguous:
            check_like(out, np.asarray(x), out.strides)

    def assign(self, out: Any, result: Any) -> None:
        out[...] = result

    def touch(self, out: Any) -> None:
        pass


class Hosted(NumPy):
    """A framework whose arrays the core sees as NumPy's: `dense` and `empty` give those.

    The core writes to an array of the caller's only if `shares` says that it may. Any other `out`
    gets its result from `assign`, and a framework of immutable arrays refuses it in `check_out`.
    """

    def dense(self, x: Any) -> Any:
        """The values once they are computed, with no copy if it can be helped."""
        raise NotImplementedError

    def present(self, result: Any, x: Any) -> Any:
        """May keep `result`, to which nothing writes again. `x` is None for an array that came in
        a message or from a checkpoint."""
        raise NotImplementedError

    def empty(self, dense: Any, shape: Sequence[int] | None = None) -> Any:
        return self.make(dense.shape if shape is None else shape, dense.dtype)

    def make(self, shape: Sequence[int], dtype: np.dtype[Any]) -> Any:
        """Frameworks adopt memory without a copy only if it is aligned."""
        return aligned(shape, dtype)

    def dtype(self, name: str) -> np.dtype[Any]:
        """From the core's name for it."""
        return numpy_dtype(name)


class Adapter(NamedTuple):
    package: str
    classes: tuple[str, ...]
    """Of its arrays, by their names in the package."""
    module: str
    name: str
    """Of the Framework in that module."""

    def load(self) -> Framework:
        return cast(Framework, getattr(importlib.import_module(self.module), self.name))


# By the label that its arrays have in a message. All but PyTorch's are Hosted.
ADAPTERS = {
    "tensor": Adapter("torch", ("Tensor",), "atoll.torch._tensors", "TORCH"),
    "tensorflow": Adapter(
        "tensorflow", ("__internal__.types.Tensor",), "atoll.tensorflow._tensors", "TENSORFLOW"
    ),
    "jax": Adapter("jax", ("Array", "core.Tracer"), "atoll._jax", "JAX"),
    "mxnet": Adapter("mxnet", ("nd.NDArray",), "atoll.mxnet._arrays", "MXNET"),
}

NUMPY = NumPy()
_by_type: dict[type, Framework] = {}


def framework_of(x: Any) -> Framework:
    try:
        return _by_type[type(x)]
    except KeyError:
        if (found := identify(x)) is None:
            raise TypeError(
                "Atoll takes NumPy arrays, PyTorch tensors and numbers, and the arrays of JAX, "
                f"TensorFlow and MXNet, alone or in lists and dicts, not {type(x).__name__}"
            ) from None
        return _by_type.setdefault(type(x), found)


def identify(x: Any) -> Framework | None:
    if isinstance(x, np.ndarray | np.generic | int | float):
        return NUMPY
    # A program that has a framework's array has imported the framework.
    for adapter in ADAPTERS.values():
        if (package := sys.modules.get(adapter.package)) is None:
            continue
        if any(isinstance(x, attrgetter(name)(package)) for name in adapter.classes):
            return adapter.load()
    return None


def hosted(label: str) -> Hosted | None:
    """The framework of that label, if this program has imported it."""
    adapter = ADAPTERS.get(label)
    if adapter is None or sys.modules.get(adapter.package) is None:
        return None
    return found if isinstance(found := adapter.load(), Hosted) else None
