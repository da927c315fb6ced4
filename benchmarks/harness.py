"""How every benchmark measures: Atoll and a rival take turns in the same processes."""

import contextlib
import ctypes
import gc
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import atoll
from results import Figure


@dataclass
class Contender:
    """One side of a comparison. Only `call` is timed; the others run before and after each turn."""

    call: Callable[[], object]
    prepare: Callable[[], None]
    check: Callable[[], None] = lambda: None


@contextlib.contextmanager
def connect(scratch: Path) -> Iterator[atoll.Group]:
    """Opens Atoll's group, and a Gloo group on loopback with the same ranks."""
    # Otherwise each thread that Gloo wakes preempts one that holds its lock, and a small all-reduce
    # takes several times as long.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    with atoll.connect() as group, torch.no_grad():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{scratch / 'gloo'}"
        dist.init_process_group("gloo", store, rank=group.rank, world_size=group.size)
        yield group
        dist.barrier()
        dist.destroy_process_group()


def largest(value: float) -> float:
    """The maximum over the peers, through Gloo so that Atoll has no hand in its own figures."""
    result = torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(result, dist.ReduceOp.MAX)
    return result.item()


def peak_resident_bytes() -> int:
    match = re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) * 1024


def reset_peak() -> int:
    gc.collect()
    # Memory that glibc kept from earlier work would let the next allocations go unseen.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return peak_resident_bytes()


def wait_for_gpu() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def take_turn(group: atoll.Group, contender: Contender, calls: int) -> float:
    """Seconds for one call, on the slowest peer."""
    contender.prepare()
    wait_for_gpu()
    group.barrier()
    start = time.perf_counter()
    for _ in range(calls):
        contender.call()
    wait_for_gpu()
    seconds = largest((time.perf_counter() - start) / calls)
    contender.check()
    return seconds


def compare(
    group: atoll.Group,
    *makers: Callable[[], Contender],
    turns: int,
    calls: int = 1,
    warm_up: int = 2,
) -> list[Figure]:
    """Each contender's median time over alternating turns of `calls` calls, and its memory.

    A contender is made and warmed up before the next one exists, so the growth of the peak in that
    stretch is its own.
    """
    contenders, growth = [], []
    for make in makers:
        before = reset_peak()
        contenders.append(make())
        for _ in range(warm_up):
            take_turn(group, contenders[-1], calls)
        growth.append(int(largest(peak_resident_bytes() - before)))
    times = [[take_turn(group, each, calls) for each in contenders] for _ in range(turns)]
    medians = [statistics.median(column) for column in zip(*times, strict=True)]
    return [Figure(*pair) for pair in zip(medians, growth, strict=True)]
