"""Trains a Lightning module on Fashion-MNIST, with one callback added.

    atoll launch -n 4 examples/lightning_fashion.py --data /usr/share/datasets/fashion-mnist

With `--strategy ddp` it is Lightning's own DDP over Atoll, and Lightning starts the processes:

    python examples/lightning_fashion.py --data ... --strategy ddp --devices 2
"""

import argparse
import gzip
import os
import signal
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader, TensorDataset

import atoll


def load(folder, part, count):
    def read(kind, header, size):
        with gzip.open(folder / f"{part}-{kind}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(header + count * size), np.uint8)[header:])

    return TensorDataset(read("images-idx3", 16, 784).view(-1, 784), read("labels-idx1", 8, 1))


class Classifier(lightning.LightningModule):
    def __init__(self, die_at=None):
        super().__init__()
        layers = torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, 10)
        self.layers = torch.nn.Sequential(*layers)
        self.die_at = die_at

    def loss(self, batch):
        images, labels = (tensor.to(self.device) for tensor in batch)
        return torch.nn.functional.cross_entropy(self.layers(images / 255), labels.long())

    def training_step(self, batch):
        if self.global_step == self.die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return self.loss(batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--strategy", choices=["diloco", "gossip", "ddp"], default="diloco")
    parser.add_argument("--devices", type=int, default=1, help="for ddp")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--images", type=int, default=60_000, help="how many to train on")
    parser.add_argument("--kill", type=int, help="the slot of a peer that dies halfway")
    parser.add_argument("--faulty", type=int, help="the slot of one that flips its updates")
    parser.add_argument("--zeno", action="store_true")
    args = parser.parse_args(arguments)
    train = load(args.data, "train", args.images)

    if args.strategy == "ddp":
        model = Classifier()
        together = {"strategy": DDPStrategy(process_group_backend="atoll")}
    else:
        slot = atoll.connect().slot
        torch.manual_seed(slot)
        model = Classifier(args.steps // 2 if slot == args.kill else None)
        zeno = atoll.robust.Zeno(Classifier.loss, DataLoader(train, 256, shuffle=True))
        strategy = atoll.lightning.DiLoCo if args.strategy == "diloco" else atoll.lightning.Gossip
        callback = strategy(
            sync_every=20,
            defense=zeno if args.zeno else None,
            transform=(lambda update: -5 * update) if slot == args.faulty else None,
        )
        together = {"callbacks": [callback]}

    trainer = lightning.Trainer(
        max_steps=args.steps, devices=args.devices, barebones=True, **together
    )
    trainer.fit(model, DataLoader(train, 32, shuffle=True))

    images, labels = load(args.data, "t10k", 10_000).tensors
    accuracy = (model.layers(images / 255).argmax(1) == labels).float().mean().item()
    print(f"accuracy {accuracy:.4f}")
    return accuracy


if __name__ == "__main__":
    main()
