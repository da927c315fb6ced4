"""How the suite in framework_cases.py speaks each framework. A module here has a `Driver`, and may
have functions named `check_*` for what only that framework has."""

import contextlib
from dataclasses import dataclass, field

import numpy as np

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = [*FLOATS, "int8", "uint8", "int16", "int32", "int64", "bool"]
LR, MOMENTUM = 0.1, 0.5


@dataclass
class Task:
    """Minimize `curvature / 2 * |w - target|^2` from `start`, in float32, by SGD with LR and
    MOMENTUM. `before(step)` is called first in each pass."""

    start: np.ndarray
    target: np.ndarray
    curvature: float
    steps: int
    before: object = field(default=lambda step: None)


class Base:
    dtypes = DTYPES
    writable = True
    """Whether what `array` gives can be an `out`."""
    strategies = ("DiLoCo", "Gossip", "DataParallel")

    def array(self, values, dtype):
        """The framework's array, from NumPy's float64."""
        raise NotImplementedError

    def values(self, x):
        """The other way."""
        raise NotImplementedError

    def dtype(self, x):
        """Its name in DTYPES."""
        return np.dtype(x.dtype).name

    def train(self, strategy, task, **options):
        """Runs the task under that class with these options. Gives the run, and the final w as
        NumPy's. It logs each step's number as `step`."""
        raise NotImplementedError

    def weights(self, model):
        """w as NumPy's, from what Zeno's loss is given."""
        raise NotImplementedError


@contextlib.contextmanager
def raises(kind, words):
    """MXNet's environment has no pytest."""
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__} about {words!r}")
