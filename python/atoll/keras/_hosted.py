"""The back ends whose tensors the core may not write to, so that it works on copies."""

from abc import abstractmethod
from typing import Any

import numpy as np

from atoll._arrays import Hosted
from atoll.keras._backend import Backend


def copy(framework: Hosted, values: Any) -> Any:
    """An array that the framework can adopt."""
    made = framework.empty(values)
    made[...] = values
    return made


class HostedBackend(Backend):
    @property
    @abstractmethod
    def framework(self) -> Hosted: ...

    def read(self, variable: Any, last: Any) -> Any:
        values = self.framework.dense(variable.value)
        if last is None:
            return np.array(values)
        last[...] = values
        return last

    def write(self, variable: Any, dense: Any) -> None:
        variable.assign(self.framework.present(copy(self.framework, dense), variable.value))

    def zeros(self, variable: Any) -> Any:
        made = self.framework.make(tuple(variable.shape), self.framework.dtype(variable.dtype))
        made[...] = 0
        return made
