"""DiLoCo for a PyTorch training loop."""

import sys
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal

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
from atoll.torch._handover import Handover
from atoll.torch._local import LocalRun
from atoll.torch._state import ModelState

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from atoll.torch._island import Island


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
        island: "ProcessGroup | None" = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(model, optimizer, scheduler)
        self._island = _island_of(island, model, self._optimizers)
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
        if self._island:
            self._core.set_island(self._island.core)
        self._await_entry()

    def _connect(self, group: Group | None) -> Group:
        return self._island.connect(group) if self._island else super()._connect(group)

    def _make_handover(self) -> Handover:
        plain = super()._make_handover()
        return self._island.handover(plain) if self._island else plain

    def _make_state(self) -> ModelState:
        return self._island.state(self._core) if self._island else super()._make_state()

    def __enter__(self) -> "DiLoCo":
        super().__enter__()
        # A built-in method, so that a pickle of the model does not need Atoll.
        self._loaded: dict[torch.nn.Module, object] = {}
        model = self._island.model if self._island else self._model
        watch: Callable[..., RemovableHandle] = model.register_load_state_dict_post_hook
        self._load_hook: RemovableHandle | None = watch(self._loaded.__setitem__)
        self._hooks.append(self._load_hook)
        return self

    def _before_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._load_hook is not None:
            self._load_hook.remove()
            self._load_hook = None
            if self._loaded and self._core.parameters_moved():
                raise Error(
                    "weights loaded inside the run would count as an update, and the outer "
                    "momentum would carry them further. Load them before the `with` line"
                )
        super()._before_step(optimizer)


def _island_of(
    ranks: "ProcessGroup | None", model: torch.nn.Module, optimizers: list[Optimizer]
) -> "Island | None":
    """Importing PyTorch's distributed tensors takes long, so a plain peer does not."""
    if ranks is not None:
        from atoll.torch._island import Island

        return Island(ranks, model, optimizers)
    if (module := sys.modules.get("torch.distributed.tensor")) is not None:
        trained = [p for one in optimizers for group in one.param_groups for p in group["params"]]
        if any(isinstance(p, module.DTensor) for p in (*trained, *model.parameters())):
            raise TypeError(
                "the model is sharded, so its ranks are one peer together. Pass their process "
                "group, as in island=torch.distributed.group.WORLD"
            )
    return None
