"""DiLoCo for a PyTorch training loop."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from atoll._checkpoints import Folder, Seconds
from atoll._core import Role
from atoll._defense import Transform
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.run import DiLoCoRun, weakly
from atoll.torch._loop import MOST_SCHEDULERS, TorchRun
from atoll.torch._state import ModelState


class DiLoCo(TorchRun, DiLoCoRun):
    """Makes every `sync_every`th `optimizer.step()` a round.

    with atoll.torch.DiLoCo(model, optimizer, sync_every=100) as run:
        for step in run.steps(10_000):
            ...
            optimizer.step()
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
        defense: Rule | None = None,
        transform: Transform | None = None,
        weight: float = 1.0,
        offload: bool | Literal["auto"] = "auto",
        quorum: int | None = None,
        grace: Seconds | Literal["auto"] | None = "auto",
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        on_round: Callable[["DiLoCo"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(model, optimizer, scheduler)
        super().__init__(
            sync_every=sync_every,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            outer_warmup=outer_warmup,
            compression=compression,
            defense=defense,
            transform=transform,
            weight=weight,
            offload=offload,
            quorum=quorum,
            grace=grace,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            checkpoint_keep=checkpoint_keep,
            on_round=on_round,
            group=group,
        )
        self._handover = self._make_handover()
        own = self._handover
        self._core.track_optimizer(weakly(own.save), weakly(own.allocate), weakly(own.load))
        self._expected = 0  # The step count, unless a round makes it jump.
        self._insist_on_entry()

    def __enter__(self) -> "DiLoCo":
        self._note_entry()
        self._state = ModelState(self._model, self._optimizers)
        # Some optimizers make their state only when they are made themselves.
        self._eager = {one for one in self._optimizers if _makes_state_eagerly(one)}
        # As a frozen tensor, this becomes the founders' on every peer.
        starts = [scheduler.last_epoch for scheduler in self._schedulers]
        self._starts = np.array(starts + [0] * (MOST_SCHEDULERS - len(starts)), np.int64)
        super().__enter__()
        self._watch_loop(self._starts.tolist())
        # A built-in method, so that a pickle of the model does not need Atoll.
        self._loaded: dict[torch.nn.Module, object] = {}
        watch: Callable[..., RemovableHandle] = self._model.register_load_state_dict_post_hook
        self._load_hook: RemovableHandle | None = watch(self._loaded.__setitem__)
        self._hooks.append(self._load_hook)
        return self

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None
            if self._model in self._loaded and self._core.parameters_moved():
                raise Error(
                    "weights loaded inside the run would count as an update, and the outer "
                    "momentum would carry them further. Load them before the `with` line"
                )
        super()._before_step(optimizer)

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
