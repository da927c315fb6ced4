"""Compares a step of gossip with one of DDP and of Decent-DP, and times it beside a slow peer.

The hosts are network namespaces on this machine, so it needs root. Decent-DP is measured if the
module `decent_dp` imports.
"""

import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import atoll
import results
from atoll.gossip import Method
from slow_links import hosts, measure

PEERS = 8
SHARE_TARGET = 0.5
SPEED_TARGET = 0.9


@dataclass
class Case:
    width: int
    layers: int
    calls: int

    @property
    def parameters(self) -> int:
        return self.layers * self.width * (self.width + 1)


CASES = [Case(1024, 4, 6), Case(300, 3, 40)]


def steps() -> None:
    try:
        network = hosts.Network(PEERS, bits_per_second=1e9)
    except hosts.Unavailable as error:
        print(f"\nSkipped the steps of gossip: {error}.")
        return
    print("running gossip_peer.py", file=sys.stderr)
    with network:
        measured = measure(network, Path(__file__).with_name("gossip_peer.py"), CASES)
    table = []
    for case, seconds in zip(CASES, measured, strict=True):
        wire = results.duration(32 * case.parameters / 1e9)
        for side, took in seconds.items():
            share = took / seconds["DDP"]
            met = f"{SHARE_TARGET} {results.verdict(share <= SHARE_TARGET)}"
            cells = [f"{case.parameters / 1e6:.1f}M", wire, side, results.duration(took)]
            table.append([*cells, f"{share:.2f}", met if side.startswith("Atoll") else "-"])
    header = ["parameters", "on the wire", "side", "step", "of DDP's", "at most"]
    notes = [
        "on the wire: the model once, in float32. DDP sends it 1.75 times.",
        "Atoll encrypts with TLS. Its rivals send in the clear, over Gloo.",
    ]
    results.print_table(f"A step on {PEERS} hosts at 1 Gbit/s", header, table, notes)


def pace(method: Method, slowdown: float) -> float:
    """Steps a second of the slowest peer but the one that is slowed."""

    def peer(group: atoll.Group) -> float:
        with atoll.Gossip(np.zeros(1_000_000, np.float32), method=method, group=group) as run:
            start, taken = time.perf_counter(), 0
            while (seconds := time.perf_counter() - start) < 4:
                time.sleep(0.04 * (slowdown if group.slot == 0 else 1))
                run.step(run.params)
                taken += 1
        return taken / seconds

    return min(atoll.spawn(peer, PEERS)[1:])


def stragglers() -> None:
    table = []
    methods: list[Method] = ["push-sum", "adapt-while-combine"]
    for method in methods:
        turns = [(pace(method, 1), pace(method, 5)) for _ in range(3)]
        calm, slowed = (statistics.median(column) for column in zip(*turns, strict=True))
        met = f"{SPEED_TARGET:.0%} {results.verdict(slowed >= SPEED_TARGET * calm)}"
        cells = [method, f"{calm:.1f}", f"{slowed:.1f}", f"{slowed / calm:.0%}"]
        table.append([*cells, met if method == "push-sum" else "-"])
    header = ["method", "calm", "one peer 5x slower", "kept", "at least"]
    notes = [
        "Steps a second of the slowest of the other seven. A step sleeps 40 ms; 1M parameters."
    ]
    results.print_table("Gossip beside a slow peer", header, table, notes)


def gossip() -> None:
    steps()
    stragglers()
