"""Windows: buffers that neighbors write while their owner does anything else."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar, cast

from atoll import _core
from atoll._calls import Operands
from atoll._tree import rebuild
from atoll.topology import Topology

T = TypeVar("T")
Weights = Mapping[int, float]


class Window(Generic[T]):
    """A buffer for each in-neighbor. `Group.window` opens one.

    Every call takes arrays like those that opened it, and is done with them when it returns. Only
    `get`, `flush` and `close` wait for other peers. An input with NaN or infinity raises ValueError
    and sends nothing. Ranks are the group's current ones.
    """

    def __init__(
        self, group: _core.Group, x: T, topology: Topology, zero: bool, timeout: float | None
    ) -> None:
        if not isinstance(topology, Topology):
            raise TypeError(
                f"window takes a topology such as atoll.topology.ring(), not {topology!r}"
            )
        given = Operands(x)
        # Results take this form, whatever the caller does to its own lists and dicts.
        self._like = Operands(rebuild(x, iter(given.leaves)))
        self._core = _core.Window.open(
            group, *_input(given), topology._core, bool(zero), _seconds(timeout)
        )

    def put(self, x: T, weights: Weights | None = None) -> None:
        """Replaces this peer's buffer at each out-neighbor with `x`; or at those in `weights`, with
        that multiple of it."""
        given = Operands(x)
        self._core.put(*_input(given), _factors(weights))

    def accumulate(self, x: T, weights: Weights | None = None) -> None:
        """As `put`, but it adds. What a neighbor can no longer take comes back in `collect`."""
        given = Operands(x)
        self._core.accumulate(*_input(given), _factors(weights))

    def get(self, *, timeout: float | None = None) -> list[int]:
        """Replaces each buffer with its neighbor's latest value: the input of `window` or `put`, or
        the result of `update` or `push_sum`. Gives the ranks that answered; the others are gone."""
        return self._core.get(_seconds(timeout))

    def update(self, x: T, weights: Weights | None = None, *, out: T | None = None) -> T:
        """The weighted average of `x` and the buffers, by default with the topology's weights.

        Unless `weights` has this peer's rank, `x` gets what they leave of 1. It also gets the
        weights of lost neighbors.
        """
        return self._mix(self._core.update, x, weights, out)

    def collect(self, *, out: T | None = None) -> T:
        """Gives the sum of the buffers and zeroes them, in one atomic step."""
        return self._read(None, out)

    def read(self, rank: int, *, out: T | None = None) -> T:
        """A copy of that in-neighbor's buffer."""
        return self._read(operator.index(rank), out)

    def push_sum(self, x: T, shares: Weights | None = None, *, out: T | None = None) -> T:
        """One step of push-sum, on a window with `zero=True`. `x` is this peer's estimate of the
        mean, and the result is the next.

        It takes in the buffers, and then gives `shares` of its weight away. By default it keeps as
        much as each out-neighbor gets.
        """
        return self._mix(self._core.push_sum, x, shares, out)

    @property
    def weight(self) -> float:
        """Push-sum's weight, which starts at 1. `collect` takes weight in too."""
        return self._core.weight()

    @property
    def versions(self) -> dict[int, int]:
        """By in-neighbor: how many writes have landed, those that a later one overtook included."""
        return {rank: version for rank, (version, _) in self._core.stamps().items()}

    @property
    def ages(self) -> dict[int, float]:
        """By in-neighbor: the seconds since a write last landed, or since its buffer was made."""
        return {rank: age for rank, (_, age) in self._core.stamps().items()}

    @property
    def in_neighbors(self) -> list[int]:
        return list(self._core.stamps())

    @property
    def out_neighbors(self) -> list[int]:
        return self._core.out_neighbors()

    @property
    def lost(self) -> list[int]:
        """The ranks, neighbors or not, that have died or left, and that `heal` would drop."""
        return self._core.lost()

    def flush(self, *, timeout: float | None = None) -> None:
        """Returns once each earlier write has landed, or its neighbor is gone."""
        self._core.flush(_seconds(timeout))

    def close(self, *, timeout: float | None = None) -> None:
        """Takes no more writes, delivers its own, and frees the buffers. Neighbors need not call it
        at the same time."""
        self._core.close(_seconds(timeout))

    def __enter__(self) -> Window[T]:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None:
            self.close()
        else:
            self._core.abandon()

    def _mix(self, call: Callable[..., None], x: T, weights: Weights | None, out: T | None) -> T:
        given = Operands(x)
        arrays, stream, form = _input(given)
        return _result(given, out, lambda to: call(arrays, to, stream, form, _factors(weights)))

    def _read(self, rank: int | None, out: T | None) -> T:
        like = copy.copy(self._like) if out is None else Operands(out)
        return _result(like, out, lambda to: self._core.read(rank, to, _stream(like), like.form))


def _stream(arrays: Operands) -> int:
    lane = arrays.lane(False)
    return lane.stream if lane else 0


def _input(x: Operands) -> tuple[list[Any], int, str]:
    """The core only borrows the arrays, so `x` must outlive the call."""
    return x.export(x.dense), _stream(x), x.form


def _result(like: Operands, out: T | None, write: Callable[[list[Any]], None]) -> T:
    if out is None:
        write(like.make())
        return cast(T, like.result())
    outs = like.targets(out)
    write(outs.export(outs.dense) if outs.direct() else outs.make())
    outs.take(outs.made or outs.dense)
    return out


def _factors(weights: Weights | None) -> dict[int, float] | None:
    if weights is None:
        return None
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict from rank to factor, not {type(weights).__name__}")
    return {operator.index(rank): float(factor) for rank, factor in weights.items()}


def _seconds(timeout: float | None) -> float | None:
    return None if timeout is None else float(timeout)
