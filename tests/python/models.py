"""Small models and data that the training tests share."""

import torch
from torch import nn


def make_model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(8, 300), nn.Tanh(), nn.Linear(300, 1))


def loss_at(model, slot, step):
    generator = torch.Generator().manual_seed(1000 * slot + step)
    x = torch.randn(16, 8, generator=generator).to(next(model.parameters()).device)
    return (model(x).squeeze(-1) - x.sum(1)).square().mean()


def take_step(model, optimizer, slot, step):
    loss = loss_at(model, slot, step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def bits(model):
    """The whole state, to compare exactly."""
    return {
        name: tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        for name, tensor in model.state_dict().items()
    }


def flat(model):
    return torch.cat([p.detach().cpu().double().flatten() for p in model.parameters()]).numpy()


def all_equal(values):
    return len(values) > 1 and all(value == values[0] for value in values)
