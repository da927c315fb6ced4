"""Keras on JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import keras
import numpy as np
from jax.experimental import io_callback

from atoll._jax import JAX
from atoll.keras._backend import Apply, Inbox
from atoll.keras._hosted import HostedBackend, copy


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


class JaxInbox(Inbox):
    def __init__(self, optimizer: Any, apply: Apply) -> None:
        super().__init__(optimizer, apply)
        self._state = [*self._variables, *optimizer.variables]
        self._update = jax.jit(self._updated)
        self._failure: Exception | None = None

    def give(self, gradients: Mapping[int, Any]) -> None:
        cast = {i: one.astype(self._variables[i].dtype) for i, one in gradients.items()}
        if _is_traced(cast):
            io_callback(self._receive, None, cast)
        else:
            self._receive(cast)

    def _receive(self, gradients: Mapping[int, Any]) -> None:
        try:
            self._keep({i: copy(JAX, np.asarray(one)) for i, one in gradients.items()})
        except Exception as error:
            if not self.is_open:
                raise
            self._failure = error  # JAX would raise it at every later barrier.

    def take(self) -> dict[int, Any]:
        jax.effects_barrier()
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure
        return super().take()

    def apply(self, means: Mapping[int, Any], compiled: bool) -> None:
        tensors = {i: JAX.present(mean, self._variables[i].value) for i, mean in means.items()}
        values = self._update([variable.value for variable in self._state], tensors)
        for variable, value in zip(self._state, values, strict=True):
            variable.assign(value)

    def _updated(self, values: list[Any], means: Mapping[int, Any]) -> list[Any]:
        with keras.StatelessScope(list(zip(self._state, values, strict=True))) as scope:
            self._apply_tensors(means)
        return [scope.get_current_value(variable) for variable in self._state]


class JaxBackend(HostedBackend):
    inbox = JaxInbox
    framework = JAX

    def through(self, collective: Callable[[list[Any]], list[Any]], tensors: list[Any]) -> Any:
        if not _is_traced(tensors):
            return collective(tensors)
        return io_callback(
            lambda arrays: collective(jax.tree.map(np.asarray, arrays)),
            jax.tree.map(lambda one: jax.ShapeDtypeStruct(one.shape, one.dtype), tensors),
            tensors,
            ordered=True,
        )


BACKEND = JaxBackend()
