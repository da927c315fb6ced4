"""One peer of the adapters' benchmark: adapters_peer.py SCRATCH FRAMEWORK BYTES...

It does without harness.py, which needs PyTorch.
"""

import importlib
import statistics
import sys
import time
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

import atoll
import results

MAKERS = {"torch": "tensor", "jax": "numpy.array", "tensorflow": "constant", "mxnet": "nd.array"}
WRITABLE = ("torch", "mxnet")
TURNS, WARM_UP = 15, 2


def first_of(x: Any) -> Any:
    return x[:251].asnumpy() if hasattr(x, "asnumpy") else np.asarray(x)[:251]


def turn(group: atoll.Group, x: Any, in_place: bool, calls: int) -> float:
    """Seconds for one call, on the slowest peer."""
    expected = first_of(x) * float(group.size) ** (calls if in_place else 1)
    group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        total = group.allreduce(x, out=x if in_place else None)
    seconds = (time.perf_counter() - start) / calls
    if type(total) is not type(x) or (first_of(total) != expected).any():
        sys.exit("an all-reduce gave a wrong result")
    return group.allreduce(seconds, "max")


def compare(group: atoll.Group, make: Any, size: int, in_place: bool) -> results.Row:
    calls = max(1, (32 << 20) // size)
    values = np.arange(size // 4, dtype=np.float32) % 251 * np.float32(2.0**-40)
    times: list[list[float]] = [[], []]
    # JAX frees an input late, and so would do it within the next turn's call.
    kept = [make(values), np.array(values)]
    for _ in range(WARM_UP + TURNS):
        inputs = [make(values), np.array(values)] if in_place else kept
        for own, x in zip(times, inputs, strict=True):
            own.append(turn(group, x, in_place, calls))
    figures = (results.Figure(statistics.median(own[WARM_UP:])) for own in times)
    return results.Row("in place" if in_place else "new", size, *figures)


def main() -> None:
    scratch, framework, sizes = Path(sys.argv[1]), sys.argv[2], map(int, sys.argv[3:])
    make = attrgetter(MAKERS[framework])(importlib.import_module(framework))
    ways = [False, True] if framework in WRITABLE else [False]
    with atoll.connect() as group:
        rows = [compare(group, make, size, in_place) for size in sizes for in_place in ways]
        if group.rank == 0:
            results.save(rows, scratch)


if __name__ == "__main__":
    main()
