"""One peer of gossip.py. It starts as one of slow_links_peer.py does."""

import contextlib
import importlib
import importlib.util
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import atoll
import harness
from gossip import Case
from slow_links_peer import hand_in, take_place

GOSSIP: dict[str, dict[str, Any]] = {
    "Atoll": {},
    "Atoll, adapt-then-combine": {"method": "adapt-then-combine"},
    "Atoll, bf16": {"compression": "bf16"},
    "Atoll, int8": {"compression": "int8"},
}


def sgd(parameters: Any) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, 0.01)


class Side:
    """A peer is in one run at a time, so each of Atoll's turns enters its own."""

    def __init__(self, name: str, case: Case, hosts: Any) -> None:
        torch.manual_seed(0)
        self.name = name
        self.model = nn.Sequential(*(nn.Linear(case.width, case.width) for _ in range(case.layers)))
        torch.manual_seed(dist.get_rank())
        self.x = torch.randn(2, case.width)
        self.optimizer: torch.optim.Optimizer | None = sgd(self.model.parameters())
        self.forward: Callable[[torch.Tensor], torch.Tensor] = self.model
        if name == "DDP":
            self.forward = DistributedDataParallel(
                self.model, process_group=hosts, gradient_as_bucket_view=True, bucket_cap_mb=4
            )
        elif name == "Decent-DP":
            importlib.import_module("loguru").logger.remove()
            wrap = importlib.import_module("decent_dp.ddp").DecentralizedDataParallel
            self.optimizer = None  # It steps within the backward pass.
            self.forward = wrap(self.model, sgd, topology="one-peer-exp", bucket_size_in_mb=4)
        self.first_loss = self.loss()

    def loss(self) -> torch.Tensor:
        with torch.no_grad():
            loss: torch.Tensor = (self.model(self.x) - 1).square().mean()
        return loss

    def step(self) -> None:
        (self.forward(self.x) - 1).square().mean().backward()  # type: ignore[no-untyped-call]
        if self.optimizer is not None:
            self.optimizer.step()
            self.optimizer.zero_grad()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.name not in GOSSIP or self.optimizer is None:
            yield
            time.sleep(0.5)  # Its last exchange may still be on the wire.
            return
        with atoll.torch.Gossip(self.model, self.optimizer, **GOSSIP[self.name]):
            yield

    def take_turn(self, calls: int) -> float:
        """The clock starts in mid-run, since a step may wait for the exchange of the one before."""
        with self.running():
            dist.barrier()
            for _ in range(2):
                self.step()
            start = time.perf_counter()
            for _ in range(calls):
                self.step()
            seconds = (time.perf_counter() - start) / calls
        if not self.loss() < self.first_loss:
            sys.exit(f"{self.name} did not learn")
        return harness.largest(seconds)


def main() -> None:
    cases = [Case(**case) for case in take_place()]
    hosts = dist.new_group()
    names = [*GOSSIP, "DDP", *(["Decent-DP"] if importlib.util.find_spec("decent_dp") else [])]
    seconds = []
    with atoll.connect():
        for case in cases:
            sides = [Side(name, case, hosts) for name in names]
            turns = [[side.take_turn(case.calls) for side in sides] for _ in range(3)]
            medians = map(statistics.median, zip(*turns, strict=True))
            seconds.append(dict(zip(names, medians, strict=True)))
    hand_in(seconds)


if __name__ == "__main__":
    main()
