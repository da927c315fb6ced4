"""Atoll for PyTorch."""

from atoll.torch.data_parallel import DataParallel
from atoll.torch.diloco import DiLoCo

__all__ = ["DataParallel", "DiLoCo"]
