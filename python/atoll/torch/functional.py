"""Collectives that autograd sees through.

The gradients are those of the sum of all peers' losses. Each backward pass is a collective too, so
every peer must use each result in its loss, and either all inputs require a gradient or none.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast, overload

import numpy as np
import torch
from torch import Tensor

from atoll._neighbors import Weights, given_weights
from atoll.group import Compression, Group, Op, connect
from atoll.topology import Topology

Map = Callable[[Tensor], Tensor]

_transposes: weakref.WeakSet[Map] = weakref.WeakSet()


def in_a_graph() -> bool:
    """Whether a backward pass may yet call one of these."""
    return bool(_transposes)


class _Linear(torch.autograd.Function):
    """A linear map across the peers. Its `transpose` is made of these too, for higher orders."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, apply: Map, transpose: Map) -> Tensor:
        ctx.transpose = transpose
        return apply(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradients[0]), None, None


def _needs_gradient(x: Tensor) -> bool:
    if not isinstance(x, Tensor):
        raise TypeError(f"a differentiable collective takes one tensor, not {type(x).__name__}")
    return x.requires_grad and torch.is_grad_enabled()


def _linear(x: Tensor, apply: Map, transpose: Map) -> Tensor:
    if not _needs_gradient(x):
        return apply(x)
    _transposes.add(transpose)
    result: Tensor = _Linear.apply(x, apply, transpose)
    return result


def allreduce(
    x: Tensor, op: Op = "sum", *, compression: Compression = "none", group: Group | None = None
) -> Tensor:
    """With a gradient, "min", "max" and "prod" gather all inputs. Peers that tie share it."""
    peers = group or connect()
    if op in ("min", "max", "prod") and compression == "none" and _needs_gradient(x):
        stack = allgather(x[None], group=peers)
        return stack.prod(0) if op == "prod" else stack.amin(0) if op == "min" else stack.amax(0)
    return _linear(
        x,
        lambda x: peers.allreduce(x, op, compression=compression),
        lambda g: allreduce(g, op, compression=compression, group=peers),
    )


def broadcast(x: Tensor, root: int = 0, *, group: Group | None = None) -> Tensor:
    """The root's `x` gets the sum of the gradients, and the others' get zeros."""
    peers = group or connect()
    return _linear(x, lambda x: peers.broadcast(x, root), lambda g: reduce(g, root, group=peers))


def reduce(x: Tensor, root: int = 0, *, group: Group | None = None) -> Tensor:
    """The sum on the root. The others get zeros, which their losses must use too."""
    peers = group or connect()

    def apply(x: Tensor) -> Tensor:
        total = peers.reduce(x, root)
        return torch.zeros_like(x) if total is None else total

    return _linear(x, apply, lambda g: broadcast(g, root, group=peers))


def allgather(x: Tensor, *, group: Group | None = None) -> Tensor:
    """Joins on axis 0, whose length may differ by peer."""
    peers = group or connect()
    _needs_gradient(x)
    shape, rows = x.shape, list[int]()

    def apply(x: Tensor) -> Tensor:
        joined, counts = peers.allgather([x, len(x) if shape else 1])
        rows[:] = counts.tolist()
        return cast(Tensor, joined)

    def transpose(g: Tensor) -> Tensor:
        if len(set(rows)) == 1:
            return reduce_scatter(g, group=peers).reshape(shape)
        return alltoall(g, rows, group=peers)[0].reshape(len(rows), *shape).sum(0)

    return _linear(x, apply, transpose)


def reduce_scatter(x: Tensor, op: Op = "sum", *, group: Group | None = None) -> Tensor:
    """This rank's rows of what `allreduce` gives, divided as by `numpy.array_split`."""
    peers = group or connect()
    if op in ("min", "max", "prod") and _needs_gradient(x):
        return allreduce(x, op, group=peers).tensor_split(peers.size)[peers.rank]
    share = 1 / peers.size if op == "mean" else 1
    return _linear(
        x, lambda x: peers.reduce_scatter(x, op), lambda g: allgather(g * share, group=peers)
    )


@overload
def alltoall(x: Tensor, splits: None = None, *, group: Group | None = None) -> Tensor: ...
@overload
def alltoall(
    x: Tensor, splits: Sequence[int], *, group: Group | None = None
) -> tuple[Tensor, list[int]]: ...
def alltoall(
    x: Tensor, splits: Sequence[int] | None = None, *, group: Group | None = None
) -> Tensor | tuple[Tensor, list[int]]:
    """As `Group.alltoall`: with `splits`, it also gives how many rows came from each rank."""
    peers = group or connect()
    rows: list[int] = []

    def apply(x: Tensor) -> Tensor:
        shares = [len(part) for part in x.tensor_split(peers.size)] if splits is None else splits
        joined, rows[:] = peers.alltoall(x, shares)
        return cast(Tensor, joined)

    result = _linear(x, apply, lambda g: alltoall(g, rows, group=peers)[0])
    return result if splits is None else (result, rows.copy())


def neighbor_allreduce(
    x: Tensor,
    topology: Topology | None = None,
    *,
    step: int | None = None,
    self_weight: float | None = None,
    src_weights: Weights | None = None,
    dst_weights: Weights | None = None,
    group: Group | None = None,
) -> Tensor:
    """As `Group.neighbor_allreduce`. Gradients go back along the same edges."""
    peers = group or connect()
    own, taken, given = self_weight, _kept(src_weights), _kept(dst_weights)

    def apply(x: Tensor) -> Tensor:
        return peers.neighbor_allreduce(
            x, topology, step=step, self_weight=own, src_weights=taken, dst_weights=given
        )

    def transpose(g: Tensor) -> Tensor:
        if topology is None:
            weight, sources, destinations = given_weights(own, taken, given)
        else:
            rank, w = peers.rank, topology.matrix(peers.size, step or 0)
            weight = w[rank, rank]
            sources = [(int(j), 1.0) for j in np.flatnonzero(w[rank]) if j != rank]
            destinations = [(int(j), w[j, rank]) for j in np.flatnonzero(w[:, rank]) if j != rank]
        return neighbor_allreduce(
            g,
            self_weight=weight,
            src_weights=dict(destinations),
            dst_weights=dict(sources),
            group=peers,
        )

    return _linear(x, apply, transpose)


def neighbor_allgather(
    x: Tensor,
    topology: Topology | None = None,
    *,
    step: int | None = None,
    src_ranks: Iterable[int] | None = None,
    dst_ranks: Iterable[int] | None = None,
    group: Group | None = None,
) -> Tensor:
    """As `Group.neighbor_allgather`. Its backward pass waits for all peers."""
    peers = group or connect()
    _needs_gradient(x)
    shape, origins = x.shape, list[list[int]]()

    def apply(x: Tensor) -> Tensor:
        origin = np.array([[peers.rank, len(x) if shape else 1]])
        joined, theirs = peers.neighbor_allgather(
            [x, origin], topology, step=step, src_ranks=src_ranks, dst_ranks=dst_ranks
        )
        origins[:] = theirs.tolist()
        return cast(Tensor, joined)

    def transpose(g: Tensor) -> Tensor:
        slices = torch.split(g, [rows for _, rows in origins]) if origins else ()
        by_rank = {rank: part for (rank, _), part in zip(origins, slices, strict=True)}
        parts = [by_rank.get(rank, g[:0]) for rank in range(peers.size)]
        back, rows = alltoall(torch.cat(parts), [len(part) for part in parts], group=peers)
        return back.reshape(sum(count > 0 for count in rows), *shape).sum(0)

    return _linear(x, apply, transpose)


def _kept(weights: Weights | None) -> Any:
    """The caller may change or use up its own before the backward pass."""
    if weights is None:
        return None
    return dict(weights) if hasattr(weights, "keys") else list(weights)  # type: ignore[arg-type]
