"""Robust rules in a run."""

import collections
import copy
import dataclasses
import itertools
import os
import random
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import atoll
import atoll.torch
from atoll import faults
from atoll.robust import (
    AdaptiveClip,
    CenteredClip,
    Custom,
    GeometricMedian,
    Krum,
    Median,
    NearestMix,
    TrimmedMean,
    Zeno,
)
from harness import PATIENCE, ROOT, Event, die
from journal import MEAN

# Every step is a round, and it waits for every peer, however busy the machine.
EACH_STEP = {"sync_every": 1, "grace": None, **MEAN}

RULES = [
    Median(),
    TrimmedMean(2),
    Krum(1, keep=2),
    GeometricMedian(),
    CenteredClip(100.0, iterations=2),
    NearestMix(2, then=Median()),
    AdaptiveClip(2, then=TrimmedMean(2)),
    Custom(lambda updates: updates[(updates**2).sum(1).argmin()]),
]


def half_square(point, _):
    return float((point**2).sum() / 2)


def one_round(updates, at=None, split=None, **options):
    """Each update is a thread's. Gives the step that the run took, and its round."""
    start = np.zeros(len(updates[0]), "f4") if at is None else at

    def cut(values):
        return np.split(values, split) if split else values

    def peer(group):
        with atoll.DiLoCo(cut(start), **EACH_STEP | options) as run:
            end = run.step(cut(start - updates[group.slot]))
            return start - (np.concatenate(end) if split else end), run.last_round

    results = atoll.spawn(peer, len(updates))
    assert len({step.tobytes() for step, _ in results}) == 1
    return results[0]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize("size", [5, 300_001])
def test_a_rule_in_a_run_gives_what_it_gives_alone(rule, size):
    updates = np.random.default_rng(size).normal(size=(6, size)).astype("f4")
    updates[1] *= 50
    updates[4, -1] = np.nan
    step, last = one_round(updates, split=[1, size // 2], defense=rule)
    alone = rule.explain(updates)
    np.testing.assert_allclose(step, alone.result, rtol=1e-5, atol=1e-6)
    assert last.contributors == [f"peer-{k}" for k in alone.kept]
    assert set(last.rejected) == {f"peer-{k}" for k in range(6) if k not in alone.kept}
    assert "NaN" in last.rejected["peer-4"]
    expected = {f"peer-{k}": score for k, score in enumerate(alone.scores) if k != 4}
    assert last.scores == pytest.approx(expected, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("compression", ["int8", "fp16", "bf16"])
def test_a_rule_works_on_compressed_updates(compression):
    updates = np.random.default_rng(0).normal(size=(3, 400_000)).astype("f4")
    step, _ = one_round(updates, defense=Median(), compression=compression)
    np.testing.assert_allclose(step, np.median(updates, 0), atol=0.05)


def test_zeno_in_data_parallel_has_the_published_values():
    gradients = [(1, 2), (0.8, 2.2), (-1, -2), (-1, -2), (30, 60)]

    def peer(group):
        model = nn.ParameterList([torch.tensor([1.0, 2.0])])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        zeno = Zeno(lambda model, _: half_square(model[0], None), drop=3)
        with atoll.torch.DataParallel(model, optimizer, defense=zeno) as run:
            (model[0] @ torch.tensor(gradients[group.slot], dtype=torch.float32)).backward()
            seen = model[0].grad.tolist(), model[0].tolist(), run.last_round
            optimizer.step()
        return seen

    for gradient, point, last in atoll.spawn(peer, 5):
        assert gradient == pytest.approx([0.9, 2.1]) and point == [1, 2]
        assert last.contributors == ["peer-0", "peer-1"]
        scores = [0.4725, 0.48986, -0.5275, -0.5275, -9.75]
        assert list(last.scores.values()) == pytest.approx(scores, abs=1e-5)
        assert "among the 3 lowest" in last.rejected["peer-4"]


def test_zeno_finds_its_reference_when_the_first_owners_are_the_faulty_ones():
    at = np.random.default_rng(1).normal(size=70_000).astype("f4")
    noise = np.random.default_rng(2).normal(size=at.size).astype("f4")
    updates = np.stack([np.nan * at, -at, noise, at / 2, at / 2 + noise / 20, 100 * at])
    step, last = one_round(updates, at=at, defense=Zeno(half_square))
    alone = Zeno(half_square).explain(updates, at=at, reference=updates[3])
    assert last.contributors == ["peer-3", "peer-4", "peer-5"] and alone.kept == [3, 4, 5]
    np.testing.assert_allclose(step, alone.result, atol=1e-5)
    assert "too low beside peer-3's" in last.rejected["peer-1"]


Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass
class Fields:
    x: np.ndarray
    name: str


@pytest.mark.parametrize(
    "make", [Pair, Fields, lambda x, name: collections.UserDict(x=x, name=name)]
)
def test_all_owners_score_on_one_new_batch_of_their_own_class(make):
    def peer(group):
        seen = []

        def loss(point, batch):
            assert type(batch) is type(make(0, ""))
            x, name = batch.values() if hasattr(batch, "values") else (batch.x, batch.name)
            seen.append((run.last_round and run.last_round.number, float(x[0]), name))
            return half_square(point, None)

        data = (make(np.random.rand(2), group.name) for _ in range(99))
        with atoll.DiLoCo(np.ones(2), defense=Zeno(loss, data), **EACH_STEP) as run:
            for _ in run.steps(3):
                run.step(run.params / 2)
        return set(seen)

    first, *others = atoll.spawn(peer, 3)
    assert others == [first] * 2
    assert len({x for _, x, _ in first}) == len(first) == 3


@pytest.mark.parametrize("strategy", ["DiLoCo", "DataParallel"])
def test_scoring_leaves_no_trace(strategy):
    """Alone, Zeno can only keep the peer's own update, so it must change nothing."""

    def train(defense):
        torch.manual_seed(0)
        random.seed(0)
        layers = nn.Conv2d(2, 4, 2), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(4, 1)
        model = nn.Sequential(*layers).to(memory_format=torch.channels_last)
        model[2].eval()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"sync_every": 2, "compression": "none"} if strategy == "DiLoCo" else {}
        with getattr(atoll.torch, strategy)(model, optimizer, defense=defense, **options) as run:
            for _ in run.steps(6):
                (model(torch.randn(8, 2, 2, 2)) - random.random()).square().mean().backward()
                optimizer.step()
                gradients = [p.grad.clone() for p in model.parameters()]
                optimizer.zero_grad()
        modes = [module.training for module in model.modules()]
        return copy.deepcopy(model.state_dict()), gradients, modes, torch.rand(1), random.random()

    calls = []

    def loss(model, batch):
        calls.append(model.training or torch.is_grad_enabled())
        model[1].running_mean += random.random()
        return model(batch + torch.randn(1)).square().mean()

    def peer(_):
        data = torch.utils.data.DataLoader(torch.ones(9, 2, 2, 2), batch_size=4, shuffle=True)
        torch.testing.assert_close(train(Zeno(loss, data)), train(None), rtol=0, atol=0)

    atoll.spawn(peer, 1)
    assert calls and not any(calls)


def test_a_loss_that_raises_leaves_the_local_work_in_the_model():
    def loss(model, _):
        raise KeyError("no such field")

    def peer(_):
        model = nn.ParameterList([torch.ones(3)])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.25)
        run = atoll.torch.DiLoCo(model, optimizer, sync_every=1, defense=Zeno(loss))
        with pytest.raises(KeyError, match="no such field"), run:
            model[0].sum().backward()
            optimizer.step()
        return model[0].tolist()

    assert atoll.spawn(peer, 1) == [[0.75] * 3]


def test_a_round_that_fails_after_its_scoring_leaves_the_local_work_in_the_model(serve):
    coordinator = serve()

    def peer(group):
        def loss(point, _):
            if point[0] != 1:  # The last point, after which the peer votes.
                os.kill(coordinator.server.pid, signal.SIGKILL)
            return half_square(point, None)

        run = atoll.DiLoCo(np.ones(3), sync_every=1, defense=Zeno(loss))
        with pytest.raises(atoll.Error, match="coordinator"), run:
            run.params -= [0.25, 0.3, 0.7]
            run.step(run.params)
        return run.params.tolist()

    assert coordinator.start(peer, timeout=2).result() == [1 - 0.25, 1 - 0.3, 1 - 0.7]


def test_buffers_come_only_from_owners_that_were_kept():
    def peer(group):
        model = nn.ParameterList([torch.ones(2)])
        model.register_buffer("seen", torch.zeros(1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        options = {"defense": Zeno(lambda model, _: half_square(model[0], None)), **EACH_STEP}
        flip = faults.SignFlip() if group.slot == 0 else None
        with atoll.torch.DiLoCo(model, optimizer, transform=flip, **options):
            model.seen += 10**group.slot
            model[0].sum().backward()
            optimizer.step()
        return model.seen.item(), model[0].tolist()

    assert atoll.spawn(peer, 3) == [(55, [0.5, 0.5])] * 3


def test_frozen_tensors_that_come_in_a_scored_round_stay(serve):
    coordinator = serve()
    founded, came = Event(), Event()

    def peer(group):
        model = nn.ParameterList([torch.ones(2), torch.full((2, 4), group.slot + 1.0)[:, ::2]])
        model[1].requires_grad_(False)
        optimizer = torch.optim.SGD(model[:1].parameters(), lr=0.01)
        zeno = Zeno(lambda model, _: half_square(model[0], None))
        with atoll.torch.DiLoCo(model, optimizer, defense=zeno, **EACH_STEP) as run:
            founded.set() if group.slot == 0 else came.set()
            for _ in run.steps(10**9):
                if came.is_set():
                    break
                model[0].sum().backward()
                optimizer.step()
        return model[1].unique().tolist()

    first = coordinator.start(peer)
    assert founded.wait(PATIENCE)
    assert coordinator.start(peer).result() == first.result() == [1]


@pytest.mark.parametrize("strategy", ["DiLoCo", "DataParallel"])
def test_a_transform_changes_one_peers_update_once_with_no_defense(strategy):
    def peer(group):
        seen = []
        model = nn.ParameterList([torch.zeros(2, 3).t(), torch.zeros(1, dtype=torch.bfloat16)])
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        options = dict(EACH_STEP) if strategy == "DiLoCo" else {}
        if group.slot == 1:
            options["transform"] = lambda update: seen.append(update) or 3 * update
        with getattr(atoll.torch, strategy)(model, optimizer, **options):
            (model[0].sum() + 2 * model[1].sum()).backward()
            optimizer.step()
        return [update.tolist() for update in seen], model[0].unique().item(), model[1].item()

    assert atoll.spawn(peer, 2) == [([], -2, -4), ([[1] * 6 + [2]], -2, -4)]


@pytest.mark.parametrize("when", ["scoring", "between"])
def test_a_peer_that_dies_costs_a_defended_round_nothing(peers, when, capfd):
    def peer(group):
        def loss(point, _):
            if group.slot == 0 and when == "scoring":
                die()
            return half_square(point, None)

        rule = Zeno(loss, [0], drop=2) if when == "scoring" else TrimmedMean(1)
        with atoll.DiLoCo(np.full(50_000, 8.0), defense=rule, **EACH_STEP) as run:
            if group.slot == 0 and when == "between":
                die()
            return run.step(run.params - 2 * group.slot)[0]

    assert peers(3, peer)[1:] == [4 if when == "scoring" else 5] * 2
    assert "is for more updates than 2" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"defense": "median"}, TypeError, "defense must be a rule"),
        ({"defense": Zeno()}, ValueError, "needs `loss`"),
        ({"defense": Median(), "weight": 2}, ValueError, "weighs all updates alike"),
        ({"defense": Zeno(half_square, [object()])}, TypeError, "Zeno's batch holds a object"),
        ({"defense": Zeno(lambda point, _: point)}, TypeError, "must return one number"),
        ({"defense": Zeno(lambda *_: atoll.connect().allreduce(1))}, atoll.Error, "must not call"),
        ({"transform": 1}, TypeError, "transform must be a function"),
        ({"transform": lambda update: None}, ValueError, "it returned NoneType"),
    ],
)
def test_what_cannot_work_is_named(options, error, words):
    with pytest.raises(error, match=words):
        one_round(np.ones((1, 2), "f4"), **options)


def test_owners_must_agree_on_the_rule(peers):
    def peer(group):
        with atoll.DiLoCo(np.zeros(1), defense=Median() if group.slot < 2 else None):
            return "joined"

    results = peers(3, peer, may_raise=atoll.Mismatch)
    assert results[:2] == ["joined"] * 2
    assert "defense is none on this peer and Median() in the run" in results[2]


def test_the_papers_experiment_runs(tmp_path):
    for part, label, number in itertools.product(["train", "test"], range(10), range(2)):
        folder = tmp_path / "images" / part / f"class{label}"
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (25 * label, 99 * number, 0)).save(folder / f"{number}.jpg")
    options = ["--data", "images", "--steps", "2", "--faulty", "12", "--faults", "sign flips"]
    command = [sys.executable, ROOT / "examples/zeno_cifar.py", *options]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    assert re.search(r"\| 12, sign flips( \| [\d.]+%){6} \|", printed) and "stopped" not in printed
    assert (tmp_path / "zeno-cifar/zeno-cifar.png").stat().st_size > 0
