"""One peer of engines.py: engines_peer.py SCRATCH RIVAL OPERATION:BYTES[:ALGORITHM]..."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import atoll
import harness
import results

# Sums in place grow with every call. Small integers times this stay exact, normal and finite
# through MOST_CALLS of them with up to four peers.
SCALE = 2.0**-120
MOST_CALLS = 100

Call = Callable[[Any], Any]
Transfer = Callable[[Any, int], Any]


def there_and_back(group: atoll.Group, send: Transfer, recv: Transfer) -> Call:
    """Between ranks 0 and 1, 2 and 3, and so on."""
    other = group.rank ^ 1

    def call(x: Any) -> None:
        for step in (recv, send) if group.rank % 2 else (send, recv):
            step(x, other)

    return call


def through_atoll(group: atoll.Group, operation: str, **options: Any) -> Call:
    if operation == "barrier":
        return lambda _: group.barrier()
    if operation == "send":
        return there_and_back(group, group.send, lambda x, source: group.recv(source, out=x))
    method = getattr(group, operation)
    if operation in ("allreduce", "reduce", "broadcast"):
        return lambda x: method(x, out=x, **options)
    return partial(method, **options)


def through_mpi(group: atoll.Group, operation: str) -> Call:
    from mpi4py import MPI

    world, rank, size = MPI.COMM_WORLD, group.rank, group.size

    def into_new(method: Callable[[Any, Any], None], growth: float) -> Call:
        def call(x: Any) -> Any:
            result = np.empty(int(len(x) * growth), x.dtype)
            method(x, result)
            return result

        return call

    calls: dict[str, Call] = {
        "allreduce": lambda x: world.Allreduce(MPI.IN_PLACE, x),
        "reduce": lambda x: world.Reduce(x, None) if rank else world.Reduce(MPI.IN_PLACE, x),
        "broadcast": world.Bcast,
        "barrier": lambda _: world.Barrier(),
        "send": there_and_back(group, world.Send, world.Recv),
        "allgather": into_new(world.Allgather, size),
        "alltoall": into_new(world.Alltoall, 1),
        "reduce_scatter": into_new(world.Reduce_scatter_block, 1 / size),
    }
    return calls[operation]


def through_gloo(group: atoll.Group, operation: str) -> Call:
    def into_new(method: Callable[[Any, Any], Any], growth: float) -> Call:
        def call(x: Any) -> Any:
            result = torch.empty(int(len(x) * growth))
            method(result, x)
            return result

        return call

    calls: dict[str, Call] = {
        "allreduce": dist.all_reduce,
        "reduce": partial(dist.reduce, dst=0),
        "barrier": lambda _: dist.barrier(),
        "send": there_and_back(group, dist.send, dist.recv),
        "broadcast": partial(dist.broadcast, src=0),
        "allgather": into_new(dist.all_gather_into_tensor, group.size),
        "alltoall": into_new(dist.all_to_all_single, 1),
        "reduce_scatter": into_new(dist.reduce_scatter_tensor, 1 / group.size),
    }
    return calls[operation]


def expected(operation: str, inputs: list[Any], rank: int, calls: int) -> Any:
    """What this peer holds after so many calls, or None if that is not defined."""
    size = len(inputs)
    if operation in ("broadcast", "barrier", "send"):
        return inputs[{"broadcast": 0, "barrier": rank, "send": rank & ~1}[operation]]
    if operation == "allgather":
        return np.concatenate(inputs)
    if operation == "alltoall":
        return np.concatenate([np.split(x, size)[rank] for x in inputs])
    total = np.sum(inputs, axis=0, dtype="f8")
    if operation == "reduce_scatter":
        return np.split(total, size)[rank].astype("f4")
    if operation == "allreduce":
        return (total * float(size) ** (calls - 1)).astype("f4")
    return inputs[0] + calls * (total - inputs[0]).astype("f4") if rank == 0 else None


def compare(
    group: atoll.Group, rival: str, operation: str, size: int, **options: Any
) -> list[results.Figure]:
    # Gloo's reduce overwrites the others' inputs, so they have to be put back after each call.
    gloo = rival == "gloo"
    calls = 1 if gloo and operation == "reduce" else min(MOST_CALLS, max(2, (16 << 20) // size))
    count = size // 4 // (group.size if operation == "allgather" else 1)
    pattern = np.resize(np.arange(1, 252, dtype="f4"), count)
    inputs = [(pattern + rank) * np.float32(SCALE) for rank in range(group.size)]
    mine, right = inputs[group.rank], expected(operation, inputs, group.rank, calls)
    array = mine.copy()
    x = torch.from_numpy(array) if gloo else array

    def contender(once: Call) -> harness.Contender:
        result = None

        def call() -> None:
            nonlocal result
            result = once(x)

        def check() -> None:
            got = array if result is None else np.asarray(result)
            if right is not None and not np.array_equal(got, right):
                sys.exit(f"{operation} of {size} bytes gave a wrong result")

        return harness.Contender(call, lambda: np.copyto(array, mine), check)

    direct = (through_gloo if gloo else through_mpi)(group, operation)
    ours = through_atoll(group, operation, **options)
    makers = partial(contender, ours), partial(contender, direct)
    return harness.compare(group, *makers, turns=9, calls=calls, warm_up=1)


def main() -> None:
    scratch, rows = Path(sys.argv[1]), []
    with harness.connect(scratch) as group:
        for case in sys.argv[3:]:
            operation, size, *algorithm = case.split(":")
            options = {"algorithm": algorithm[0]} if algorithm else {}
            figures = compare(group, sys.argv[2], operation, int(size), **options)
            rows.append(results.Row(" ".join([operation, *algorithm]), int(size), *figures))
        if group.rank == 0:
            results.save(rows, scratch)


if __name__ == "__main__":
    main()
