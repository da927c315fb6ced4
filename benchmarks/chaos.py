"""Trains on eight test hosts with a random fault every 10 seconds, and checks that the run holds.

It needs root. The seed fixes the faults, and not where in a round they fall. After a failure the
logs are kept.
"""

import argparse
import collections
import contextlib
import os
import random
import re
import shutil
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import chaos_peer
from fleet import Event, Failure, Fleet, Reporter, hosts, serve

PEERS = [f"peer-{k}" for k in range(8)]
COORDINATOR = "coordinator"
# These are never killed, so that a leak has time to show.
LONG_LIVED = PEERS[:2]
# For the same reason, from this part of the run on the coordinator is frozen in place of killed.
LAST_RESTART = 0.6

PERIOD = 10
SILENCE = 3
LONGEST_FAULT = 7
STEP_SECONDS = 0.08
# Beyond these, the run hangs, or one peer does.
LONGEST_GAP = 30
LONGEST_ABSENCE = 90
MOST_GROWTH_MIB = {COORDINATOR: 1} | dict.fromkeys(LONG_LIVED, 4)
MOST_NEW_DESCRIPTORS = 2
# Of what the calm run gained over the untrained model.
MOST_LOSS_GIVEN_UP = 0.03


@dataclass
class Usage:
    mib: float
    descriptors: float

    @staticmethod
    def of(pid: int) -> "Usage":
        # Without the pages of programs and libraries, which come and go with the page cache.
        sizes = re.findall(
            r"Rss(?:Anon|Shmem):\s+(\d+) kB", Path(f"/proc/{pid}/status").read_text()
        )
        return Usage(sum(map(int, sizes)) / 1024, len(os.listdir(f"/proc/{pid}/fd")))

    @staticmethod
    def median(samples: list["Usage"]) -> "Usage":
        descriptors = statistics.median(one.descriptors for one in samples)
        return Usage(statistics.median(one.mib for one in samples), descriptors)


class Run:
    """A coordinator and its peers. While time passes it checks the history, and that it goes on."""

    def __init__(self, network: hosts.Network, fleet: Fleet, step_seconds: float) -> None:
        self.network, self.fleet = network, fleet
        self.hosts = dict(zip([*PEERS, COORDINATOR], network, strict=True))
        self.history: dict[int, Event] = {}
        self.latest: Event = {}
        self.sightings = 0
        self.longest_gap = self.longest_absence = 0.0
        self.usage: dict[str, list[Usage]] = {name: [] for name in MOST_GROWTH_MIB}
        self._seen = 0
        fleet.start(COORDINATOR, self.hosts[COORDINATOR], serve, len(PEERS), SILENCE)
        for name in PEERS:
            fleet.start(name, self.hosts[name], chaos_peer.train, step_seconds)
        fleet.wait_for(lambda: self.reports("round"), "the first round")
        self._contributed = dict.fromkeys(PEERS, time.monotonic())
        self.watch(until=0)

    def reports(self, kind: str) -> list[Event]:
        return [event for event in self.fleet.events if event["kind"] == kind]

    def _take(self, seen: Event) -> None:
        self.sightings += 1
        first = self.history.setdefault(seen["number"], seen)
        if any(first[key] != seen[key] for key in ("fingerprint", "step", "contributors")):
            raise Failure(f"there are two histories:\n{first}\n{seen}")
        if first is seen:
            self._contributed |= dict.fromkeys(seen["contributors"], seen["time"])
        if seen["number"] > self.latest.get("number", 0):
            self.latest = seen

    def watch(self, until: float, whole: bool = False) -> None:
        """`whole` says that no fault is in force, so that samples of usage can be compared."""
        while True:
            self.fleet.pause(min(until, time.monotonic() + 0.1))
            for event in self.fleet.events[self._seen :]:
                if event["kind"] == "round":
                    self._take(event)
            self._seen = len(self.fleet.events)
            now = time.monotonic()
            absent = min(self._contributed, key=self._contributed.__getitem__)
            self.longest_gap = max(self.longest_gap, now - self.latest["time"])
            self.longest_absence = max(self.longest_absence, now - self._contributed[absent])
            if self.longest_gap > LONGEST_GAP:
                raise Failure(f"nothing happened for {LONGEST_GAP} s after {self.latest}")
            if self.longest_absence > LONGEST_ABSENCE:
                raise Failure(f"{absent} has been in no round for {LONGEST_ABSENCE} s")
            if whole and now - self._contributed[absent] < 1:
                for name, samples in self.usage.items():
                    samples.append(Usage.of(self.fleet.pid(name)))
            if now >= until:
                return

    def finish(self) -> list[Event]:
        """Waits for the peers to reach the end, and gives their last reports."""
        while not all(map(self.fleet.ended, PEERS)):
            self.watch(time.monotonic() + 0.1)
        self.watch(until=0)
        return self.reports("done")

    @contextlib.contextmanager
    def killed(self, name: str) -> Iterator[None]:
        self.fleet.kill(name)
        self.usage.get(name, []).clear()
        yield
        self.fleet.restart(name)

    @contextlib.contextmanager
    def frozen(self, name: str) -> Iterator[None]:
        os.kill(self.fleet.pid(name), signal.SIGSTOP)
        yield
        os.kill(self.fleet.pid(name), signal.SIGCONT)

    @contextlib.contextmanager
    def cut(self, *names: str) -> Iterator[None]:
        self.network.cut(*(self.hosts[name] for name in names))
        yield
        self.network.mend(*(self.hosts[name] for name in names))


def faults(chance: random.Random, count: int) -> Iterator[tuple[str, list[str]]]:
    """What happens, and to whom. Every kind comes once in each five, in a random order."""
    deck: list[tuple[str, list[str]]] = []
    for number in range(count):
        if not deck:
            deck = [
                ("killed", [chance.choice([name for name in PEERS if name not in LONG_LIVED])]),
                ("frozen", [chance.choice(PEERS)]),
                ("cut", chance.sample([*PEERS, COORDINATOR], 2)),
                ("cut", [chance.choice([*PEERS, COORDINATOR])]),
                ("killed", [COORDINATOR]),
            ]
            chance.shuffle(deck)
        kind, names = deck.pop()
        spared = names == [COORDINATOR] and kind == "killed" and number >= LAST_RESTART * count
        yield "frozen" if spared else kind, names


def end_at(fleet: Fleet, step: int) -> None:
    draft = fleet.folder / "draft"
    draft.write_text(str(step))
    draft.rename(fleet.folder / chaos_peer.END)


def torment(run: Run, count: int, seed: int) -> collections.Counter[str]:
    chance = random.Random(seed)
    note = Reporter(run.fleet.folder, "chaos", "")
    tally: collections.Counter[str] = collections.Counter()
    start = time.monotonic()
    for number, (kind, names) in enumerate(faults(chance, count)):
        # Some faults end before anyone has given up on the victim, and some after.
        seconds = chance.uniform(0, LONGEST_FAULT)
        whom = (
            "a pair" if len(names) == 2 else "the coordinator" if COORDINATOR in names else "a peer"
        )
        tally[f"{whom} {kind}"] += 1
        text = f"{' and '.join(names)} {kind} for {seconds:.1f} s"
        print(
            f"{time.monotonic() - start:6.0f} s, round {run.latest['number']:5}: {text}", flush=True
        )
        note("fault", text=text)
        with getattr(run, kind)(*names):
            run.watch(time.monotonic() + seconds)
        run.watch(start + (number + 1) * PERIOD, whole=True)
    # All must be back before the end, or one could come to a run that is over.
    mended = time.monotonic()
    while run.latest["time"] < mended or len(run.latest["contributors"]) < len(PEERS):
        run.watch(time.monotonic() + 0.1)
    return tally


def flatness(name: str, samples: list[Usage]) -> tuple[bool, str]:
    # The first quarter is for buffers and arenas to reach their size.
    quarter = len(samples) // 4
    if quarter == 0:
        return False, f"{name} was never measured with all peers in the run"
    early, late = Usage.median(samples[quarter : 2 * quarter]), Usage.median(samples[-quarter:])
    flat = late.mib - early.mib <= MOST_GROWTH_MIB[name]
    flat &= late.descriptors - early.descriptors <= MOST_NEW_DESCRIPTORS
    return flat, (
        f"{name} went from {early.mib:.1f} to {late.mib:.1f} MiB, and from {early.descriptors:g} "
        f"to {late.descriptors:g} descriptors"
    )


def chaos(folder: Path, minutes: float, seed: int) -> None:
    with hosts.Network(len(PEERS) + 1) as network, Fleet(folder / "chaos") as fleet:
        run = Run(network, fleet, STEP_SECONDS)
        tally = torment(run, round(minutes * 60 / PERIOD), seed)
        steps = run.latest["step"] + 10 * chaos_peer.SYNC_EVERY
        end_at(fleet, steps)
        ends = run.finish()
    print(f"The same {steps} steps, with no faults and no sleep", flush=True)
    with hosts.Network(len(PEERS) + 1) as network, Fleet(folder / "calm") as fleet:
        end_at(fleet, steps)
        calm = Run(network, fleet, 0).finish()[0]["loss"]

    untrained, loss = run.reports("up")[0]["loss"], ends[0]["loss"]
    replicas = {end["weights"] for end in ends}
    finished = sum(end["finished"] for end in ends)
    checks = [
        (
            finished == len(PEERS) and len(replicas) == 1,
            f"{finished} peers finished, with the weights {', '.join(sorted(replicas))}",
        ),
        *(flatness(name, samples) for name, samples in run.usage.items()),
        (
            loss - calm <= MOST_LOSS_GIVEN_UP * (untrained - calm) and calm < untrained / 2,
            f"the held-out loss is {loss:.4f}; calm {calm:.4f}, untrained {untrained:.4f}",
        ),
    ]
    print(f"\nFaults: {', '.join(f'{what} {count}' for what, count in sorted(tally.items()))}.")
    print(f"ok      one history: {len(run.history)} rounds, seen {run.sightings} times")
    print(
        f"ok      no hang: at most {run.longest_gap:.1f} s between commits, and "
        f"{run.longest_absence:.1f} s between a peer's contributions"
    )
    for passed, text in checks:
        print(f"{'ok' if passed else 'FAILED':8}{text}")
    if not all(passed for passed, _ in checks):
        raise Failure("a check failed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="at least 2 (default: 20)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 2 <= options.minutes <= 24 * 60:
        parser.error("--minutes must be from 2 to 1440")
    folder = Path(tempfile.mkdtemp(prefix="atoll-chaos-"))
    print(f"Seed {options.seed}, --silence {SILENCE}. The logs are in {folder}", flush=True)
    try:
        chaos(folder, options.minutes, options.seed)
    except (Failure, hosts.Unavailable) as error:
        sys.exit(f"FAILED: {error}\nThe logs are in {folder}")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
