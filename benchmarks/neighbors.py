"""The average with one neighbor, beside Open MPI and Gloo in the same two processes."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import engines
import results
from results import Figure, Row

HERE = Path(__file__).resolve().parent
CPP = Path("build/dev/benchmarks/allreduce")
# How many arrays, and their bytes in all.
CASES = [(1, 4 << 10), (1, 1 << 20), (1, 64 << 20), (256, 1 << 20)]
TARGETS = {(1, 64 << 20): 2}


def under_mpirun(*command: object) -> str:
    start = engines.launcher("mpi", 2)
    if start is None:
        sys.exit("Open MPI is not installed; run `make bench`")
    words = [*start, *map(str, command)]
    variables = os.environ | {"ATOLL_ENGINE": "stream", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(words, env=variables, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}{' '.join(words)} failed")
    return done.stdout


def neighbors() -> None:
    print("running neighbors_peer.py on 2 peers", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
        cases = [f"{arrays}x{size}" for arrays, size in CASES]
        under_mpirun(sys.executable, HERE / "neighbors_peer.py", scratch, *cases)
        found = json.loads(Path(scratch, "results.json").read_text())
    has_cpp = (HERE.parent / CPP).exists()

    table = []
    for (arrays, size), times in zip(CASES, found, strict=True):
        rivals = [times.pop("Gloo"), times.pop("Open MPI")]
        if has_cpp:
            times["C++"] = float(under_mpirun(HERE.parent / CPP, "--neighbor", arrays, size))
        for call, seconds in times.items():
            row = Row(call, size, Figure(seconds), Figure(min(rivals)))
            target = TARGETS.get((arrays, size)) if "new" not in call else None
            ours, _, *ratio = row.timing(target) if target else [*row.ratio(), "-"]
            cells = [results.size(size), str(arrays), call, ours]
            table.append([*cells, *map(results.duration, rivals), *ratio])
    header = ["size", "arrays", "call", "Atoll", "Gloo", "Open MPI", "ratio", "target"]
    notes = [
        "ratio: to the better rival. Each works in place, packs a list into one array, and takes",
        "the fastest of an all-reduce, and a swap with PyTorch's lerp, whole or in pieces.",
        "C++: timed in a launch of its own." if has_cpp else f"Skipped C++: {CPP} is not built.",
    ]
    results.print_table("The average with one neighbor", header, table, notes)
