"""Gossip beside data parallel on CIFAR-10, with the data and the network of zeno_cifar.py.

    python examples/gossip_cifar.py --data cifar10

Eight peers, each on a thread, train on an eighth of the images with momentum SGD.
"""

import argparse
from pathlib import Path

import torch
from zeno_cifar import Images, batches, load, loss, network

import atoll
import atoll.torch
from atoll.gossip import Method

PEERS, BATCH, RATE = 8, 32, 0.05
METHODS: list[Method | None] = [None, "adapt-while-combine", "adapt-then-combine", "push-sum"]


def train(method: Method | None, images: Images, steps: int) -> torch.nn.Module:
    models = [network() for _ in range(PEERS)]

    def peer(group: atoll.Group) -> None:
        model = models[group.slot]
        optimizer = torch.optim.SGD(model.parameters(), RATE, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        shard = images[0][group.slot :: PEERS], images[1][group.slot :: PEERS]
        with (
            atoll.torch.Gossip(model, optimizer, method=method, scheduler=scheduler)
            if method
            else atoll.torch.DataParallel(model, optimizer, scheduler=scheduler)
        ) as run:
            for _, batch in zip(run.steps(steps), batches(shard, BATCH, run.slot), strict=False):
                torch.autograd.backward(loss(model, batch))
                optimizer.step()
                optimizer.zero_grad()

    atoll.spawn(peer, PEERS)
    return models[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    if not args.data.exists() or args.steps < 1:
        parser.error("--data must exist, and --steps be at least 1")
    torch.set_num_threads(1)
    images, test = load(args.data)
    for method in METHODS:
        model = train(method, images, args.steps)
        with torch.no_grad():
            right = (model(test[0]).argmax(1) == test[1]).float().mean()
            name = method or "data parallel"
            print(f"{name}: test loss {loss(model, test):.4f}, {right:.1%} right", flush=True)


if __name__ == "__main__":
    main()
