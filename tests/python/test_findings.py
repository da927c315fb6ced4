"""examples/diloco_findings.py, at a size that shows only that it works."""

import contextlib
import io
import math
import re
import runpy
import sys
from pathlib import Path

from harness import Process

SCRIPT = Path(__file__).parents[2] / "examples/diloco_findings.py"


def test_the_experiment_learns_and_goes_on_from_its_finished_runs(tmp_path):
    (tmp_path / "book.txt").write_text("reef lagoon coral island " * 100)

    def run():
        sys.argv[1:] = ["--data", str(tmp_path), "--out", str(tmp_path), "--eager"]
        sys.argv += ["--steps", "8", "--seeds", "1", "--studies", "churn", "dropped"]
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            runpy.run_path(str(SCRIPT), run_name="__main__")
        return printed.getvalue().split("\n\n", 1)

    progress, tables = Process(run).result()
    losses = [float(loss) for loss in re.findall(r"\| (\d\.\d{3})", tables)]
    assert len(progress.splitlines()) == len(losses) == 12
    assert max(losses) < math.log(len(set("reef lagoon coral island")))
    assert (tmp_path / "diloco-churn.png").stat().st_size > 0

    next(tmp_path.glob("*/*dropped=2 seed=0.json")).unlink()
    progress, again = Process(run).result()
    assert re.fullmatch(r"1/1 .*dropped=2 seed=0: [\d.]+", progress) and again == tables
