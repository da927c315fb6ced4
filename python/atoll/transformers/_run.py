"""A run whose steps are counted as a Trainer counts them."""

import warnings
from typing import Any

import numpy as np
from torch.optim.lr_scheduler import LambdaLR

import atoll.torch
from atoll._core import Role


class TrainerRun(atoll.torch.DiLoCo):
    """Founders that resumed from a Trainer's checkpoint begin at its `global_step`."""

    def __init__(self, model: Any, optimizer: Any, global_step: int, **options: Any) -> None:
        # As a frozen tensor, this becomes the founders' on every peer.
        self._origin = np.array([global_step], np.int64)
        super().__init__(model, optimizer, **options)

    def __enter__(self) -> "TrainerRun":
        super().__enter__()
        # This peer's own checkpoint may be of a later step than the run's.
        for scheduler, start in zip(self._schedulers, self._starts.tolist(), strict=False):
            if scheduler.last_epoch > start + self._core.step_count and type(scheduler) is LambdaLR:
                scheduler.last_epoch = start + self._core.step_count - 1
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler")
                    scheduler.step()
        return self

    @property
    def global_step(self) -> int:
        """Less the steps that a loss scaler skipped."""
        return int(self._origin[0] + self._core.step_count)

    def begin_step(self, max_steps: int) -> int | None:
        """The `global_step` before the next step, unless the loop is to end."""
        origin = int(self._origin[0])
        step = self._core.next_step(max(max_steps - origin, 0))
        return None if step is None else origin + step

    def _names(self) -> list[tuple[str, Role]]:
        return [*super()._names(), ("the Trainer's first step", Role.frozen)]

    def _locate(self) -> list[tuple[Any, int]]:
        return [*super()._locate(), (self._origin, 0)]
