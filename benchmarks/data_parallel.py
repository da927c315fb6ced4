"""One peer of the data-parallel benchmark: data_parallel.py SCRATCH MODEL..."""

import contextlib
import copy
import itertools
import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import atoll
import harness


def transformer() -> tuple[nn.Module, Tensor]:
    layer = nn.TransformerEncoderLayer(512, 8, 2048, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
    return nn.Sequential(nn.Embedding(8192, 512), encoder), torch.randint(8192, (1, 32))


def convolutions() -> tuple[nn.Module, Tensor]:
    widths = [3, *[64] * 4, *[128] * 4, *[256] * 4, *[512] * 4]
    layers: list[nn.Module] = []
    for narrow, wide in itertools.pairwise(widths):
        stride = 1 if narrow == wide else 2
        layers += [nn.Conv2d(narrow, wide, 3, stride, 1), nn.BatchNorm2d(wide), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten()), torch.randn(4, 3, 32, 32)


def perceptron() -> tuple[nn.Module, Tensor]:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)), torch.randn(64, 784)


# With the steps in a turn. Batches are small, so that the exchange is not lost in the noise.
MODELS = {
    "transformer": (transformer, 2),
    "convolutions": (convolutions, 2),
    "small": (perceptron, 100),
}


def compare(group: atoll.Group, name: str) -> dict[str, float]:
    make, calls = MODELS[name]
    torch.manual_seed(0)
    original, x = make()
    x = x.roll(group.rank, -1)
    models = {side: copy.deepcopy(original) for side in ("alone", "Atoll", "DDP", "DDP views")}

    def contender(side: str) -> harness.Contender:
        forward: Callable[[Tensor], Tensor] = models[side]
        optimizer = torch.optim.SGD(models[side].parameters(), 1e-3)
        if side == "Atoll":
            runs.enter_context(atoll.torch.DataParallel(models[side], optimizer))
        elif side != "alone":
            forward = DistributedDataParallel(models[side], gradient_as_bucket_view=side != "DDP")

        def step() -> None:
            forward(x).sigmoid().mean().backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()

        return harness.Contender(step, lambda: None)

    with contextlib.ExitStack() as runs, torch.enable_grad():
        makers = (partial(contender, side) for side in models)
        figures = harness.compare(group, *makers, turns=11, calls=calls, warm_up=3)
        for ours, theirs in zip(*(models[s].parameters() for s in ("Atoll", "DDP")), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
    seconds = {side: figure.seconds for side, figure in zip(models, figures, strict=True)}
    return {**seconds, "parameters": sum(p.numel() for p in original.parameters())}


def main() -> None:
    scratch = Path(sys.argv[1])
    with harness.connect(scratch) as group:
        found = {name: compare(group, name) for name in sys.argv[2:] or MODELS}
        if group.rank == 0:
            (scratch / "results.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main()
