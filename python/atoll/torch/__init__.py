"""Atoll for PyTorch."""

from atoll.torch.data_parallel import DataParallel
from atoll.torch.diloco import DiLoCo
from atoll.torch.gossip import Gossip

__all__ = ["DataParallel", "DiLoCo", "Gossip"]
