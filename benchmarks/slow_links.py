"""Compares Atoll with Gloo and PCCL on slow links.

The hosts are network namespaces on this machine, so it needs root. PCCL is measured if the module
`pccl` imports.
"""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import results

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests/python"))
import hosts as hosts  # noqa: E402

LEVEL = 1 / 1.03
PATIENCE = 600


@dataclass
class Case:
    values: int
    target: float | None  # Against the better rival in float32.
    int8_target: float | None = None  # Against the best rival in any form.
    idle: float = 0
    turns: int = 5
    # Where a rival is faster if it reduces slices side by side: how many.
    slices: dict[str, int] = field(default_factory=dict)


@dataclass
class Part:
    hosts: int
    bits_per_second: float
    round_trip: float
    cases: list[Case]


PARTS = {
    "small": Part(4, 100e6, 0.08, [Case(1 << 10, 8), Case(1 << 18, 2)]),
    "idle": Part(4, 100e6, 0.08, [Case(1 << 18, None, idle=2, turns=3)]),
    "large": Part(
        4,
        100e6,
        0.08,
        [Case(1 << 22, LEVEL, 1.8, slices={"Gloo fp16": 4, "PCCL float32": 2, "PCCL int8": 4})],
    ),
    "gigabit": Part(4, 1e9, 0, [Case(1 << 24, LEVEL, 1.8)]),
    "fat": Part(2, 1e9, 0.08, [Case(1 << 23, None, slices={"Gloo float32": 8, "PCCL float32": 8})]),
}


def measure(network: hosts.Network, script: Path, cases: list[Any]) -> list[dict[str, float]]:
    """Runs a peer on each host, and gives each case's seconds by contender, or exits."""
    atoll = shutil.which("atoll", path=sysconfig.get_path("scripts")) or "atoll"
    with tempfile.TemporaryDirectory(prefix="atoll-bench-") as folder:
        scratch, count = Path(folder), str(len(network))
        (scratch / "cases.json").write_text(json.dumps([asdict(case) for case in cases]))
        invite = scratch / "run/owner.invite"
        environment = {**os.environ, "ATOLL_INVITE": str(invite), "OMP_NUM_THREADS": "1"}
        with (scratch / "log").open("w") as log:

            def start(host: hosts.Host, *command: str | Path) -> subprocess.Popen[bytes]:
                with host.inside():
                    return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

            server = start(network[0], atoll, "serve", "--out", invite.parent, "--peers", count)
            peers = [
                start(network.router, sys.executable, script, scratch, str(rank), count, host.path)
                for rank, host in enumerate(network)
            ]
        try:
            deadline = time.monotonic() + PATIENCE
            while (codes := {peer.poll() for peer in peers}) != {0}:
                if codes - {0, None} or time.monotonic() > deadline:
                    sys.exit(f"{(scratch / 'log').read_text()}a peer of {script.name} failed")
                time.sleep(0.2)
        finally:
            for process in [server, *peers]:
                process.kill()
                process.wait()
        seconds: list[dict[str, float]] = json.loads((scratch / "seconds.json").read_text())
        return seconds


def row(ours: float, rivals: dict[str, float], target: float | None) -> list[str]:
    def best(name: str) -> str:
        times = [seconds for rival, seconds in rivals.items() if rival.startswith(name)]
        return results.duration(min(times)) if times else "-"

    ratio = min(rivals.values()) / ours
    verdict = "-" if target is None else f"{target:.3g}x {results.verdict(ratio >= target)}"
    return [results.duration(ours), best("Gloo"), best("PCCL"), f"{ratio:.2f}x", verdict]


def slow_links() -> None:
    table = []
    notes: list[str] = []
    for name, part in PARTS.items():
        print(f"running slow_links.py: {name}", file=sys.stderr)
        link = f"{part.hosts} x {part.bits_per_second / 1e6:g} Mbit/s, {part.round_trip * 1e3:g} ms"
        try:
            network = hosts.Network(
                part.hosts, bits_per_second=part.bits_per_second, round_trip=part.round_trip
            )
        except hosts.Unavailable as error:
            print(f"\nSkipped the slow links: {error}.")
            return
        with network:
            if not any(note.startswith(link) for note in notes):
                trip = results.duration(network.round_trip(network[0], network[1]))
                rate = network.bandwidth(network[0], network[1]) / 1e6
                notes.append(f"{link}: one TCP stream measured {rate:.1f} Mbit/s and {trip}.")
            measured = measure(network, HERE / "slow_links_peer.py", part.cases)
        for case, seconds in zip(part.cases, measured, strict=True):
            size = results.size(4 * case.values) + (f", {case.idle:g} s idle" if case.idle else "")
            rivals = {key: value for key, value in seconds.items() if not key.startswith("Atoll")}
            exact = {key: value for key, value in rivals.items() if key.endswith("float32")}
            table.append(
                [link, size, "float32", *row(seconds["Atoll float32"], exact, case.target)]
            )
            if case.int8_target:
                table.append(
                    [link, size, "int8", *row(seconds["Atoll int8"], rivals, case.int8_target)]
                )
    notes += [
        "Atoll encrypts with TLS. Its rivals send in the clear.",
        "int8: against each rival's fastest form: Gloo's fp16, PCCL's 8 bits, or float32.",
        "Gloo's values are in fp16 before its time starts.",
    ]
    if importlib.util.find_spec("pccl") is None:
        notes.append("PCCL was not measured, because the module pccl is not installed.")
    header = ["hosts", "size", "form", "Atoll", "Gloo", "PCCL", "ratio", "target"]
    results.print_table("All-reduce on slow links: the sum of float32 values", header, table, notes)
