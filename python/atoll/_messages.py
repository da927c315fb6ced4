"""The form of a message, so that its receiver gets the types that were sent. It travels as JSON."""

import json
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from atoll._arrays import NUMPY, Lane, framework_of
from atoll._tree import flatten, from_json, rebuild, to_json
from atoll.errors import Error

Wanted = Sequence[tuple[str, Sequence[int]]]

_LIKE = {"array": np.empty(0), "scalar": np.float32(), "number": 0}


def describe(x: Any) -> str:
    return json.dumps(to_json(x, lambda leaf: framework_of(leaf).label(leaf)))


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
                from_json(json.loads(form), str)
                if form
                else labels[0]
                if len(labels) == 1
                else labels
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
