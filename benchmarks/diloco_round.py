"""One peer of the round benchmark: diloco_round.py SCRATCH DEVICE COMPRESSION RIVAL.

Each launch takes one rival, because four peers with three models each outgrow 24 GB.
"""

import contextlib
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import atoll.torch
import harness
import results
from round_rivals import RIVALS

# The largest relative error of a tensor. Each of int8's two roundings costs under 1%.
TOLERANCE = {"default": 0.03, "none": 1e-4}


def gpt2() -> nn.Module:
    """GPT-2's 124M parameters in their 148 tensors. At zero, so the check sees only updates."""
    width = 768
    norm = [(width,), (width,)]
    attention = [(width, 3 * width), (3 * width,), (width, width), (width,)]
    mlp = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    shapes = [(50257, width), (1024, width), *12 * [*norm, *attention, *norm, *mlp], *norm]
    return nn.ParameterList(torch.zeros(shape) for shape in shapes)


def local_steps(model: nn.Module, seed: int) -> Callable[[], None]:
    """Stands in for training. Models with the same seed get the same series of updates."""
    generator = torch.Generator().manual_seed(seed)

    def perturb() -> None:
        # Repeating the noise saves time, and a prime length keeps it out of step with any bucket.
        noise = torch.randn(250_007, generator=generator).to(next(model.parameters()).device)
        for parameter in model.parameters():
            for part in torch.split(parameter.view(-1), len(noise)):
                part.add_(noise[: len(part)], alpha=1e-3)

    return perturb


def check(ours: nn.Module, theirs: nn.Module, tolerance: float) -> None:
    checksum = 0
    for index, (a, b) in enumerate(zip(ours.parameters(), theirs.parameters(), strict=True)):
        error = (torch.dist(a, b) / b.norm()).item()
        if not error <= tolerance:
            sys.exit(f"Atoll and PyTorch differ by {error:.2%} in tensor {index}")
        checksum = zlib.crc32(a.detach().cpu().numpy().data, checksum)
    if harness.largest(checksum) != checksum:
        sys.exit("Atoll's peers hold different bits")


def main() -> None:
    scratch, (device, compression, rival) = Path(sys.argv[1]), sys.argv[2:]
    options: dict[str, Any] = {} if compression == "default" else {"compression": compression}
    ours, theirs = gpt2().to(device), gpt2().to(device)
    # No parameter has a gradient, so this optimizer's own step does nothing. Making the first
    # optimizer also loads much of PyTorch, which must not count as anyone's memory.
    inner = torch.optim.SGD(ours.parameters(), lr=0.0)

    with harness.connect(scratch) as group, contextlib.ExitStack() as stack:

        def with_atoll() -> harness.Contender:
            run = atoll.torch.DiLoCo(ours, inner, sync_every=1, outer_warmup=0, **options)
            stack.enter_context(run)
            # Looked up on each call, as in a user's loop.
            return harness.Contender(lambda: inner.step(), local_steps(ours, group.rank))

        def with_pytorch() -> harness.Contender:
            return harness.Contender(RIVALS[rival](theirs), local_steps(theirs, group.rank))

        figures = harness.compare(group, with_atoll, with_pytorch, turns=5)
        check(ours, theirs, TOLERANCE[compression])
        if group.rank == 0:
            model_bytes = sum(p.nbytes for p in ours.parameters())
            results.save([results.Row(rival, model_bytes, *figures)], scratch)


if __name__ == "__main__":
    main()
