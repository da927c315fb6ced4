"""How much of a slow link's time Atoll, torchft and hivemind hide: python benchmarks/streaming.py

The peers run on test hosts, so it needs root. Each rival is measured if it is installed.
"""

import argparse
import bisect
import importlib.metadata
import importlib.util
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

import results
import streaming_peer
from fleet import Failure, Fleet, hosts, serve
from streaming_peer import PEERS, PERIODS, STEP_SECONDS, SYNC_EVERY, Settings

BITS_PER_SECOND, ROUND_TRIP = 100e6, 0.08
TARGET = 0.95
WINDOW = 1.0  # Seconds, for the peak bandwidth.
NUMPY = tuple(map(int, importlib.metadata.version("numpy").split(".")[:2]))
TORCHFT = "torchft==0.2.0 'opentelemetry-exporter-otlp-proto-http==1.39.*'"


@dataclass(frozen=True)
class Side:
    server: Callable[..., None] | None
    peer: Callable[..., None]
    install: str = ""


SIDES = {
    "Atoll": Side(serve, streaming_peer.with_atoll),
    "torchft": Side(streaming_peer.lighthouse, streaming_peer.with_torchft, TORCHFT),
    "hivemind": Side(None, streaming_peer.with_hivemind, "hivemind 'numpy<2.4'"),
}
ROWS = [
    ("Atoll", Settings()),
    ("Atoll", Settings(4, 12)),
    ("torchft", Settings(4, 11)),
    # The rivals do best with one fragment, since each sync costs them round trips.
    ("Atoll", Settings(1, 47)),
    ("torchft", Settings(1, 36)),
    ("hivemind", Settings(1, 47)),
    ("Atoll", Settings(4, 12, compressed=True)),
    ("hivemind", Settings(1, 47, compressed=True)),
]


@dataclass
class Figures:
    computing: float
    pause: float
    peak_bits_per_second: float
    bytes_a_period: float


def bytes_sent(host: hosts.Host) -> int:
    with host.inside():
        counters = Path("/proc/thread-self/net/dev").read_text()
    match = re.search(rf"{hosts.INTERFACE}:(.*)", counters)
    assert match is not None
    return int(match[1].split()[8])


def check_models(name: str, samples: list[list[list[float]]]) -> None:
    """Each peer has one gradient throughout, so the shared model moves against their sum."""
    first, second = map(torch.tensor, samples)
    both = torch.stack([streaming_peer.gradient_of(peer)[:: 1 << 12] for peer in PEERS]).sum(0)
    cosine = torch.cosine_similarity(-first, both[None]).min()
    apart = (first - second).norm() / first.norm()
    if not (cosine > 0.99 and apart < 0.05):
        raise Failure(
            f"{name}'s peers do not hold the mean of their work: the cosine with it is "
            f"{cosine:.3f}, and they are {apart:.1%} apart"
        )


def measure(network: hosts.Network, name: str, settings: Settings) -> Figures:
    print(f"running streaming.py: {name}, {settings}", file=sys.stderr)
    side = SIDES[name]
    times, counts = [], []

    def has_ended() -> bool:
        counts.append(bytes_sent(network[0]))
        times.append(time.monotonic())
        return all(fleet.ended(peer) for peer in PEERS)

    with (
        tempfile.TemporaryDirectory(prefix="atoll-bench-") as scratch,
        Fleet(Path(scratch, name)) as fleet,
    ):
        server = network[-1]
        if side.server is not None:
            fleet.start("server", server, side.server, len(PEERS), 10)
            fleet.wait_for(lambda: server.run("ss", "-Hltn"), f"{name}'s server")
        for peer, host in zip(PEERS, network, strict=False):
            fleet.start(peer, host, side.peer, settings, server.address)
        fleet.wait_for(has_ended, f"{name}'s peers")
        fleet.poll()
    check_models(name, [event["sample"] for event in fleet.events if event["kind"] == "model"])

    loops = [event["times"] for event in fleet.events if event["kind"] == "steps"]
    computing = min(
        sum(stepped - began for began, stepped, _ in steps) / (steps[-1][2] - steps[0][0])
        for steps in loops
    )
    pause = max(end - stepped for steps in loops for _, stepped, end in steps)
    first, last = (bisect.bisect(times, moment) - 1 for moment in (loops[0][0][0], loops[0][-1][2]))
    peak = max(
        (counts[end] - counts[start]) / (times[end] - times[start])
        for start in range(first, last)
        if (end := bisect.bisect(times, times[start] + WINDOW)) <= last
    )
    return Figures(computing, pause, 8 * peak, (counts[last] - counts[first]) / PERIODS)


def streaming(rows: list[tuple[str, Settings]] = ROWS) -> None:
    missing = [name for name in SIDES if importlib.util.find_spec(name.lower()) is None]
    table, skipped = [], []
    try:
        with hosts.Network(
            len(PEERS) + 1, bits_per_second=BITS_PER_SECOND, round_trip=ROUND_TRIP
        ) as network:
            trip = network.round_trip(network[0], network[1])
            rate = network.bandwidth(network[0], network[1])
            for name, settings in rows:
                if name in missing:
                    continue
                if (name, settings.compressed) == ("hivemind", True) and NUMPY >= (2, 4):
                    skipped.append("Skipped hivemind's 8 bits, which need 'numpy<2.4'.")
                    continue
                try:
                    found = measure(network, name, settings)
                except Failure as error:
                    if name == "Atoll":
                        raise
                    skipped.append(f"{name} failed with {settings}: {str(error).splitlines()[-1]}")
                    continue
                how = f"{settings.fragments}, {settings.overlap}"
                cells = [name, how, "8 bits" if settings.compressed else "float32"]
                cells += [f"{found.computing:.1%}", results.duration(found.pause)]
                cells += [f"{found.peak_bits_per_second / 1e6:.0f}"]
                cells += [f"{found.bytes_a_period / 1e6:.1f}"]
                verdict = f"{TARGET:.0%} {results.verdict(found.computing >= TARGET)}"
                table.append([*cells, verdict if name == "Atoll" and settings.overlap else "-"])
    except hosts.Unavailable as error:
        print(f"\nSkipped streaming: {error}.")
        return
    except Failure as error:
        sys.exit(str(error))

    parameters = streaming_peer.TENSORS * streaming_peer.TENSOR
    notes = [
        f"One TCP stream measured {rate / 1e6:.1f} Mbit/s and {results.duration(trip)}.",
        f"{parameters / 1e6:.1f}M parameters, synced every {SYNC_EVERY} steps. A step sleeps "
        f"{STEP_SECONDS:g} s, as if for a GPU, and steps SGD.",
        f"computing, pause: of the slower peer, over {PERIODS} periods after the first.",
        f"peak: what a host sent in its busiest {WINDOW:g} s. MB: what it sent in a period.",
        "torchft sends in the clear, and compresses only on a GPU.",
        "hivemind has no DiLoCo: this is its averager in the background, and an outer step.",
        *skipped,
    ]
    notes += [
        f"{name} was not measured: pip install {side.install}"
        if name in missing
        else f"{name} {importlib.metadata.version(name.lower())}."
        for name, side in SIDES.items()
        if side.install
    ]
    header = ["library", "fragments, overlap", "wire", "computing", "longest pause"]
    header += ["peak Mbit/s", "MB", "target"]
    results.print_table(f"Streaming DiLoCo on {len(PEERS)} far-apart hosts", header, table, notes)


def parse_row(text: str) -> tuple[str, Settings]:
    name, fragments, overlap, bits = text.split(",")
    settings = Settings(int(fragments), int(overlap), bits == "8")
    if name not in SIDES or settings.fragments not in (1, 2, 4) or bits not in ("8", "32"):
        raise ValueError(text)
    if not 0 <= settings.overlap <= SYNC_EVERY // settings.fragments:
        raise ValueError(text)
    if name == "torchft" and settings.compressed:
        raise argparse.ArgumentTypeError("torchft compresses only on a GPU")
    return name, settings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    form = "LIBRARY,FRAGMENTS,OVERLAP,BITS"
    parser.add_argument("rows", nargs="*", type=parse_row, metavar=form, help="as hivemind,2,20,8")
    streaming(parser.parse_args().rows or ROWS)
