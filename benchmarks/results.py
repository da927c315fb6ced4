"""The results of the benchmarks: how peers hand them to run.py, and how it prints them."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Figure:
    seconds: float
    extra_bytes: int | None = None


@dataclass
class Row:
    case: str
    payload_bytes: int
    atoll: Figure
    rival: Figure

    def ratio(self) -> list[str]:
        """The cells under Atoll, the rival and "ratio"."""
        times = [duration(self.atoll.seconds), duration(self.rival.seconds)]
        return [*times, f"{self.rival.seconds / self.atoll.seconds:.2f}x"]

    def timing(self, target: float) -> list[str]:
        """Those, and the one under "target"."""
        met = self.rival.seconds >= target * self.atoll.seconds
        return [*self.ratio(), f"{target:g}x {verdict(met)}"]

    def memory(self, unit: int) -> list[str]:
        """Atoll's and the rival's extra memory, in multiples of `unit` bytes."""
        sizes = (self.atoll.extra_bytes, self.rival.extra_bytes)
        return ["-" if size is None else f"{size / unit:.2f}" for size in sizes]


def save(rows: list[Row], scratch: Path) -> None:
    (scratch / "results.json").write_text(json.dumps([asdict(row) for row in rows]))


def load(scratch: Path) -> list[Row]:
    return [
        Row(row["case"], row["payload_bytes"], Figure(**row["atoll"]), Figure(**row["rival"]))
        for row in json.loads((scratch / "results.json").read_text())
    ]


def available_bytes() -> int:
    match = re.search(r"MemAvailable:\s+(\d+) kB", Path("/proc/meminfo").read_text())
    assert match is not None
    return int(match[1]) * 1024


def verdict(met: bool) -> str:
    return "   met" if met else "MISSED"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def size(count: int) -> str:
    return f"{count >> 20} MiB" if count >= 1 << 20 else f"{count >> 10} KiB"


def print_table(title: str, header: list[str], rows: list[list[str]], notes: list[str]) -> None:
    """The first three columns name the case; the others hold figures and align right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in [header, ["-" * width for width in widths], *rows]:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(c.ljust(width) if i < 3 else c.rjust(width) for i, (c, width) in cells))
    print("", *notes, sep="\n", flush=True)
