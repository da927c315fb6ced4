"""DiLoCo for a Gluon training loop."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal

from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.group import Compression, Group
from atoll.mxnet._loop import GluonRun
from atoll.robust import Rule
from atoll.run import DiLoCoRun


class DiLoCo(GluonRun, DiLoCoRun):
    """Makes every `sync_every`th `trainer.step()` a round.

    with atoll.mxnet.DiLoCo(net, trainer, sync_every=100) as run:
        for step in run.steps(10_000):
            ...
            trainer.step(batch_size)
    """

    def __init__(
        self,
        net: Any,
        trainer: Any,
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
        on_round: Callable[["DiLoCo"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(net, trainer)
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
        self._insist_on_entry()
