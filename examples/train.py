"""A PyTorch loop with Atoll's one line in it.

python examples/train.py
atoll launch -n 4 examples/train.py
"""

import torch
from torch import nn

import atoll

model = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

with atoll.torch.DiLoCo(model, optimizer, sync_every=50) as run:
    torch.manual_seed(run.slot)  # each peer draws its own data
    for _ in run.steps(1000):
        x = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True).sin())
        loss.backward()
        optimizer.step()  # every 50th call is a round
        optimizer.zero_grad()
        run.log(loss=loss)

print(f"model {run.fingerprint}, {run.last_round.metrics}, from {run.last_round.contributors}")
