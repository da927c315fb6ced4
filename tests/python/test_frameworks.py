"""Every framework against the same expected values, which are in framework_cases.py.

JAX, TensorFlow and MXNet do not outlive a fork, so this process never imports them.
"""

import json
import os
import platform
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

import framework_cases
from harness import PATIENCE, ROOT, Process

MXNET_PYTHON = ROOT / "build/mxnet/bin/python"
HAS_MXNET = sys.version_info < (3, 12) and platform.machine() == "x86_64"
needs_mxnet = pytest.mark.skipif(
    not HAS_MXNET, reason="MXNet needs x86-64 and Python 3.11 or older"
)

# This process has imported these, so a fork of it saves that time.
FORKED = ["numpy", "torch"]
APART = ["jax", "tensorflow", pytest.param("mxnet", marks=needs_mxnet)]
# Beside NumPy, PyTorch and C++.
MIXED = ["jax", "tensorflow", "mxnet"]


def command(driver, *arguments):
    assert driver != "mxnet" or MXNET_PYTHON.exists(), "run scripts/install-mxnet"
    python = MXNET_PYTHON if driver == "mxnet" else sys.executable
    return [python, Path(framework_cases.__file__), driver, *arguments]


@pytest.mark.parametrize("driver", FORKED)
def test_the_shared_cases_in_a_fork(driver):
    failures = Process(lambda: framework_cases.failures(driver)).result()
    assert not failures, failures


@pytest.mark.parametrize("driver", APART)
def test_the_shared_cases(driver):
    done = subprocess.run(command(driver), capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stderr


@needs_mxnet
def test_the_oldest_numpy_that_the_package_allows():
    ask = [MXNET_PYTHON, "-c", "import numpy; print(numpy.__version__, end='')"]
    version = subprocess.check_output(ask, text=True)
    assert f'"numpy>={version}"' in (ROOT / "pyproject.toml").read_text()
    cases = [MXNET_PYTHON, framework_cases.__file__, "numpy"]
    done = subprocess.run(cases, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr


@needs_mxnet
def test_one_allreduce_joins_all_frameworks_and_cpp(serve):
    """Each peer adds a digit of its own."""
    drivers = FORKED + MIXED
    scales = {driver: 10 ** (index + 1) for index, driver in enumerate(drivers)}
    coordinator = serve("--peers", len(drivers) + 1, "--silence", PATIENCE)
    forks = [coordinator.start(partial(framework_cases.join, one, scales[one])) for one in FORKED]
    commands = [command(one, "--join", str(scales[one])) for one in MIXED]
    commands.append([ROOT / "build/dev/tests/mixed_peer"])
    environment = os.environ | {"ATOLL_INVITE": str(coordinator.invite)}
    others = []
    try:
        for one in commands:
            others.append(subprocess.Popen(one, env=environment, stdout=subprocess.PIPE))
        sums = [json.loads(other.communicate(timeout=PATIENCE)[0]) for other in others]
    finally:
        for other in others:
            other.kill()
            other.wait()
    total = 1 + sum(scales.values())
    sums += [fork.result() for fork in forks]
    assert sums == [[total, 2 * total, 3 * total]] * (len(drivers) + 1)


def test_atoll_imports_no_framework():
    script = """
import sys, numpy as np, atoll
group = atoll.connect()
group.allreduce({"x": np.ones(2)})
with atoll.DiLoCo(np.ones(2), state=[np.zeros(2)], sync_every=1) as run:
    run.step(run.params, run.state)
print(*sys.modules)
"""
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "atoll._core" in loaded
    assert not loaded & {"torch", "jax", "jaxlib", "ml_dtypes", "tensorflow", "keras", "mxnet"}
