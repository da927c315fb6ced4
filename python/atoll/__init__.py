"""Train one model on machines that are far apart or unreliable."""

import importlib
from typing import TYPE_CHECKING, Any

from atoll import faults, robust, topology
from atoll._calls import Handle
from atoll.data_parallel import DataParallel
from atoll.diloco import DiLoCo
from atoll.errors import Error, Mismatch, PeerLost, Refused, Timeout
from atoll.gossip import Gossip
from atoll.group import Group, connect, spawn
from atoll.run import Round
from atoll.window import Window

if TYPE_CHECKING:
    from atoll import keras as keras
    from atoll import lightning as lightning
    from atoll import mxnet as mxnet
    from atoll import tensorflow as tensorflow
    from atoll import torch as torch
    from atoll import transformers as transformers

__all__ = [
    "DataParallel",
    "DiLoCo",
    "Error",
    "Gossip",
    "Group",
    "Handle",
    "Mismatch",
    "PeerLost",
    "Refused",
    "Round",
    "Timeout",
    "Window",
    "connect",
    "faults",
    "robust",
    "spawn",
    "topology",
]


def __getattr__(name: str) -> Any:
    # These are slow to import, and PyTorch may not be installed.
    if name in ("keras", "lightning", "mxnet", "tensorflow", "torch", "transformers"):
        return importlib.import_module(f"atoll.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("atoll")
    raise AttributeError(f"module 'atoll' has no attribute {name!r}")
