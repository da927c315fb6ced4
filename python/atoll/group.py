"""Groups and their collectives."""

from __future__ import annotations

import atexit
import operator
import os
import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from atoll import _core, _objects
from atoll._calls import Calls, Handle
from atoll._core import Kind
from atoll._neighbors import Weights, to_gather, to_mix
from atoll._recording import opaque, recorder
from atoll.topology import Topology
from atoll.window import Window

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
Op = Literal["sum", "mean", "min", "max", "prod"]
Compression = Literal["none", "fp16", "bf16", "int8", "int4", "topk"]
Algorithm = Literal["auto", "one-hop", "direct", "ring", "halving", "tree", "two-level", "native"]


class Options(TypedDict, total=False):
    compression: Compression | None
    """How floating values travel. Every peer still gets the same bits."""
    timeout: float | None
    """In seconds from the call. A collective that times out needs `heal`; a message does not."""
    algorithm: Algorithm


@opaque
class Group:
    """The peers that this process works with. `connect` gives one.

    Every peer calls the same collectives in the same order. A call takes a NumPy array, a PyTorch
    tensor or a number, in any layout, or nested lists and dicts of them, which travel as one
    message. It gives the same types, dtypes and devices, with the same bits on every peer.

    Each has an `_async` form that gives a `Handle` at once. Leave its arrays alone until `wait`.
    """

    def __init__(self, core: _core.Group, parent: Group | None = None) -> None:
        self._core = core
        self._calls: Calls = Calls(core, parent._calls if parent else None)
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
    def is_guest(self) -> bool:
        """A guest can only train with DiLoCo. Its rank is -1 and its size 0."""
        return self._core.is_guest

    @property
    def slot(self) -> int:
        """A number that stays with this peer's name. For seeds and data shards."""
        return self._core.slot

    @property
    def engine(self) -> str:
        return self._core.engine

    def allreduce(
        self, x: T, op: Op = "sum", *, out: T | None = None, **options: Unpack[Options]
    ) -> T:
        """Combines every peer's `x`. `out=x` works in place."""
        return self._calls.elementwise(Kind.allreduce, False, options, x, out, op)

    def reduce(
        self,
        x: T,
        root: int = 0,
        op: Op = "sum",
        *,
        out: T | None = None,
        **options: Unpack[Options],
    ) -> T | None:
        """As `allreduce` on rank `root`. The others get None, and their `out` stays as it is."""
        return self._calls.elementwise(Kind.reduce, False, options, x, out, op, root)

    def broadcast(
        self, x: T, root: int = 0, *, out: T | None = None, **options: Unpack[Options]
    ) -> T:
        """Gives the `x` of rank `root`. The others pass arrays of the same shapes and dtypes."""
        return self._calls.elementwise(Kind.broadcast, False, options, x, out, "sum", root)

    def allgather(self, x: Any, **options: Unpack[Options]) -> Any:
        """Joins every peer's `x` on axis 0, whose length may differ. Numbers give a vector."""
        return self._calls.reshaping(Kind.allgather, False, options, x)

    def reduce_scatter(self, x: T, op: Op = "sum", **options: Unpack[Options]) -> T:
        """Gives this rank's rows of what `allreduce` would, divided as by `numpy.array_split`."""
        return self._calls.reshaping(Kind.reduce_scatter, False, options, x, op)

    def alltoall(
        self, x: Any, splits: Sequence[int] | None = None, **options: Unpack[Options]
    ) -> Any:
        """Sends each rank its share of the rows, and joins what comes on axis 0.

        Rank r's share is `splits[r]` rows, and the result is then a pair: the array, and how many
        rows came from each rank. With no `splits`, shares are as in `reduce_scatter`.
        """
        return self._calls.reshaping(Kind.alltoall, False, options, x, "sum", splits)

    def broadcast_object(self, obj: Any, root: int = 0, *, timeout: float | None = None) -> Any:
        """Gives the root's `obj`: arrays, tensors, numbers, text, bytes and None, in dicts, lists,
        tuples and sets. Nothing is pickled, so any other class is a TypeError."""
        return _objects.broadcast(self, obj, root, timeout)

    def allgather_object(self, obj: Any, *, timeout: float | None = None) -> list[Any]:
        """Gives every peer's `obj`, by rank. It takes what `broadcast_object` does."""
        return _objects.allgather(self, obj, timeout)

    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once every peer has called it."""
        self._calls.barrier(False, timeout)

    def send(self, x: Any, to: int, tag: int = 0, **options: Unpack[Options]) -> None:
        """Returns once `x` may change again, which for a large one needs the receiver's help."""
        self._calls.send(False, options, x, to, tag)

    def recv(
        self, source: int, tag: int = 0, *, out: Any = None, timeout: float | None = None
    ) -> Any:
        """Gives the oldest message from that rank with that tag, in the form that it was sent."""
        return self._calls.recv(False, timeout, source, tag, out)

    def neighbor_allreduce(
        self,
        x: T,
        topology: Topology | None = None,
        *,
        step: int | None = None,
        self_weight: float | None = None,
        src_weights: Weights | None = None,
        dst_weights: Weights | None = None,
        two_level: bool = False,
        out: T | None = None,
        **options: Unpack[Options],
    ) -> T:
        """The weighted average of this peer's `x` and its in-neighbors'. Every peer calls it, and
        waits only for its own neighbors. A topology that varies needs `step`.

        In place of a topology, `src_weights` maps the ranks that this peer takes from to their
        weights, and `dst_weights` those that it gives to (by default the same) to factors. A list
        of ranks means equal weights, or factors of 1. `self_weight` is by default the rest of 1.

        With `two_level`, the graph is between hosts, each of which brings the mean of its peers.
        """
        neighbors = to_mix(topology, step, self_weight, src_weights, dst_weights, two_level)
        kind = Kind.neighbor_allreduce
        return self._calls.elementwise(kind, False, options, x, out, "sum", 0, neighbors)

    def neighbor_allgather(
        self,
        x: Any,
        topology: Topology | None = None,
        *,
        step: int | None = None,
        src_ranks: Iterable[int] | None = None,
        dst_ranks: Iterable[int] | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Joins the in-neighbors' `x` on axis 0, whose length may differ. They come in rank order,
        or in that of `src_ranks`. `dst_ranks` is by default the same."""
        neighbors = to_gather(topology, step, src_ranks, dst_ranks)
        kind = Kind.neighbor_allgather
        return self._calls.reshaping(kind, False, options, x, neighbors=neighbors)

    def allreduce_async(
        self, x: T, op: Op = "sum", *, out: T | None = None, **options: Unpack[Options]
    ) -> Handle[T]:
        return self._calls.elementwise(Kind.allreduce, True, options, x, out, op)

    def reduce_async(
        self,
        x: T,
        root: int = 0,
        op: Op = "sum",
        *,
        out: T | None = None,
        **options: Unpack[Options],
    ) -> Handle[T | None]:
        return self._calls.elementwise(Kind.reduce, True, options, x, out, op, root)

    def broadcast_async(
        self, x: T, root: int = 0, *, out: T | None = None, **options: Unpack[Options]
    ) -> Handle[T]:
        return self._calls.elementwise(Kind.broadcast, True, options, x, out, "sum", root)

    def allgather_async(self, x: Any, **options: Unpack[Options]) -> Handle[Any]:
        return self._calls.reshaping(Kind.allgather, True, options, x)

    def reduce_scatter_async(self, x: T, op: Op = "sum", **options: Unpack[Options]) -> Handle[T]:
        return self._calls.reshaping(Kind.reduce_scatter, True, options, x, op)

    def alltoall_async(
        self, x: Any, splits: Sequence[int] | None = None, **options: Unpack[Options]
    ) -> Handle[Any]:
        return self._calls.reshaping(Kind.alltoall, True, options, x, "sum", splits)

    def barrier_async(self, *, timeout: float | None = None) -> Handle[None]:
        return self._calls.barrier(True, timeout)

    def send_async(self, x: Any, to: int, tag: int = 0, **options: Unpack[Options]) -> Handle[None]:
        return self._calls.send(True, options, x, to, tag)

    def recv_async(
        self, source: int, tag: int = 0, *, out: Any = None, timeout: float | None = None
    ) -> Handle[Any]:
        return self._calls.recv(True, timeout, source, tag, out)

    def neighbor_allreduce_async(
        self,
        x: T,
        topology: Topology | None = None,
        *,
        step: int | None = None,
        self_weight: float | None = None,
        src_weights: Weights | None = None,
        dst_weights: Weights | None = None,
        two_level: bool = False,
        out: T | None = None,
        **options: Unpack[Options],
    ) -> Handle[T]:
        neighbors = to_mix(topology, step, self_weight, src_weights, dst_weights, two_level)
        kind = Kind.neighbor_allreduce
        return self._calls.elementwise(kind, True, options, x, out, "sum", 0, neighbors)

    def neighbor_allgather_async(
        self,
        x: Any,
        topology: Topology | None = None,
        *,
        step: int | None = None,
        src_ranks: Iterable[int] | None = None,
        dst_ranks: Iterable[int] | None = None,
        **options: Unpack[Options],
    ) -> Handle[Any]:
        neighbors = to_gather(topology, step, src_ranks, dst_ranks)
        kind = Kind.neighbor_allgather
        return self._calls.reshaping(kind, True, options, x, neighbors=neighbors)

    def split(
        self, color: int | None, key: int = 0, *, timeout: float | None = None
    ) -> Group | None:
        """A collective. Peers that give one color form a subgroup, ranked by `key` and then as
        here. One that gives None gets None.

        A subgroup's calls need only its own members. When the whole group heals, it drops those
        that were lost.
        """
        color = None if color is None else operator.index(color)
        core = self._core.split(color, operator.index(key), timeout)
        return None if core is None else Group(core, self)

    def subgroup(self, ranks: Iterable[int], label: str = "") -> Group:
        """The subgroup of these ranks, in this order. Only they call it, with one `label`, which
        tells it from others of the same members. It waits for none of them."""
        return Group(self._core.subgroup([operator.index(rank) for rank in ranks], label), self)

    def window(
        self, x: T, topology: Topology, zero: bool = False, *, timeout: float | None = None
    ) -> Window[T]:
        """A collective, which opens a window for arrays like `x`. Its buffers start as copies of
        `x`, or as `zero`. A topology that varies stands for its mean over a period."""
        return Window(self._core, x, topology, zero, timeout)

    def atomic(self, block: Callable[[], T]) -> T:
        """Runs `block` until every surviving peer has finished it in one view.

        An `out=` inside it is written only on commit, so the block can run again on the same input.
        """
        if sys.modules.get("tensorflow"):
            block = recorder().for_atomic(block)
        results: list[T] = []

        def attempt() -> None:
            results[:] = [block()]

        self._core.atomic(attempt)
        return results[0]

    def heal(self) -> None:
        """Once every live peer has called it: drops the lost and the messages that nobody has
        received, and admits those who wait."""
        self._core.heal()

    def close(self) -> None:
        """Leaves the group, and fails the calls that are not done. A program that ends without
        calling it leaves in the same way."""
        self._core.close()

    def __enter__(self) -> Group:
        self._blocks += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._blocks -= 1
        if self._blocks == 0:
            self.close()

    def __repr__(self) -> str:
        return f"<atoll.Group: {self.name!r}, rank {self.rank} of {self.size}>"


_open: Group | None = None
_lock = threading.Lock()
_spawned = threading.local()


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
    """Joins the invite's run; else the job of torchrun, mpirun or srun; else makes a group of one.

    Gives the process's open group if there is one. The first five options default to
    `ATOLL_INVITE`, `ATOLL_NAME`, `ATOLL_ENGINE`, `ATOLL_LISTEN` and `ATOLL_ADVERTISE`. `timeout` is
    how many seconds to wait for the invite's file, the coordinator and a job's other ranks.
    """
    if (own := getattr(_spawned, "group", None)) is not None:
        if invite or name or engine or listen or advertise or not shared_memory:
            raise ValueError(
                "inside spawn(), connect() gives the thread's group and takes no options"
            )
        return own
    core = _core.connect(
        os.fspath(invite or ""),
        name or "",
        engine or "",
        listen or "",
        advertise or "",
        timeout,
        shared_memory,
    )
    return keep_open(core)


def open_group() -> Group | None:
    """The one that `connect` would give at once."""
    return None if _open is None or _open._core.closed else _open


def keep_open(core: _core.Group) -> Group:
    global _open
    with _lock:
        if _open is None or not _open._core.is_same(core):
            _open = Group(core)
        return _open


def spawn(function: Callable[[Group], T], n: int) -> list[T]:
    """Runs `function(group)` on `n` threads, each a peer of one new group, and gives the results
    by slot. On those threads `connect` gives that group. Raises the error that came first."""
    results: dict[int, T] = {}
    threads: set[int] = set()
    groups: list[Group] = []

    def peer(core: _core.Group) -> None:
        group = _spawned.group = Group(core)
        # The core closes it, once an error is on record. A `with` in the function does not.
        group._blocks = 1
        groups.append(group)  # It holds the arrays of calls that are not done.
        threads.add(threading.get_ident())
        try:
            results[core.slot] = function(group)
        finally:
            threads.discard(threading.get_ident())

    def interrupt() -> None:
        for thread in list(threads):
            _core.interrupt_thread(thread)

    _core.spawn(peer, operator.index(n), interrupt)
    return [results[slot] for slot in range(n)]


@atexit.register
def _leave() -> None:
    if _open is not None:
        _open.close()
