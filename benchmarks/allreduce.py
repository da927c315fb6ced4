"""One peer of the all-reduce benchmark: allreduce.py SCRATCH DEVICE BYTES..."""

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

# Each sum in place multiplies the values by the peer count. Small integers times this power of two
# stay exact, normal and finite through MOST_CALLS of them with up to four peers.
SCALE = 2.0**-120
MOST_CALLS = 100

Reduce = Callable[[Any], Any]


def gloo_tensor(x: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(x)
    return x


def gloo_array(x: Any) -> Any:
    dist.all_reduce(torch.from_numpy(x))
    return x


def compare(
    group: atoll.Group,
    device: str,
    size: int,
    ours: Reduce,
    gloo: Reduce,
    *,
    numpy: bool,
    in_place: bool,
) -> list[results.Figure]:
    calls = min(MOST_CALLS, max(2, (32 << 20) // size))
    pattern = torch.arange(size // 4, device=device) % 251 + 1
    mine = ((pattern + group.rank) * SCALE).float()
    total = (group.size * pattern + sum(range(group.size))).double() * SCALE
    expected = (total * float(group.size) ** (calls - 1 if in_place else 0)).float()
    x = np.array(mine.numpy()) if numpy else mine.clone()
    tensor = torch.as_tensor(x)

    def contender(reduce: Reduce) -> harness.Contender:
        result = None

        def prepare() -> None:
            tensor.copy_(mine)

        def call() -> None:
            nonlocal result
            result = reduce(x)

        def check() -> None:
            if type(result) is not type(x) or not torch.equal(torch.as_tensor(result), expected):
                sys.exit(f"an all-reduce of {size} bytes gave a wrong result")
            if not torch.equal(tensor, expected if in_place else mine):
                sys.exit(f"an all-reduce of {size} bytes left wrong values in its input")

        return harness.Contender(call, prepare, check)

    makers = partial(contender, ours), partial(contender, gloo)
    return harness.compare(group, *makers, turns=11, calls=calls)


def main() -> None:
    scratch, device, sizes = Path(sys.argv[1]), sys.argv[2], [int(size) for size in sys.argv[3:]]
    with harness.connect(scratch) as group:

        def into_input(x: Any) -> Any:
            group.allreduce(x, out=x)
            return x

        cases: list[tuple[str, bool, bool, Reduce, Reduce]] = [
            ("torch, in place", False, True, into_input, gloo_tensor),
            ("torch, new", False, False, group.allreduce, lambda x: gloo_tensor(x.clone())),
            ("NumPy, in place", True, True, into_input, gloo_array),
            ("NumPy, new", True, False, group.allreduce, lambda x: gloo_array(x.copy())),
        ]
        cases = cases if device == "cpu" else cases[:2]
        if device == "cpu":
            ours_too: Any = dist.new_group(backend="atoll")

            def through_backend(x: Any) -> Any:
                dist.all_reduce(x, group=ours_too)
                return x

            cases.append(("torch.distributed", False, True, through_backend, gloo_tensor))
        rows = []
        for size in sizes:
            for case, numpy, in_place, ours, gloo in cases:
                figures = compare(group, device, size, ours, gloo, numpy=numpy, in_place=in_place)
                rows.append(results.Row(case, size, *figures))
        if group.rank == 0:
            results.save(rows, scratch)


if __name__ == "__main__":
    main()
