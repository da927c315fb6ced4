"""What every strategy does in a PyTorch training loop."""

from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat, TypeVar

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from atoll._checkpoints import Exported, Stateful, Tracked
from atoll._core import Role
from atoll.errors import Error
from atoll.run import Run
from atoll.torch._accelerate import unwrapped
from atoll.torch._handover import Handover
from atoll.torch._scheduler import SchedulerClock, set_rates
from atoll.torch._state import ModelState

T = TypeVar("T")

# Values logged from a GPU are read once a round, or this many at a time.
_MOST_UNREAD = 4096
MOST_SCHEDULERS = 64


class TorchRun(Run):
    """Counts the optimizers' steps, and keeps the schedulers on them.

    With several optimizers, a step is over when each has stepped, or when one steps again.
    """

    _state: ModelState
    _has_tensors = True

    def _take_loop(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        scheduler: LRScheduler | Sequence[LRScheduler] | None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        optimizer, scheduler = unwrapped(optimizer), unwrapped(scheduler)
        self._optimizers = listed("optimizer", optimizer, Optimizer)
        self._schedulers = listed("scheduler", scheduler, LRScheduler) if scheduler else []
        if any(isinstance(one, ReduceLROnPlateau) for one in self._schedulers):
            raise TypeError("ReduceLROnPlateau follows a metric, not the run's step; leave it out")
        if len(self._schedulers) > MOST_SCHEDULERS:
            raise ValueError(f"scheduler= takes at most {MOST_SCHEDULERS} schedulers")
        self._hooks: list[RemovableHandle] = []
        self._clocks: list[SchedulerClock] = []
        self._stepping: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        self._unread: list[tuple[str, torch.Tensor]] = []

    def _insist_on_entry(self) -> None:
        """A loop whose run was made and never entered would train on each peer alone."""
        guards: list[RemovableHandle] = []
        name = type(self).__name__

        def refuse(*_: object) -> None:
            while guards:
                guards.pop().remove()
            raise Error(f"{name} does nothing until it is entered; put the loop in a `with` block")

        guards += [optimizer.register_step_pre_hook(refuse) for optimizer in self._optimizers]
        self._guards = guards

    def _note_entry(self) -> None:
        while self._guards:
            self._guards.pop().remove()

    def _watch_loop(self, starts: Sequence[int]) -> None:
        """Once this peer has joined. `starts` says where the schedulers stood at step 0."""
        try:
            self._restore_rates(self._tracked)
            self._clocks = [
                SchedulerClock(scheduler, start, self._core.step_count)
                for scheduler, start in zip(self._schedulers, starts, strict=False)
            ]
        except BaseException:
            self._core.abandon()
            raise
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().__exit__(kind, *details)

    def _make_handover(self) -> Handover:
        return Handover(
            self._optimizers, unwrapped([one.optimizer for one in self._schedulers]), self._saves
        )

    def track(self, name: str, obj: Stateful) -> None:
        """Saves an object with this slot's checkpoints, and restores it now if it was saved. The
        run's own model, optimizers and schedulers need no tracking."""
        if not any(
            unwrapped(obj) is own for own in (self._model, *self._optimizers, *self._schedulers)
        ):
            super().track(name, obj)
            self._restore_rates(self._tracked[-1:])

    def _restore_rates(self, tracked: list[Tracked]) -> None:
        """An optimizer is saved within its step, before the loop's scheduler sets the next rate."""
        for one in tracked:
            if one.restored and isinstance(one.target, LRScheduler):
                set_rates(one.target, getattr(one.target, "_last_lr", []))

    def log(self, **metrics: SupportsFloat) -> None:
        """Adds to the means in `last_round.metrics`, without waiting for the GPU."""
        for key, value in metrics.items():
            if not isinstance(value, torch.Tensor):
                self._core.log(key, float(value))
            elif value.is_cpu or value.numel() != 1:
                self._core.log(key, value.item())
            else:
                self._unread.append((key, value.detach().clone()))
        if len(self._unread) >= _MOST_UNREAD:
            self._read_metrics()

    def _read_metrics(self) -> None:
        unread, self._unread = self._unread, []
        for key, value in unread:
            self._core.log(key, value.item())

    def _keep_time(self) -> None:
        for clock in self._clocks:
            clock.keep_up(self._core.step_count)

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._stepping.add(optimizer)
        self._keep_time()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # An optimizer that calls its base class's step() runs the hooks twice.
        if optimizer not in self._stepping:
            return
        self._stepping.remove(optimizer)
        again = optimizer in self._stepped
        self._stepped.add(optimizer)
        if again or len(self._stepped) == len(self._optimizers):
            self._stepped = {optimizer} if again else set()
            self._end_step()

    def _end_step(self) -> None:
        self._core.step()

    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        modes = [(module, module.training) for module in self._model.modules()]
        self._model.eval()
        try:
            with torch.no_grad():
                return loss(self._model)
        finally:
            for module, training in modes:  # Parents come first, and some do more in train().
                if module.training != training:
                    module.train(training)

    def _names(self) -> list[tuple[str, Role]]:
        return self._state.names()

    def _exported(self) -> list[Exported]:
        return self._state.exported(self._model)

    def _locate(self) -> list[tuple[Any, int]]:
        self._read_metrics()
        return self._state.locate()

    def _written(self) -> None:
        self._state.written()


def listed(name: str, value: T | Sequence[T], kind: type[T]) -> list[T]:
    values = list(dict.fromkeys(value)) if isinstance(value, Sequence) else [value]
    if not values or not all(isinstance(one, kind) for one in values):
        raise TypeError(f"{name} must be a PyTorch {kind.__name__} or a list of them")
    return values
