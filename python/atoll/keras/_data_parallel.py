"""Synchronous data parallel for a Keras model."""

from collections.abc import Callable
from typing import Any

import keras

from atoll import _core
from atoll._arrays import framework_of
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.keras._backend import backend
from atoll.keras._hook import hooked
from atoll.keras._run import KerasRun
from atoll.keras._state import Weights, attach, inner
from atoll.robust import Rule, Zeno
from atoll.run import check_checkpoints, check_compression, weakly


class KerasDataParallel(KerasRun):
    """Inside it the optimizer only hands its gradients over, and `step` applies their mean."""

    _core: _core.DataParallel

    def __init__(
        self,
        model: Any,
        optimizer: Any,
        *,
        compression: Compression = "none",
        defense: Rule | None = None,
        transform: Transform | None = None,
        weight: float = 1.0,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        on_round: Callable[[Any], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_model(model, optimizer)
        self._inner = inner(optimizer)
        variables = self._inner._trainable_variables
        self._weights = Weights(model, [one for one in variables if one.trainable])
        self._indices = list(map(self._inner._get_variable_index, self._weights.trained))
        self._inbox = hooked(optimizer).inbox()
        settings = check_compression(compression), None, float(weight)
        saving = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.DataParallel(core, *settings), on_round, group, saving)
        self._defend(defense, transform)
        if isinstance(defense, Zeno):
            self._core.set_rate(weakly(self._rate))
        own = self._handover
        handing_over = weakly(own.save), weakly(own.allocate), weakly(own.load)
        self._core.prepare([], 0, *handing_over, lambda: False)

    def __enter__(self) -> "KerasDataParallel":
        super().__enter__()
        self._inbox.set_open(True)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        unapplied = kind is None and bool(self._inbox.take())
        self._inbox.set_open(False)
        super().__exit__(Error if unapplied else kind, *details)
        if unapplied:
            raise Error("the last gradients were never applied; call run.step() after each step")

    def _end_step(self) -> None:
        attach(self._model)
        given = self._inbox.take()
        if not given and self._optimizer is self._inner:
            raise Error(
                "this step gave the run's optimizer no gradients. It applied another optimizer, or "
                "is a function that was traced before the run began"
            )
        weights = self._weights
        if weights.buffers:
            self._core.locate_buffers(weights.locate(weights.buffers))
        means = {}
        for place, index in enumerate(self._indices):
            used = index in given
            mean = means[index] = given[index] if used else backend().zeros(weights.trained[place])
            framework = framework_of(mean)
            self._core.ready(place, framework.export(mean), None, framework.stream(mean), used, 0)
        iterations = int(keras.ops.convert_to_numpy(self._inner.variables[0]))
        settings = f"lr={self._rate():.6g} after {iterations} iterations"
        averaged = self._core.average(settings, lambda *_: ([], 0))
        weights.written(weights.buffers)
        for place in averaged.unused:
            del means[self._indices[place]]
        if averaged.usable and means:
            self._inbox.apply(means, bool(getattr(self._model, "_jit_compile", False)))
        self._core.step()

    def _rate(self) -> float:
        return float(keras.ops.convert_to_numpy(self._inner.learning_rate))
