"""What a data-parallel replica holds beside its model, as JSON and tensors. Nothing is pickled."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from atoll._messages import Wanted
from atoll._tree import flatten, from_json, to_json
from atoll.errors import Error
from atoll.torch._tensors import TORCH


class _Unsendable(str):
    """Stands for a value of the type that it names."""


class Handover:
    """Carries the optimizers' state, and a dict of plain values beside it."""

    def __init__(self, optimizers: Sequence[Optimizer], scheduled: Sequence[Optimizer]) -> None:
        self._optimizers = optimizers
        self._scheduled = scheduled
        self._tensors: list[torch.Tensor] = []

    def save(self, others: dict[str, Any]) -> tuple[str, list[tuple[Any, int]]]:
        self._tensors = []
        state = {"optimizers": [one.state_dict() for one in self._optimizers], **others}
        form = json.dumps(to_json(state, self._encode))
        return form, [(TORCH.export(tensor), TORCH.stream(tensor)) for tensor in self._tensors]

    def _encode(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            self._tensors.append(TORCH.dense(value.detach().to_dense()))
            return ["sparse" if value.is_sparse else "tensor", len(self._tensors) - 1]
        if isinstance(value, np.generic):
            value = value.item()
        plain = isinstance(value, str | int | float)
        return ["value", value] if plain else ["unsendable", type(value).__name__]

    def _decode(self, node: list[Any]) -> Any:
        kind, value = node
        if kind in ("tensor", "sparse"):
            return self._tensors[value] if kind == "tensor" else self._tensors[value].to_sparse(1)
        return value if kind == "value" else _Unsendable(value)

    def allocate(self, wanted: Wanted, form: bytes, _: object) -> tuple[list[Any], int]:
        self._form = form
        self._tensors = [
            torch.empty(shape, dtype=getattr(torch, dtype), device="cpu") for dtype, shape in wanted
        ]
        return [TORCH.export(tensor) for tensor in self._tensors], 0

    def load(self) -> dict[str, Any]:
        state: dict[str, Any] = from_json(json.loads(self._form), self._decode)
        if len(state["optimizers"]) != len(self._optimizers):
            raise Error(
                f"the run has {len(state['optimizers'])} optimizers, and this peer has "
                f"{len(self._optimizers)}"
            )
        for optimizer, theirs in zip(self._optimizers, state.pop("optimizers"), strict=True):
            self._load_optimizer(optimizer, theirs)
        self.release()
        return state

    def _load_optimizer(self, optimizer: Optimizer, theirs: dict[str, Any]) -> None:
        for path, value in flatten(theirs["state"], "state"):
            if isinstance(value, _Unsendable):
                raise Error(f"the optimizer's {path} is a {value}, which cannot be sent to a peer")
        groups = optimizer.state_dict()["param_groups"]
        if [group["params"] for group in groups] != [g["params"] for g in theirs["param_groups"]]:
            raise Error("this peer's optimizer has other parameter groups than the run's")
        # A scheduler brings the rates to the run's step. How to step depends on the device.
        own_keys = {"foreach", "fused", "capturable"}
        if optimizer in self._scheduled:
            own_keys.add("lr")
        for own, other in zip(groups, theirs["param_groups"], strict=True):
            for key in other.keys() - own_keys:
                if not any(isinstance(leaf, _Unsendable) for _, leaf in flatten(other[key])):
                    own[key] = other[key]
        optimizer.load_state_dict({**theirs, "param_groups": groups})

    def release(self) -> None:
        self._tensors = []
