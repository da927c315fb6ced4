"""DiLoCo for a PyTorch training loop."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, SupportsFloat, TypeVar

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.utils.hooks import RemovableHandle

from atoll._core import Role
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.run import Run
from atoll.torch._scheduler import SchedulerClock
from atoll.torch._state import ModelState

T = TypeVar("T")

# Values logged from a GPU are read once a round, or this many at a time.
_MOST_UNREAD = 4096
_MOST_SCHEDULERS = 64


class DiLoCo(Run):
    """Makes every `sync_every`th `optimizer.step()` a round.

        with atoll.torch.DiLoCo(model, optimizer, sync_every=100) as run:
            for step in run.steps(10_000):
                ...
                optimizer.step()

    With several optimizers, a step is over when each has stepped, or when one steps again.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        sync_every: int = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        outer_warmup: int | Literal["auto"] = "auto",
        compression: Compression = "int8",
        weight: float = 1.0,
        offload: bool | Literal["auto"] = "auto",
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        on_round: Callable[["DiLoCo"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._optimizers = _listed("optimizer", optimizer, Optimizer)
        self._schedulers = _listed("scheduler", scheduler, LRScheduler) if scheduler else []
        if any(isinstance(one, ReduceLROnPlateau) for one in self._schedulers):
            raise TypeError("ReduceLROnPlateau follows a metric, not the run's step; leave it out")
        if len(self._schedulers) > _MOST_SCHEDULERS:
            raise ValueError(f"scheduler= takes at most {_MOST_SCHEDULERS} schedulers")
        self._hooks: list[RemovableHandle] = []
        self._stepping: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        self._unread: list[tuple[str, torch.Tensor]] = []
        super().__init__(
            sync_every=sync_every,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            outer_warmup=outer_warmup,
            compression=compression,
            weight=weight,
            offload=offload,
            on_round=on_round,
            group=group,
        )

    def __enter__(self) -> "DiLoCo":
        self._state = ModelState(self._model, self._optimizers)
        # Some optimizers make their state only when they are made themselves.
        self._eager = {one for one in self._optimizers if _makes_state_eagerly(one)}
        # As a frozen tensor, this becomes the founders' on every peer.
        starts = [scheduler.last_epoch for scheduler in self._schedulers]
        self._starts = np.array(starts + [0] * (_MOST_SCHEDULERS - len(starts)), np.int64)
        super().__enter__()
        try:
            self._clocks = [
                SchedulerClock(scheduler, int(start), self._core.step_count)
                for scheduler, start in zip(self._schedulers, self._starts, strict=False)
            ]
        except BaseException:
            self._core.abandon()
            raise
        for optimizer in self._optimizers:
            self._hooks.append(optimizer.register_step_pre_hook(self._before_step))
            self._hooks.append(optimizer.register_step_post_hook(self._after_step))
        # A built-in method, so that a pickle of the model does not need Atoll.
        self._loaded: dict[torch.nn.Module, object] = {}
        watch: Callable[..., RemovableHandle] = self._model.register_load_state_dict_post_hook
        self._load_hook: RemovableHandle | None = watch(self._loaded.__setitem__)
        self._hooks.append(self._load_hook)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        super().__exit__(kind, *details)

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

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        self._stepping.add(optimizer)
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None
            if self._model in self._loaded and self._core.parameters_moved():
                raise Error(
                    "weights loaded inside the run would count as an update, and the outer "
                    "momentum would carry them further. Load them before the `with` line"
                )
        for clock in self._clocks:
            clock.keep_up(self._core.step_count)

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        # An optimizer that calls its base class's step() runs the hooks twice.
        if optimizer not in self._stepping:
            return
        self._stepping.remove(optimizer)
        again = optimizer in self._stepped
        self._stepped.add(optimizer)
        if again or len(self._stepped) == len(self._optimizers):
            self._stepped = {optimizer} if again else set()
            self._core.step()

    def _names(self) -> list[tuple[str, Role]]:
        return [("the schedulers' start", Role.frozen), *self._state.names()]

    def _locate(self) -> list[tuple[Any, int]]:
        self._read_metrics()
        return [(self._starts, 0), *self._state.locate()]

    def _written(self) -> None:
        self._state.written()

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


def _listed(name: str, value: T | Sequence[T], kind: type[T]) -> list[T]:
    values = list(dict.fromkeys(value)) if isinstance(value, Sequence) else [value]
    if not values or not all(isinstance(one, kind) for one in values):
        raise TypeError(f"{name} must be a PyTorch {kind.__name__} or a list of them")
    return values
