"""Gossip for a PyTorch training loop."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.gossip import GossipRun, Method
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.topology import Topology
from atoll.torch._local import LocalRun


class Gossip(LocalRun, GossipRun):
    """Mixes the parameters with a few neighbors' at the end of `optimizer.step()`.

    with atoll.torch.Gossip(model, optimizer) as run:
        for step in run.steps(10_000):
            ...
            optimizer.step()
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        topology: Topology | None = None,
        method: Method | None = None,
        sync_every: int | None = None,
        average_every: int | None = None,
        compression: Compression = "none",
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        outer_warmup: int | Literal["auto"] = "auto",
        quorum: int | None = None,
        grace: Seconds | Literal["auto"] | None = "auto",
        defense: Rule | None = None,
        transform: Transform | None = None,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        on_round: Callable[["Gossip"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(model, optimizer, scheduler)
        super().__init__(
            topology=topology,
            method=method,
            sync_every=sync_every,
            average_every=average_every,
            compression=compression,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            outer_warmup=outer_warmup,
            quorum=quorum,
            grace=grace,
            defense=defense,
            transform=transform,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            checkpoint_keep=checkpoint_keep,
            on_round=on_round,
            group=group,
        )
        self._await_entry()
