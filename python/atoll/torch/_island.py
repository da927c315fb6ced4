"""A group of torch.distributed as one peer."""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from atoll import _core
from atoll import group as groups
from atoll._checkpoints import Exported
from atoll.errors import Error
from atoll.group import Group
from atoll.torch._handover import Handover
from atoll.torch._state import ModelState

_LONGEST_TEXT = 4096


def _allgather(ranks: dist.ProcessGroup, text: str) -> list[str]:
    """As bytes, since PyTorch would unpickle an object."""
    on_cpu = "gloo" in dist.get_backend(ranks) or not torch.cuda.is_available()
    padded = bytearray(text.encode().ljust(_LONGEST_TEXT)[:_LONGEST_TEXT])
    own = torch.frombuffer(padded, dtype=torch.uint8).to("cpu" if on_cpu else "cuda")
    everyones = [torch.empty_like(own) for _ in range(ranks.size())]
    dist.all_gather(everyones, own, ranks)
    return [one.cpu().numpy().tobytes().decode().rstrip() for one in everyones]


def _among_islands(members: list[int]) -> tuple[int, int]:
    """This island's number, and how many the job has. With an invite, that does not matter."""
    world = dist.group.WORLD
    if world is None or len(members) == world.size() or os.environ.get("ATOLL_INVITE"):
        return 0, 1
    firsts = sorted(set(map(int, _allgather(world, str(members[0])))))
    return firsts.index(members[0]), len(firsts)


class _OtherRanksGroup(Group):
    """To the core it is a group of one, whose collectives would mislead."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in ("name", "slot"):
            return super().__getattribute__(name)
        raise Error(f"only an island's first rank is in the run's group, so it alone has {name}")


class Island:
    def __init__(
        self, ranks: dist.ProcessGroup, model: torch.nn.Module, optimizers: Sequence[Optimizer]
    ) -> None:
        if not isinstance(ranks, dist.ProcessGroup):
            raise TypeError(
                "island must be a process group that this process is in, such as "
                f"torch.distributed.group.WORLD, not {ranks!r}"
            )
        if any(isinstance(one, FullyShardedDataParallel) for one in model.modules()):
            raise TypeError("an island takes FSDP2's fully_shard, not FullyShardedDataParallel")
        self._ranks = ranks
        self._optimizers = optimizers
        inner = getattr(model, "_orig_mod", model)
        self.model = inner.module if isinstance(inner, DistributedDataParallel) else model

    def connect(self, group: Group | None) -> Group:
        """A collective, in which only the first rank connects."""
        gather = partial(_allgather, self._ranks)
        members = dist.get_process_group_ranks(self._ranks)
        group = group or groups.open_group()
        connected = [bool(one) for one in gather("yes" if group else "")]
        if any(connected[1:]):
            raise ValueError(
                f"rank {connected.index(True, 1)} of this island has connected, and only its first "
                "rank may. Leave out group= and atoll.connect() on the others"
            )
        among = (0, 1) if connected[0] else _among_islands(members)
        name = os.environ.get("ATOLL_NAME", "")
        if name and len(members) < dist.get_world_size() and os.environ.get("ATOLL_INVITE"):
            name += f"-{members[0]}"

        def connect() -> _core.Group:
            nonlocal group
            group = group or groups.keep_open(_core.connect_among(name, *among))
            return group._core

        self.core = _core.Island(self._ranks.rank(), self._ranks.size(), gather, connect)
        return group or _OtherRanksGroup(self.core.group)

    def handover(self, plain: Handover) -> Handover:
        return IslandHandover(plain._optimizers, plain._scheduled, plain._strict)

    def state(self, run: _core.DiLoCo) -> ModelState:
        """It also tells the run where this rank's shards lie."""
        try:
            state = IslandState(self.model, self._optimizers)
            for name, (whole, offset) in state.shards().items():
                run.set_shard(name, whole, offset)
            state.locate()
        except BaseException:
            self.core.fail()
            raise
        return state


class IslandState(ModelState):
    """This rank's shards, under the names that a plain peer's tensors have."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model = model
        self._sharded = [one for one in model.modules() if isinstance(one, FSDPModule)]
        self._reshard()
        super().__init__(model, optimizers)

    def _reshard(self) -> None:
        """A forward pass with no backward leaves whole copies in the shards' places."""
        for module in self._sharded:
            module.reshard()

    def shards(self) -> dict[str, tuple[list[int], list[int]]]:
        """The shape of each sharded tensor, and where this rank's part starts."""
        found = {}
        for entry in self._entries:
            if not isinstance(tensor := entry.find(), DTensor):
                continue
            if any(type(one) not in (Shard, Replicate) for one in tensor.placements):
                raise TypeError(
                    f"{entry.name} is placed as {tensor.placements}, and an island takes only "
                    "Shard and Replicate"
                )
            _, offset = compute_local_shape_and_global_offset(
                tensor.shape, tensor.device_mesh, tensor.placements
            )
            found[entry.name] = list(tensor.shape), list(offset or [0] * tensor.dim())
        return found

    def exported(self, model: torch.nn.Module) -> list[Exported]:
        return super().exported(self._model)

    def locate(self) -> list[tuple[Any, int]]:
        self._reshard()
        return super().locate()

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        return _local(tensor)


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


class IslandHandover(Handover):
    """Saves this rank's shards of the optimizers' state."""

    def _layout(self) -> list[str]:
        return [
            f"{tuple(p.device_mesh.shape)} {p.placements}" if isinstance(p, DTensor) else ""
            for optimizer in self._optimizers
            for p in _parameters_of(optimizer)
        ]

    def _state_of(self, optimizer: Optimizer) -> dict[str, Any]:
        whole = optimizer.state_dict()
        parameters = _parameters_of(optimizer)
        state: dict[int, Any] = {}
        sharded = []
        for index, values in whole["state"].items():
            state[index] = dict(values)
            for key, value in values.items():
                if not isinstance(value, DTensor):
                    continue
                if any(type(one) not in (Shard, Replicate) for one in value.placements):
                    raise Error(f"the optimizer's {key} is placed as {value.placements}")
                axes = [one.dim if isinstance(one, Shard) else None for one in value.placements]
                if value.device_mesh != getattr(parameters[index], "device_mesh", None):
                    raise Error(f"the optimizer's {key} is not on its parameter's mesh")
                sharded.append((index, key, axes, list(value.shape)))
                state[index][key] = _local(value)
        return {**whole, "state": state, "sharded": sharded, "layout": self._layout()}

    def _load_optimizer(self, optimizer: Optimizer, theirs: dict[str, Any]) -> None:
        if theirs.pop("layout") != self._layout():
            _core.warn("the checkpoint's optimizer was sharded another way, so it starts afresh")
            return
        parameters = _parameters_of(optimizer)
        for index, key, axes, shape in theirs.pop("sharded"):
            theirs["state"][index][key] = DTensor.from_local(
                theirs["state"][index][key].to(parameters[index].device),
                parameters[index].device_mesh,
                [Replicate() if axis is None else Shard(axis) for axis in axes],
                shape=torch.Size(shape),
                stride=torch.empty(shape, device="meta").stride(),
            )
        super()._load_optimizer(optimizer, theirs)


def _parameters_of(optimizer: Optimizer) -> list[Any]:
    return [p for group in optimizer.param_groups for p in group["params"]]
