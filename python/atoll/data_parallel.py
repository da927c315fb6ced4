"""Synchronous data parallel for parameters that are plain arrays."""

from collections.abc import Callable
from typing import Any, SupportsFloat

import numpy as np

from atoll import _core, _tree
from atoll._array_run import ArrayRun
from atoll._arrays import framework_of
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.group import Compression, Group
from atoll.robust import Rule, Zeno
from atoll.run import check_checkpoints, check_compression, weakly

Update = Callable[[Any, Any, Any], tuple[Any, Any]]


class DataParallel(ArrayRun):
    """Data parallel on an array, or on a tree of arrays.

        def update(params, state, gradients):
            return params - 0.1 * gradients, state

        with atoll.DataParallel(params, update) as run:
            for step in run.steps(10_000):
                run.step(gradients_at(run.params))
        params = run.params

    The run calls `update` itself, since averaging may replace this peer's parameters and `state`.
    Zeno needs `lr`, the optimizer's rate or a function of the step that gives it.
    """

    _core: _core.DataParallel

    def __init__(
        self,
        params: Any,
        update: Update,
        *,
        state: Any = None,
        compression: Compression = "none",
        defense: Rule | None = None,
        lr: float | Callable[[int], SupportsFloat] | None = None,
        transform: Transform | None = None,
        weight: float = 1.0,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        on_round: Callable[["DataParallel"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        if not callable(update):
            raise TypeError("update must be a function of the parameters, state and gradients")
        if isinstance(defense, Zeno) != (lr is not None):
            raise ValueError("Zeno needs lr=, the optimizer's rate, and nothing else takes it")
        self._take_params(params, state)
        # Only `update` changes an integer leaf, alike on all peers, so no step has to send it.
        trained = _core.Role.trained
        self._roles = [(p, r if r == trained else _core.Role.frozen) for p, r in self._roles]
        self._update, self._lr = update, lr
        self._transforms = transform is not None
        self._borrowed: list[tuple[Any, Any]] = []
        settings = check_compression(compression), None, float(weight)
        saving = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.DataParallel(core, *settings), on_round, group, saving)
        self._defend(defense, transform)
        if lr is not None:
            self._core.set_rate(weakly(self._rate))
        own = self._state
        handing_over = weakly(own.save), weakly(own.allocate), weakly(own.load)
        self._core.prepare([], 0, *handing_over, lambda: False)

    def step(self, gradients: Any) -> Any:
        """Averages the peers' gradients, calls `update` with the mean, and gives the parameters.
        It skips the update if no peer's gradients are finite."""
        if (mean := self._average(gradients)) is not None:
            result = self._update(self.params, self.state, mean)
            if not isinstance(result, tuple) or len(result) != 2:
                raise TypeError("update must return a pair: the parameters and the state")
            self._go_on_from(*result)
        self._core.step()
        return self.params

    def _average(self, gradients: Any) -> Any:
        leaves = dict(_tree.flatten(gradients))
        paths = [path for path, role in self._roles if role == _core.Role.trained]
        if missing := [path for path in paths if path not in leaves]:
            raise ValueError(f"the gradients have nothing for {missing[0]}")
        if extra := leaves.keys() - dict(self._roles).keys():
            raise ValueError(f"the gradients have {min(extra)}, and the parameters do not")
        # The core may still read these if one of them turns out to be wrong.
        pairs = [self._with_room(leaves[path]) for path in paths]
        self._borrowed += pairs
        for index, (values, room) in enumerate(pairs):
            own, mean = framework_of(values), 0 if room is values else room.ctypes.data
            self._core.ready(index, own.export(values), None, own.stream(values), True, mean)
        averaged = self._core.average("", lambda *_: ([], 0))
        self._borrowed.clear()
        if not averaged.usable:
            return None
        for path, (values, room) in zip(paths, pairs, strict=True):
            if room is values or not averaged.in_place:
                leaves[path] = framework_of(leaves[path]).present(room, leaves[path])
        return _tree.rebuild(gradients, iter(leaves.values()))

    def _with_room(self, gradient: Any) -> tuple[Any, Any]:
        """Its values, and where their mean goes. Nothing writes to the caller's array."""
        framework = framework_of(gradient)
        values = framework.dense(gradient)
        room = framework.empty(values)
        if isinstance(room, np.ndarray) and not self._transforms:
            return values, room
        framework_of(room).assign(room, values)
        return room, room

    def _rate(self) -> float:
        return float(self._lr(self._core.step_count) if callable(self._lr) else self._lr or 0)
