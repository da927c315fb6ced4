"""Atoll over MPI and Gloo, against each called directly: python benchmarks/engines.py [NAME...]"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path

import results
from results import Row

PEER = Path(__file__).resolve().with_name("engines_peer.py")
RIVALS = {"mpi": "mpi4py on Open MPI", "gloo": "torch.distributed's Gloo"}
PEER_COUNTS = (2, 4)
ALLREDUCE_SIZES = (4 << 10, 64 << 10, 1 << 20, 16 << 20, 64 << 20)
OTHER_SIZES = (4 << 10, 1 << 20, 16 << 20)
OTHERS = ("broadcast", "allgather", "alltoall", "reduce_scatter", "reduce")

LARGE = 16 << 20
MOST_SLOWDOWN = 1.05
MOST_ADDED_SECONDS = 20e-6


def launcher(engine: str, peers: int) -> list[str] | None:
    if engine == "gloo":
        atoll = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")
        return None if atoll is None else [atoll, "launch", "-n", str(peers)]
    mpirun = shutil.which("mpirun.openmpi")
    options = ["--allow-run-as-root", "--oversubscribe", "-n", str(peers)]
    return None if mpirun is None else [mpirun, *options]


def measure(engine: str, peers: int, cases: Sequence[str]) -> list[Row]:
    """Each case is OPERATION:BYTES."""
    print(f"running {PEER.name} on {peers} peers: {engine}", file=sys.stderr)
    start = launcher(engine, peers)
    if start is None:
        sys.exit(f"there is no launcher for the {engine} engine; run `make bench`")
    variables = os.environ | {"ATOLL_ENGINE": engine, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
        command = [*start, sys.executable, str(PEER), scratch, *cases]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{done.stdout}{done.stderr}{' '.join(command)} failed")
        return results.load(Path(scratch))


def against_target(row: Row) -> list[str]:
    ours, theirs = row.atoll.seconds, row.rival.seconds
    if row.payload_bytes >= LARGE:
        cost, met = f"{ours / theirs - 1:+.0%}", ours <= MOST_SLOWDOWN * theirs
        return [cost, f"{MOST_SLOWDOWN - 1:+.0%} {results.verdict(met)}"]
    cost, met = f"{(ours - theirs) * 1e6:+.0f} us", ours - theirs <= MOST_ADDED_SECONDS
    return [cost, f"{MOST_ADDED_SECONDS * 1e6:+.0f} us {results.verdict(met)}"]


def engines(names: Sequence[str] = tuple(RIVALS)) -> None:
    cases = [f"allreduce:{size}" for size in ALLREDUCE_SIZES]
    cases += [f"{operation}:{size}" for operation in OTHERS for size in OTHER_SIZES]
    for engine in names:
        table = [
            [
                str(peers),
                row.case,
                results.size(row.payload_bytes),
                *row.ratio(),
                *against_target(row),
            ]
            for peers in PEER_COUNTS
            for row in measure(engine, peers, cases)
        ]
        header = ["peers", "operation", "size", "Atoll", "direct", "ratio", "cost", "at most"]
        notes = [
            "size: of the whole float32 array; an all-gather's parts add up to it.",
            "Both sides work in place in allreduce, reduce and broadcast. In the others both make",
            "a new array for the result.",
        ]
        results.print_table(f"The {engine} engine, against {RIVALS[engine]}", header, table, notes)


if __name__ == "__main__":
    if unknown := [name for name in sys.argv[1:] if name not in RIVALS]:
        sys.exit(f"no engine is named {unknown[0]!r}; choose from {', '.join(RIVALS)}")
    engines(sys.argv[1:] or tuple(RIVALS))
