"""The GradScalers of a loop. Nothing leads to them from a model or an optimizer."""

import gc
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from atoll.errors import Error


def _all_enabled() -> list[GradScaler]:
    """This is slow."""
    return [
        one for one in gc.get_objects() if issubclass(type(one), GradScaler) and one.is_enabled()
    ]


def _caller() -> GradScaler | None:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "step" and isinstance(
            own := frame.f_locals.get("self"), GradScaler
        ):
            return own if own.is_enabled() else None
        frame = frame.f_back
    return None


class Scalers:
    """Knows those that it was given, and learns of others as they step an optimizer."""

    def __init__(self, given: Sequence[GradScaler]) -> None:
        self._known = [scaler for scaler in given if scaler.is_enabled()]
        self._seen: dict[Optimizer, bool] = {}  # Whether a scaler steps it.

    def tolerate_overflow(self, stepped: bool) -> bool:
        """Whether all peers will skip a step whose gradients are not finite. At a scale below 1
        they are not an overflow, and skipping would never end."""
        if self._known or stepped:
            return any(scaler.get_scale() >= 1 for scaler in self._known)
        return any(s._scale is not None and s.get_scale() >= 1 for s in _all_enabled())

    def before_step(self, optimizer: Optimizer) -> None:
        """Drops gradients that are not finite, if they may have been let through for a scaler that
        turns out not to guard this step."""
        if first := optimizer not in self._seen:
            scaler = _caller()
            self._seen[optimizer] = scaler is not None
            if scaler is not None and scaler not in self._known:
                self._known.append(scaler)
        if self._seen[optimizer] or not (first or self._known):
            return
        gradients = (p.grad for group in optimizer.param_groups for p in group["params"])
        values = (g._values() if g.is_sparse else g for g in gradients if g is not None)
        if not all(value.isfinite().all() for value in values):
            optimizer.zero_grad()

    def scales(self) -> list[float]:
        return [scaler.get_scale() for scaler in self._known]

    def save(self) -> list[dict[str, Any]]:
        return [scaler.state_dict() for scaler in self._known]

    def load(self, states: list[dict[str, Any]]) -> None:
        if len(states) == 1 and not self._known:
            self._known = _all_enabled()
        if states and len(states) != len(self._known):
            raise Error(
                f"the run scales its loss with {len(states)} GradScalers. Make them before the "
                "`with` line, and give them as scaler="
            )
        for scaler, state in zip(self._known, states, strict=False):
            scaler.load_state_dict(state)
