"""Shows that the simulator can fail: breaks one rule of the protocol at a time, and runs it.

The checkout is not touched. One unit is compiled again with a changed copy of one file, and linked
ahead of the library. Usage: mutants.py BUILD
"""

import json
import re
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
# It names no expected failure, and checks only the promises.
SUITE = "SimulatedTraining.KeepsItsPromisesThroughRandomFaults"


@dataclass(frozen=True)
class Mutant:
    what: str
    file: str
    right: str
    wrong: str


MUTANTS = [
    Mutant(
        "A commit is announced before it is stored",
        "src/coordinator/server.cc",
        "env_.after({}, [this] { flush(); });\n  unstored_.push_back(std::move(output));",
        "env_.after(net::from_seconds(0.02), [this] { flush(); });\n  announce(output);",
    ),
    Mutant(
        "A round commits on its first vote",
        "src/coordinator/round.cc",
        "    voter->voted = true;",
        "    for (Participant& one : participants_) one.voted = true;",
    ),
    Mutant(
        "A commit is not repeated to a peer that missed it",
        "src/coordinator/run.cc",
        "  if (repeat_commit(entrants)) return true;",
        "",
    ),
    Mutant(
        "A peer that comes back brings its stale work",
        "src/coordinator/round.cc",
        "if (one.member && one.report.has_work && !rejected_.contains(one.name))",
        "if (one.report.has_work && !rejected_.contains(one.name))",
    ),
    Mutant(
        "A round is not tried again when a peer is lost",
        "src/coordinator/round.cc",
        "    gone->present = false;\n    interrupted_ = true;",
        "    gone->present = false;",
    ),
]


def build(mutant: Mutant, tree: Path, scratch: Path) -> Path:
    source = ROOT / mutant.file
    text = source.read_text()
    if text.count(mutant.right) != 1:
        sys.exit(f"{mutant.file} must hold this once: {mutant.right}")
    copy, unit = scratch / source.name, scratch / "unit.cc"
    copy.write_text(text.replace(mutant.right, mutant.wrong))
    entry = next(
        entry
        for entry in json.loads((tree / "compile_commands.json").read_text())
        if "/Unity/" in entry["file"] and str(source) in Path(entry["file"]).read_text()
    )
    unit.write_text(Path(entry["file"]).read_text().replace(str(source), str(copy)))
    flags = shlex.split(entry["command"])
    flags = flags[: flags.index("-o")]
    subprocess.run([*flags, "-w", "-o", scratch / "unit.o", "-c", unit], cwd=tree, check=True)

    listing = ["ninja", "-t", "commands", "simulation_test"]
    last = subprocess.check_output(listing, cwd=tree, text=True).splitlines()[-1]
    link = shlex.split(next(part for part in last.split(" && ") if " -o " in part))
    program = scratch / "simulation_test"
    at = link.index("-o")
    link[at : at + 2] = [str(scratch / "unit.o"), "-o", str(program)]
    subprocess.run(link, cwd=tree, check=True)
    return program


def main(tree: Path) -> None:
    missed = 0
    for mutant in MUTANTS:
        with tempfile.TemporaryDirectory() as scratch:
            program = build(mutant, tree, Path(scratch))
            run = subprocess.run(
                [program, f"--gtest_filter={SUITE}"], capture_output=True, text=True, check=False
            )
        found = re.search(r"(\w+\.cc:\d+): Failure.*?ATOLL_SEED=(\d+)", run.stdout, re.DOTALL)
        missed += found is None
        verdict = f"caught by {found[1]} at seed {found[2]}" if found else "NOT CAUGHT"
        print(f"{mutant.what}: {verdict}", flush=True)
    sys.exit(missed > 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
