"""How each framework's arrays are handed to the core, which takes only dense row-major memory."""

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeVar

import numpy as np

T = TypeVar("T")

DTYPES = "float16, bfloat16, float32, float64, int8, uint8, int16, int32, int64 and bool"


class Lane(Protocol):
    """The CUDA stream that a call runs on."""

    stream: int

    def allocating(self) -> AbstractContextManager[None]:
        """Arrays that are made inside, on any thread, are safe for the call and for its caller."""


class Framework(Protocol):
    def dense(self, x: Any) -> Any:
        """`x` itself if the core can use it as it is, and else a copy that it can."""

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


def check_like(out: Any, x: Any, strides: Sequence[int]) -> None:
    if out.shape != x.shape or out.dtype != x.dtype:
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, "
            f"and the result is {x.dtype} of shape {tuple(x.shape)}"
        )
    axes = zip(strides, out.shape, strict=True)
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
        if isinstance(x, int) and dtype not in self._dtypes:
            raise ValueError("a Python integer must fit in int64")
        if dtype.newbyteorder("=") not in self._dtypes:
            raise TypeError(f"Atoll does not take {dtype}; it takes {DTYPES}")
        return np.asarray(x, dtype=dtype.newbyteorder("="), order="C")

    def export(self, dense: Any) -> Any:
        return dense

    def stream(self, dense: Any) -> int:
        return 0

    def lane(self, dense: Any, background: bool) -> None:
        return None

    def label(self, x: Any) -> str:
        if isinstance(x, np.ndarray):
            return "array"
        return "scalar" if isinstance(x, np.generic) else "number"

    def empty(self, dense: Any, shape: Sequence[int] | None = None) -> Any:
        return np.empty(dense.shape if shape is None else shape, dense.dtype)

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


NUMPY = NumPy()
_by_type: dict[type, Framework] = {}


def framework_of(x: Any) -> Framework:
    try:
        return _by_type[type(x)]
    except KeyError:
        return _by_type.setdefault(type(x), _identify(x))


def _identify(x: Any) -> Framework:
    if isinstance(x, np.ndarray | np.generic | int | float):
        return NUMPY
    # A program that has a tensor has imported PyTorch.
    if (torch := sys.modules.get("torch")) is not None and isinstance(x, torch.Tensor):
        from atoll.torch._tensors import TORCH

        return TORCH
    raise TypeError(
        "Atoll takes NumPy arrays, PyTorch tensors and numbers, alone or in lists and dicts, "
        f"not {type(x).__name__}"
    )
