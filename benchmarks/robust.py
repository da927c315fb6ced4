"""The robust rules beside ByzFL's: robust.py [--rule NAME] [UPDATESxVALUES...]"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import results
from atoll import robust as rules
from results import Figure, Row

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "python"))
from rival import byzfl

SIZES = ((20, 10**6), (5, 10**6), (100, 10**6), (5, 10**8))
TARGET = 5
MEAN_TARGET = 10
TURNS = 7
# A back end gets no more turns once it has had this long.
PATIENCE = 3.0
# Of the result's length. ByzFL sums in float32.
TOLERANCE = 2e-3


@dataclass
class Case:
    name: str
    ours: rules.Rule
    theirs: Callable[[Any], Any]
    copies: float
    """How many times the updates' size ByzFL allocates, at most."""
    expected: Callable[[Any], Any] | None = None
    """ByzFL's way to our result, where `theirs` does less."""


def cases(count: int, values: int) -> list[Case]:
    theirs = byzfl("aggregators")
    f = min(2 * count // 5, (count - 3) // 2)
    radius = math.sqrt(values)
    return [
        Case("median", rules.Median(), theirs.Median(), 5),
        Case("trimmed mean", rules.TrimmedMean(f), theirs.TrMean(f), 4),
        # ByzFL counts one neighbor more than the paper does.
        Case("Krum", rules.Krum(f), theirs.Krum(f + 1), 4),
        Case(
            "geometric median",
            rules.GeometricMedian(),
            theirs.GeometricMedian(),
            4,
            theirs.GeometricMedian(T=8),
        ),
        Case(
            "centered clip",
            rules.CenteredClip(radius),
            lambda x: theirs.CenteredClipping(tau=radius)(x),
            3,
        ),
        Case(
            "nearest mix",
            rules.NearestMix(f, then=rules.Mean()),
            lambda x: theirs.Average()(theirs.NNM(f)(x)),
            count - f + 2,
        ),
    ]


def make_updates(count: int, values: int) -> Any:
    """Their sizes differ, so that float32 ranks their distances as float64 does."""
    random = np.random.default_rng(0)
    updates = np.empty((count, values), np.float32)
    for update, size in zip(updates, random.permutation(np.linspace(0.7, 1.4, count)), strict=True):
        random.standard_normal(dtype=np.float32, out=update)
        update *= size
    return updates


def time_all(calls: list[Callable[[], Any]]) -> list[Figure]:
    """The first turn warms up and shows the memory. It counts only if it is the only one."""
    import harness

    times: list[list[float]] = [[] for _ in calls]
    growth = []
    for turn in range(TURNS + 1):
        for call, taken in zip(calls, times, strict=True):
            if sum(taken) > PATIENCE:
                continue
            before = harness.reset_peak() if turn == 0 else 0
            # Otherwise PyTorch's idle threads would still be spinning on the cores.
            time.sleep(0.02)
            start = time.perf_counter()
            call()
            taken.append(time.perf_counter() - start)
            if turn == 0:
                growth.append(harness.peak_resident_bytes() - before)
    medians = [statistics.median(taken[1:] or taken) for taken in times]
    return [Figure(*pair) for pair in zip(medians, growth, strict=True)]


def compare(case: Case, updates: Any) -> tuple[Row, str]:
    import torch

    last: dict[str, Any] = {}

    def turn(name: str, rule: Callable[[Any], Any], given: Any) -> Callable[[], None]:
        return lambda: last.update({name: rule(given)})

    calls = [turn("Atoll", case.ours, updates), turn("NumPy", case.theirs, updates)]
    ours, *theirs = time_all([*calls, turn("PyTorch", case.theirs, torch.from_numpy(updates))])
    expected = last["NumPy"] if case.expected is None else case.expected(updates)
    error = np.linalg.norm(last["Atoll"] - expected) / np.linalg.norm(expected)
    if not error <= TOLERANCE:
        sys.exit(f"{case.name}: Atoll and ByzFL differ by {error:.2%}")
    better, name = min(zip(theirs, ("NumPy", "PyTorch"), strict=True), key=lambda p: p[0].seconds)
    return Row(case.name, updates.nbytes, ours, better), name


def robust(sizes: tuple[tuple[int, int], ...] = SIZES, only: list[str] | None = None) -> None:
    table = []
    notes = [
        "f: two fifths of the updates, or as many as Krum allows.",
        "geometric median: Atoll converges, and ByzFL takes its default of three steps.",
        "nearest mix: followed by the mean.",
        "copies: the growth of the peak resident memory, in multiples of the updates' size.",
    ]
    for count, values in sizes:
        print(f"running the robust rules on {count} updates of {values:,}", file=sys.stderr)
        size, ratios = f"{count} x {values / 1e6:g}M", []
        free = results.available_bytes() / (4 * count * values) - 1
        if free < 1:
            notes.append(f"Skipped {size}, for lack of memory.")
            continue
        updates = make_updates(count, values)
        for case in cases(count, values):
            if only and case.name not in only:
                continue
            if case.copies > 0.8 * free:
                [ours] = time_all([lambda: case.ours(updates)])  # noqa: B023
                cells = [results.duration(ours.seconds), "no memory", *"-" * 4]
                table.append([size, case.name, "-", *cells])
                continue
            row, back_end = compare(case, updates)
            table.append([size, case.name, back_end, *row.timing(TARGET)])
            table[-1] += row.memory(updates.nbytes)
            ratios.append(row.rival.seconds / row.atoll.seconds)
        if len(ratios) > 1 and not only:
            mean = statistics.geometric_mean(ratios)
            verdict = f"{MEAN_TARGET}x {results.verdict(mean >= MEAN_TARGET)}"
            table.append([size, "geometric mean", "", "", "", f"{mean:.2f}x", verdict, "", ""])
    header = ["updates", "rule", "back end", "Atoll", "ByzFL", "ratio", "target"]
    header += ["Atoll copies", "ByzFL copies"]
    results.print_table("Robust rules on float32 updates", header, table, notes)


def main() -> None:
    def size(text: str) -> tuple[int, int]:
        count, values = text.split("x")
        return int(count), int(float(values))

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=size, metavar="UPDATESxVALUES", help="as 20x1e6")
    parser.add_argument("--rule", action="append", choices=[case.name for case in cases(5, 1)])
    arguments = parser.parse_args()
    robust(tuple(arguments.sizes) or SIZES, arguments.rule)


if __name__ == "__main__":
    main()
