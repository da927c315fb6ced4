"""What differs between the back ends of Keras. Each has a module that mirrors this one."""

import contextlib
import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from atoll.errors import Error

Apply = Callable[[Sequence[Any], Sequence[Any]], object]

TWICE = (
    "the optimizer was applied twice to a variable in one step. In a loop of your own, call "
    "run.step() after each"
)
STALE = "this function was traced inside a data-parallel run that has ended; trace it anew"


class Inbox(ABC):
    """Takes an optimizer's gradients out of a training step, which may be compiled, and applies
    their means after it. So no graph waits for a peer, and a round sees a model at rest.

    Indices are those of the optimizer's variables.
    """

    def __init__(self, optimizer: Any, apply: Apply) -> None:
        self._optimizer = optimizer
        self._variables = list(optimizer._trainable_variables)
        self._apply = apply
        self._given: dict[int, Any] = {}
        self.is_open = False

    def set_open(self, is_open: bool) -> None:
        self.is_open = is_open
        self._given = {}

    @abstractmethod
    def give(self, gradients: Mapping[int, Any]) -> None:
        """Inside the step, when it runs or is traced."""

    def take(self) -> dict[int, Any]:
        """Those that the step gave, as dense arrays that the core may write to."""
        given, self._given = self._given, {}
        return given

    @abstractmethod
    def apply(self, means: Mapping[int, Any], compiled: bool) -> None:
        """It may keep the arrays."""

    def _keep(self, copies: Mapping[int, Any]) -> None:
        if not self.is_open:
            raise Error(STALE)
        if self._given.keys() & copies.keys():
            raise Error(TWICE)
        self._given.update(copies)

    def _apply_tensors(self, means: Mapping[int, Any]) -> None:
        self._apply(list(means.values()), [self._variables[index] for index in means])


class Backend(ABC):
    inbox: type[Inbox]

    @abstractmethod
    def read(self, variable: Any, last: Any) -> Any:
        """Its values as a dense array that the core may write to: `last` again, unless None."""

    @abstractmethod
    def write(self, variable: Any, dense: Any) -> None:
        """It does not keep the array."""

    @abstractmethod
    def zeros(self, variable: Any) -> Any:
        """A dense array like it."""

    def without_gradients(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def uncompiled(self, function: Callable[..., Any]) -> Any:
        """For a compiler that reads Python's code, and would follow it into Atoll's."""
        return function

    def through(self, collective: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> Any:
        """Makes an elementwise call from inside a step."""
        return collective(tensors)


@functools.cache
def backend() -> Backend:
    if (name := keras.config.backend()) not in ("tensorflow", "jax", "torch"):
        raise Error(f"Atoll trains with Keras on tensorflow, jax or torch, not on {name}")
    found: Backend = importlib.import_module(f"atoll.keras._{name}").BACKEND
    return found
