import torch

import atoll
from drivers import LR, MOMENTUM, Base


class Driver(Base):
    def array(self, values, dtype):
        return torch.tensor(values).to(getattr(torch, dtype))

    def values(self, x):
        return x.detach().double().numpy().copy()

    def dtype(self, x):
        return str(x.dtype).removeprefix("torch.")

    def train(self, strategy, task, **options):
        model = torch.nn.Module()
        model.w = torch.nn.Parameter(self.array(task.start, "float32"))
        target = self.array(task.target, "float32")
        optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM)
        with getattr(atoll.torch, strategy)(model, optimizer, **options) as run:
            for step in run.steps(task.steps):
                task.before(step)
                run.log(step=step)
                (task.curvature / 2 * (model.w - target).square().sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
        return run, self.weights(model)

    def weights(self, model):
        return self.values(model.w)
