"""How the suite in framework_cases.py speaks each framework. A module here has a `Driver`, and may
have functions named `check_*` for what only that framework has."""

import contextlib
import gzip
import io
import re
import runpy
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import atoll

EXAMPLES = Path(__file__).parents[3] / "examples"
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


def example_accuracy(name):
    """Runs it alone, on files like Fashion-MNIST's in which a bright stripe tells the class."""
    labels = np.arange(2100, dtype=np.uint8) % 10
    images = (np.arange(28 * 28) % 10 == labels[:, None]) * np.uint8(255)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()) as out:
        for part in "train", "t10k":
            for kind, header, values in ("images-idx3", 16, images), ("labels-idx1", 8, labels):
                packed = gzip.compress(bytes(header) + values.tobytes(), 1)
                Path(folder, f"{part}-{kind}-ubyte.gz").write_bytes(packed)
        arguments = [name, "--data", folder, "--steps", "20"]
        with mock.patch.multiple(sys, argv=arguments, path=[str(EXAMPLES), *sys.path]):
            atoll.spawn(lambda _: runpy.run_path(str(EXAMPLES / name)), 1)
    return re.search(r"accuracy (\S+),", out.getvalue())[1]
