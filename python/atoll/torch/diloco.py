"""DiLoCo for a PyTorch training loop."""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.run import DiLoCoRun
from atoll.torch._local import LocalRun


class DiLoCo(LocalRun, DiLoCoRun):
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
        sync_every: int | timedelta = 100,
        outer_lr: float = 0.7,
        outer_momentum: float = 0.9,
        outer_warmup: int | Literal["auto"] = "auto",
        compression: Compression = "int8",
        fragments: int = 1,
        overlap: int = 0,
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
            fragments=fragments,
            overlap=overlap,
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
        self._await_entry()

    def __enter__(self) -> "DiLoCo":
        super().__enter__()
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
