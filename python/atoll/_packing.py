"""What a `state_dict()` holds, as JSON and arrays. Nothing is pickled, and no class is named."""

import json
import sys
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from atoll._arrays import NUMPY, Hosted, framework_of, hosted, identify
from atoll._bfloat16 import is_bfloat16, numpy_dtype
from atoll._messages import Wanted
from atoll._tree import from_json, to_json
from atoll.errors import Error

# The form, each array with its stream, and what keeps those alive.
Packed = tuple[str, list[tuple[Any, int]], object]

# Each is rebuilt from its plain dict or list.
_CONTAINERS: dict[str, type] = {"counter": Counter, "set": set, "frozenset": frozenset}
_UNREADABLE = ValueError, TypeError, LookupError, AttributeError, RuntimeError, OverflowError


class Unpackable(str):
    """Stands for a value of the type that it names."""


def pack(state: Any, owner: str | None) -> Packed:
    """Raises TypeError for a value that it does not take, and names the `owner`. With none, such a
    value arrives as an Unpackable."""
    packer = _Packer(owner)
    try:
        form = json.dumps(packer.tree(state))
    except RecursionError:
        raise TypeError(f"{owner or 'the state'} holds itself, or is nested too deeply") from None
    located = [(framework_of(a).export(a), framework_of(a).stream(a)) for a in packer.arrays]
    return form, located, packer.arrays


class _Packer:
    def __init__(self, owner: str | None) -> None:
        self._owner = owner
        self.arrays: list[Any] = []

    def tree(self, state: Any) -> Any:
        return to_json(state, self._leaf, exact=True)

    def _add(self, dense: Any) -> int:
        self.arrays.append(dense)
        return len(self.arrays) - 1

    def _leaf(self, value: Any) -> Any:
        if type(value) in (str, int, float, bool):
            return value
        if node := self._container(value) or self._array(value) or self._of_torch(value):
            return node
        if isinstance(framework := identify(value), Hosted):
            return self._hosted(framework.label(value), framework.dense(value))
        if self._owner is None:
            return ["unpackable", type(value).__name__]
        raise TypeError(
            f"{self._owner} holds a {type(value).__name__}, which cannot be saved or sent. Atoll "
            "takes tensors, arrays, numbers, text, bytes and None, in dicts, lists, tuples and sets"
        )

    def _container(self, value: Any) -> list[Any] | None:
        if isinstance(value, Counter):
            return ["counter", self.tree(dict(value))]
        if isinstance(value, set | frozenset):
            return ["set" if isinstance(value, set) else "frozenset", self.tree(list(value))]
        if isinstance(value, OrderedDict):  # A module's has the versions of its layers.
            return ["ordered", self.tree((dict(value), getattr(value, "_metadata", None)))]
        if isinstance(value, deque):
            return ["deque", self.tree((list(value), value.maxlen))]
        if isinstance(value, range):
            return ["range", self.tree((value.start, value.stop, value.step))]
        for plain in dict, list, tuple:
            if isinstance(value, plain):
                return ["plain", self.tree(plain(value))]
        return ["complex", self.tree((value.real, value.imag))] if type(value) is complex else None

    def _array(self, value: Any) -> list[Any] | None:
        if type(value) in (bytes, bytearray):
            return [type(value).__name__, self._add(np.frombuffer(value, np.uint8))]
        if not isinstance(value, np.ndarray | np.generic) or isinstance(value, np.ma.MaskedArray):
            return None
        array = np.asarray(value, order="C")
        if is_bfloat16(array.dtype):
            return self._hosted("array", array)
        if array.dtype.kind not in "biufcmMSU":
            return None
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        raw = array.reshape(-1).view(np.uint8)
        return [kind, self._add(raw), array.dtype.str, array.shape]

    def _hosted(self, label: str, dense: Any) -> list[Any]:
        dtype = "bfloat16" if is_bfloat16(dense.dtype) else dense.dtype.name
        return ["hosted", self._add(dense.reshape(-1).view(np.uint8)), label, dtype, dense.shape]

    def _of_torch(self, value: Any) -> list[Any] | None:
        if (torch := sys.modules.get("torch")) is None:
            return None
        if isinstance(value, torch.dtype | torch.device):
            return [type(value).__name__, str(value).removeprefix("torch.")]
        if not isinstance(value, torch.Tensor) or value.is_quantized:
            return None
        from atoll.torch._tensors import SUPPORTED, TORCH

        dense = value.detach().to_dense()
        if dense.dtype not in SUPPORTED:
            dense = dense.resolve_conj().contiguous().reshape(-1).view(torch.uint8)
        dtype = str(value.dtype).removeprefix("torch.")
        sparse_axes = value.sparse_dim() if value.is_sparse else 0
        index = self._add(TORCH.dense(dense))
        return ["tensor", index, dtype, tuple(value.shape), sparse_axes, value.is_cuda]


class Unpacker:
    """Makes room for what was packed, and then gives it back."""

    def __init__(self, to_gpu: bool = False) -> None:
        """`to_gpu` puts tensors that were on a GPU on the current one."""
        self._to_gpu = to_gpu
        self._arrays: list[Any] = []

    def allocate(self, wanted: Wanted, form: bytes, _: object) -> tuple[list[Any], int]:
        self._form = form
        if (torch := sys.modules.get("torch")) is None:
            if b'["tensor",' in form:
                raise Error("the saved state holds tensors; import PyTorch before it is restored")
            self._arrays = [np.empty(shape, dtype) for dtype, shape in wanted]
            return [NUMPY.export(array) for array in self._arrays], 0
        self._arrays = [
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for dtype, shape in wanted
        ]
        return [framework_of(tensor).export(tensor) for tensor in self._arrays], 0

    @property
    def arrays(self) -> list[Any]:
        """The room that was made, for a caller that fills it itself."""
        return self._arrays

    def result(self) -> Any:
        try:
            return self._tree(json.loads(self._form))
        except _UNREADABLE as error:
            raise Error(f"the saved state has a form that Python cannot read: {error}") from None
        finally:
            self._arrays = []

    def _tree(self, node: Any) -> Any:
        return from_json(node, self._leaf, exact=True)

    def _leaf(self, node: Any) -> Any:
        if not isinstance(node, list):
            return node
        kind, first, *rest = node
        if kind in _CONTAINERS:
            return _CONTAINERS[kind](self._tree(first))
        if kind in _BUILDERS:
            return _BUILDERS[kind](*self._tree(first))
        if kind in ("bytes", "bytearray"):
            raw = np.asarray(self._arrays[first]).tobytes()
            return raw if kind == "bytes" else bytearray(raw)
        if kind in ("array", "scalar"):
            dtype, shape = np.dtype(rest[0]), rest[1]
            raw_array = np.asarray(self._arrays[first])
            array = raw_array.view(dtype).reshape(shape)
            return array.copy() if kind == "array" else array[()]
        if kind == "hosted":
            return _hosted(np.asarray(self._arrays[first]), *rest)
        if kind == "tensor":
            return self._tensor(self._arrays[first], *rest)
        if kind in ("dtype", "device"):
            return _torch_dtype(first) if kind == "dtype" else sys.modules["torch"].device(first)
        return Unpackable(first) if kind == "unpackable" else self._tree(first)

    def _tensor(self, dense: Any, dtype: str, shape: list[int], sparse_axes: int, gpu: bool) -> Any:
        if dense.dtype != (wanted := _torch_dtype(dtype)):
            dense = dense.view(wanted).reshape(shape)
        if gpu and self._to_gpu and sys.modules["torch"].cuda.is_available():
            dense = dense.cuda()
        return dense.to_sparse(sparse_axes) if sparse_axes else dense


def _hosted(raw: Any, label: str, dtype: str, shape: list[int]) -> Any:
    if (framework := hosted(label)) is None:
        return raw.view(numpy_dtype(dtype)).reshape(shape).copy()
    return framework.present(raw.view(framework.dtype(dtype)).reshape(shape), None)


def _torch_dtype(name: str) -> Any:
    torch = sys.modules["torch"]
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is no dtype")
    return dtype


def _ordered(items: dict[Any, Any], metadata: Any) -> OrderedDict[Any, Any]:
    ordered = OrderedDict(items)
    if metadata is not None:
        vars(ordered)["_metadata"] = metadata
    return ordered


_BUILDERS: dict[str, Callable[..., Any]] = {
    "ordered": _ordered,
    "deque": deque,
    "range": range,
    "complex": complex,
}
