"""Atoll's strategies as callbacks for Lightning: `Trainer(callbacks=[atoll.lightning.DiLoCo()])`"""

import inspect
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.exceptions import SIGTERMException

import atoll.torch
from atoll.errors import Error

__all__ = ["DataParallel", "DiLoCo", "Gossip"]


class _Strategy(Callback):  # type: ignore[misc]
    """Each `fit` is a run, which `run` holds from the start of training. `max_steps` counts the
    run's steps, so a peer that joins late or is called in ends with the others."""

    _kind: Any

    def __init__(self, **options: Any) -> None:
        """Takes the options of the class of this name in `atoll.torch`."""
        inspect.signature(self._kind).bind(None, None, **options)
        self.run: Any = None
        self._options = options
        self._inside = False
        self._steps: Iterator[int] | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if trainer.world_size > 1:
            raise Error(
                f"{type(self).__name__} makes each Trainer one peer, and this one has "
                f"{trainer.world_size} processes. Give it devices=1, and start one for each device"
            )
        configs = trainer.lr_scheduler_configs
        by_step = [
            config.scheduler
            for config in configs
            if config.interval == "step" and config.frequency == 1 and not config.reduce_on_plateau
        ]
        options = {"scheduler": by_step or None, **self._options}
        self.run = self._kind(module, trainer.optimizers, **options).__enter__()
        self._inside = True
        self._seen = trainer.global_step
        # Lightning counts the steps of each optimizer.
        total = trainer.max_steps // len(trainer.optimizers)
        self._steps = self.run.steps(total if trainer.max_steps >= 0 else 2**62)
        self._advance(trainer)

    def on_train_batch_end(self, trainer: Any, *_: object) -> None:
        if trainer.global_step != self._seen:
            self._seen = trainer.global_step
            self._advance(trainer)

    def _advance(self, trainer: Any) -> None:
        if self._steps is not None and next(self._steps, None) is None:
            trainer.should_stop = True

    def on_train_end(self, *_: object) -> None:
        self._leave(None)

    def on_exception(self, trainer: Any, module: Any, error: BaseException) -> None:
        if self._inside and isinstance(error, SIGTERMException):  # Raised between two steps.
            self.run.stop()
            self._leave(None)
        self._leave(error)

    def _leave(self, error: BaseException | None) -> None:
        if self._inside:
            self._inside, self._steps = False, None
            self.run.__exit__(type(error) if error else None, error, None)


class DiLoCo(_Strategy):
    _kind = atoll.torch.DiLoCo


class Gossip(_Strategy):
    _kind = atoll.torch.Gossip


class DataParallel(_Strategy):
    _kind = atoll.torch.DataParallel
