"""The form of a message, so that its receiver gets the types that were sent. It travels as JSON."""

import contextlib
import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll._arrays import ADAPTERS, NUMPY, Lane, framework_of, hosted
from atoll._bfloat16 import numpy_dtype
from atoll._tree import flatten, from_json, is_branch, rebuild, to_json
from atoll.errors import Error, Mismatch

Wanted = Sequence[tuple[str, Sequence[int]]]

_LIKE = {"array": np.empty(0), "scalar": np.float32(), "number": 0}
_SINGLE = {f'"{label}"'.encode(): label for label in [*_LIKE, *ADAPTERS, "cuda"]}


def describe(x: Any) -> str:
    if not is_branch(x):
        return f'"{framework_of(x).label(x)}"'
    return json.dumps(to_json(x, lambda leaf: framework_of(leaf).label(leaf)))


def _read(wanted: Wanted, form: bytes) -> Any:
    """The message, with a label in place of each array. A C++ peer need not give a form."""
    if form in _SINGLE and len(wanted) == 1:
        return _SINGLE[form]
    if not form:
        labels = ["tensor" if dtype == "bfloat16" else "array" for dtype, _ in wanted]
        return labels[0] if len(labels) == 1 else labels
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        tree = from_json(json.loads(form), str)
        if len(list(flatten(tree))) == len(wanted):
            return tree
    raise Error("the message has a form that Python cannot read")


def check_form(wanted: Wanted, form: bytes, paths: str) -> None:
    """`paths` are those of the leaves of `out`."""
    if form in _SINGLE and not paths:
        return
    sent = " ".join(path for path, _ in flatten(_read(wanted, form), ""))
    if sent != paths or not wanted:
        raise Mismatch(
            f"the message holds {sent[:200] or 'one array or none'}, "
            f"and out holds {paths[:200] or 'one array'}"
        )


class Receipt:
    """Makes the arrays of a message that has come, on any thread."""

    def __init__(self, background: bool) -> None:
        self._background = background
        self._lane: Lane | None = None
        if (torch := sys.modules.get("torch")) is not None and torch.cuda.is_initialized():
            self._open_lane()

    def _open_lane(self) -> None:
        import torch

        from atoll.torch._tensors import CudaLane

        self._device = torch.device("cuda", torch.cuda.current_device())
        self._lane = CudaLane(self._device, self._background)

    def allocate(self, wanted: Wanted, form: bytes, _: object) -> tuple[list[Any], int]:
        self._tree = _read(wanted, form)
        self._labels = [label for _, label in flatten(self._tree)]
        self._arrays = [self._make(label, *wanted[i]) for i, label in enumerate(self._labels)]
        exported = [framework_of(array).export(array) for array in self._arrays]
        return exported, self._lane.stream if self._lane else 0

    def _make(self, label: str, dtype: str, shape: Sequence[int]) -> Any:
        if framework := hosted(label):
            return framework.make(shape, framework.dtype(dtype))
        if label not in ("tensor", "cuda"):
            return np.empty(shape, numpy_dtype(dtype))
        import torch

        if label != "cuda" or not torch.cuda.is_available():
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if self._lane is None:
            self._open_lane()
        assert self._lane is not None
        with self._lane.allocating():
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def result(self) -> Any:
        return rebuild(self._tree, map(_present, self._labels, self._arrays))


def _present(label: str, array: Any) -> Any:
    """An array of a framework that this program has not imported stays NumPy's."""
    if framework := hosted(label):
        return framework.present(array, None)
    return NUMPY.present(array, _LIKE[label]) if label in _LIKE else array
