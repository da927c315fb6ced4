"""Atoll for PyTorch."""

from atoll.torch.diloco import DiLoCo

__all__ = ["DiLoCo"]
