"""What stands in for an optimizer's `apply`. The optimizer keeps its class and its variables, so a
saved model loads without Atoll."""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import keras

from atoll._recording import opaque
from atoll.errors import Error
from atoll.keras._backend import Inbox, backend
from atoll.keras._state import inner


@opaque
class Hook:
    """In a data-parallel run it hands the gradients over. It sits inside any loss scaling, so they
    are unscaled, and a peer whose scaled gradients overflow gives none."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._apply = optimizer.apply
        self._inbox: Inbox | None = None
        self.callback: Any = None
        """A DistributedOptimizer's, and what it does to gradients outside a run."""
        self.average: Callable[[list[Any]], Any] | None = None
        vars(optimizer).update(apply=backend().uncompiled(self.apply), _atoll_hook=self)

    def inbox(self) -> Inbox:
        """Always the same, since traced functions keep it."""
        if self._inbox is None:
            self._inbox = backend().inbox(self._optimizer, self._apply)
        return self._inbox

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        if self._inbox is not None and self._inbox.is_open:
            return self._inbox.give(self._by_index(grads, trainable_variables))
        if self.average is not None:
            if _is_scaled():
                raise Error(
                    "a peer whose scaled gradients overflow would skip this mean. Train with "
                    "fit(), or inside optimizer.data_parallel.loop(model, optimizer)"
                )
            grads = self.average(list(grads))
        return self._apply(grads, trainable_variables)

    def _by_index(self, grads: Sequence[Any], variables: Any) -> dict[int, Any]:
        optimizer = self._optimizer
        variables = optimizer._trainable_variables if variables is None else list(variables)
        optimizer._check_variables_are_known(variables)
        pairs = zip(variables, grads, strict=True)
        return {optimizer._get_variable_index(v): g for v, g in pairs if g is not None}


def hook_of(optimizer: Any) -> Hook | None:
    return getattr(inner(optimizer), "_atoll_hook", None)


def hooked(optimizer: Any) -> Hook:
    return hook_of(optimizer) or Hook(inner(optimizer))


def _is_scaled() -> bool:
    """Nothing leads from an optimizer to the one that `compile` has wrapped it in."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if "handle_finite_grads" in frame.f_code.co_name:
            return isinstance(frame.f_locals.get("self"), keras.optimizers.LossScaleOptimizer)
        frame = frame.f_back
    return False
