"""The suite that all frameworks share: python framework_cases.py DRIVER [CASE...]

Peers are threads, so that a framework is imported once. The expected values come from NumPy, in
float64. With `--join`, the process is one peer of an all-reduce, and prints the sum.
"""

import importlib
import itertools
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np

import atoll
from drivers import FLOATS, LR, MOMENTUM, Task, raises

PEERS = 3
RING = atoll.topology.ring()
OPS = {"sum": np.sum, "min": np.min, "max": np.max, "prod": np.prod, "mean": np.mean}


def given(rank, dtype="float32", rows=4):
    """Sums and products of these are exact in every dtype."""
    values = (np.arange(rows * 2.0).reshape(rows, 2) * (rank + 1) + rank) % 5
    return values % 2 if dtype == "bool" else values - (0 if dtype == "uint8" else 2)


def expect(driver, x, values, dtype, what, exact=True):
    assert type(x) is type(driver.array(np.ones(1), dtype)), f"{what} gave a {type(x)}"
    assert (driver.dtype(x), tuple(x.shape)) == (dtype, values.shape), what
    tolerance = 0 if exact else {"float16": 1e-3, "bfloat16": 1e-2}.get(dtype, 1e-6)
    np.testing.assert_allclose(driver.values(x), values, tolerance, tolerance, err_msg=what)


def call(group, background, name, *arguments, **options):
    if background:
        return getattr(group, f"{name}_async")(*arguments, **options).wait()
    return getattr(group, name)(*arguments, **options)


def operations(driver, dtype):
    everyone = np.stack([given(rank, dtype) for rank in range(PEERS)])
    ops = ["min", "max"] if dtype == "bool" else [*OPS][: 5 if dtype in FLOATS else 4]

    def peer(group):
        for background in False, True:
            check(group, group.rank, partial(call, group, background))

    def check(group, rank, do):
        x = driver.array(everyone[rank], dtype)
        same = partial(expect, driver, dtype=dtype)
        for op in ops:
            same(do("allreduce", x, op), OPS[op](everyone, 0), what=op, exact=op != "mean")
        same(do("broadcast", x, 1), everyone[1], what="broadcast")
        if (largest := do("reduce", x, 2, "max")) is not None or rank == 2:
            same(largest, everyone.max(0) if rank == 2 else None, what="reduce")
        uneven = [given(k, dtype, rows=k + 1) for k in range(PEERS)]
        gathered = do("allgather", driver.array(uneven[rank], dtype))
        same(gathered, np.concatenate(uneven), what="allgather")
        share = np.array_split(everyone.max(0), PEERS)[rank]
        same(do("reduce_scatter", x, "max"), share, what="reduce_scatter")
        shares = [np.array_split(values, PEERS)[rank] for values in everyone]
        same(do("alltoall", x), np.concatenate(shares), what="alltoall")
        sending = group.send_async({"x": [x]}, (rank + 1) % PEERS)
        same(do("recv", (rank - 1) % PEERS)["x"][0], everyone[rank - 1], what="recv")
        sending.wait()
        others = np.concatenate(np.delete(everyone, rank, 0))
        same(do("neighbor_allgather", x, RING), others, what="neighbor_allgather")
        if dtype in FLOATS:
            mixed = do(
                "neighbor_allreduce",
                x,
                self_weight=0.75,
                src_weights={(rank + 1) % 3: 0.25},
                dst_weights=[(rank - 1) % 3],
            )
            values = 0.75 * everyone[rank] + 0.25 * everyone[(rank + 1) % 3]
            same(mixed, values, what="neighbor_allreduce")
        same(x, everyone[rank], what="the input")

    atoll.spawn(peer, PEERS)


def trees_and_outputs(driver):
    everyone = np.stack([given(rank) for rank in range(PEERS)])
    total = everyone.sum(0)
    same = partial(expect, driver, dtype="float32")

    def peer(group):
        def own():
            return driver.array(everyone[group.rank], "float32")

        tree = group.allreduce({"a": [own(), (own(),)], "n": 2, "b": everyone[group.rank]})
        same(tree["a"][1][0], total, what="a tree")
        assert tree["n"] == 2 * PEERS and (tree["b"] == total).all()
        same(group.allreduce(own(), compression="fp16"), total, what="compression")
        same(group.atomic(lambda: group.allreduce(own())), total, what="atomic")
        row = group.reduce_scatter(driver.array(everyone[group.rank][:2], "float32"))
        same(row, np.array_split(total[:2], PEERS)[group.rank], what="fewer rows than peers")
        with group.window(own(), RING) as window:
            window.put(own())
            window.flush()
            group.barrier()
            same(window.update(own()), everyone.mean(0), what="a window", exact=False)
            group.barrier()

        x, out = own(), own()
        if not driver.writable:
            with raises(TypeError, "out"):
                group.allreduce(x, out=x)
            return
        assert group.allreduce(x, out=out) is out
        same(out, total, what="out")
        assert group.allreduce(x, out=x) is x
        same(x, total, what="in place")
        group.atomic(lambda: group.allreduce([x], out=[x]))
        same(x, PEERS * total, what="in place, in atomic")
        with raises(ValueError, "shape"):
            group.allreduce(x, out=driver.array(np.ones(3), "float32"))

    atoll.spawn(peer, PEERS)


def rules_and_faults(driver):
    everyone = np.stack([given(rank) for rank in range(PEERS)])
    updates = [driver.array(values, "float32") for values in everyone]
    expect(driver, atoll.robust.Median()(updates), np.median(everyone, 0), "float32", "Median")
    expect(driver, atoll.faults.SignFlip()(updates[0]), -everyone[0], "float32", "SignFlip")
    zeno = atoll.robust.Zeno(lambda point, _: point[0][0], drop=2, rho=0)
    steepest = everyone[everyone[:, 0, 0].argmax()]
    expect(driver, zeno(updates, at=updates[0], lr=0.1), steepest, "float32", "Zeno")


# Curvatures differ, or else it would not matter when the peers average.
START = np.array([0.5, -1.0])
TARGETS = np.array([[3.0, 4.0], [4.0, 3.0], [6.0, 5.0]])
CURVATURES = np.array([1.0, 0.5, 2.0])
OPTIONS = {
    "DiLoCo": {"sync_every": 4, "compression": "none", "outer_warmup": 0, "grace": None},
    "Gossip": {"topology": atoll.topology.full(), "method": "adapt-then-combine", "sync_every": 2},
    "DataParallel": {},
}


def reference(strategy, steps, counted=lambda step: [0, 1, 2], screened=False):
    """The final model, if those peers count in the round that holds that step."""
    shared, outer = START, 0
    w, velocity = np.tile(START, (PEERS, 1)), 0
    for step in range(steps):
        gradients = CURVATURES[:, None] * (w - TARGETS)
        if strategy == "DataParallel":
            gradients = gradients[counted(step)].mean(0)
        velocity = MOMENTUM * velocity + gradients
        w = w - LR * velocity
        if (step + 1) % OPTIONS[strategy].get("sync_every", 1) == 0:
            mean = w[counted(step)].mean(0)
            if strategy == "DiLoCo":
                outer = 0.9 * outer + (shared - mean)
                mean = shared - 0.7 * (shared - mean + 0.9 * outer)
            # In gossip, the weight of a neighbor that is left out stays with the peer itself.
            kept = 1 - len(counted(step)) / PEERS if strategy == "Gossip" and screened else 0
            shared, w = mean, kept * w + (1 - kept) * mean
    return shared


class Lost(Exception):
    pass


def train(
    driver,
    strategy,
    steps,
    options=lambda slot: {},
    before=lambda slot, step: None,
    targets=TARGETS,
):
    """Each survivor's run and final model. Only the lowest slot's start counts."""

    def peer(group):
        slot = group.slot
        task = Task(
            START + slot, targets[slot], float(CURVATURES[slot]), steps, partial(before, slot)
        )
        try:
            return driver.train(strategy, task, **OPTIONS[strategy] | options(slot))
        except Lost:
            return None

    ends = [end for end in atoll.spawn(peer, PEERS) if end is not None]
    assert all((w == ends[0][1]).all() for _, w in ends), f"the peers ended apart: {ends}"
    return ends[0]


def close(w, expected):
    np.testing.assert_allclose(w, expected, rtol=1e-5)


def training(driver, strategy):
    run, w = train(driver, strategy, 12)
    close(w, reference(strategy, 12))
    logged = {"DiLoCo": 9.5, "Gossip": 5.5, "DataParallel": 11}[strategy]
    assert run.last_round.metrics["step"] == logged, run.last_round


def a_lost_peer(driver, strategy):
    lost = []

    def before(slot, step):
        if (slot, step) == (2, 4):
            lost.append(atoll.connect().name)
            raise Lost

    if strategy == "Gossip":
        # At which step each survivor notices is a matter of timing, so the two share a target.
        run, w = train(driver, strategy, 80, before=before, targets=TARGETS[[0, 0, 2]])
        close(w, TARGETS[0])
    else:
        run, w = train(driver, strategy, 12, before=before)
        close(w, reference(strategy, 12, lambda step: [0, 1, 2][: 3 if step < 4 else 2]))
        assert len(run.last_round.contributors) == 2
    assert lost[0] not in run.last_round.contributors


def a_faulty_peer(driver, strategy):
    def loss(model, batch):
        assert type(batch["target"]) is type(batches[0]["target"])
        return float(((driver.weights(model) - driver.values(batch["target"])) ** 2).sum())

    def options(slot):
        zeno = atoll.robust.Zeno(loss, batches, drop=1, rho=0)
        return {"defense": zeno, "transform": atoll.faults.SignFlip(20) if slot == 2 else None}

    batches = [{"target": driver.array(TARGETS[:2].mean(0), "float32")}]
    steps = 4
    run, w = train(driver, strategy, steps, options)
    close(w, reference(strategy, steps, lambda _: [0, 1], screened=True))
    assert len(run.last_round.rejected) == 1 and len(run.last_round.contributors) == 2


def a_checkpoint(driver, strategy):
    """The optimizers' momentum must come back too."""
    with tempfile.TemporaryDirectory() as folder:
        train(driver, strategy, 8, lambda slot: {"checkpoint": Path(folder, str(slot))})

        def options(slot):
            # In data parallel a peer with no files fetches all that the others have.
            empty = strategy == "DataParallel" and slot == 0
            return {"checkpoint": Path(folder, "empty" if empty else str(slot))}

        steps = set()
        _, w = train(driver, strategy, 12, options, lambda slot, step: steps.add(step))
    assert steps == {8, 9, 10, 11}
    close(w, reference(strategy, 12))


def cases(name):
    module = importlib.import_module(f"drivers.for_{name}")
    driver = module.Driver()
    found = {f"operations-{dtype}": partial(operations, driver, dtype) for dtype in driver.dtypes}
    found |= {
        case.__name__: partial(case, driver) for case in (trees_and_outputs, rules_and_faults)
    }
    for case, strategy in itertools.product(
        (training, a_lost_peer, a_faulty_peer, a_checkpoint), driver.strategies
    ):
        found[f"{case.__name__}-{strategy}"] = partial(case, driver, strategy)
    return found | {key: case for key, case in vars(module).items() if key.startswith("check_")}


def failures(name, wanted=()):
    """The tracebacks, as one text."""
    found, failed = cases(name), []
    for key in wanted or found:
        print("running", key, file=sys.stderr, flush=True)
        try:
            found[key]()
        except Exception:
            failed.append(f"FAILED {key}\n{traceback.format_exc()}")
    return "\n".join(failed)


def join(name, scale, group):
    driver = importlib.import_module(f"drivers.for_{name}").Driver()
    x = driver.array(np.array([1.0, 2.0, 3.0]) * scale, "float32")
    total = group.allreduce(x)
    assert type(total) is type(x)
    return driver.values(total).tolist()


if __name__ == "__main__":
    if sys.argv[2:3] == ["--join"]:
        print(join(sys.argv[1], float(sys.argv[3]), atoll.connect()))
    else:
        sys.exit(failures(sys.argv[1], sys.argv[2:]) or 0)
