"""Gossip in every framework, and for parameters that are plain arrays."""

from collections.abc import Callable
from typing import Any, Literal

from atoll import _core
from atoll._array_run import LocalArrayRun
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.group import Compression, Group
from atoll.robust import Rule
from atoll.run import (
    Round,
    Run,
    check_checkpoints,
    check_compression,
    check_pace,
    round_of,
    whole_number,
)
from atoll.topology import Topology, one_peer

Method = Literal[
    "adapt-while-combine",
    "adapt-then-combine",
    "exact-diffusion",
    "gradient-tracking",
    "push-sum",
    "diloco",
]


class GossipRun(Run):
    """A round is a mean over all peers. There is one when a peer comes, goes or saves."""

    _core: _core.Gossip

    def __init__(
        self,
        *,
        topology: Topology | None,
        method: Method | None,
        sync_every: int | None,
        average_every: int | None,
        compression: Compression,
        outer_lr: float | None,
        outer_momentum: float | None,
        outer_warmup: int | Literal["auto"],
        quorum: int | None,
        grace: Seconds | Literal["auto"] | None,
        defense: Rule | None,
        transform: Transform | None,
        checkpoint: Folder | None,
        checkpoint_every: Seconds | None,
        checkpoint_keep: int | None,
        on_round: Callable[[Any], object] | None,
        group: Group | None,
    ) -> None:
        if topology is None:
            topology = one_peer()
        if not isinstance(topology, Topology):
            raise TypeError(f"topology must be one such as atoll.topology.ring(), not {topology!r}")
        if not isinstance(method, str | None):
            raise TypeError(f"method must be a name, such as 'push-sum', not {method!r}")
        settings = (
            topology._core,
            method,
            None if sync_every is None else whole_number("sync_every", sync_every),
            None if average_every is None else whole_number("average_every", average_every),
            check_compression(compression),
            None if outer_lr is None else float(outer_lr),
            None if outer_momentum is None else float(outer_momentum),
            None if outer_warmup == "auto" else whole_number("outer_warmup", outer_warmup),
            *check_pace(quorum, grace),
        )
        checkpoints = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.Gossip(core, *settings), on_round, group, checkpoints)
        self._defend(defense, transform)

    @property
    def last_exchange(self) -> Round | None:
        """What this peer made of its neighbors' parameters last. It has no metrics."""
        return round_of(self._core.last_exchange)


class Gossip(LocalArrayRun, GossipRun):
    """Gossip on an array, or on a nested list, tuple or dict of arrays.

        with atoll.Gossip(params, topology=atoll.topology.ring()) as run:
            params = run.params
            for step in run.steps(10_000):
                params = run.step(local_update(params))
        params = run.params

    It writes in place only to arrays that came from `params` or `step` and were passed back.
    """

    def __init__(
        self,
        params: Any,
        *,
        state: Any = None,
        topology: Topology | None = None,
        method: Method | None = None,
        sync_every: int | None = None,
        average_every: int | None = None,
        compression: Compression = "none",
        outer_lr: float | None = None,
        outer_momentum: float | None = None,
        outer_warmup: int | Literal["auto"] = "auto",
        quorum: int | None = None,
        grace: Seconds | Literal["auto"] | None = "auto",
        defense: Rule | None = None,
        transform: Transform | None = None,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        on_round: Callable[["Gossip"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_params(params, state)
        super().__init__(
            topology=topology,
            method=method,
            sync_every=sync_every,
            average_every=average_every,
            compression=compression,
            outer_lr=outer_lr,
            outer_momentum=outer_momentum,
            outer_warmup=outer_warmup,
            quorum=quorum,
            grace=grace,
            defense=defense,
            transform=transform,
            checkpoint=checkpoint,
            checkpoint_every=checkpoint_every,
            checkpoint_keep=checkpoint_keep,
            on_round=on_round,
            group=group,
        )
