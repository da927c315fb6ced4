"""Graphs with mixing weights. One step of mixing is `y[i] = sum(W[i, j] * x[j])`.

    y = group.neighbor_allreduce(x, atoll.topology.ring())

The built-in ones fit any number of peers, and keep the peers' mean at every step.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from atoll import _core

__all__ = [
    "Topology",
    "exponential",
    "from_function",
    "from_matrix",
    "from_networkx",
    "full",
    "inner_outer",
    "mesh",
    "one_peer",
    "ring",
    "star",
]


class Topology:
    """Made by this module's functions. Its methods raise ValueError for a number of peers that it
    does not fit."""

    def __init__(self, kind: str, *arguments: Any) -> None:
        self._core: _core.Topology = getattr(_core.Topology, kind)(*arguments)
        self._recipe = (kind, *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Topology, self._recipe

    def __repr__(self) -> str:
        return self._core.description()

    @property
    def size(self) -> int | None:
        """The one number of peers that it fits, or None if it fits any."""
        return self._core.size() or None

    def matrix(self, n: int, step: int = 0) -> NDArray[np.float64]:
        return np.array(self._core.matrix(_whole("n", n, 31), _whole("step", step)))

    def period(self, n: int) -> int | None:
        """After how many steps it repeats: 1 if it is static, and None if that is not known."""
        return self._core.period(_whole("n", n, 31)) or None

    def in_neighbors(self, rank: int, n: int, step: int = 0) -> list[int]:
        """The other ranks whose values `rank` takes, in rising order."""
        return [other for other, _ in self._at(rank, n, step)[1]]

    def out_neighbors(self, rank: int, n: int, step: int = 0) -> list[int]:
        """The other ranks that take the values of `rank`, in rising order."""
        return [other for other, _ in self._at(rank, n, step)[2]]

    def spectral_gap(self, n: int) -> float:
        """The share of the peers' disagreement that a step removes in the long run. For a static
        graph, that is 1 less the second largest magnitude of W's eigenvalues."""
        return self._core.spectral_gap(_whole("n", n, 31))

    def is_symmetric(self, n: int) -> bool:
        return self._core.is_symmetric(_whole("n", n, 31))

    def is_doubly_stochastic(self, n: int) -> bool:
        """Whether columns sum to 1 as rows do. If not, peers agree on a weighted mean."""
        return self._core.is_doubly_stochastic(_whole("n", n, 31))

    def among(self, ranks: Iterable[int]) -> "Topology":
        """What is left of a graph of one size when only these ranks are. Paths through the others
        become edges. One that fits any size stays as it is."""
        if self.size is None:
            return self
        left = self._core.among([_whole("a rank", rank, 31) for rank in ranks])
        return from_matrix(left.matrix(left.size(), 0))

    def _at(self, rank: int, n: int, step: int) -> tuple[Any, ...]:
        return self._core.at(_whole("rank", rank, 31), _whole("n", n, 31), _whole("step", step))


def ring(*, directed: bool = False) -> Topology:
    """Equal weights over a peer and the ranks before and after it; if `directed`, only before."""
    return Topology("ring", bool(directed))


def exponential(*, one_peer: bool = False) -> Topology:
    """Equal weights over rank r and ranks r - 1, r - 2, r - 4 and so on. With `one_peer`, a peer
    takes half from one of those a step, in turn."""
    return Topology("exponential", bool(one_peer))


def one_peer() -> Topology:
    """At most one partner a step, and the exact mean after a period, for any number of peers."""
    return Topology("one_peer")


def inner_outer(hosts: int, per_host: int) -> Topology:
    """For so many hosts, each with `per_host` ranks in a row. At each step one peer of each host,
    in turn, takes half from another host, and the rest take half from each other."""
    if min(_whole("hosts", hosts), _whole("per_host", per_host)) < 2 or per_host == 2:
        raise ValueError("inner_outer needs at least 2 hosts, with at least 3 peers each")
    outer, inner = (hosts - 1).bit_length(), (per_host - 2).bit_length()
    turns = math.lcm(outer, inner)
    return from_function(functools.partial(_inner_outer, hosts, per_host), per_host * turns)


def _inner_outer(hosts: int, per_host: int, n: int, step: int) -> NDArray[np.float64]:
    if n != hosts * per_host:
        raise ValueError(f"inner_outer({hosts}, {per_host}) does not fit {n} peers")
    turn, out = divmod(step, per_host)
    sources = np.arange(n).reshape(hosts, per_host)
    rest = np.arange(per_host) != out
    sources[:, out] = np.roll(sources[:, out], 2 ** (turn % (hosts - 1).bit_length()))
    sources[:, rest] = np.roll(sources[:, rest], 2 ** (turn % (per_host - 2).bit_length()), 1)
    return (np.eye(n) + np.eye(n)[sources.ravel()]) / 2


def mesh() -> Topology:
    """The squarest grid that the peers fill, with Metropolis weights."""
    return Topology("mesh")


def star() -> Topology:
    """Rank 0 in the middle, with Metropolis weights."""
    return Topology("star")


def full() -> Topology:
    return Topology("full")


def from_matrix(w: ArrayLike) -> Topology:
    """Raises ValueError, with the reason, if mixing by `w` does not lead to consensus."""
    return Topology("from_matrix", _rows(w))


def from_networkx(g: Any, *, weight: str | None = "weight") -> Topology:
    """Values flow along the edges. Nodes 0 to n - 1 are those ranks; other nodes are ranked in the
    graph's order.

    `weight` names the edges' attribute. If no node takes more than 1 in all, and some node keeps a
    share of its own, those are the mixing weights. Any other graph gets Metropolis weights."""
    if not hasattr(g, "is_directed"):
        raise TypeError(f"from_networkx takes a NetworkX graph, not {type(g).__name__}")
    nodes = list(g.nodes)
    if set(nodes) == set(range(len(nodes))):
        nodes.sort()
    ranks = {node: rank for rank, node in enumerate(nodes)}
    arcs = [(ranks[u], ranks[v], float(data.get(weight, 1))) for u, v, data in g.edges(data=True)]
    if not g.is_directed():
        arcs += [(v, u, share) for u, v, share in arcs if u != v]
    return Topology("from_arcs", len(nodes), arcs)


def from_function(fn: Callable[[int, int], ArrayLike], period: int | None = None) -> Topology:
    """`fn(n, step)` gives W. It must give the same on every peer and at every call, and may run on
    any thread. Only with a `period` can steps that never reach consensus be refused."""
    if not callable(fn):
        raise TypeError(f"from_function takes a function of (n, step), not {type(fn).__name__}")
    if period is not None and _whole("period", period) < 1:
        raise ValueError(f"period must be at least 1, or None, not {period}")
    return Topology("from_function", _Rows(fn), period or 0)


class _Rows:
    """Unlike a closure, this can be pickled."""

    def __init__(self, function: Callable[[int, int], ArrayLike]) -> None:
        self._function = function

    def __call__(self, n: int, step: int) -> list[list[float]]:
        return _rows(self._function(n, step))


def _rows(w: Any) -> list[list[float]]:
    w = w.toarray() if hasattr(w, "toarray") else w
    try:
        matrix = np.asarray(w.tolist() if hasattr(w, "tolist") else w, np.float64)
    except (TypeError, ValueError) as error:
        raise ValueError(f"the weights must be a square matrix of real numbers: {error}") from None
    if matrix.ndim != 2:
        raise ValueError(f"the weights must be a square matrix, not of shape {matrix.shape}")
    rows: list[list[float]] = matrix.tolist()
    return rows


def _whole(name: str, value: int, bits: int = 63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None
    if number.bit_length() > bits:
        raise ValueError(f"{name} is out of range: {number}")
    return number
