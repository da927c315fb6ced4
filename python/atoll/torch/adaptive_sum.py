"""Adasum (Maleki et al., arXiv 2006.02924): it adds updates that are orthogonal, and averages
those that are parallel."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from atoll.group import Compression, Group, connect
from atoll.torch.replicas import broadcast_optimizer_state, broadcast_parameters


def adasum(
    tensors: Sequence[Tensor], *, compression: Compression = "none", group: Group | None = None
) -> list[Tensor]:
    """Combines each tensor with the other peers', for any number of peers. It sends as many bytes
    as an all-reduce: each peer gets one share of all inputs, and returns that of the result."""
    group = group or connect()
    if isinstance(tensors, Tensor) or not all(one.is_floating_point() for one in tensors):
        raise TypeError("adasum takes a list of floating tensors")
    if not tensors:
        return []
    flat = [one.detach().reshape(-1) for one in tensors]
    shares = group.alltoall(flat, compression=compression)
    shares = [share.view(group.size, len(share) // group.size) for share in shares]
    grams = torch.stack([(wide @ wide.T).cpu() for wide in map(Tensor.double, shares)])
    weights = [torch.from_numpy(_weights(gram)) for gram in group.allreduce(grams.numpy())]
    mixed = [
        (weight.to(share.device) @ share.double()).to(share.dtype)
        for weight, share in zip(weights, shares, strict=True)
    ]
    joined = group.allgather(mixed, compression=compression)
    return [result.view(one.shape) for result, one in zip(joined, tensors, strict=True)]


def _weights(gram: Any) -> Any:
    """Each peer's factor in the result. Neighbors in rank pair up, and then their results do."""
    level = list(np.eye(len(gram)))
    while len(level) > 1:
        pairs = [_pair(a, b, gram) for a, b in zip(level[::2], level[1::2], strict=False)]
        level = pairs + level[2 * len(pairs) :]
    return level[0]


def _pair(a: Any, b: Any, gram: Any) -> Any:
    dot = a @ gram @ b
    return sum(v * (1 - dot / (2 * norm) if (norm := v @ gram @ v) > 0 else 1) for v in (a, b))


class Adasum:
    """Makes every `optimizer.step()` apply the Adasum of the steps that the peers took.

        with atoll.torch.Adasum(model, optimizer):
            ...

    Entering gives every peer rank 0's model and optimizer state. All must take the same number of
    steps, and a peer that is lost raises PeerLost on the others.
    """

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer,
        *,
        compression: Compression = "none",
        group: Group | None = None,
    ) -> None:
        self.group = group or connect()
        self._model, self._optimizer, self._compression = model, optimizer, compression
        self._starts: dict[Tensor, Tensor] = {}

    def __enter__(self) -> "Adasum":
        broadcast_parameters(self._model, group=self.group)
        broadcast_optimizer_state(self._optimizer, group=self.group)
        self._hooks = [
            self._optimizer.register_step_pre_hook(self._before_step),
            self._optimizer.register_step_post_hook(self._after_step),
        ]
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        parameters = (one for group in optimizer.param_groups for one in group["params"])
        self._starts = {one: one.detach().clone() for one in parameters if one.requires_grad}

    def _after_step(self, *_: object) -> None:
        # An optimizer that calls its base class's step() runs the hooks twice.
        starts, self._starts = self._starts, {}
        with torch.no_grad():
            own = [parameter - start for parameter, start in starts.items()]
            steps = adasum(own, compression=self._compression, group=self.group)
            for (parameter, start), step in zip(starts.items(), steps, strict=True):
                torch.add(start, step, out=parameter)
