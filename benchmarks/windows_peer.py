"""One of the two peers of windows.py: windows_peer.py SCRATCH mpi WORK:BYTES..."""

import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI

import atoll
import harness
import results

# Writes to the other peer; and moves this peer's buffer to an array.
Side = tuple[Callable[[], None], Callable[[Any], object]]


def through_atoll(group: atoll.Group, work: str, x: Any, undo: contextlib.ExitStack) -> Side:
    window = undo.enter_context(group.window(x, atoll.topology.ring(), zero=True))
    send = getattr(window, work)

    def write() -> None:
        send(x)
        window.flush()

    return write, lambda out: window.collect(out=out)


def through_mpi(group: atoll.Group, work: str, x: Any, undo: contextlib.ExitStack) -> Side:
    window = MPI.Win.Allocate(x.nbytes, comm=MPI.COMM_WORLD)
    undo.callback(window.Free)
    buffer = np.asarray(window.tomemory()).view(x.dtype)
    buffer.fill(0)
    send, own, other = getattr(window, work.title()), group.rank, 1 - group.rank

    def write() -> None:
        window.Lock(other)
        send(x, other)
        window.Unlock(other)

    def collect(out: Any) -> None:
        window.Lock(own)
        np.copyto(out, buffer)
        buffer.fill(0)
        window.Unlock(own)

    return write, collect


def compare(group: atoll.Group, work: str, size: int) -> list[results.Figure]:
    calls = min(200, max(2, (32 << 20) // size))
    x = np.resize(np.arange(1, 252, dtype="f4"), size // 4)
    out = x.copy()

    def contender(side: Side) -> harness.Contender:
        write, collect = side
        taken = 0.0

        def write_and_collect() -> None:
            nonlocal taken
            write()
            collect(out)
            taken += out.item(0)

        def check() -> None:
            nonlocal taken
            whole = work == "put" or np.array_equal(out, out[0] * x)
            collect(out)
            rest = 1 if work == "put" else calls - taken
            if not whole or not np.array_equal(out, rest * x):
                sys.exit(f"{work} of {size} bytes gave a wrong result")
            taken = 0

        return harness.Contender(write if work == "put" else write_and_collect, lambda: None, check)

    with contextlib.ExitStack() as undo:
        return harness.compare(
            group,
            lambda: contender(through_atoll(group, work, x, undo)),
            lambda: contender(through_mpi(group, work, x, undo)),
            turns=9,
            calls=calls,
        )


def main() -> None:
    scratch, rows = Path(sys.argv[1]), []
    with harness.connect(scratch) as group:
        for case in sys.argv[3:]:
            work, size = case.split(":")
            rows.append(results.Row(work, int(size), *compare(group, work, int(size))))
        if group.rank == 0:
            results.save(rows, scratch)


if __name__ == "__main__":
    main()
