"""A DiLoCo round under Zeno, beside the work that it cannot avoid."""

import statistics
import subprocess
import sysconfig
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import atoll
import atoll.torch
import results

PEERS, ROUNDS, TARGET = 2, 7, 1.2
CASES = [(512, 4, 2048), (2048, 6, 64), (2048, 6, 512)]


def time_rounds(group: atoll.Group, width: int, layers: int, batch: int) -> list[str]:
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    count = sum(p.numel() for p in model.parameters())
    rows = torch.randn(batch, width)
    losses: list[float] = []

    def loss(model: nn.Module, x: torch.Tensor) -> Any:
        start = time.perf_counter()
        value = model(x).square().mean()
        losses[-1] += time.perf_counter() - start
        return value

    def rounds(defense: atoll.robust.Rule | None) -> float:
        seconds = []
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1, defense=defense) as run:
            for _ in run.steps(ROUNDS):
                torch.autograd.backward(model(rows[:8]).square().mean())
                losses.append(0)
                group.barrier()
                optimizer.step()
                assert run.last_round and len(run.last_round.contributors) == PEERS
                seconds.append(run.last_round.seconds)
        return statistics.median(seconds[2:])

    plain, zeno = rounds(None), rounds(atoll.robust.Zeno(loss, [rows]))
    update = np.ones(count, np.int8)
    transfers = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        group.allgather(update)
        transfers.append(time.perf_counter() - start)
    own = [zeno, statistics.median(losses[2 - ROUNDS :]), plain, statistics.median(transfers)]
    zeno, *parts = group.allreduce(np.array(own), op="max")
    ratio = zeno / sum(parts)
    case = [f"{count / 1e6:.0f}M", f"{batch}", f"{PEERS}"]
    verdict = f"{TARGET:g}x {results.verdict(ratio < TARGET)}"
    return [*case, *map(results.duration, [zeno, *parts]), f"{ratio:.2f}x", verdict]


def peer(group: atoll.Group) -> None:
    header = ["parameters", "batch", "peers", "Zeno", "losses", "plain", "transfer", "ratio"]
    rows = [time_rounds(group, *case) for case in CASES]
    note = "The ratio is to the sum of an owner's loss calls, a plain round and one transfer."
    if group.rank == 0:
        results.print_table("A round under Zeno", [*header, "target"], rows, [note])


def zeno_round() -> None:
    program = Path(sysconfig.get_path("scripts"), "atoll")
    subprocess.run([program, "launch", "-n", str(PEERS), __file__], check=True)


if __name__ == "__main__":
    with atoll.connect() as joined:
        peer(joined)
