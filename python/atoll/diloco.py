"""DiLoCo for parameters that are plain arrays."""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any, Literal

from atoll import _core, _tree
from atoll._arrays import framework_of
from atoll._checkpoints import Exported, Folder, Seconds
from atoll._defense import Transform
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.run import DiLoCoRun


class DiLoCo(DiLoCoRun):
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
        on_round: Callable[["DiLoCo"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self.params = params
        """This peer's parameters now."""
        self._roles = [(path, _role(leaf)) for path, leaf in _tree.flatten(params)]
        if all(role != _core.Role.trained for _, role in self._roles):
            raise ValueError("params holds no floating-point array, so there is nothing to train")
        self._own: list[Any] = [None] * len(self._roles)
        self._outdated: dict[str, Any] = {}
        self._starting = True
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

    def step(self, params: Any) -> Any:
        """Takes the parameters after a local step, and gives those to go on from."""
        if outdated := self._outdated:
            self._outdated = {}
            leaves = dict(_tree.flatten(params))
            trained = [path for path, role in self._roles if role == _core.Role.trained]
            if all(path in outdated and leaves.get(path) is outdated[path] for path in trained):
                warnings.warn(
                    "step() was given arrays that the shared model has replaced. Unless you copied "
                    "run.params into them, the peers are not syncing",
                    stacklevel=2,
                )
        self.params = params
        self._core.step()
        return self.params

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

    def _names(self) -> list[tuple[str, _core.Role]]:
        return self._roles

    def _exported(self) -> list[Exported]:
        paths = [path for path, _ in self._roles]
        names = [re.sub(r"\[(['\"]?)(.*?)\1\]", r".\2", p).removeprefix("params.") for p in paths]
        names = names if len(set(names)) == len(names) else paths
        return [(name, path, "", None) for name, path in zip(names, paths, strict=True)]

    def _locate(self) -> list[tuple[Any, int]]:
        leaves = list(_tree.flatten(self.params))
        for (path, _), (name, _) in zip_longest(leaves, self._roles, fillvalue=("nothing", None)):
            if path != name:
                raise ValueError(f"the parameters have {path} where they had {name} at the start")
        located = []
        for index, (_, leaf) in enumerate(leaves):
            framework = framework_of(leaf)
            if leaf is not self._own[index]:
                dense = framework.dense(leaf)
                self._own[index] = framework.empty(dense)
                framework.assign(self._own[index], dense)
            located.append((framework.export(self._own[index]), framework.stream(self._own[index])))
        return located

    def _written(self) -> None:
        leaves = list(zip(self._own, _tree.flatten(self.params), strict=True))
        # A loop that updates these in place and ignores their successors would never sync.
        self._outdated = {
            path: leaf
            for own, (path, leaf) in leaves
            if leaf is not own and getattr(leaf, "ndim", 0) > 0
        }
        if self._starting:
            self._starting = False
            if all(bool((own == leaf).all()) for own, (_, leaf) in leaves):
                self._outdated = {}
        presented = (framework_of(leaf).present(own, leaf) for own, (_, leaf) in leaves)
        self.params = _tree.rebuild(self.params, presented)

    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        return loss(self.params)

    def _repair(self) -> None:
        """The inner optimizer is the caller's, who finds the peer in `last_round.rejected`."""


def _role(leaf: Any) -> _core.Role:
    floating = "float" in str(framework_of(leaf).dense(leaf).dtype)
    return _core.Role.trained if floating else _core.Role.buffer
