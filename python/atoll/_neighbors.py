"""The arguments of the neighbor operations, as the core takes them."""

import sys
from collections.abc import Iterable, Mapping
from functools import partial
from typing import cast

from atoll._core import Neighbors
from atoll._recording import LateNeighbors, recorder
from atoll.topology import Topology, _whole

Weights = Mapping[int, float] | Iterable[int]


def to_mix(
    topology: Topology | None,
    step: int | None,
    own: float | None,
    sources: Weights | None,
    destinations: Weights | None,
    two_level: bool,
) -> Neighbors:
    if own is None and sources is None and destinations is None:
        neighbors = _of_topology(topology, step, "src_weights")
    else:
        _refuse_both(topology, step, "self_weight, src_weights and dst_weights")
        neighbors = Neighbors.given(*given_weights(own, sources, destinations))
    if two_level:
        neighbors.two_level = True
    return neighbors


def given_weights(
    own: float | None, sources: Weights | None, destinations: Weights | None
) -> tuple[float, list[tuple[int, float]], list[tuple[int, float]]]:
    """With their defaults filled in."""
    taken = _edges(sources)
    if not isinstance(sources, Mapping):
        share = 1 / (len(taken) + 1) if own is None else (1 - float(own)) / max(len(taken), 1)
        taken = [(rank, share) for rank, _ in taken]
    given = _edges([rank for rank, _ in taken] if destinations is None else destinations)
    rest = 1 - sum(weight for _, weight in taken)
    return rest if own is None else float(own), taken, given


def to_gather(
    topology: Topology | None,
    step: int | None,
    sources: Iterable[int] | None,
    destinations: Iterable[int] | None,
) -> Neighbors:
    if sources is None and destinations is None:
        return _of_topology(topology, step, "src_ranks")
    _refuse_both(topology, step, "src_ranks and dst_ranks")
    taken = _edges(None if sources is None else list(sources))
    return Neighbors.given(1, taken, taken if destinations is None else _edges(list(destinations)))


def _of_topology(topology: object, step: int | None, otherwise: str) -> Neighbors:
    if not isinstance(topology, Topology):
        raise TypeError(
            f"the call needs a topology, such as atoll.topology.ring(), or {otherwise}; "
            f"it got {topology!r}"
        )
    if step is not None and sys.modules.get("tensorflow") and recorder().is_tracing():
        late = LateNeighbors(partial(_of_topology, topology, otherwise=otherwise), [step])
        return cast(Neighbors, late)
    return Neighbors(topology._core, None if step is None else _whole("step", step))


def _refuse_both(topology: object, step: object, names: str) -> None:
    if topology is not None or step is not None:
        raise ValueError(
            f"{names} take the place of a topology and its step; give one or the other"
        )


def _edges(weights: Weights | None) -> list[tuple[int, float]]:
    """A rank with no weight gets 1."""
    if weights is None:
        return []
    pairs = weights.items() if isinstance(weights, Mapping) else ((rank, 1) for rank in weights)
    return [(_whole("a rank", rank, 31), float(weight)) for rank, weight in pairs]
