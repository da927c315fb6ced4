"""Windows beside Open MPI's one-sided windows."""

import engines
import results

CASES = [
    f"{work}:{size}" for work in ("put", "accumulate") for size in (4 << 10, 1 << 20, 64 << 20)
]
NOTES = [
    "Both peers write to each other at once, and each write has landed when its turn is over.",
    "put: put and flush. accumulate: accumulate, flush, and collect into an array.",
    "Open MPI: Win.Allocate through mpi4py, with an exclusive lock, so that no read is torn.",
]


def windows() -> None:
    rows = engines.measure("stream", "mpi", 2, CASES, engines.PEER.with_name("windows_peer.py"))
    table = [
        ["2", row.case, results.size(row.payload_bytes), *row.ratio(), *row.memory(2**20)]
        for row in rows
    ]
    header = ["peers", "work", "size", "Atoll", "Open MPI", "ratio", "Atoll MiB", "Open MPI MiB"]
    results.print_table("Windows on one host", header, table, NOTES)
