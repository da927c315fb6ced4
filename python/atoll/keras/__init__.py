"""Atoll for Keras 3, on TensorFlow, JAX or PyTorch."""

from atoll.keras.callbacks import DataParallel, DiLoCo, Gossip
from atoll.keras.metrics import AverageMetrics
from atoll.keras.optimizer import DistributedOptimizer, broadcast_variables

__all__ = [
    "AverageMetrics",
    "DataParallel",
    "DiLoCo",
    "DistributedOptimizer",
    "Gossip",
    "broadcast_variables",
]
