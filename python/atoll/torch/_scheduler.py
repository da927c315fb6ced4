"""Keeps a learning-rate scheduler on the run's step."""

import warnings
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from atoll.errors import Error

# A loop that steps its scheduler, but misses this many steps in a row, steps it by the epoch.
_MOST_MISSED = 8


def set_rates(scheduler: LRScheduler, rates: list[Any]) -> None:
    for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=False):
        if isinstance(group["lr"], torch.Tensor):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate


class SchedulerClock:
    """The loop may step the scheduler after each optimizer step, or leave that to this."""

    def __init__(self, scheduler: LRScheduler, start: int, step: int) -> None:
        """`start` is where the founders' scheduler stood when the run began."""
        self._scheduler = scheduler
        self._start = start
        self._first_state = scheduler.state_dict()
        self._first_rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        self._advance(step)
        self._seen = scheduler.last_epoch
        self._missed = 0

    def epoch_at(self, step: int) -> int:
        """Where `keep_up` would leave it."""
        return max(self._start + step, self._scheduler.last_epoch)

    def jump(self, step: int, back: bool = False) -> None:
        """The run's step has moved, through no fault of the loop's."""
        if back:
            self._scheduler.load_state_dict(self._first_state)
            set_rates(self._scheduler, self._first_rates)
        self.reach(self._start + step)

    def reach(self, epoch: int) -> None:
        self._advance(epoch - self._start)
        self._seen = self._scheduler.last_epoch

    def keep_up(self, step: int) -> None:
        if self._scheduler.last_epoch > self._seen:
            if self._missed >= _MOST_MISSED:
                raise Error(
                    f"the loop steps its {type(self._scheduler).__name__} less often than its "
                    "optimizer, and scheduler= keeps it on the optimizer's step; leave it out"
                )
            self._missed = 0
        self._missed += min(self._advance(step), 1)
        self._seen = self._scheduler.last_epoch

    def _advance(self, step: int) -> int:
        behind = max(self._start + step - self._scheduler.last_epoch, 0)
        if behind > 0:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", message=r"Detected call of `lr_scheduler")
                for _ in range(behind):
                    self._scheduler.step()
        return behind
