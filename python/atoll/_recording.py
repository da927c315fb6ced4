"""The calls that TensorFlow has to see: those inside a `tf.function` or under a gradient tape."""

import functools
import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from atoll._core import Neighbors

T = TypeVar("T", bound=type)


@functools.cache
def recorder() -> Any:
    """Only for a program that has imported TensorFlow."""
    return importlib.import_module("atoll.tensorflow._calls")


def opaque(kind: T) -> T:
    """Keeps AutoGraph from rewriting the methods, and with them all that they call."""
    for method in filter(inspect.isfunction, vars(kind).values()):
        vars(method)["autograph_info__"] = None
    return kind


@dataclass
class LateNeighbors:
    """Neighbors that depend on tensors, whose values come when the graph runs."""

    make: Callable[..., Neighbors]
    tensors: list[Any]
    two_level: bool = False
