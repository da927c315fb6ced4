"""What the strategies in which each peer has its own optimizer do in a PyTorch loop."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer

from atoll._core import Role
from atoll.run import weakly
from atoll.torch._loop import MOST_SCHEDULERS, TorchRun
from atoll.torch._state import ModelState

R = TypeVar("R", bound="LocalRun")


class LocalRun(TorchRun):
    """Saves and repairs the optimizers, and keeps the schedulers up when a round skips steps."""

    def _await_entry(self) -> None:
        self._handover = self._make_handover()
        own = self._handover
        self._core.track_optimizer(weakly(own.save), weakly(own.allocate), weakly(own.load))
        self._expected = 0  # The step count, unless a round makes it jump.
        self._insist_on_entry()

    def __enter__(self: R) -> R:
        self._note_entry()
        self._state = self._make_state()
        # Some optimizers make their state only when they are made themselves.
        self._eager = {one for one in self._optimizers if _makes_state_eagerly(one)}
        # As a frozen tensor, this becomes the founders' on every peer.
        starts = [scheduler.last_epoch for scheduler in self._schedulers]
        self._starts = np.array(starts + [0] * (MOST_SCHEDULERS - len(starts)), np.int64)
        super().__enter__()
        self._watch_loop(self._starts.tolist())
        return self

    def _make_state(self) -> ModelState:
        return ModelState(self._model, self._optimizers)

    def _end_step(self) -> None:
        self._expected = self._core.step_count + 1
        super()._end_step()
        self._follow_jump()

    def _after_round(self) -> None:
        self._follow_jump()
        super()._after_round()

    def _follow_jump(self) -> None:
        """A peer that was called in, or that caught up, has skipped steps. Its schedulers go where
        the others' are, which is one short until the loop or the next step moves them."""
        if self._hooks and (step := self._core.step_count) != self._expected:
            for clock in self._clocks:
                clock.jump(step - 1, back=step < self._expected)
            self._expected = step

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        super().__exit__(kind, *details)
        for clock in self._clocks if kind is None else []:
            clock.jump(self._core.step_count)

    def _names(self) -> list[tuple[str, Role]]:
        return [("the schedulers' start", Role.frozen), *super()._names()]

    def _locate(self) -> list[tuple[Any, int]]:
        return [(self._starts, 0), *super()._locate()]

    def _repair(self) -> None:
        for optimizer in self._optimizers:
            optimizer.zero_grad()
            if optimizer not in self._eager:
                optimizer.state.clear()
            for state in optimizer.state.values():
                for value in state.values():
                    if isinstance(value, torch.Tensor):
                        value.zero_()


def _makes_state_eagerly(optimizer: Optimizer) -> bool:
    unused = any(state.get("step", 1) == 0 for state in optimizer.state.values())
    return unused or isinstance(optimizer, torch.optim.Adagrad)
