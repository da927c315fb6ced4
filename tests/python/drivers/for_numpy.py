import numpy as np

import atoll
from atoll._bfloat16 import numpy_dtype
from drivers import LR, MOMENTUM, Base


def sgd(params, state, gradients):
    velocity = MOMENTUM * state["velocity"] + gradients["w"]
    return {"w": params["w"] - LR * velocity}, {"velocity": velocity}


class Driver(Base):
    def array(self, values, dtype):
        return values.astype(numpy_dtype(dtype))

    def values(self, x):
        return x.astype(float)

    def optimizer(self, params):
        return sgd, {"velocity": np.zeros_like(params["w"])}

    def train(self, strategy, task, **options):
        params = {"w": self.array(task.start, "float32")}
        target = self.array(task.target, "float32")
        update, state = self.optimizer(params)
        if strategy == "DataParallel":
            zeno = isinstance(options.get("defense"), atoll.robust.Zeno)
            options |= {"update": update, "lr": LR if zeno else None}
        with getattr(atoll, strategy)(params, state=state, **options) as run:
            for step in run.steps(task.steps):
                task.before(step)
                run.log(step=step)
                gradients = {"w": task.curvature * (run.params["w"] - target)}
                if strategy == "DataParallel":
                    run.step(gradients)
                else:
                    run.step(*update(run.params, run.state, gradients))
        assert type(run.params["w"]) is type(target)
        return run, self.weights(run.params)

    def weights(self, model):
        return self.values(model["w"])
