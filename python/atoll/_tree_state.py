"""An optimizer's state that is a tree of arrays, such as Optax's."""

from typing import Any

from atoll import _tree
from atoll._arrays import NUMPY, Hosted, framework_of, identify
from atoll._messages import Wanted
from atoll._packing import Packed, Unpacker, pack
from atoll.errors import Mismatch


class TreeState:
    """Only the leaves are saved or sent. They come back in the classes of this peer's own tree."""

    def __init__(self, tree: Any) -> None:
        self.tree = tree
        self._unpacker = Unpacker(to_gpu=True)
        self._start: dict[str, Any] = {}
        self.save()

    def _leaves(self) -> dict[str, Any]:
        return dict(_tree.flatten(self.tree, "state"))

    def save(self) -> Packed:
        return pack(self._leaves(), "state")

    def allocate(self, wanted: Wanted, form: bytes, rows: object) -> tuple[list[Any], int]:
        return self._unpacker.allocate(wanted, form, rows)

    def load(self) -> None:
        own, theirs = self._leaves(), self._unpacker.result()
        if not isinstance(theirs, dict) or own.keys() != theirs.keys():
            raise Mismatch(
                f"the run's optimizer has {' '.join(theirs)[:200] or 'no state'}, "
                f"and this peer's has {' '.join(own)[:200] or 'none'}"
            )
        self.tree = _tree.rebuild(self.tree, (_placed(theirs[p], own[p]) for p in own))

    def note_start(self) -> None:
        """Keeps the floating leaves for `reset`. Most are zeros, which need no copy."""
        for path, leaf in self._leaves().items():
            if (framework := identify(leaf)) and "float" in str((d := framework.dense(leaf)).dtype):
                self._start[path] = _filled(framework, d, d) if d.any() else None

    def reset(self) -> None:
        """Counters go on, so that a schedule keeps its place."""

        def fresh(path: str, leaf: Any) -> Any:
            if path not in self._start:
                return leaf
            framework, start = framework_of(leaf), self._start[path]
            made = _filled(framework, framework.dense(leaf), 0 if start is None else start)
            return framework.present(made, leaf)

        self.tree = _tree.rebuild(self.tree, (fresh(*item) for item in self._leaves().items()))


def _filled(framework: Any, like: Any, values: Any) -> Any:
    made = framework.empty(like)
    made[...] = values
    return made


def _placed(loaded: Any, own: Any) -> Any:
    """On the devices of the leaf that it replaces."""
    framework, source = identify(own), identify(loaded)
    if isinstance(framework, Hosted) and source in (framework, NUMPY):
        return framework.present(framework_of(loaded).dense(loaded), own)
    return loaded
