from importlib.util import find_spec

import numpy as np

import atoll
from atoll._bfloat16 import numpy_dtype
from drivers import DTYPES, LR, MOMENTUM, Base, raises


def sgd(params, state, gradients):
    velocity = MOMENTUM * state["velocity"] + gradients["w"]
    return {"w": params["w"] - LR * velocity}, {"velocity": velocity}


class Driver(Base):
    # NumPy has bfloat16 only from that package.
    dtypes = tuple(one for one in DTYPES if one != "bfloat16" or find_spec("ml_dtypes"))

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


def check_a_spoiled_state_is_reset_and_its_counters_stay():
    def peer(group):
        state = {"zeros": np.zeros(2), "rate": np.float32(0.5), "count": 0}
        with atoll.DiLoCo(np.zeros(2), state=state, sync_every=1) as run:
            bad = np.nan if group.rank else 1.0
            run.step(
                run.params + bad, {"zeros": np.full(2, bad), "rate": np.float32(bad), "count": 1}
            )
        return run.state["zeros"].tolist(), run.state["rate"], run.state["count"]

    assert atoll.spawn(peer, 2) == [([1, 1], 1, 1), ([0, 0], 0.5, 1)]


def check_data_parallel_leaves_out_what_is_not_finite():
    def peer(group):
        with atoll.DataParallel(
            np.zeros(2), lambda w, count, g: (w - g, count + 1), state=0
        ) as run:
            for gradient in [(1, 3), (4, np.nan), (np.inf, np.nan)]:
                run.step(np.full(2, gradient[group.rank], float))
        return run.params.tolist(), run.state

    assert atoll.spawn(peer, 2) == [([-6, -6], 2)] * 2


def check_wrong_uses_are_named():
    params, state = {"w": np.zeros(2)}, {"velocity": np.zeros(2)}

    def alone(group):
        with raises(ValueError, "lr="):
            atoll.DataParallel(params, sgd, lr=0.1)
        with raises(TypeError, "state holds a object"):
            atoll.DiLoCo(params, state=[object()])
        with atoll.DiLoCo(params, state=state) as run, raises(TypeError, "state="):
            run.step(params)
        with atoll.DataParallel(params, sgd, state=state) as run:
            with raises(ValueError, "nothing for params['w']"):
                run.step({"v": np.ones(2)})
            with raises(ValueError, "shape"):
                run.step({"w": np.ones(3)})
            assert run.step({"w": np.ones(2)})["w"].tolist() == [-LR, -LR]

    def differing(group):
        with atoll.DataParallel(params, sgd, state=None if group.rank else state):
            pass

    atoll.spawn(alone, 1)
    with raises(atoll.Mismatch, "state['velocity']"):
        atoll.spawn(differing, 2)
