"""Compares Atoll with its rivals on this machine: python benchmarks/run.py [NAME...]"""

import argparse
import importlib.metadata
import itertools
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import adapters
import engines
import gossip
import neighbors
import recovery
import results
import robust
import slow_links
import streaming
import windows
import zeno_round
from results import Figure, Row

HERE = Path(__file__).resolve().parent
CPP_ALLREDUCE = Path("build/dev/benchmarks/allreduce")
PEER_COUNTS = (2, 4)

ROUND_TARGETS = {"default": 3, "none": 2, "int4": 3, "topk": 3}
ROUND_MEMORY_TARGET = 3
# Two models, up to three more copies for each side, and PyTorch itself.
ROUND_BYTES_A_PEER = 5_100_000_000
LARGE_SIZES = (124_000_000, 1_000_000_000)
# Peers, dtype, fragments and overlap. Two such peers with float32 would outgrow 24 GB.
LARGE_CASES = ((1, "float32", 1, 0), (2, "bfloat16", 16, 0), (2, "bfloat16", 16, 1))
ALLREDUCE_TARGETS = {4 << 10: 10, 1 << 20: 3, 64 << 20: 2}
OVERHEAD_TARGET = 0.5


def launch(peers: int, program: Path, *arguments: object) -> str:
    """Runs a program under `atoll launch` and returns its output. Any failure ends the run."""
    atoll = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")
    if atoll is None:
        sys.exit("the atoll program is neither beside this Python nor on PATH; run `make setup`")
    command = [atoll, "launch", "-n", str(peers), str(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{done.stdout}{done.stderr}{' '.join(command)} failed")
    return done.stdout


def measure(peers: int, script: str, *arguments: object) -> list[Row]:
    print(f"running {script} on {peers} peers:", *arguments, file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
        launch(peers, HERE / script, scratch, *arguments)
        return results.load(Path(scratch))


def diloco_round() -> None:
    table = []
    notes = [
        "recipe: one pseudo-gradient and one all_reduce a tensor, then SGD(nesterov=True).",
        "tuned: the fastest form that we found; see round_rivals.py. Both send float32.",
        "copies: the growth of a peer's peak resident memory, in float32 copies of the model.",
    ]
    for peers in PEER_COUNTS:
        if results.available_bytes() < (needed := peers * ROUND_BYTES_A_PEER):
            notes.append(f"Skipped {peers} peers, which need {needed / 1e9:.0f} GB of free memory.")
            continue
        for compression, rival in itertools.product(ROUND_TARGETS, ("recipe", "tuned")):
            [row] = measure(peers, "diloco_round.py", "cpu", compression, rival)
            assert row.atoll.extra_bytes is not None
            copies = ROUND_MEMORY_TARGET + (compression == "topk")
            fits = row.atoll.extra_bytes <= copies * row.payload_bytes
            cells = [str(peers), compression, rival, *row.timing(ROUND_TARGETS[compression])]
            cells += row.memory(row.payload_bytes)
            table.append([*cells, f"{copies} {results.verdict(fits)}"])
    header = ["peers", "compression", "rival", "Atoll", "PyTorch", "ratio", "target"]
    header += ["Atoll copies", "PyTorch copies", "at most"]
    results.print_table("DiLoCo round: GPT-2's 124M parameters", header, table, notes)


def large_round() -> None:
    table = []
    notes = [
        "sync: all fragments' rounds, back to back, with int8.",
        "copies: the growth of a peer's peak resident memory, in float32 copies of the model.",
    ]
    for (peers, dtype, fragments, overlap), count in itertools.product(LARGE_CASES, LARGE_SIZES):
        bytes_each = (4 if dtype == "float32" else 2) + 8 + (1 + 4 * overlap) / fragments
        if results.available_bytes() < (needed := peers * (count * bytes_each + 4e8)):
            notes.append(f"Skipped a row that needs {needed / 1e9:.0f} GB of free memory.")
            continue
        [row] = measure(peers, "large_round.py", count, dtype, fragments, overlap)
        cells = [f"{count / 1e6:,.0f}M {dtype}", str(peers), f"{fragments}, {overlap}"]
        cells += [results.duration(row.atoll.seconds), f"{row.atoll.seconds / count * 1e9:.2f}"]
        table.append([*cells, row.memory(row.payload_bytes)[0]])
    header = ["model", "peers", "fragments, overlap", "sync", "ns a parameter", "copies"]
    results.print_table("DiLoCo round: a billion parameters", header, table, notes)


def cpp_allreduce(peers: int, python_rows: list[Row]) -> list[Row]:
    output = launch(peers, HERE.parent / CPP_ALLREDUCE, *ALLREDUCE_TARGETS)
    seconds = {
        int(n): float(t) for n, t in re.findall(r"^\[\S+\] (\d+) (\S+)$", output, re.MULTILINE)
    }
    if seconds.keys() != ALLREDUCE_TARGETS.keys():
        sys.exit(f"{output}{CPP_ALLREDUCE} did not print a line `BYTES SECONDS` for each size")
    return [
        Row("C++", row.payload_bytes, Figure(seconds[row.payload_bytes]), Figure(row.rival.seconds))
        for row in python_rows
        if row.case == "torch, in place"
    ]


def allreduce() -> None:
    table = []
    has_cpp = (HERE.parent / CPP_ALLREDUCE).exists()
    for peers in PEER_COUNTS:
        rows = measure(peers, "allreduce.py", "cpu", *ALLREDUCE_TARGETS)
        if has_cpp:
            rows += cpp_allreduce(peers, rows)
        for row in sorted(rows, key=lambda row: row.payload_bytes):
            cells = [str(peers), results.size(row.payload_bytes), row.case]
            table.append(
                cells + row.timing(ALLREDUCE_TARGETS[row.payload_bytes]) + row.memory(2**20)
            )
    header = ["peers", "size", "call", "Atoll", "Gloo", "ratio", "target", "Atoll MiB", "Gloo MiB"]
    notes = [
        "new: the input stays as it is, so Gloo reduces a copy.",
        "MiB: the growth of a peer's peak resident memory, beyond what earlier rows left it.",
        "C++: timed in a launch of its own, against Gloo's time for a torch tensor in place."
        if has_cpp
        else f"Skipped C++, because {CPP_ALLREDUCE} is not built.",
    ]
    results.print_table("All-reduce: the sum of float32 values", header, table, notes)


def data_parallel() -> None:
    table = []
    for peers in PEER_COUNTS:
        print(f"running data_parallel.py on {peers} peers", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch:
            launch(peers, HERE / "data_parallel.py", scratch)
            found = json.loads(Path(scratch, "results.json").read_text())
        for name, times in found.items():
            alone, ours, theirs = (
                times["alone"],
                times["Atoll"],
                min(times["DDP"], times["DDP views"]),
            )
            share = (ours - alone) / (theirs - alone)
            cells = [str(peers), name, f"{times['parameters'] / 1e6:.1f}M"]
            cells += map(results.duration, (alone, ours, theirs))
            verdict = results.verdict(share <= OVERHEAD_TARGET)
            table.append([*cells, f"{share:.2f}", f"{OVERHEAD_TARGET} {verdict}"])
    header = ["peers", "model", "parameters", "alone", "Atoll", "DDP", "overhead", "at most"]
    notes = [
        "alone: all peers take the step at once, with no exchange.",
        "DDP: over Gloo, with or without gradient_as_bucket_view, whichever is faster.",
        "overhead: what Atoll adds to the step, as a share of what DDP adds.",
    ]
    results.print_table("A data-parallel step", header, table, notes)


BENCHMARKS = {
    "round": diloco_round,
    "large": large_round,
    "allreduce": allreduce,
    "adapters": adapters.adapters,
    "neighbors": neighbors.neighbors,
    "operations": engines.operations,
    "engines": engines.engines,
    "windows": windows.windows,
    "slow-links": slow_links.slow_links,
    "streaming": streaming.streaming,
    "data-parallel": data_parallel,
    "gossip": gossip.gossip,
    "recovery": recovery.recovery,
    "robust": robust.robust,
    "zeno": zeno_round.zeno_round,
}


def main() -> None:
    known = ", ".join(BENCHMARKS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{known} (default: all)")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"no benchmark is named {unknown[0]!r}; choose from {known}")

    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model[1] if model else os.uname().machine
    print(
        f"{processor}, {len(os.sched_getaffinity(0))} cores, load {os.getloadavg()[0]:.2f}; "
        f"PyTorch {importlib.metadata.version('torch')}.\n"
        "Times are the slowest peer's: medians of alternating turns, after warm-up.",
        flush=True,
    )
    for name in names:
        BENCHMARKS[name]()


if __name__ == "__main__":
    main()
