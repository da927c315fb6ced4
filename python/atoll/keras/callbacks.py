"""The strategies, as callbacks of `Model.fit`."""

import inspect
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

import keras

import atoll
from atoll.errors import Error
from atoll.keras._data_parallel import KerasDataParallel
from atoll.keras._fit import Fit, fit_of, go_first
from atoll.keras._local import KerasDiLoCo, KerasGossip
from atoll.keras._run import KerasRun


class Strategy(keras.callbacks.Callback):  # type: ignore[misc]
    """Makes each `fit` a run. `loop` makes one for a loop of your own."""

    _make: ClassVar[Callable[..., KerasRun]]
    _twin: ClassVar[type]
    """Whose keywords and defaults it has."""

    def __init__(self, **options: Any) -> None:
        super().__init__()
        known = {
            name: parameter.default
            for name, parameter in inspect.signature(self._twin).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name != "state"
        }
        if unknown := options.keys() - known.keys():
            raise TypeError(
                f"{type(self).__name__} has no option {min(unknown)!r}; it has {', '.join(known)}"
            )
        self._options = known | options
        self._run: KerasRun | None = None
        self._fit: Fit

    @property
    def run(self) -> KerasRun:
        """Of the present `fit` or loop, or the last."""
        if self._run is None:
            raise Error("there is no run until fit() or loop() is called")
        return self._run

    def loop(self, model: Any, optimizer: Any = None) -> KerasRun:
        """The optimizer is by default the one that the model was compiled with.

        with atoll.keras.DiLoCo(sync_every=100).loop(model, optimizer) as run:
            for step in run.steps(10_000):
                train_step(next(batches))
                run.step()
        """
        if optimizer is None:
            optimizer = getattr(model, "optimizer", None)
        self._run = type(self)._make(model, optimizer, **self._options)
        return self._run

    def _check_execution(self, steps: int) -> None:
        """Peers can meet only between executions."""
        period = self._options["sync_every"] or 1
        if steps == 1 or isinstance(period, timedelta):
            return
        if steps > (between := period // max(self._options.get("fragments", 1), 1)):
            raise ValueError(
                f"steps_per_execution is {steps}, and this run syncs every {between} steps; lower "
                "it, or raise sync_every"
            )

    def on_train_begin(self, logs: Any = None) -> None:
        if (local := fit_of(self)) is None:
            raise Error("this callback is for Model.fit(); in another loop use its loop()")
        model, callbacks = self.model, local["callbacks"]
        if sum(isinstance(one, Strategy) for one in callbacks.callbacks) > 1:
            raise Error(
                "fit() has two strategies; give it one callback, or a DistributedOptimizer and none"
            )
        if hasattr(self, "_fit"):
            self._fit.abandon()
        self._fit = Fit(local)
        run = self.loop(model)
        self._check_execution(model.steps_per_execution)
        go_first(self, callbacks)
        self._fit.begin(run, retrace=isinstance(run, KerasDataParallel))
        if run._core.step_count and not self._fit.knows_its_length:
            warnings.warn(
                f"the run stands at step {run._core.step_count}, and this peer will still take all "
                "its epochs, whose length is unknown; give fit() steps_per_epoch",
                stacklevel=1,
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._fit.begin_epoch(epoch)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._fit.begin_batch(batch)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._fit.end_batch(batch, logs or {})

    def on_test_begin(self, logs: Any = None) -> None:
        if hasattr(self, "_fit"):
            self._fit.show_shared()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._fit.show_shared()

    def on_train_end(self, logs: Any = None) -> None:
        self._fit.end()


class DiLoCo(Strategy):
    """With the options of `atoll.DiLoCo`.

    model.fit(x, y, callbacks=[atoll.keras.DiLoCo(sync_every=100)])
    """

    _make = KerasDiLoCo
    _twin = atoll.DiLoCo


class Gossip(Strategy):
    """With the options of `atoll.Gossip`."""

    _make = KerasGossip
    _twin = atoll.Gossip


class DataParallel(Strategy):
    """Every step applies the peers' mean gradients. `DistributedOptimizer` adds one to `fit`."""

    _make = _twin = KerasDataParallel

    def _check_execution(self, steps: int) -> None:
        if steps > 1:
            raise ValueError(
                f"steps_per_execution is {steps}, and data-parallel peers meet after every step; "
                "set it to 1"
            )
