"""What a lost peer costs, under Atoll and under torchft: python benchmarks/recovery.py [--short]

The peers run on test hosts, so it needs root. torchft is measured if it is installed.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import itertools
import os
import random
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import recovery_peer
import results
from fleet import Event, Failure, Fleet, hosts
from recovery_peer import Work

PEERS = [f"peer-{k}" for k in range(4)]
DEFAULT_SILENCE = 10
SHORT_SILENCE = 2
# Rounds follow each other at once, so the time to the next one is all recovery.
BACK_TO_BACK = Work(tensors=1, step_seconds=0.005, sync_every=1, silence=DEFAULT_SILENCE)
TRAINING = Work(tensors=12, step_seconds=0.1, sync_every=50, silence=DEFAULT_SILENCE)
RECOVERY_TARGET = 1
USEFUL_TARGET = 0.95


@dataclass(frozen=True)
class Side:
    name: str
    server: Callable[..., None]
    peer: Callable[..., None]


ATOLL = Side("Atoll", recovery_peer.coordinator, recovery_peer.with_atoll)
TORCHFT = Side("torchft", recovery_peer.lighthouse, recovery_peer.with_torchft)


def commits(fleet: Fleet, since: float = 0) -> list[Event]:
    return [event for event in fleet.events if event["kind"] == "commit" and event["time"] > since]


def next_full_round(fleet: Fleet) -> tuple[int, float]:
    """Waits for a round that has work from every peer. Gives it, and when the last one had it."""
    since = time.monotonic()

    def find() -> tuple[int, float] | None:
        rounds: dict[int, list[float]] = {}
        for event in commits(fleet, since):
            if event["worked"] > 0 and event["peers"] == len(PEERS):
                rounds.setdefault(event["round"], []).append(event["time"])
        full = [
            (number, max(times)) for number, times in rounds.items() if len(times) == len(PEERS)
        ]
        return max(full, default=None)

    fleet.wait_for(find, "a round of all peers")
    found = find()
    assert found is not None
    return found


@contextlib.contextmanager
def training(side: Side, work: Work) -> Iterator[Fleet]:
    with (
        tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch,
        hosts.Network(len(PEERS) + 1) as network,
        Fleet(Path(scratch, side.name)) as fleet,
    ):
        server = network[-1]
        fleet.start("server", server, side.server, len(PEERS), work)
        fleet.wait_for(lambda: server.run("ss", "-Hltn"), f"{side.name}'s server")
        for name, host in zip(PEERS, network, strict=False):
            fleet.start(name, host, side.peer, work, server.address)
        yield fleet
        models = {(event["round"], event["model"]) for event in commits(fleet)}
        if split := len(models) - len({number for number, _ in models}):
            if side is ATOLL:
                raise Failure(f"peers held different models after {split} rounds")
            print(
                f"{side.name}'s peers held different models after {split} rounds", file=sys.stderr
            )


def time_to_commit(fleet: Fleet, victim: str, fault: signal.Signals) -> float:
    """From the fault until every survivor has a round that was made without the victim."""
    start = time.monotonic()
    os.kill(fleet.pid(victim), fault)
    if fault == signal.SIGKILL:
        fleet.kill(victim)

    def firsts() -> dict[str, float]:
        without = [event for event in commits(fleet, start) if event["peers"] < len(PEERS)]
        return {
            event["name"]: event["time"] for event in reversed(without) if event["name"] != victim
        }

    fleet.wait_for(lambda: len(firsts()) == len(PEERS) - 1, "the survivors' next commit")
    if fault != signal.SIGKILL:
        fleet.kill(victim)
    fleet.restart(victim)
    return max(firsts().values()) - start


def recover(side: Side, silence: float, faults: list[signal.Signals]) -> dict[str, list[float]]:
    """The seconds for each fault, by its signal's name, and under "calm" those between rounds."""
    print(f"running recovery.py: {side.name}, {len(faults)} faults", file=sys.stderr)
    chance = random.Random(0)
    seconds: dict[str, list[float]] = {"calm": []}
    with training(side, replace(BACK_TO_BACK, silence=silence)) as fleet:
        for fault, victim in zip(faults, itertools.cycle(PEERS)):
            _, calm = next_full_round(fleet)
            fleet.pause(time.monotonic() + chance.uniform(0.5, 0.8))
            times = [event["time"] for event in commits(fleet, calm) if event["name"] == victim]
            seconds["calm"] += [b - a for a, b in itertools.pairwise(times)]
            seconds.setdefault(fault.name, []).append(time_to_commit(fleet, victim, fault))
    return seconds


def useful_share(side: Side, kills: int, period: float) -> tuple[float, float]:
    """The part of the live peers' time whose steps were committed, with kills and before them."""
    print(f"running recovery.py: {side.name}, a kill every {period:g} s", file=sys.stderr)
    round_seconds = TRAINING.step_seconds * TRAINING.sync_every
    with training(side, TRAINING) as fleet:
        first, start = next_full_round(fleet)
        second, calm_end = next_full_round(fleet)
        deaths = []
        for k, victim in zip(range(kills), itertools.cycle(PEERS)):
            fleet.pause(start + k * period)
            # The kills are spread evenly over a round, so the work that dies is the average.
            _, committed = next_full_round(fleet) if k else (second, calm_end)
            fleet.pause(committed + (k + 0.5) / kills * round_seconds)
            deaths.append(time.monotonic())
            fleet.kill(victim)
            fleet.restart(victim)
        fleet.pause(start + kills * period - round_seconds / 2)
        last, end = next_full_round(fleet)

        def worked(through: int) -> float:
            return float(sum(e["worked"] for e in commits(fleet) if first < e["round"] <= through))

        returns = [e["time"] for e in fleet.events if e["kind"] == "up" and e["time"] > start]
        live = len(PEERS) * (end - start) - (sum(returns) - sum(deaths))
        return worked(last) / live, worked(second) / (len(PEERS) * (calm_end - start))


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({max(seconds):.2f})"


def recovery(short: bool = False) -> None:
    sides = [ATOLL, TORCHFT] if importlib.util.find_spec("torchft") else [ATOLL]
    kill, freeze = signal.SIGKILL, signal.SIGSTOP
    plans = {DEFAULT_SILENCE: [kill] * 4 + [freeze], SHORT_SILENCE: [kill] * 5 + [freeze] * 3}
    kills, period = 2, 60
    if short:
        plans, kills, period = {SHORT_SILENCE: [kill, kill, freeze]}, 1, 20

    table = []
    absent = ["-"] * (2 - len(sides))
    try:
        for silence, faults in plans.items():
            found = [recover(side, silence, faults) for side in sides]
            exchange = statistics.median(found[0]["calm"])
            for fault in (kill, freeze):
                limit = RECOVERY_TARGET + exchange + (silence if fault == freeze else 0)
                verdict = results.verdict(max(found[0][fault.name]) < limit)
                cells = [
                    f"{fault.name} to the next commit",
                    f"{silence} s",
                    f"{faults.count(fault)}",
                ]
                cells += [spread(one[fault.name]) for one in found]
                table.append([*cells, *absent, f"{limit:.2f} s {verdict}"])
        shares = [useful_share(side, kills, period) for side in sides]
    except hosts.Unavailable as error:
        print(f"\nSkipped recovery: {error}.")
        return
    except Failure as error:
        sys.exit(str(error))
    cells = [f"Useful work, a kill in {period} s", f"{TRAINING.silence:g} s", f"{kills}"]
    cells += [f"{share:.1%} ({calm:.1%})" for share, calm in shares]
    table.append(
        [*cells, *absent, f"{USEFUL_TARGET:.0%} {results.verdict(shares[0][0] >= USEFUL_TARGET)}"]
    )

    small, large = (work.tensors * recovery_peer.TENSOR / 1e6 for work in (BACK_TO_BACK, TRAINING))
    notes = [
        f"Times: the median (and the worst), with {small:.0f}M parameters and rounds back to back.",
        "  The target is for the worst: a second, a calm round, and `silence` for a frozen peer.",
        "Useful work: the time of committed steps as a share of live peers' (and in a calm round),",
        f"  with {large:.1f}M parameters and rounds of {TRAINING.sync_every} steps that sleep "
        f"{TRAINING.step_seconds:g} s.",
        "  A killed peer is restarted at once, and is live once it has built its model.",
        "Atoll has its defaults: int8 and TLS. torchft sends float32 over Gloo, in the clear.",
    ]
    if TORCHFT in sides:
        notes += [
            f"torchft {importlib.metadata.version('torchft')}: its timeouts are `silence`.",
            "  It waits 0.5 s for a heartbeat, and in short rounds 0.1 s for a late peer.",
        ]
    else:
        notes.append("torchft was not measured: pip install torchft 'opentelemetry-sdk==1.39.*'")
    header = ["measure", "silence", "faults", "Atoll", "torchft", "target"]
    results.print_table(
        f"Losing one of {len(PEERS)} peers, each on a host of its own", header, table, notes
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="few faults, only to try it out")
    recovery(parser.parse_args().short)
