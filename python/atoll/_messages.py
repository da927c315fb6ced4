"""The form of a message, so that its receiver gets the types that were sent. It travels as JSON."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll._arrays import NUMPY, Lane, framework_of
from atoll._tree import flatten, rebuild
from atoll.errors import Error

Wanted = Sequence[tuple[str, Sequence[int]]]

_LIKE = {"array": np.empty(0), "scalar": np.float32(), "number": 0}


def describe(x: Any) -> str:
    return json.dumps(_encode(x, lambda leaf: framework_of(leaf).label(leaf)))


def _encode(tree: Any, leaf: Any) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[_encode(k, _plain), _encode(v, leaf)] for k, v in tree.items()]}
    if isinstance(tree, list | tuple):
        return {"list" if isinstance(tree, list) else "tuple": [_encode(b, leaf) for b in tree]}
    return None if tree is None else leaf(tree)


def _plain(key: Any) -> Any:
    if type(key) not in (str, int, float, bool):
        raise TypeError(f"a key in a message must be text, a number or a tuple, not {key!r}")
    return key


def _decode(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    if "dict" in node:
        return {_decode(key): _decode(value) for key, value in node["dict"]}
    return (
        list(map(_decode, node["list"])) if "list" in node else tuple(map(_decode, node["tuple"]))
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
        try:
            # A C++ peer need not give a form.
            labels = ["tensor" if dtype == "bfloat16" else "array" for dtype, _ in wanted]
            self._tree = (
                _decode(json.loads(form)) if form else labels[0] if len(labels) == 1 else labels
            )
            self._labels = [label for _, label in flatten(self._tree)]
            pairs = list(zip(self._labels, wanted, strict=True))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Error(f"the message has a form that Python cannot read: {error}") from None
        self._arrays = [self._make(label, *array) for label, array in pairs]
        exported = [framework_of(array).export(array) for array in self._arrays]
        return exported, self._lane.stream if self._lane else 0

    def _make(self, label: str, dtype: str, shape: Sequence[int]) -> Any:
        if label in _LIKE:
            return np.empty(shape, dtype)
        import torch

        if label != "cuda" or not torch.cuda.is_available():
            return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        if self._lane is None:
            self._open_lane()
        assert self._lane is not None
        with self._lane.allocating():
            return torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)

    def result(self) -> Any:
        leaves = (
            NUMPY.present(array, _LIKE[label]) if label in _LIKE else array
            for label, array in zip(self._labels, self._arrays, strict=True)
        )
        return rebuild(self._tree, leaves)
