"""Lightning's Trainer. One process imports Lightning, which is slow, and forks the peers."""

import os
import runpy

import pytest
import torch

import atoll
from harness import KILLED, ROOT, Process

DATA = ["--data", "/usr/share/datasets/fashion-mnist", "--images", "2000", "--steps", "80"]


def test_the_example_and_the_callbacks(peers, serve):
    example = runpy.run_path(ROOT / "examples/lightning_fashion.py")
    main, lightning = example["main"], example["lightning"]

    options = ["--kill", "1", "--faulty", "2", "--zeno"]
    first, killed, faulty = peers(3, lambda _: main([*DATA, *options]))
    assert killed == KILLED
    assert first == faulty > 0.65

    def rank(number):
        os.environ.update(LOCAL_RANK=str(number), MASTER_PORT=str(port), WORLD_SIZE="2")
        return main([*DATA, "--strategy", "ddp", "--devices", "2"])

    port = lightning.fabric.plugins.environments.lightning.find_free_network_port()
    first, second = [one.result() for one in [Process(lambda n=n: rank(n)) for n in range(2)]]
    assert first == second > 0.65

    def fit(kind, **options):
        callback, model = kind(**options), example["Classifier"]()
        rows = torch.utils.data.TensorDataset(torch.rand(40, 784), torch.zeros(40))
        trainer = lightning.Trainer(
            max_steps=6, accumulate_grad_batches=2, devices=1, barebones=True, callbacks=[callback]
        )
        trainer.fit(model, torch.utils.data.DataLoader(rows, 4))
        assert callback.run.finished
        return callback.run.last_round.step, [p.sum().item() for p in model.parameters()]

    def each_strategy(group):
        torch.manual_seed(group.slot)
        ours = atoll.lightning
        return [fit(ours.DiLoCo, sync_every=4), fit(ours.Gossip), fit(ours.DataParallel)]

    first, second = peers(2, each_strategy)
    assert first == second
    assert [step for step, _ in first] == [6, 6, 6]
    with pytest.raises(TypeError, match="sync_evry"):
        atoll.lightning.DiLoCo(sync_evry=1)
