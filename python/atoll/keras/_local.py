"""The strategies in which each peer has an optimizer of its own."""

from typing import Any, TypeVar

import keras
import numpy as np

from atoll import _core
from atoll._core import Role
from atoll.errors import Error
from atoll.gossip import GossipRun
from atoll.keras._hook import hook_of
from atoll.keras._run import KerasRun
from atoll.keras._state import Weights, attach, inner
from atoll.run import DiLoCoRun, weakly

R = TypeVar("R", bound="LocalRun")


class LocalRun(KerasRun):
    """Keeps the optimizer's iterations, and so its schedule, on the run's step."""

    _core: _core.DiLoCo | _core.Gossip

    def __init__(self, model: Any, optimizer: Any, **options: Any) -> None:
        self._take_model(model, optimizer)
        if inner(optimizer).use_ema:
            raise ValueError(
                "use_ema would end the run with each peer's own average in place of the shared "
                "model; leave it out"
            )
        if (hook := hook_of(optimizer)) is not None and hook.callback is not None:
            raise Error("a DistributedOptimizer averages every step; give this a plain optimizer")
        self._weights = Weights(model, model.trainable_weights)
        self._iterations = inner(optimizer).variables[0]
        super().__init__(**options)
        own = self._handover
        self._core.track_optimizer(weakly(own.save), weakly(own.allocate), weakly(own.load))

    def __enter__(self: R) -> R:
        # As a frozen tensor, this becomes the founders' on every peer.
        self._origin = np.array([keras.ops.convert_to_numpy(self._iterations)], np.int64)
        super().__enter__()
        self._iterations.assign(int(self._origin[0]) + self._core.step_count)
        return self

    def _end_step(self) -> None:
        expected = self._core.step_count + 1
        self._core.step()
        if skipped := self._core.step_count - expected:
            attach(self._model)
            self._iterations.assign_add(skipped)

    def _names(self) -> list[tuple[str, Role]]:
        return [*super()._names(), ("the optimizer's first iteration", Role.frozen)]

    def _locate(self) -> list[tuple[Any, int]]:
        return [*super()._locate(), (self._origin, 0)]

    def _repair(self) -> None:
        attach(self._model)
        optimizer = inner(self._optimizer)
        for variable in optimizer.variables:
            if variable is not self._iterations and variable is not optimizer._learning_rate:
                variable.assign(keras.ops.zeros(variable.shape, variable.dtype))


class KerasDiLoCo(LocalRun, DiLoCoRun):
    _core: _core.DiLoCo


class KerasGossip(LocalRun, GossipRun):
    _core: _core.Gossip
