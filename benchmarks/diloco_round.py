"""One peer of the round benchmark: diloco_round.py SCRATCH DEVICE COMPRESSION RIVAL.

Each launch takes one rival, because four peers with three models each outgrow 24 GB.
"""

import contextlib
import sys
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import atoll.torch
import harness
import results
from round_rivals import OUTER_LR, OUTER_MOMENTUM, RIVALS

# The largest relative error of a tensor. Each of int8's two roundings costs under 1%, and
# each of int4's about 12%.
TOLERANCE = {"default": 0.03, "none": 1e-4, "int4": 0.25}
TILE, PICKS = 4096, 128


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


def first_tile_under_topk(peers: int, rounds: int) -> torch.Tensor:
    """What SparseLoCo makes of those updates."""
    shared = torch.zeros(TILE)
    for seed in range(peers):
        feedback = nn.ParameterList([torch.zeros(TILE)]).requires_grad_(False)
        step = local_steps(feedback, seed)
        for _ in range(rounds):
            feedback[0].mul_(0.95)
            step()
            sizes, places = feedback[0].abs().topk(PICKS)
            large = sizes > sizes.mean()
            levels = torch.where(large, sizes[large].mean(), sizes[~large].mean())
            sent = levels * feedback[0][places].sign()
            feedback[0][places] -= sent
            shared[places] += OUTER_LR * (1 + OUTER_MOMENTUM) * sent / peers
    return shared


def check(ours: Iterable[torch.Tensor], theirs: Iterable[torch.Tensor], tolerance: float) -> None:
    for index, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        error = (torch.dist(a, b) / b.norm()).item()
        if not error <= tolerance:
            sys.exit(f"Atoll and PyTorch differ by {error:.2%} in tensor {index}")


def check_bits(model: nn.Module) -> None:
    checksum = 0
    for a in model.parameters():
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
        run = atoll.torch.DiLoCo(ours, inner, sync_every=1, outer_warmup=0, **options)

        def with_atoll() -> harness.Contender:
            stack.enter_context(run)
            # Looked up on each call, as in a user's loop.
            return harness.Contender(lambda: inner.step(), local_steps(ours, group.rank))

        def with_pytorch() -> harness.Contender:
            return harness.Contender(RIVALS[rival](theirs), local_steps(theirs, group.rank))

        figures = harness.compare(group, with_atoll, with_pytorch, turns=5)
        if compression == "topk":
            assert run.last_round is not None
            expected = first_tile_under_topk(group.size, run.last_round.number)
            check([next(ours.parameters()).view(-1)[:TILE].cpu()], [expected], 0.01)
        else:
            check(ours.parameters(), theirs.parameters(), TOLERANCE[compression])
        check_bits(ours)
        if group.rank == 0:
            model_bytes = sum(p.nbytes for p in ours.parameters())
            results.save([results.Row(rival, model_bytes, *figures)], scratch)


if __name__ == "__main__":
    main()
