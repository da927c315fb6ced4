"""What each framework's adapter adds to an all-reduce of NumPy's arrays."""

import importlib.util
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import results

PEER = Path(__file__).resolve().with_name("adapters_peer.py")
MXNET_PYTHON = PEER.parents[1] / "build/mxnet/bin/python"
SIZES = (1 << 20, 4 << 20, 64 << 20)
MOST = 1.1


def measure(python: Path, framework: str) -> list[results.Row]:
    print(f"running {PEER.name} on 2 peers: {framework}", file=sys.stderr)
    atoll = Path(sysconfig.get_path("scripts"), "atoll")
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
        command = [atoll, "launch", "-n", 2, python, PEER, scratch, framework, *SIZES]
        done = subprocess.run([*map(str, command)], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(f"{done.stdout}{done.stderr}{PEER.name} failed for {framework}")
        return results.load(Path(scratch))


def adapters() -> None:
    table = []
    notes = [
        "Two peers sum float32 values. NumPy takes turns with the framework in the same processes.",
        "No adapter copies an array on the CPU, so none is allowed the time of a copy.",
    ]
    for framework in "torch", "jax", "tensorflow", "mxnet":
        apart = framework == "mxnet"
        if not (MXNET_PYTHON.exists() if apart else importlib.util.find_spec(framework)):
            notes.append(f"Skipped {framework}, which is not installed.")
            continue
        for row in measure(MXNET_PYTHON if apart else Path(sys.executable), framework):
            ratio = row.atoll.seconds / row.rival.seconds
            cells = [framework, results.size(row.payload_bytes), row.case, *row.ratio()[:2]]
            table.append([*cells, f"{ratio:.2f}", f"{MOST} {results.verdict(ratio <= MOST)}"])
    header = ["framework", "size", "result", "its time", "NumPy's", "ratio", "at most"]
    results.print_table("All-reduce through each adapter", header, table, notes)
