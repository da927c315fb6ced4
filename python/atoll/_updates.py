"""How the rules and the faults hand a set of updates to the core."""

import os
from typing import Any

import numpy as np

from atoll._arrays import NUMPY, framework_of


def threads() -> int:
    """`atoll launch` and torchrun share the cores out through this variable. 0 is all of them."""
    wanted = os.environ.get("OMP_NUM_THREADS", "")
    return int(wanted) if wanted.isdecimal() else 0


def is_floating(array: Any) -> bool:
    return "float" in str(array.dtype)


def floating(x: Any) -> Any:
    """A dense array. Integers become float64, and so do lists of numbers."""
    if isinstance(x, list | tuple):
        x = np.asarray(x)
    framework = framework_of(x)
    dense = framework.dense(x)
    if is_floating(dense):
        return dense
    return dense.astype(np.float64) if framework is NUMPY else dense.double()


class Updates:
    """Dense arrays of one framework, from an array's first axis or from a list."""

    def __init__(self, updates: Any) -> None:
        if not isinstance(updates, list | tuple):
            framework_of(updates)
            if getattr(updates, "ndim", 0) == 0:
                raise ValueError("updates must be an (n, ...) array or a list, not one number")
        if isinstance(updates, np.matrix):
            updates = np.asarray(updates)
        given = list(updates)
        if not given:
            raise ValueError("there are no updates")
        self.arrays = [floating(update) for update in given]
        self.framework = framework_of(self.arrays[0])
        self._first = np.asarray(given[0]) if isinstance(given[0], list | tuple) else given[0]
        for index, array in enumerate(self.arrays):
            if framework_of(array) is not self.framework:
                raise TypeError(
                    f"update {index} is a {type(given[index]).__name__}, "
                    f"and update 0 is a {type(given[0]).__name__}"
                )
        self.stream = self.framework.stream(self.arrays[0])

    def exported(self) -> list[Any]:
        return [self.framework.export(array) for array in self.arrays]

    def empty(self) -> Any:
        return self.framework.empty(self.arrays[0])

    def alike(self, x: Any, name: str) -> Any:
        """`x` as a dense array of the updates' framework, dtype and device."""
        dense, first = floating(x), self.arrays[0]
        if tuple(dense.shape) != tuple(first.shape):
            raise ValueError(
                f"{name} has shape {tuple(dense.shape)}, and an update has {tuple(first.shape)}"
            )
        if self.framework is not NUMPY and framework_of(dense) is NUMPY:
            return self.framework.dense(first.new_tensor(dense))
        if self.framework is not framework_of(dense):
            raise TypeError(f"{name} is a {type(x).__name__}, and the updates are NumPy's")
        return dense.astype(first.dtype, copy=False) if self.framework is NUMPY else dense.to(first)

    def copy(self, array: Any) -> Any:
        made = self.empty()
        self.framework.assign(made, array)
        return made

    def present(self, result: Any) -> Any:
        return framework_of(self._first).present(result, self._first)
