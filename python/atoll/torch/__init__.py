"""Atoll for PyTorch."""

from atoll.torch.adaptive_sum import Adasum, adasum
from atoll.torch.data_parallel import DataParallel
from atoll.torch.diloco import DiLoCo
from atoll.torch.functional import (
    allgather,
    allreduce,
    alltoall,
    broadcast,
    neighbor_allgather,
    neighbor_allreduce,
    reduce,
    reduce_scatter,
)
from atoll.torch.gossip import Gossip
from atoll.torch.replicas import broadcast_optimizer_state, broadcast_parameters
from atoll.torch.sync_batch_norm import SyncBatchNorm

__all__ = [
    "Adasum",
    "DataParallel",
    "DiLoCo",
    "Gossip",
    "SyncBatchNorm",
    "adasum",
    "allgather",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_optimizer_state",
    "broadcast_parameters",
    "neighbor_allgather",
    "neighbor_allreduce",
    "reduce",
    "reduce_scatter",
]
