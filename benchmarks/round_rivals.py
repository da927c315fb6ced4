"""A DiLoCo round in PyTorch over Gloo: as people write it, and tuned."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn

OUTER_LR, OUTER_MOMENTUM = 0.7, 0.9
PART_VALUES = 3 << 20


def recipe(model: nn.Module) -> Callable[[], None]:
    """One pseudo-gradient and one all-reduce for each tensor, as in OpenDiLoCo and torchft."""
    local = [p.detach() for p in model.parameters()]
    shared = [p.clone() for p in local]
    outer = torch.optim.SGD(shared, lr=OUTER_LR, momentum=OUTER_MOMENTUM, nesterov=True)

    def sync() -> None:
        for start, end in zip(shared, local, strict=True):
            start.grad = start - end
            dist.all_reduce(start.grad)
            start.grad /= dist.get_world_size()
        outer.step()
        outer.zero_grad()
        for start, end in zip(shared, local, strict=True):
            end.copy_(start)

    return sync


def flatten(model: nn.Module) -> Tensor:
    """Moves the model's parameters into one buffer, of which they become views."""
    flat = torch.empty(sum(p.numel() for p in model.parameters()))
    parts = torch.split(flat, [p.numel() for p in model.parameters()])
    for parameter, part in zip(model.parameters(), parts, strict=True):
        parameter.data = part.view_as(parameter).copy_(parameter.detach())
    return flat


def tuned(model: nn.Module) -> Callable[[], None]:
    """Each peer runs a fused outer step on its own part of each bucket, and allocates nothing.

    One all-reduce of a flat buffer with fused SGD comes close, and so do overlapping buckets of
    25 MiB. Buckets of a few MiB and `foreach=True` are slower.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    others = [(rank + offset) % size for offset in range(1, size)]
    buckets = [b.tensor_split(size) for b in torch.split(flatten(model), size * PART_VALUES)]
    shared = [parts[rank].clone() for parts in buckets]
    inboxes = {peer: torch.empty(PART_VALUES) for peer in others}
    outers = [
        torch.optim.SGD([start], OUTER_LR, OUTER_MOMENTUM, nesterov=True, fused=True)
        for start in shared
    ]

    def exchange(incoming: list[Tensor], outgoing: list[Tensor]) -> None:
        pending = [dist.irecv(part, peer) for part, peer in zip(incoming, others, strict=True)]
        pending += [dist.isend(part, peer) for part, peer in zip(outgoing, others, strict=True)]
        for work in pending:
            assert work is not None
            work.wait()

    def sync() -> None:
        for parts, start, outer in zip(buckets, shared, outers, strict=True):
            mine, theirs = parts[rank], [parts[peer] for peer in others]
            received = [inboxes[peer][: len(mine)] for peer in others]
            exchange(received, theirs)
            for part in received:
                mine += part
            start.grad = torch.sub(start, mine, alpha=1 / size, out=mine)
            outer.step()
            mine.copy_(start)
            exchange(theirs, [mine] * len(others))

    return sync


RIVALS = {"recipe": recipe, "tuned": tuned}
