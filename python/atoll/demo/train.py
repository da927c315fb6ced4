"""Train a byte-level transformer on text, with DiLoCo, data parallel or gossip.

python train.py --data book.txt             # alone
atoll launch -n 4 train.py --data book.txt  # four peers
"""

import argparse
import hashlib
import json
import sys
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional

import atoll
import atoll.torch
from atoll import faults, robust
from atoll.demo.options import STRATEGIES, add_fault_options, check_defense
from atoll.run import Run

CONTEXT, WIDTH, HEADS, LAYERS = 64, 96, 4, 2
BATCH, LEARNING_RATE, STEPS, SYNC_EVERY = 8, 0.006, 2500, 50
VALIDATION_BATCH = 32
# With nobody to average with, outer momentum only adds noise. These leave the plain loop as it is.
NO_OUTER_STEP = {"outer_lr": 1.0, "outer_momentum": 0.0, "compression": "none"}
STRATEGY_CLASSES: dict[str, Callable[..., Run]] = {
    "diloco": atoll.torch.DiLoCo,
    "data-parallel": atoll.torch.DataParallel,
    "gossip": atoll.torch.Gossip,
}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH, bias=False))
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH, bias=False),
            nn.ReLU(),
            nn.Linear(4 * WIDTH, WIDTH, bias=False),
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, text: Tensor) -> Tensor:
        # ALiBi (arXiv 2108.12409): attention fades with distance, so no position has to be learnt.
        position = torch.arange(text.shape[1], device=text.device)
        distance = position[:, None] - position
        slopes = 2 ** (1 - 1.5 * torch.arange(HEADS, device=text.device))
        mask = (-slopes.view(1, HEADS, 1, 1) * distance).masked_fill(distance < 0, -torch.inf)
        x = self.embed(text.long())
        for block in self.blocks:
            x = block(x, mask)
        logits: Tensor = self.head(x)
        return logits

    def loss(self, passages: Tensor, mislabelled: bool = False) -> Tensor:
        labels = passages[:, 1:].flatten().long()
        labels = faults.flip_labels(labels, 256) if mislabelled else labels
        return functional.cross_entropy(self(passages[:, :-1]).flatten(0, 1), labels)

    @torch.no_grad()
    def evaluate(self, passages: Tensor) -> float:
        total = sum(self.loss(part).item() * len(part) for part in torch.split(passages, 32))
        return total / len(passages)

    @torch.no_grad()
    def write(self, text: Tensor, length: int) -> bytes:
        for _ in range(length):
            logits = self(text[None, -CONTEXT:])[0, -1]
            text = torch.cat([text, (logits / 0.7).softmax(0).multinomial(1)])
        return bytes(text.tolist())


def read_texts(path: Path | None) -> list[bytes]:
    """A file, the visible text files under a folder, or the standard library's modules."""
    if path is None:
        return [f.read_bytes() for f in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    if not path.is_dir():
        return [path.read_bytes()]
    files = sorted(f for f in path.rglob("*") if f.is_file())
    visible = (f for f in files if not any(p.startswith(".") for p in f.relative_to(path).parts))
    return [text for text in map(Path.read_bytes, visible) if b"\0" not in text]


def load_passages(path: Path | None) -> tuple[Tensor, Tensor]:
    """Rows of CONTEXT + 1 bytes: to train on, and held out from the last 5% of every file."""
    training, held_out = bytearray(), bytearray()
    for text in read_texts(path):
        cut = len(text) * 19 // 20
        training += text[:cut]
        held_out += text[cut:]
    if min(len(training), len(held_out)) <= CONTEXT:
        size = len(training) + len(held_out)
        raise ValueError(
            f"{size} bytes of text are too few to train on; give a few thousand or more"
        )
    train, test = (
        torch.frombuffer(part, dtype=torch.uint8).unfold(0, CONTEXT + 1, CONTEXT)
        for part in (training, held_out)
    )
    return train, test[:: 1 + len(test) // 512]  # An even spread keeps evaluation quick.


def harmless(text: bytes) -> str:
    """Spells out control characters, since a terminal would obey them."""
    decoded = text.decode(errors="backslashreplace")
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in decoded)


def make_defense(name: str, faulty: int, passages: Tensor) -> robust.Rule:
    def batches() -> Iterator[Tensor]:
        while True:
            yield passages[torch.randint(len(passages), (VALIDATION_BATCH,))]

    def loss(model: Transformer, batch: Tensor) -> Tensor:
        return model.loss(batch.to(model.embed.weight.device))

    return {
        "mean": robust.Mean(),
        "median": robust.Median(),
        "trimmed-mean": robust.TrimmedMean(faulty),
        "krum": robust.Krum(faulty),
        "geometric-median": robust.GeometricMedian(),
        "zeno": robust.Zeno(loss, batches()),
    }[name]


@dataclass
class Progress:
    """Counts this peer's traffic in each round. The leader also reports each tenth of the run."""

    model: Transformer
    held_out: Tensor
    steps: int
    step: int = 0
    bytes_sent: int = 0
    bytes_if_every_step: int = 0

    def __call__(self, run: Run) -> None:
        assert run.last_round is not None
        self.note(run, run.last_round)

    def note_exchange(self, run: atoll.torch.Gossip, loss: Tensor) -> None:
        """Gossip has a round only when a peer comes or goes, so this is one peer's view."""
        if (last := run.last_exchange) is not None and last.step > self.step:
            self.note(run, replace(last, metrics={"loss": loss.item()}))

    def note(self, run: Run, last: atoll.Round) -> None:
        peers = run.group.size
        # In an all-reduce, each of n peers sends 2(n - 1)/n of the gradient.
        gradient = 4 * sum(p.numel() for p in self.model.parameters())
        self.bytes_if_every_step += (last.step - self.step) * gradient * 2 * (peers - 1) // peers
        self.bytes_sent += last.bytes_sent
        if run.is_leader and 10 * last.step // self.steps > 10 * self.step // self.steps:
            with run.shared():
                loss = self.model.evaluate(self.held_out)
            gossips = isinstance(run, atoll.torch.Gossip)
            print(
                f"step {last.step:5}/{self.steps}  "
                + ("" if gossips else f"round {last.number:3}  ")
                + f"peers {peers if gossips else len(last.contributors)}  "
                + f"loss {last.metrics.get('loss', torch.nan):.3f}  "
                + f"held-out {loss:.3f}  sent {self.bytes_sent / 1e6:.1f} MB"
                + (f"  left out {', '.join(last.rejected)}" if last.rejected else ""),
                flush=True,
            )
        self.step = last.step


def train(group: atoll.Group, args: argparse.Namespace) -> None:
    steps, out, strategy = args.steps, args.out, args.strategy
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", group.local_rank % torch.cuda.device_count())
    passages, held_out = load_passages(args.data)
    held_out = held_out.to(device)

    torch.manual_seed(0)
    model = Transformer().to(device)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, betas=(0.9, 0.99), weight_decay=0.1, fused=True
    )
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(20 * (step + 1) / steps, 1 - step / steps)
    )
    sync_every = max(1, min(SYNC_EVERY, steps // 10))  # A short run still gets ten rounds.
    outer: dict[str, Any] = NO_OUTER_STEP if args.baseline else {}
    first_loss = model.evaluate(held_out)
    progress = Progress(model, held_out, steps)

    shared: dict[str, Any] = {"scheduler": scheduler, "on_round": progress}
    shared["defense"] = make_defense(args.defense, args.faulty, passages)
    fault = args.fault if group.slot >= group.size - args.faulty else None
    if fault in faults.KINDS:
        shared["transform"] = faults.KINDS[fault]()
    if strategy == "diloco":
        shared |= {"sync_every": sync_every, **outer}
    with STRATEGY_CLASSES[strategy](model, optimizer, **shared) as run:
        shard = passages[run.slot :: run.slots]
        torch.manual_seed(run.slot)
        for _ in run.steps(steps):
            batch = shard[torch.randint(len(shard), (BATCH,))].to(device)
            loss = model.loss(batch, mislabelled=fault == "label-flip")
            if fault is None:
                run.log(loss=loss)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if isinstance(run, atoll.torch.Gossip):
                progress.note_exchange(run, loss)
    if not run.finished:
        sys.exit(f"stopped at step {progress.step} of {steps}")

    weights = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    digest = hashlib.sha256(b"".join(w.numpy().tobytes() for w in weights.values()))
    digests = run.group.allgather(torch.tensor([list(digest.digest())]))
    if not (digests == digests[0]).all():
        sys.exit("the peers ended with different models")
    if not run.is_leader:
        return

    final_loss = model.evaluate(held_out)
    summary = {
        "first_loss": first_loss,
        "final_loss": final_loss,
        "steps": progress.step,
        "strategy": strategy,
        "sync_every": sync_every if strategy == "diloco" else 1,
        "parameters": sum(p.numel() for p in model.parameters()),
        "peers": len(digests),
        "sha256": [bytes(row).hex() for row in digests.tolist()],
        "fingerprint": run.fingerprint,
        "bytes_sent": progress.bytes_sent,
        "bytes_if_every_step": progress.bytes_if_every_step,
    }
    out.mkdir(parents=True, exist_ok=True)
    save_file(weights, out / "model.safetensors")
    (out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")

    print("sample:")
    for line in harmless(model.write(held_out[0, :16], 300)).split("\n"):
        print(f"  | {line}")
    print(f"held-out loss went from {first_loss:.3f} to {final_loss:.3f} nats a byte")
    if progress.bytes_if_every_step and strategy == "diloco":
        print(
            f"sent {progress.bytes_sent / 1e6:,.1f} MB; syncing float32 gradients every step "
            f"would have sent {progress.bytes_if_every_step / 1e6:,.1f} MB"
        )
    if len(digests) > 1:
        print(f"all {len(digests)} peers hold the same bits (SHA-256 {digest.hexdigest()[:16]})")
    print(f"wrote model.safetensors and summary.json to {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a byte-level transformer.")
    parser.add_argument("--strategy", choices=STRATEGIES, default="diloco")
    parser.add_argument("--data", type=Path, help="text file or folder (default: Python's source)")
    parser.add_argument("--steps", type=int, default=STEPS, help="optimizer steps on each peer")
    parser.add_argument("--out", type=Path, default=Path("atoll-demo"), help="folder for results")
    parser.add_argument("--baseline", action="store_true", help="no outer step: best for one peer")
    add_fault_options(parser)
    args = parser.parse_args()
    check_defense(parser, args)
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    if args.baseline and args.strategy != "diloco":
        parser.error("--baseline is for --strategy diloco")
    with atoll.connect() as group:
        train(group, args)


if __name__ == "__main__":
    main()
