"""The experiments of the DiLoCo paper (Douillard et al., arXiv 2311.08105), through Atoll.

    python examples/diloco_findings.py --data books --out results

`--data` is a folder of text files. Each peer is a thread that trains a very small byte-level
transformer. It needs Matplotlib. Finished runs stay in `--out`, so the same command goes on after
an interruption. docs/tuning.md has the results.
"""

import argparse
import hashlib
import json
import math
import os
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn
from torch.nn import functional

import atoll
import atoll.torch
from atoll import faults
from atoll.run import Run

CONTEXT, WIDTH, HEADS, LAYERS, BATCH = 16, 32, 2, 2, 8
HELD_OUT_PASSAGES = 4096

Gradient = Callable[[list[Tensor], Tensor], list[Tensor]]
Result = dict[str, float]
Changes = dict[str, Any]


@dataclass(frozen=True)
class Case:
    """What is not given is Atoll's default, on four peers."""

    strategy: str = "diloco"
    peers: tuple[int, ...] = (4,)  # How many train in each equal part of the run.
    length: int = 1  # Times --steps.
    inner_lr: float = 0.005
    own_book: bool = False
    dropped: int = 0  # Updates in each round.
    sync_every: int = 100  # This and the rest are DiLoCo's options.
    outer_lr: float = 0.7
    outer_momentum: float = 0.9
    outer_warmup: int | str = "auto"
    compression: str = "int8"
    fragments: int = 1
    overlap: int = 0

    def cost(self) -> float:
        return statistics.mean(self.peers) * self.length

    def changes(self) -> Changes:
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return {field.name: value for field, value in values if value != field.default}


OPTIONS = [field.name for field in fields(Case)][6:]


@dataclass(frozen=True)
class Study:
    """A table, in which each cell is the case with its row's changes and its column's."""

    title: str
    rows: dict[str, Changes]
    columns: dict[str, Changes]

    def cases(self, row: str) -> list[Case]:
        return [Case(**column | self.rows[row]) for column in self.columns.values()]


def each(name: str, *values: Any) -> dict[str, Changes]:
    return {str(value): {name: value} for value in values}


AVERAGING = {"outer_lr": 1.0, "outer_momentum": 0.0}
ALONE = {"peers": (1,), "compression": "none", **AVERAGING}
RIVALS = {"Data parallel": {"strategy": "data-parallel"}, "Plain averaging": AVERAGING}
DATA = {"Same data": {"peers": (8,)}, "One book a peer": {"peers": (8,), "own_book": True}}
STUDIES = {
    "baselines": Study(
        "Inner learning rate",
        {"One worker": ALONE, "One worker, 4 times the steps": {**ALONE, "length": 4}}
        | {**RIVALS, "DiLoCo": {}},
        each("inner_lr", 0.0025, 0.005, 0.01),
    ),
    "sync-every": Study(
        "sync_every",
        {"DiLoCo": {}, "outer_lr=0.4": {"outer_lr": 0.4}, "outer_warmup=0": {"outer_warmup": 0}}
        | {"Plain averaging": AVERAGING},
        each("sync_every", 10, 25, 50, 100, 250, 500),
    ),
    "peers": Study(
        "Peers", {**RIVALS, "DiLoCo": {}}, {str(n): {"peers": (n,)} for n in (1, 2, 4, 8, 16)}
    ),
    "outer": Study(
        "outer_lr",
        {f"outer_warmup={rounds}": {"outer_warmup": rounds} for rounds in (0, 1, "auto", 10)}
        | {"outer_momentum=0.7": {"outer_momentum": 0.7}},
        each("outer_lr", 0.2, 0.4, 0.7, 1.0),
    ),
    "data": Study("Eight peers", {**RIVALS, "DiLoCo": {}}, DATA),
    "dropped": Study("Updates dropped, of 8 in each round", DATA, each("dropped", 0, 1, 2, 4)),
    "churn": Study(
        "Peers in each quarter of the run",
        {"DiLoCo": {}},
        {"4": {}}
        | {str(n)[1:-1]: {"peers": n} for n in [(1, 3, 5, 7), (7, 5, 3, 1), (6, 2, 6, 2)]},
    ),
    "length": Study(
        "Times the steps",
        {"One worker": ALONE, **RIVALS, "DiLoCo": {}, "sync_every=500": {"sync_every": 500}},
        each("length", 1, 4),
    ),
    "codecs": Study(
        "compression",
        {"sync_every=100": {}, "sync_every=25": {"sync_every": 25}},
        each("compression", "none", "int8", "int4", "topk"),
    ),
    "topk": Study(
        "sync_every",
        {"int8": {}}
        | {f"topk, outer_lr={lr}": {"compression": "topk", "outer_lr": lr} for lr in (0.7, 1.4)},
        each("sync_every", 10, 25, 100),
    ),
    "streaming": Study(
        "fragments, overlap",
        {"outer_lr=0.7": {}, "outer_lr=0.4": {"outer_lr": 0.4}},
        {
            f"{fragments}, {overlap}": {"fragments": fragments, "overlap": overlap}
            for fragments, overlap in [(1, 0), (4, 0), (4, 1), (4, 5), (4, 20)]
        },
    ),
}


class Books:
    """The last 5% of each is held out. All count equally, whatever their length."""

    def __init__(self, folder: Path) -> None:
        texts = [file.read_bytes() for file in sorted(folder.glob("*.txt"))]
        if not texts or min(map(len, texts)) < 1000:
            raise SystemExit(f"{folder} must hold .txt files, each of 1,000 bytes or more")
        self.digest = hashlib.sha256(b"\0".join(texts)).hexdigest()
        books = [torch.frombuffer(bytearray(text), dtype=torch.uint8) for text in texts]
        # Most of the 256 bytes never occur, and their logits would be half of a step's work.
        occurs = torch.cat(books).bincount() > 0
        self.symbols = int(occurs.sum())
        books = [(occurs.cumsum(0) - 1).byte()[book.long()] for book in books]
        self.training = [book[: len(book) * 19 // 20] for book in books]
        ends = [book[len(book) * 19 // 20 :] for book in books]
        self.held_out = draw(ends, HELD_OUT_PASSAGES, np.random.default_rng(0))


def draw(books: list[Tensor], count: int, random: np.random.Generator) -> Tensor:
    passages = [book.unfold(0, CONTEXT + 1, 1) for book in books]
    drawn = torch.cat([one[random.integers(len(one), size=count)] for one in passages])
    return drawn[random.permutation(len(drawn))[:count]].long()


def loss(weights: list[Tensor], passages: Tensor) -> Tensor:
    embedding, head, *layers = weights
    # ALiBi (arXiv 2108.12409): attention fades with distance, so no position has to be learnt.
    distance = torch.arange(CONTEXT)[:, None] - torch.arange(CONTEXT)
    slopes = 2 ** (1.0 - 2 * torch.arange(HEADS))
    mask = (-slopes.view(-1, 1, 1) * distance).masked_fill(distance < 0, -torch.inf)
    x = functional.embedding(passages[:, :-1], embedding)
    for qkv, out, up, down in zip(*[iter(layers)] * 4, strict=True):
        q, k, v = (norm(x) @ qkv).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attention = (q @ k.mT * q.shape[-1] ** -0.5 + mask).softmax(-1)
        x = x + (attention @ v).transpose(1, 2).flatten(2) @ out
        x = x + (norm(x) @ up).relu() @ down
    return functional.cross_entropy((norm(x) @ head).flatten(0, 1), passages[:, 1:].flatten())


def norm(x: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,))


def transformer(symbols: int, seed: int) -> nn.ParameterList:
    generator = torch.Generator().manual_seed(seed)
    layer = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
    shapes = [(symbols, WIDTH), (WIDTH, symbols), *layer * LAYERS]
    return nn.ParameterList(torch.randn(s, generator=generator) / s[0] ** 0.5 for s in shapes)


class Dropper:
    """Spoils this peer's update in the rounds in which it is drawn, so that Atoll leaves it out."""

    def __init__(self, case: Case, seed: int, slot: int, optimizer: torch.optim.Optimizer) -> None:
        self.case, self.slot, self.optimizer = case, slot, optimizer
        self.random = np.random.default_rng(seed)

    def transform(self, update: Any) -> Any:
        self.state = dict(self.optimizer.state)
        drawn = self.random.permutation(self.case.peers[0])[: self.case.dropped]
        return faults.NaN()(update) if self.slot in drawn else update

    def on_round(self, run: Run) -> None:
        assert run.last_round and len(run.last_round.rejected) == self.case.dropped
        # After a NaN Atoll resets the optimizer, which an update that is only late would not cause.
        self.optimizer.state.update(self.state)


def train(case: Case, seed: int, steps: int, books: Books, gradient: Gradient) -> Result:
    steps *= case.length
    batches = []
    for slot in range(max(case.peers)):
        own = [books.training[slot % len(books.training)]] if case.own_book else books.training
        drawn = draw(own, steps * BATCH, np.random.default_rng([seed, slot]))
        batches.append(drawn.unflatten(0, (steps, BATCH)))
    sent: list[int] = []

    def peer(group: atoll.Group, until: int, checkpoint: str | None) -> nn.ParameterList | None:
        model = transformer(books.symbols, seed)
        weights = list(model)
        optimizer = torch.optim.AdamW(weights, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
        options: dict[str, Any] = {"checkpoint": checkpoint}
        if case.dropped:
            dropper = Dropper(case, seed, group.slot, optimizer)
            options |= {"transform": dropper.transform, "on_round": dropper.on_round}
        elif group.slot == 0:
            options["on_round"] = lambda run: sent.append(run.last_round.bytes_sent)
        run: Run
        if case.strategy == "data-parallel":
            run = atoll.torch.DataParallel(model, optimizer, **options)
        else:
            options |= {name: value for name, value in case.changes().items() if name in OPTIONS}
            run = atoll.torch.DiLoCo(model, optimizer, grace=None, **options)
        values = [weight.detach() for weight in weights]
        with run:
            for step in run.steps(until):
                rate = case.inner_lr * min(20 * (step + 1) / steps, 1 - step / steps)
                optimizer.param_groups[0]["lr"] = rate
                gradients = gradient(values, batches[group.slot][step])
                for weight, one in zip(weights, gradients, strict=True):
                    weight.grad = one
                optimizer.step()
        return model if run.finished else None

    # A checkpoint carries the run from one set of peers to the next, at a step that is exact.
    with tempfile.TemporaryDirectory() as folder:
        for part, peers in enumerate(case.peers, 1):
            until, checkpoint = steps * part // len(case.peers), folder if case.peers[1:] else None
            models = atoll.spawn(partial(peer, until=until, checkpoint=checkpoint), peers)
            if None in models:  # SIGTERM ends a run's loop early.
                raise SystemExit("interrupted; the same command goes on from this run")
    with torch.no_grad():
        return {"loss": loss(list(models[0]), books.held_out).item(), "sent": sum(sent)}


def spread(losses: list[float]) -> float:
    return statistics.stdev(losses) if len(losses) > 1 else math.nan


def report(name: str, results: dict[Case, list[Result]], out: Path) -> None:
    """Prints the mean and the standard deviation over the seeds, and plots them."""
    study = STUDIES[name]
    print(
        f"\n| {' | '.join([study.title, *study.columns])} |\n|{'---|' * (len(study.columns) + 1)}"
    )
    figure = Figure(figsize=(6.4, 3.2), layout="constrained")
    axes = figure.subplots()
    for row in study.rows:
        cells = [results[case] for case in study.cases(row)]
        losses = [[one["loss"] for one in cell] for cell in cells]
        means, spreads = [np.mean(one) for one in losses], [spread(one) for one in losses]
        texts = [f"{np.mean(one):.3f} ± {spread(one):.3f}".removesuffix(" ± nan") for one in losses]
        print(f"| {' | '.join([row, *texts])} |")
        if name == "codecs":
            sent = (f"{cell[0]['sent'] / 1e6:.2f}" for cell in cells)
            print(f"| {' | '.join(['MB sent by a peer', *sent])} |")
        axes.errorbar(list(study.columns), means, spreads, marker=".", capsize=3, label=row)
    axes.set(xlabel=study.title, ylabel="Held-out loss")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(out / f"diloco-{name}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, default=Path("diloco-findings"))
    parser.add_argument("--studies", nargs="+", default=list(STUDIES), choices=STUDIES)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--eager", action="store_true", help="starts sooner, and steps slower")
    args = parser.parse_args()
    if args.steps < 4 or args.seeds < 1:
        parser.error("--steps must be at least 4, and --seeds at least 1")
    torch.set_num_threads(1)
    os.environ.setdefault("ATOLL_LOG", "error")  # Each dropped update would be named.
    books = Books(args.data)
    setting = books.digest, args.steps, CONTEXT, WIDTH, HEADS, LAYERS, BATCH
    folder = args.out / hashlib.sha256(repr(setting).encode()).hexdigest()[:8]
    folder.mkdir(parents=True, exist_ok=True)

    def file_of(case: Case, seed: int) -> Path:
        changes = (f"{name}={value}" for name, value in case.changes().items())
        return folder / f"{' '.join([*changes, f'seed={seed}'])}.json"

    studies = [STUDIES[name] for name in args.studies]
    cases = dict.fromkeys(case for one in studies for row in one.rows for case in one.cases(row))
    runs = [(case, seed) for seed in range(args.seeds) for case in sorted(cases, key=Case.cost)]
    missing = [run for run in runs if not file_of(*run).exists()]
    gradient: Gradient = torch.func.grad(loss)
    if missing and not args.eager:
        gradient = torch.compile(gradient, dynamic=False, options={"compile_threads": 1})
        # Threads cannot compile side by side.
        gradient([w.detach() for w in transformer(books.symbols, 0)], books.held_out[:BATCH])
    for number, (case, seed) in enumerate(missing, 1):
        file, result = file_of(case, seed), train(case, seed, args.steps, books, gradient)
        print(f"{number}/{len(missing)} {file.stem}: {result['loss']:.4f}", flush=True)
        (folder / "partial").write_text(json.dumps(result))
        (folder / "partial").replace(file)

    results: dict[Case, list[Result]] = {case: [] for case in cases}
    for case, seed in runs:
        results[case].append(json.loads(file_of(case, seed).read_text()))
    for name in args.studies:
        report(name, results, args.out)


if __name__ == "__main__":
    main()
