"""Makes the peers' models and optimizers equal, for a loop that uses none of the strategies."""

from collections.abc import Iterable, Mapping

import torch
from torch.optim import Optimizer

from atoll.group import Group, connect
from atoll.torch._handover import match_layouts

Named = torch.nn.Module | Mapping[str, torch.Tensor] | Iterable[tuple[str, torch.Tensor]]


def broadcast_parameters(params: Named, root: int = 0, *, group: Group | None = None) -> None:
    """Overwrites a module's parameters and buffers, or the tensors of a `state_dict()` or of
    `named_parameters()`, with the root's."""
    named = dict(params.state_dict() if isinstance(params, torch.nn.Module) else params)
    # Tied tensors go once.
    seen: dict[object, str] = {}
    for name, tensor in named.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; send it with broadcast_object")
        view = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        seen.setdefault(view, name)
    tensors = {name: named[name] for name in seen.values()}
    (group or connect()).broadcast(tensors, root, out=tensors)


def broadcast_optimizer_state(
    optimizer: Optimizer, root: int = 0, *, group: Group | None = None
) -> None:
    """Gives every peer the root's settings and moments, also one that has taken no step yet."""
    group = group or connect()
    state = group.broadcast_object(optimizer.state_dict() if group.rank == root else None, root)
    if group.rank != root:
        optimizer.load_state_dict(state)
        match_layouts(optimizer)
