"""One of two peers of neighbors.py, under Open MPI: neighbors_peer.py SCRATCH ARRAYSxBYTES..."""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from mpi4py import MPI

import atoll
import harness

Tensors = list[torch.Tensor]
Average = Callable[[], object]
# These ready a call that swaps values with the other peer, or sums them.
Swap = Callable[[torch.Tensor, torch.Tensor], Callable[[], None]]
Sum = Callable[[torch.Tensor], Callable[[], object]]

# A piece that stays in the cache saves the rivals a pass over memory.
PIECES = (1 << 17, 1 << 20, 1 << 40)


def mpi_swap(mine: torch.Tensor, theirs: torch.Tensor) -> Callable[[], None]:
    other = 1 - dist.get_rank()
    return partial(MPI.COMM_WORLD.Sendrecv, mine.numpy(), other, 0, theirs.numpy(), other)


def gloo_swap(mine: torch.Tensor, theirs: torch.Tensor) -> Callable[[], None]:
    other = 1 - dist.get_rank()

    def swap() -> None:
        for work in (dist.irecv(theirs, other), dist.isend(mine, other)):
            assert work is not None
            work.wait()

    return swap


def by_swaps(swap: Swap, piece: int, flat: torch.Tensor) -> Average:
    room = torch.empty(min(piece, len(flat)))
    parts = [(x, room[: len(x)], swap(x, room[: len(x)])) for x in flat.split(len(room))]  # type: ignore[no-untyped-call]

    def average() -> None:
        for mine, theirs, exchange in parts:
            exchange()
            mine.lerp_(theirs, 0.5)

    return average


def by_sum(total: Sum, flat: torch.Tensor) -> Average:
    add = total(flat)
    return lambda: (add(), flat.mul_(0.5))


def fused(form: Callable[[torch.Tensor], Average], tensors: Tensors) -> Average:
    if len(tensors) == 1:
        return form(tensors[0])
    flat = torch.cat(tensors)
    views, average = list(flat.chunk(len(tensors))), form(flat)
    return lambda: (torch.cat(tensors, out=flat), average(), torch._foreach_copy_(tensors, views))


def through_atoll(group: atoll.Group, numpy: bool, in_place: bool, tensors: Tensors) -> Average:
    arrays = [tensor.numpy() if numpy else tensor for tensor in tensors]
    x = arrays if len(arrays) > 1 else arrays[0]
    return partial(group.neighbor_allreduce, x, atoll.topology.ring(), out=x if in_place else None)


def compare(group: atoll.Group, arrays: int, size: int) -> dict[str, float]:
    """Each contender's seconds. A rival's are those of its fastest form."""
    count = size // 4 // arrays
    pattern = (torch.arange(count) % 251).float()
    tensors = [torch.empty(count) for _ in range(arrays)]
    forms: list[tuple[str, Callable[[Tensors], Average]]] = [
        ("torch, in place", partial(through_atoll, group, False, True)),
        ("NumPy, in place", partial(through_atoll, group, True, True)),
        ("NumPy, new", partial(through_atoll, group, True, False)),
    ]
    rivals: list[tuple[str, Swap, Sum]] = [
        (
            "Open MPI",
            mpi_swap,
            lambda x: partial(MPI.COMM_WORLD.Allreduce, MPI.IN_PLACE, x.numpy()),
        ),
        ("Gloo", gloo_swap, lambda x: partial(dist.all_reduce, x)),
    ]
    for name, swap, total in rivals:
        forms.append((name, partial(fused, partial(by_sum, total))))
        for piece in sorted({min(piece, size // 4) for piece in PIECES}):
            forms.append((name, partial(fused, partial(by_swaps, swap, piece))))

    def contender(name: str, form: Callable[[Tensors], Average]) -> harness.Contender:
        average, result = form(tensors), None

        def prepare() -> None:
            for tensor in tensors:
                torch.add(pattern, group.rank, out=tensor)

        def call() -> None:
            nonlocal result
            result = average()

        def check() -> None:
            made = result if isinstance(result, list) else [result]
            for got in made if name.endswith("new") else tensors:
                if not torch.equal(torch.as_tensor(got), pattern + 0.5):
                    sys.exit(f"{name} gave a wrong average of {size} bytes")

        return harness.Contender(call, prepare, check)

    makers = [partial(contender, name, form) for name, form in forms]
    calls = min(100, max(2, (16 << 20) // size))
    figures = harness.compare(group, *makers, turns=9, calls=calls, warm_up=1)
    best: dict[str, float] = {}
    for (name, _), figure in zip(forms, figures, strict=True):
        best[name] = min(best.get(name, figure.seconds), figure.seconds)
    return best


def main() -> None:
    scratch = Path(sys.argv[1])
    with harness.connect(scratch) as group:
        found = [compare(group, *map(int, case.split("x"))) for case in sys.argv[2:]]
        if group.rank == 0:
            (scratch / "results.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
