"""The experiment of the Zeno paper (Xie, Koyejo and Gupta, arXiv 1805.10032), through Atoll.

    python examples/zeno_cifar.py --data cifar10 --out results

`--data` is a folder or a tar archive with images as train/CLASS/* and test/CLASS/*. Twenty workers
train in data parallel, each on a thread, and 8 or 12 of them are faulty. It needs Pillow and
Matplotlib. Finished cases stay in `--out`, so the same command goes on after an interruption.
"""

import argparse
import io
import json
import os
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import atoll
import atoll.torch
from atoll import faults, robust

WORKERS, BATCH, RATE, SIDE, POINTS = 20, 100, 0.1, 16, 10
# If Zeno dropped only as many as are faulty, one of those would get in whenever it scored above
# the worst honest update.
DROP = 18
FAULTS = ["sign flips", "label flips"]
RULES = ["Mean", "Median", "Krum", "Zeno, batch 4", "Zeno, batch 100"]
HONEST = "Honest workers alone"

Images = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Case:
    faulty: int
    fault: str
    rule: str


def files_in(path: Path) -> Iterator[tuple[PurePath, bytes]]:
    if path.is_dir():
        yield from ((file, file.read_bytes()) for file in path.rglob("*.*"))
        return
    with tarfile.open(path, "r|*") as archive:
        for member in archive:
            if (file := archive.extractfile(member)) is not None:
                yield PurePath(member.name), file.read()


def load(path: Path) -> tuple[Images, Images]:
    found = [
        (
            name.parts[-3:],
            np.asarray(Image.open(io.BytesIO(data)).convert("RGB").resize((SIDE, SIDE))),
        )
        for name, data in files_in(path)
        if name.suffix in (".jpg", ".png") and name.parent.parent.name in ("train", "test")
    ]
    found.sort(key=lambda one: one[0])
    classes = sorted({name[1] for name, _ in found})

    def part(wanted: str) -> Images:
        if not (chosen := [one for one in found if one[0][0] == wanted]):
            raise SystemExit(f"{path} has no images as {wanted}/CLASS/NAME.jpg")
        pixels = torch.from_numpy(np.stack([image for _, image in chosen])).permute(0, 3, 1, 2)
        return pixels / 64 - 1.9, torch.tensor([classes.index(name[1]) for name, _ in chosen])

    return part("train"), part("test")


def batches(images: Images, size: int, seed: int) -> Iterator[Images]:
    generator = torch.Generator().manual_seed(seed)
    while True:
        chosen = torch.randint(len(images[0]), (size,), generator=generator)
        yield images[0][chosen], images[1][chosen]


def loss(model: nn.Module, batch: Images) -> Tensor:
    return cross_entropy(model(batch[0]), batch[1])


def network() -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs, side in (3, 16, 4), (16, 32, 3):
        # With no running statistics, Zeno scores the very function that the gradients are of.
        norm = nn.BatchNorm2d(outputs, affine=False, track_running_stats=False)
        layers += [nn.Conv2d(inputs, outputs, side, stride=2), norm, nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(288, 10))


def make_rule(case: Case, train: Images) -> robust.Rule:
    if case.rule.startswith("Zeno"):
        data = batches(train, int(case.rule.split()[-1]), seed=WORKERS)
        return robust.Zeno(loss, data, drop=max(DROP, case.faulty))
    if case.rule == "Krum":  # It cannot be told of more than 8 among 20.
        return robust.Krum(min(case.faulty, (WORKERS - 3) // 2))
    return robust.Median() if case.rule == "Median" else robust.Mean()


def run_case(case: Case, train: Images, test: Images, steps: int) -> list[float]:
    """Gives the test accuracy after each tenth of the steps."""
    honest = WORKERS - case.faulty
    models = [network() for _ in range(honest if case.rule == HONEST else WORKERS)]
    accuracies: list[float] = []

    @torch.no_grad()
    def measure(points: int) -> None:
        if missing := points - len(accuracies):
            right = models[0](test[0]).argmax(1) == test[1]
            accuracies.extend([right.float().mean().item()] * missing)

    def worker(group: atoll.Group) -> bool:
        model, fault = models[group.slot], case.fault if group.slot >= honest else None
        # All who flip signs send one and the same gradient.
        data = batches(train, BATCH, seed=honest if fault == "sign flips" else group.slot)
        optimizer = torch.optim.SGD(model.parameters(), RATE)
        with atoll.torch.DataParallel(
            model,
            optimizer,
            defense=make_rule(case, train),
            transform=faults.SignFlip() if fault == "sign flips" else None,
        ) as run:
            for step, (x, y) in zip(run.steps(steps), data, strict=False):
                torch.autograd.backward(
                    loss(model, (x, faults.flip_labels(y) if fault == "label flips" else y))
                )
                optimizer.step()
                optimizer.zero_grad()
                if group.slot == 0:
                    measure((step + 1) * POINTS // steps)
        return run.finished

    try:
        if not all(atoll.spawn(worker, len(models))):  # SIGTERM ends a run's loop early.
            raise SystemExit("interrupted; the same command goes on from this case")
    except atoll.Error as error:  # A run that has diverged stays where it stopped.
        print(f"  stopped: {error}")
    measure(POINTS)
    return accuracies


def report(results: dict[Case, list[float]], steps: int, out: Path) -> None:
    panels = list(dict.fromkeys((case.faulty, case.fault) for case in results))
    rules = list(dict.fromkeys(case.rule for case in results))
    print(f"\n| Faulty | {' | '.join(rules)} |\n|{'---|' * (len(rules) + 1)}")
    figure = Figure(figsize=(3 * len(panels), 3.4), layout="constrained")
    all_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (faulty, fault) in zip(all_axes, panels, strict=True):
        curves = [results[Case(faulty, fault, rule)] for rule in rules]
        print(f"| {faulty}, {fault} | {' | '.join(f'{curve[-1]:.1%}' for curve in curves)} |")
        for rule, curve in zip(rules, curves, strict=True):
            at = [steps * (point + 1) / POINTS for point in range(POINTS)]
            axes.plot(at, [100 * a for a in curve], "k--" if rule == HONEST else "-", label=rule)
        axes.set(title=f"{faulty} of {WORKERS}: {fault}", xlabel="Step")
    all_axes[0].set(ylabel="Test accuracy (%)")
    legend = all_axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3 * len(panels) // 2, frameon=False)
    figure.savefig(out / "zeno-cifar.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("zeno-cifar"))
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--faulty", type=int, nargs="+", default=[8, 12], choices=range(1, WORKERS))
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS)
    parser.add_argument("--rules", nargs="+", default=RULES, choices=RULES)
    args = parser.parse_args()
    if not args.data.exists() or args.steps < 1:
        parser.error("--data must exist, and --steps be at least 1")
    torch.set_num_threads(1)
    os.environ.setdefault("ATOLL_LOG", "error")  # A run that diverges would name every worker.
    train, test = load(args.data)
    args.out.mkdir(parents=True, exist_ok=True)

    results = {}
    for faulty in args.faulty:
        for fault in args.faults:
            for rule in [*args.rules, HONEST]:
                name = f"{faulty} faulty, {'none' if rule == HONEST else fault}, {rule}"
                file = args.out / f"{name}, {args.steps} steps.json"
                if not file.exists():
                    print(name, flush=True)
                    curve = run_case(Case(faulty, fault, rule), train, test, args.steps)
                    file.write_text(json.dumps(curve))
                results[Case(faulty, fault, rule)] = json.loads(file.read_text())
    report(results, args.steps, args.out)


if __name__ == "__main__":
    main()
