"""Gossip for a Gluon training loop."""

from collections.abc import Callable
from typing import Any, Literal

from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.gossip import GossipRun, Method
from atoll.group import Compression, Group
from atoll.mxnet._loop import GluonRun
from atoll.robust import Rule
from atoll.topology import Topology


class Gossip(GluonRun, GossipRun):
    """Mixes the parameters with a few neighbors' at the end of `trainer.step()`.

    with atoll.mxnet.Gossip(net, trainer) as run:
        for step in run.steps(10_000):
            ...
            trainer.step(batch_size)
    """

    def __init__(
        self,
        net: Any,
        trainer: Any,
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
        on_round: Callable[["Gossip"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(net, trainer)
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
        self._insist_on_entry()
