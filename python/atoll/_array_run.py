"""What every strategy does with parameters that are plain arrays."""

import re
import sys
import warnings
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

from atoll import _core, _tree
from atoll._arrays import NUMPY, Hosted, framework_of
from atoll._checkpoints import Exported
from atoll._tree_state import TreeState
from atoll.run import Run, weakly

R = TypeVar("R", bound="LocalArrayRun")


class ArrayRun(Run):
    """It writes in place only to arrays that came from `params` or `step` and were passed back."""

    def _take_params(self, params: Any, state: Any) -> None:
        self._state = TreeState(state)
        self.params = params
        """This peer's parameters now."""
        self._roles = [(path, _role(leaf)) for path, leaf in _tree.flatten(params)]
        if all(role != _core.Role.trained for _, role in self._roles):
            raise ValueError("params holds no floating-point array, so there is nothing to train")
        self._own: list[Any] = [None] * len(self._roles)
        # For a leaf that the core may not write to: a copy that it may, and the leaf it equals.
        self._mirrors: dict[int, Any] = {}
        self._mirrored: dict[int, Any] = {}
        self._outdated: dict[str, Any] = {}
        self._starting = True

    @property
    def state(self) -> Any:
        """The optimizer's state now."""
        return self._state.tree

    def _go_on_from(self, params: Any, state: Any) -> None:
        # Under jit a step would be counted once, as it is traced, and never again.
        if sys.modules.get("jax") is not None:
            from atoll._jax import refuse_tracer

            refuse_tracer(next(_tree.flatten(params), (None, None))[1])
        self.params, self._state.tree = params, state
        self._mirrored.clear()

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
            if isinstance(framework, Hosted):
                self._mirror(index, framework, leaf)
            elif leaf is not self._own[index]:
                dense = framework.dense(leaf)
                self._own[index] = framework.empty(dense)
                framework.assign(self._own[index], dense)
            located.append((framework.export(self._own[index]), framework.stream(self._own[index])))
        return located

    def _mirror(self, index: int, framework: Hosted, leaf: Any) -> None:
        own = self._own[index]
        private = own is not None and own is self._mirrors.get(index)
        if private and leaf is self._mirrored.get(index):
            return
        dense = framework.dense(leaf)
        if not private or (own.shape, own.dtype) != (dense.shape, dense.dtype):
            own = self._own[index] = self._mirrors[index] = NUMPY.empty(dense)
        own[...] = dense
        self._mirrored[index] = leaf

    def _present(self, index: int, leaf: Any) -> Any:
        framework, own = framework_of(leaf), self._own[index]
        if not isinstance(framework, Hosted):
            return framework.present(own, leaf)
        copy = framework.empty(own)
        copy[...] = own
        shown = self._mirrored[index] = framework.present(copy, leaf)
        return shown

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
            if all((own == framework_of(leaf).dense(leaf)).all() for own, (_, leaf) in leaves):
                self._outdated = {}
        presented = (self._present(index, leaf) for index, (_, (_, leaf)) in enumerate(leaves))
        self.params = _tree.rebuild(self.params, presented)

    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        return loss(self.params)


class LocalArrayRun(ArrayRun):
    """Each peer has an optimizer of its own."""

    def __enter__(self: R) -> R:
        if self.state is not None and not self._entered:
            own = self._state
            own.note_start()
            self._core.track_optimizer(weakly(own.save), weakly(own.allocate), weakly(own.load))
        return super().__enter__()

    def step(self, params: Any, state: Any = None) -> Any:
        """Takes the parameters after a local step, and gives those to go on from. A run that has
        a `state` takes that too."""
        if (state is None) != (self.state is None):
            raise TypeError("step() takes a state if, and only if, the run was given state=")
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
        self._go_on_from(params, state)
        self._core.step()
        return self.params

    def _repair(self) -> None:
        """With no `state`, it is up to the caller, who finds the peer in `last_round.rejected`."""
        self._state.reset()


def _role(leaf: Any) -> _core.Role:
    floating = "float" in str(framework_of(leaf).dense(leaf).dtype)
    return _core.Role.trained if floating else _core.Role.buffer
