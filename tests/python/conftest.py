import itertools
import os
import signal

import pytest

for variable in list(os.environ):
    if variable.startswith("ATOLL_"):
        del os.environ[variable]
# A shell's background job ignores SIGINT, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)
# Peers are forked from this process, so it must start neither thread pools nor CUDA.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch._dynamo  # noqa: E402, F401  (each peer's first optimizer would import it)

from harness import Coordinator  # noqa: E402
from journal import Journal  # noqa: E402


@pytest.fixture
def serve(tmp_path):
    """serve(*options) starts a coordinator."""
    made = []
    numbers = itertools.count()

    def start(*options, later=False):
        made.append(Coordinator(tmp_path / f"run{next(numbers)}", *options))
        return made[-1] if later else made[-1].serve()

    yield start
    for coordinator in made:
        coordinator.stop()


@pytest.fixture
def peers(serve):
    """peers(n, function) runs function(group) in n processes, and gives the results by slot."""

    def run(count, function, silence=10, **options):
        coordinator = serve("--peers", count, "--silence", silence)
        started = coordinator.start_in_order([function] * count, **options)
        return [peer.result() for peer in started]

    return run


@pytest.fixture(params=["shared-memory", "tls"])
def transport(request):
    return {"shared_memory": request.param == "shared-memory"}


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path / "journal")
