"""Atoll for MXNet's Gluon."""

from atoll.mxnet.data_parallel import DataParallel
from atoll.mxnet.diloco import DiLoCo
from atoll.mxnet.gossip import Gossip

__all__ = ["DataParallel", "DiLoCo", "Gossip"]
