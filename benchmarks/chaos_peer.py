"""A peer of chaos.py. It teaches a small network to classify as a fixed random one does."""

import hashlib
import time

import torch
from torch import nn

import atoll.torch
from fleet import Reporter

SYNC_EVERY = 5
INPUTS, CLASSES = 32, 10
# The file in the fleet's folder that says, once it is known, at which step the run ends.
END = "end"


def network(width: int) -> nn.Module:
    hidden = [nn.Linear(INPUTS, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def train(report: Reporter, step_seconds: float) -> None:
    torch.manual_seed(0)
    teacher, model = network(32).requires_grad_(False), network(192)
    for weights in teacher.parameters():
        weights.mul_(3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)

    def loss_on(seed: int, size: int) -> torch.Tensor:
        x = torch.randn(size, INPUTS, generator=torch.Generator().manual_seed(seed))
        return nn.functional.cross_entropy(model(x), teacher(x).argmax(1))

    @torch.no_grad()
    def held_out_loss() -> float:
        return loss_on(0, 16384).item()

    def take(step: int) -> None:
        time.sleep(step_seconds)
        torch.autograd.backward(loss_on(1 + step * run.slots + run.slot, 32))
        optimizer.step()
        optimizer.zero_grad()

    def on_round(run: atoll.torch.DiLoCo) -> None:
        last = run.last_round
        assert last is not None
        details = {"step": last.step, "contributors": last.contributors}
        report("round", number=last.number, fingerprint=run.fingerprint, **details)

    report("up", loss=held_out_loss())
    end = report.folder / END
    with atoll.torch.DiLoCo(
        model,
        optimizer,
        sync_every=SYNC_EVERY,
        on_round=on_round,
        checkpoint=report.folder / report.name,
        checkpoint_every=5,
    ) as run:
        for step in run.steps(10**9):
            take(step)
            if end.exists():
                break
        for step in run.steps(int(end.read_text())):
            take(step)
    weights_now = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    digest = hashlib.sha256(weights_now.tobytes()).hexdigest()[:16]
    report("done", finished=run.finished, weights=digest, loss=held_out_loss())
