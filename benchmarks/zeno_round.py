"""A DiLoCo round under Zeno, beside the work that it cannot avoid: zeno_round.py [CASE...]"""

import argparse
import functools
import json
import statistics
import subprocess
import sysconfig
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import atoll
import results

ROUNDS, WARM_UP, TARGET = 7, 2, 1.2
MARK = "times: "


@dataclass
class Case:
    width: int
    layers: int
    batch: int
    guests: int = 0
    """With none there are two owners, and otherwise one."""

    @property
    def peers(self) -> int:
        return self.guests + 1 if self.guests else 2

    @property
    def values(self) -> int:
        return self.layers * self.width**2


CASES = [
    Case(512, 4, 2048),
    Case(2048, 6, 512),
    Case(2048, 6, 64),
    Case(4096, 6, 512),
    Case(4096, 6, 64),
    Case(512, 4, 2048, guests=4),
    Case(2048, 6, 64, guests=4),
    Case(512, 4, 512, guests=99),
]


class Timed:
    """A loss that adds up its seconds, round by round."""

    def __init__(self, loss: Callable[[Any], Any]) -> None:
        self._loss = loss
        self.seconds: list[float] = []

    def __call__(self, model: Any, _: object) -> Any:
        start = time.perf_counter()
        value = self._loss(model)
        self.seconds[-1] += time.perf_counter() - start
        return value


def typical(seconds: list[float]) -> float:
    return statistics.median(seconds[WARM_UP - ROUNDS :])


def among_owners(group: atoll.Group, case: Case) -> list[float]:
    import torch

    import atoll.torch

    torch.manual_seed(0)
    layers = (torch.nn.Linear(case.width, case.width) for _ in range(case.layers))
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    rows = torch.randn(case.batch, case.width)
    loss = Timed(lambda model: model(rows).square().mean())

    def rounds(defense: atoll.robust.Rule | None) -> float:
        seconds = []
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1, defense=defense) as run:
            for _ in run.steps(ROUNDS):
                torch.autograd.backward(model(rows[:8]).square().mean())
                loss.seconds.append(0)
                group.barrier()
                optimizer.step()
                assert run.last_round and len(run.last_round.contributors) == case.peers
                seconds.append(run.last_round.seconds)
        return typical(seconds)

    plain, zeno = rounds(None), rounds(atoll.robust.Zeno(loss, [rows]))
    update = np.ones(case.values, np.int8)
    transfers = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        group.allgather(update)
        transfers.append(time.perf_counter() - start)
    own = [zeno, typical(loss.seconds), plain, typical(transfers)]
    return list(group.allreduce(np.array(own), op="max"))


def await_uploads() -> None:
    """They are over when this host has next to nothing to do."""
    while True:
        before = time.process_time()
        time.sleep(0.3)
        if time.process_time() - before < 0.02:
            return


def with_guests(group: atoll.Group, case: Case) -> list[float]:
    random = np.random.default_rng(0)
    weights = random.standard_normal((case.layers, case.width, case.width), np.float32)
    weights /= case.width**0.5
    rows = random.standard_normal((case.batch, case.width), np.float32)
    loss = Timed(lambda weights: np.square(functools.reduce(np.matmul, weights, rows)).mean())

    def rounds(defense: atoll.robust.Rule | None) -> float:
        seconds = []
        with atoll.DiLoCo(weights, sync_every=1, grace=None, defense=defense) as run:
            for _ in run.steps(ROUNDS):
                run.params *= 0.999
                loss.seconds.append(0)
                if defense:
                    await_uploads()
                run.step(run.params)
                assert run.last_round
                seconds.append(run.last_round.seconds)
                if defense and len(seconds) > WARM_UP:
                    assert len(run.last_round.contributors) == case.peers
        return typical(seconds)

    if group.is_guest:
        return [rounds(None)]
    return [rounds(atoll.robust.Zeno(loss)), typical(loss.seconds), rounds(None), 0]


def measure(index: int) -> list[str]:
    case = CASES[index]
    program = Path(sysconfig.get_path("scripts"), "atoll")
    command = [str(program), "launch", "-n", str(case.peers), "--guests", str(case.guests)]
    printed = subprocess.check_output([*command, __file__, "--peer", str(index)], text=True)
    zeno, *parts = json.loads(printed.split(MARK)[1].splitlines()[0])
    ratio = zeno / sum(parts)
    what = [f"{index}", f"{case.values / 1e6:.0f}M", f"{case.batch}", f"{case.peers}"]
    times = [results.duration(seconds) if seconds else "-" for seconds in (zeno, *parts)]
    return [*what, *times, f"{ratio:.2f}x", f"{TARGET:g}x {results.verdict(ratio < TARGET)}"]


def zeno_round(cases: list[int] | None = None) -> None:
    header = ["case", "parameters", "batch", "updates", "Zeno", "losses", "plain", "transfer"]
    notes = [
        "The ratio is to the sum of an owner's loss calls, a plain round and one transfer.",
        "Two updates are two owners'. More are one owner's and its guests', which arrive before",
        "the round, so no transfer is counted.",
    ]
    rows = [measure(index) for index in cases or range(len(CASES))]
    results.print_table("A round under Zeno", [*header, "ratio", "target"], rows, notes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", type=int, metavar="CASE", help="from 0 (default: all)")
    parser.add_argument("--peer", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not all(0 <= index < len(CASES) for index in arguments.cases):
        parser.error(f"the cases are 0 to {len(CASES) - 1}")
    if arguments.peer is None:
        return zeno_round(arguments.cases)
    case = CASES[arguments.peer]
    with atoll.connect() as group:
        times = (with_guests if case.guests else among_owners)(group, case)
        if group.rank == 0:
            print(MARK + json.dumps(times))


if __name__ == "__main__":
    main()
