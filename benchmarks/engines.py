"""Every operation beside Open MPI and Gloo: on Atoll's own engine, and on each of those."""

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
OTHERS = ("broadcast", "allgather", "alltoall", "reduce_scatter", "reduce", "send")
CASES = [
    *(f"allreduce:{size}" for size in ALLREDUCE_SIZES),
    *(f"{operation}:{size}" for operation in OTHERS for size in OTHER_SIZES),
    "barrier:16",
]
NOTES = [
    "size: of the whole float32 array; an all-gather's parts add up to it. send: there and back.",
    "Both sides work in place in allreduce, reduce, broadcast and send. In the others both make",
    "a new array for the result.",
]
OPEN_MPI_TARGETS = {("allreduce", 1 << 20): 1, ("allreduce", 64 << 20): 1.5}

LARGE = 16 << 20
MOST_SLOWDOWN = 1.05
MOST_ADDED_SECONDS = 20e-6


def launcher(rival: str, peers: int) -> list[str] | None:
    if rival == "gloo":
        atoll = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")
        return None if atoll is None else [atoll, "launch", "-n", str(peers)]
    mpirun = shutil.which("mpirun.openmpi")
    options = ["--allow-run-as-root", "--oversubscribe", "-n", str(peers)]
    return None if mpirun is None else [mpirun, *options]


def measure(
    engine: str, rival: str, peers: int, cases: Sequence[str], peer: Path = PEER
) -> list[Row]:
    """Each case is OPERATION:BYTES."""
    print(f"running {peer.name} on {peers} peers: {engine} against {rival}", file=sys.stderr)
    start = launcher(rival, peers)
    if start is None:
        sys.exit(f"there is no launcher for {rival}; run `make bench`")
    variables = os.environ | {"ATOLL_ENGINE": engine, "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
        command = [*start, sys.executable, str(peer), scratch, rival, *cases]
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


def operations() -> None:
    table = []
    for peers in PEER_COUNTS:
        beside = [measure("stream", rival, peers, CASES) for rival in RIVALS]
        for mpi, gloo in zip(*beside, strict=True):
            target = OPEN_MPI_TARGETS.get((mpi.case, mpi.payload_bytes))
            cells = mpi.timing(target) if target else [*mpi.ratio(), "-"]
            table.append(
                [str(peers), mpi.case, results.size(mpi.payload_bytes), *cells, *gloo.ratio()]
            )
    header = ["peers", "operation", "size", "Atoll", "Open MPI", "ratio", "target"]
    header += ["Atoll", "Gloo", "ratio"]
    notes = [*NOTES, "Beside Open MPI the arrays are NumPy's, and beside Gloo PyTorch's."]
    results.print_table("Every operation on one host", header, table, notes)


def engines() -> None:
    for engine, rival in RIVALS.items():
        table = [
            [
                str(peers),
                row.case,
                results.size(row.payload_bytes),
                *row.ratio(),
                *against_target(row),
            ]
            for peers in PEER_COUNTS
            for row in measure(engine, engine, peers, CASES)
        ]
        header = ["peers", "operation", "size", "Atoll", "direct", "ratio", "cost", "at most"]
        results.print_table(f"The {engine} engine, against {rival}", header, table, NOTES)
