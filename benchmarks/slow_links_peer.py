"""One peer of slow_links.py: slow_links_peer.py SCRATCH RANK COUNT HOST

It starts on the router, where all peers share a loopback that lines up their turns and collects
their times, and then moves to its host.
"""

import importlib
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import atoll
import harness
from slow_links import Case, hosts

PCCL_MASTER = "10.0.0.1:48148"
# The largest error of a sum, for each peer, of values below 1.
TOLERANCE = {"float32": 0, "fp16": 0.002, "int8": 0.02}

# Sums in place.
Reduce = Callable[[torch.Tensor], object]


class Gloo:
    """All-reduces slices side by side, each on a stream of its own."""

    SMALL_FORM = "fp16"

    def __init__(self, streams: int) -> None:
        self.groups: list[Any] = [dist.new_group() for _ in range(streams)]

    def reduce(self, streams: int, _form: str, out: torch.Tensor) -> None:
        slices = zip(out.chunk(streams), self.groups, strict=False)
        for work in [dist.all_reduce(part, group=group, async_op=True) for part, group in slices]:
            assert work is not None
            work.wait()


class Pccl:
    """The same with PCCL, whose master runs beside rank 0."""

    SMALL_FORM = "int8"

    def __init__(self, streams: int) -> None:
        self.module: Any = importlib.import_module("pccl")
        if dist.get_rank() == 0:
            self.master = self.module.MasterNode(PCCL_MASTER)
            self.master.run()
        dist.barrier()
        self.communicator = self.module.Communicator(PCCL_MASTER, 0, streams)
        self.communicator.connect()
        size = self.module.Attribute.GLOBAL_WORLD_SIZE
        while self.communicator.get_attribute(size) < dist.get_world_size():
            self.communicator.update_topology()

    def reduce(self, streams: int, form: str, out: torch.Tensor) -> None:
        pccl = self.module
        algorithm = pccl.QuantizationAlgorithm.MIN_MAX
        eight_bits = pccl.QuantizationOptions(pccl.DataType.UINT8, algorithm)
        options = {
            "op": pccl.ReduceOp.SUM,
            "quantization_options": eight_bits if form == "int8" else None,
        }
        handles = [
            self.communicator.all_reduce_async(part, part, tag=tag, **options)
            for tag, part in enumerate(out.chunk(streams))
        ]
        if not all(handle.wait()[0] for handle in handles):
            sys.exit("an all-reduce of PCCL failed")


def values(count: int, rank: int) -> torch.Tensor:
    """Multiples of 1/1024 between -1 and 1, so that their sums are exact in float32."""
    generator = torch.Generator().manual_seed(rank)
    return torch.randint(-1023, 1024, (count,), generator=generator, dtype=torch.float32) / 1024


def compare(group: atoll.Group, case: Case, sides: dict[str, Reduce]) -> dict[str, float]:
    mine = values(case.values, dist.get_rank())
    expected = sum((values(case.values, rank) for rank in range(group.size)), torch.zeros(1))

    def contender(name: str) -> harness.Contender:
        form = name.split()[-1]
        out = mine.half() if form == "fp16" else mine.clone()

        def prepare() -> None:
            out.copy_(mine)
            time.sleep(case.idle)
            dist.barrier()

        def check() -> None:
            for got, wanted in zip(out.chunk(64), expected.chunk(64), strict=True):
                if not (got - wanted).abs().max() <= TOLERANCE[form] * group.size:
                    sys.exit(f"{name} gave a wrong sum of {case.values} values")

        return harness.Contender(partial(sides[name], out), prepare, check)

    makers = [partial(contender, name) for name in sides]
    figures = harness.compare(group, *makers, turns=case.turns, warm_up=1)
    return {name: figure.seconds for name, figure in zip(sides, figures, strict=True)}


def take_place() -> list[dict[str, Any]]:
    """Meets the other peers, moves to its host, and gives the cases."""
    scratch, rank, count = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # As in harness.connect.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{scratch / 'gloo'}", rank=rank, world_size=count)
    hosts.move_to(sys.argv[4])
    os.environ["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE
    return list(json.loads((scratch / "cases.json").read_text()))


def hand_in(seconds: list[dict[str, float]]) -> None:
    if dist.get_rank() == 0:
        Path(sys.argv[1], "seconds.json").write_text(json.dumps(seconds))
    dist.barrier()
    os._exit(0)  # PCCL's master would wait for ever to be destroyed.


def main() -> None:
    cases = [Case(**case) for case in take_place()]
    streams = max((count for case in cases for count in case.slices.values()), default=1)
    rivals: dict[str, Gloo | Pccl] = {"Gloo": Gloo(streams)}
    if importlib.util.find_spec("pccl") is not None:
        rivals["PCCL"] = Pccl(streams)

    seconds = []
    with atoll.connect() as group:
        for case in cases:
            sides: dict[str, Reduce] = {"Atoll float32": lambda x: group.allreduce(x, out=x)}
            if case.int8_target:
                sides["Atoll int8"] = lambda x: group.allreduce(x, out=x, compression="int8")
            for name, rival in rivals.items():
                for form in ["float32", rival.SMALL_FORM] if case.int8_target else ["float32"]:
                    side = f"{name} {form}"
                    sides[side] = partial(rival.reduce, case.slices.get(side, 1), form)
            seconds.append(compare(group, case, sides))
    hand_in(seconds)


if __name__ == "__main__":
    main()
