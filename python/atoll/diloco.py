"""DiLoCo for parameters that are plain arrays."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, Literal

from atoll._array_run import LocalArrayRun
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.run import DiLoCoRun


class DiLoCo(LocalArrayRun, DiLoCoRun):
    """DiLoCo on an array, or on a nested list, tuple or dict of arrays.

        with atoll.DiLoCo(params, sync_every=100) as run:
            params = run.params
            for step in run.steps(10_000):
                params = run.step(local_update(params))
        params = run.params

    A round writes in place only to arrays that came from `params` or `step` and were passed back.
    """

    def __init__(
        self,
        params: Any,
        *,
        state: Any = None,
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
        self._take_params(params, state)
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

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Makes `params` the last committed model for a while. Its arrays are yours to keep."""
        local, own, outdated = self.params, self._own, self._outdated
        self._own = [None] * len(own)
        try:
            with super().shared():
                try:
                    yield
                finally:
                    self._own = [None] * len(own)
        finally:
            self.params, self._own, self._outdated = local, own, outdated
