"""Atoll for TensorFlow's own loops. A group's calls take its tensors without this module."""

from atoll.tensorflow._graph import unwrap_errors
from atoll.tensorflow.training import DistributedGradientTape, broadcast_variables

__all__ = ["DistributedGradientTape", "broadcast_variables", "unwrap_errors"]
