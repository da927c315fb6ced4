"""The optimizers' state, for a data-parallel newcomer or a checkpoint."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from atoll._messages import Wanted
from atoll._packing import Packed, Unpackable, Unpacker, pack
from atoll._tree import flatten
from atoll.errors import Error, Mismatch


class Handover:
    """Carries the optimizers' state, and a dict of plain values beside it."""

    def __init__(
        self, optimizers: Sequence[Optimizer], scheduled: Sequence[Optimizer], strict: bool
    ) -> None:
        """`strict` refuses state that could not be loaded as it is saved, and not only then."""
        self._optimizers = optimizers
        self._scheduled = scheduled
        self._strict = strict
        self._unpacker = Unpacker()

    def save(self, **others: Any) -> Packed:
        states = [self._state_of(one) for one in self._optimizers]
        packed = pack({"optimizers": states, "kinds": self._kinds(), **others}, None)
        if self._strict and '["unpackable",' in packed[0]:
            pack([state["state"] for state in states], "the optimizer's state")
        return packed

    def _state_of(self, optimizer: Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    def _kinds(self) -> list[str]:
        """A subclass that only adds logging keeps its base's state."""
        return [
            next(
                kind for kind in type(one).__mro__ if kind.__module__.startswith("torch.")
            ).__name__
            for one in self._optimizers
        ]

    def allocate(self, wanted: Wanted, form: bytes, rows: object) -> tuple[list[Any], int]:
        return self._unpacker.allocate(wanted, form, rows)

    def load(self) -> dict[str, Any]:
        state: dict[str, Any] = self._unpacker.result()
        if state["kinds"] != self._kinds():
            raise Mismatch(
                f"the run's optimizers are {', '.join(state['kinds'])}, and this peer has "
                f"{', '.join(self._kinds())}"
            )
        for optimizer, theirs in zip(self._optimizers, state.pop("optimizers"), strict=True):
            self._load_optimizer(optimizer, theirs)
        return state

    def _load_optimizer(self, optimizer: Optimizer, theirs: dict[str, Any]) -> None:
        for path, value in flatten(theirs["state"], "state"):
            if isinstance(value, Unpackable):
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
                if not any(isinstance(leaf, Unpackable) for _, leaf in flatten(other[key])):
                    own[key] = other[key]
        optimizer.load_state_dict({**theirs, "param_groups": groups})
        match_layouts(optimizer)


def match_layouts(optimizer: Optimizer) -> None:
    """A fused step walks a parameter and its moments in the order of their memory."""
    for parameter, state in optimizer.state.items():
        if not isinstance(parameter, torch.Tensor) or parameter.is_contiguous():
            continue
        for key, value in state.items():
            if torch.is_tensor(value) and value.shape == parameter.shape and not value.is_sparse:
                state[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
