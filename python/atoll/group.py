"""Groups and their collectives."""

import atexit
import operator
import os
import threading
from collections.abc import Callable
from typing import Any, Literal, TypeVar

from atoll import _core
from atoll._arrays import framework_of

T = TypeVar("T")
Op = Literal["sum", "mean", "min", "max", "prod"]


class Group:
    """The peers that this process works with. `connect` gives one.

    Every peer makes the same calls in the same order, one at a time. A collective takes a NumPy
    array, a PyTorch tensor or a number, in any layout, and gives the same type, dtype and device.
    Its result has the same bits on every peer.
    """

    def __init__(self, core: _core.Group) -> None:
        self._core = core
        self._blocks = 0

    @property
    def rank(self) -> int:
        """From 0 to `size - 1`. It changes when the group heals."""
        return self._core.rank

    @property
    def size(self) -> int:
        return self._core.size

    @property
    def local_rank(self) -> int:
        """The rank among the peers on this host."""
        return self._core.local_rank

    @property
    def local_size(self) -> int:
        return self._core.local_size

    @property
    def name(self) -> str:
        return self._core.name

    @property
    def slot(self) -> int:
        """A number that stays with this peer's name. For seeds and data shards."""
        return self._core.slot

    @property
    def engine(self) -> str:
        return self._core.engine

    def allreduce(self, x: T, op: Op = "sum", *, out: T | None = None) -> T:
        """Combines every peer's `x`. `out=x` works in place."""
        return self._elementwise(self._core.allreduce, x, out, str(op))

    def broadcast(self, x: T, root: int = 0, *, out: T | None = None) -> T:
        """Gives the `x` of rank `root`. The others pass an array of the same shape and dtype."""
        return self._elementwise(self._core.broadcast, x, out, operator.index(root))

    def allgather(self, x: Any) -> Any:
        """Joins every peer's `x` on axis 0, whose length may differ. Numbers give a vector."""
        framework = framework_of(x)
        dense = framework.dense(x)
        result = None

        def allocate(shape: list[int]) -> Any:
            nonlocal result
            result = framework.empty(dense, shape)
            return framework.export(result)

        self._core.allgather(framework.export(dense), framework.stream(dense), allocate)
        return result

    def barrier(self) -> None:
        """Returns once every peer has called it."""
        self._core.barrier()

    def atomic(self, block: Callable[[], T]) -> T:
        """Runs `block` until every surviving peer has finished it in one view.

        An `out=` inside it is written only on commit, so the block can run again on the same input.
        """
        results: list[T] = []

        def attempt() -> None:
            results[:] = [block()]

        self._core.atomic(attempt)
        return results[0]

    def heal(self) -> None:
        """Once every live peer has called it: drops the lost, and admits those who wait."""
        self._core.heal()

    def close(self) -> None:
        """Leaves the group. A program that ends without calling it leaves in the same way."""
        self._core.close()

    def __enter__(self) -> "Group":
        self._blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        if self._blocks == 0:
            self.close()

    def __repr__(self) -> str:
        return f"<atoll.Group: {self.name!r}, rank {self.rank} of {self.size}>"

    def _elementwise(self, collective: Callable[..., None], x: T, out: T | None, how: Any) -> T:
        framework = framework_of(x)
        dense = framework.dense(x)
        source, stream = framework.export(dense), framework.stream(dense)
        if out is not None:
            framework.check_out(out, x)
            direct = (dense if out is x else framework.dense(out)) is out
            if direct and not self._core.in_atomic:
                collective(source, None if out is x else framework.export(out), stream, how)
                framework.touch(out)
                return out

        result: T = framework.empty(dense)
        collective(source, framework.export(result), stream, how)
        if out is None:
            return framework.present(result, x)
        self._core.on_commit(lambda: framework.assign(out, result))
        return result if self._core.in_atomic else out


_open: Group | None = None
_lock = threading.Lock()


def connect(
    invite: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    engine: str | None = None,
    listen: str | None = None,
    advertise: str | None = None,
    timeout: float = 600,
    shared_memory: bool = True,
) -> Group:
    """Joins the run that the invite names, or makes a group of one.

    Gives the process's open group if there is one. The first five options default to
    `ATOLL_INVITE`, `ATOLL_NAME`, `ATOLL_ENGINE`, `ATOLL_LISTEN` and `ATOLL_ADVERTISE`. `timeout` is
    how many seconds to wait for the invite's file and the coordinator.
    """
    global _open
    core = _core.connect(
        os.fspath(invite or ""),
        name or "",
        engine or "",
        listen or "",
        advertise or "",
        timeout,
        shared_memory,
    )
    with _lock:
        if _open is None or not _open._core.is_same(core):
            _open = Group(core)
        return _open


@atexit.register
def _leave() -> None:
    if _open is not None:
        _open.close()
