"""What each method of gossip computes, and what it refuses."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import atoll
import atoll.torch
from atoll import faults, robust, topology
from harness import PATIENCE, ROOT
from models import all_equal, bits, make_model, take_step

METHODS = [
    "adapt-while-combine",
    "adapt-then-combine",
    "exact-diffusion",
    "gradient-tracking",
    "push-sum",
    "diloco",
]


def descend(group, steps, size=1, target=None, rate=0.1, **options):
    """On (x - slot)^2 / 2. Gives the last value before leaving, and after."""
    target = group.slot if target is None else target
    with atoll.Gossip(np.zeros(size), group=group, **options) as run:
        x = run.params
        for _ in run.steps(steps):
            x = run.step(x - rate * (x - target))
        own = x.copy()
    assert (own == own[0]).all()
    return own[-1], run.params[-1]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("adapt-then-combine", [1.465201, 1.439560, 1.560440, 1.534799]),
        ("adapt-while-combine", [1.334681, 1.404449, 1.595551, 1.665319]),
        ("exact-diffusion", [1.5] * 4),
        ("gradient-tracking", [1.5] * 4),
    ],
)
def test_each_method_settles_where_the_theory_says(method, expected):
    results = atoll.spawn(lambda g: descend(g, 600, method=method, topology=topology.ring()), 4)
    own, final = zip(*results, strict=True)
    assert own == pytest.approx(expected, abs=3e-6)
    assert len(set(final)) == 1 and final[0] == pytest.approx(1.5, abs=3e-6)


def by_the_formulas(method, graph, n, steps, every):
    x = np.zeros(n)
    before = tracker = last_update = None
    for k in range(steps // every):
        w = np.array(graph.matrix(n, k))
        update = (1 - 0.9**every) * (np.arange(n) - x)
        if method == "adapt-while-combine":
            x = (w if every == 1 else (np.eye(n) + w) / 2) @ x + update
        elif method == "adapt-then-combine":
            x = w @ (x + update)
        elif method == "exact-diffusion":
            psi = x + update
            x, before = (np.eye(n) + w) / 2 @ (psi + x - (x if k == 0 else before)), psi
        else:
            tracker = update if k == 0 else tracker + update - last_update
            x, tracker, last_update = w @ (x + tracker), w @ tracker, update
    return x


@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize(
    ("graph", "n", "every"),
    [(topology.one_peer(), 5, 1), (topology.mesh(), 6, 3), (topology.exponential(), 5, 1)],
    ids=["one_peer", "mesh", "exponential"],
)
def test_every_step_follows_the_published_formula(method, graph, n, every):
    options = {"method": method, "topology": graph, "sync_every": every, "size": 70_001}
    if n == 5 and graph.period(n) == 1 and method in METHODS[2:4]:
        with pytest.raises(ValueError, match="needs a symmetric topology"):
            atoll.spawn(lambda g: descend(g, 12, **options), n)
        return
    own, _ = zip(*atoll.spawn(lambda g: descend(g, 12, **options), n), strict=True)
    assert own == pytest.approx(by_the_formulas(method, graph, n, 12, every), abs=1e-5)


@pytest.mark.parametrize("method", [None, "adapt-while-combine"])
def test_many_steps_between_exchanges_do_not_overshoot(method):
    options = {"method": method, "sync_every": 50, "topology": topology.ring()}
    own, _ = zip(*atoll.spawn(lambda g: descend(g, 2000, **options), 4), strict=True)
    assert all(0 < value < 3 for value in own)


def test_updates_below_float32s_precision_add_up_in_float64():
    def peer(group):
        with atoll.Gossip(np.full(2, 1000.0), group=group) as run:
            for _ in run.steps(100):
                run.step(run.params + 1e-5)
            return run.params[0]

    assert atoll.spawn(peer, 2) == pytest.approx([1000.001] * 2, abs=1e-7)


@pytest.mark.parametrize("method", METHODS[:2])
def test_shares_below_bfloat16s_precision_add_up(method):
    def peer(group):
        start = torch.ones(3, dtype=torch.bfloat16)
        with atoll.Gossip(start, method=method, group=group) as run:
            for _ in run.steps(80):
                run.step(run.params + (2**-7 if group.slot == 0 else 0))
        return (run.params[0].item() - 1) * 2**7

    assert atoll.spawn(peer, 4) == pytest.approx([20] * 4, abs=1)


@pytest.mark.parametrize("method", METHODS[:2])
def test_a_bad_step_does_not_round_the_model_to_its_compressed_form(method):
    start = np.random.default_rng(0).normal(size=300).astype("f4")

    def peer(group):
        with atoll.Gossip(start, method=method, compression="int8", group=group) as run:
            for step in run.steps(4):
                run.step(run.params + np.float32(np.nan if step == 2 else 0))
        return run.params

    np.testing.assert_array_equal(atoll.spawn(peer, 2)[0], start)


def test_the_outer_step_on_a_full_graph_is_diloco():
    options = {"method": "diloco", "sync_every": 5, "outer_warmup": 0, "topology": topology.full()}
    results = atoll.spawn(lambda g: descend(g, 15, target=[1, 2, 6][g.slot], **options), 3)
    assert np.array(results) == pytest.approx(3.978049, abs=1e-5)


def test_a_periodic_average_is_a_round_that_leaves_all_equal():
    def peer(group):
        seen = []

        def on_round(run):
            last = run.last_round
            seen.append((last.step, len(last.contributors), float(run.params[0])))

        descend(group, 10, average_every=4, topology=topology.ring(), on_round=on_round)
        return seen

    first, *others = atoll.spawn(peer, 5)
    assert others == [first] * 4
    expected = [(k, 5, 2 * (1 - 0.9**k)) for k in (4, 8, 10)]
    assert np.array(first) == pytest.approx(np.array(expected), abs=1e-6)


@pytest.mark.parametrize(
    ("compression", "share"), [("int4", 0.14), ("int8", 0.26), ("bf16", 0.51), ("fp16", 0.52)]
)
def test_compression_keeps_the_mean_and_small_updates(compression, share):
    start = np.random.default_rng(0).normal(size=50_000).astype("f4")

    def peer(group):
        with atoll.Gossip(start, compression=compression, group=group) as run:
            for _ in run.steps(50):
                run.step(run.params + np.float32(1e-5 * group.slot))
                assert run.last_exchange.bytes_sent < 2 * share * start.nbytes
        return run.params

    np.testing.assert_allclose(atoll.spawn(peer, 4)[0] - start, 50 * 1.5e-5, atol=2e-5)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
def test_an_update_that_is_not_finite_is_dropped_and_spreads_nowhere(method, bad):
    def peer(group):
        named = False
        options = {"grace": None} if method == "push-sum" else {}
        with atoll.Gossip(np.zeros(3), method=method, sync_every=1, group=group, **options) as run:
            for _ in run.steps(40):
                run.step(run.params + (bad if group.slot == 3 else 1))
                assert np.isfinite(run.params).all()
                named |= "peer-3" in run.last_exchange.rejected
                group.barrier()
        return named, run.params[0]

    named, final = zip(*atoll.spawn(peer, 4), strict=True)
    assert named[3] and any(named[:3])
    assert final == pytest.approx([30] * 4, abs=1)  # It passes the others' work on, and adds none.


@pytest.mark.parametrize("n", [1, 3])
def test_a_run_that_diverges_everywhere_ends_with_an_error(n):
    with pytest.raises(atoll.Error, match="exchanges in a row had no usable update"):
        atoll.spawn(lambda g: descend(g, 1000, target=np.nan, topology=topology.ring()), n)


def test_one_bad_last_step_costs_only_itself():
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.BatchNorm1d(1, affine=False))
    nn.init.zeros_(model[0].weight)
    optimizer = torch.optim.SGD(model.parameters(), 1, momentum=1e-30)

    def peer(group):
        with atoll.torch.Gossip(model, optimizer, sync_every=2, group=group) as run:
            for step in run.steps(5):
                model[0].weight.grad = torch.full((1, 1), -1.0 if step < 4 else torch.nan)
                model[1].running_mean += model[0].weight.grad[0]
                optimizer.step()

    atoll.spawn(peer, 1)
    assert model[0].weight.item() == 4 and model[1].running_mean.isfinite().all()
    assert not optimizer.state


def half_square(point, _):
    return float(((point - 1) ** 2).sum() / 2)


@pytest.mark.parametrize("method", [*METHODS[:2], *METHODS[4:]])
def test_zeno_learns_among_a_faulty_majority_where_the_mean_diverges(method):
    def run_with(defense):
        def peer(group):
            options = {"defense": defense, "method": method, "sync_every": 1}
            options["transform"] = faults.SignFlip(3) if group.slot > 0 else None
            with atoll.Gossip(np.zeros(5), topology=topology.ring(), group=group, **options) as run:
                for _ in run.steps(40):
                    run.step(run.params - 0.2 * (run.params - 1))
                    group.barrier()
            return run.params[0]

        return atoll.spawn(peer, 3)

    assert run_with(robust.Zeno(half_square)) == pytest.approx([1] * 3, abs=0.05)
    assert abs(run_with(None)[0] - 1) > 10


@pytest.mark.parametrize("drop", [None, 1])
def test_zeno_scores_the_step_towards_each_neighbor_and_names_whom_it_leaves_out(drop):
    def peer(group):
        zeno = robust.Zeno(half_square, drop=drop, rho=0)
        options = {"method": "adapt-then-combine", "topology": topology.ring(), "defense": zeno}
        with atoll.Gossip(np.zeros(1), group=group, **options) as run:
            return run.step(run.params + [0, 1.5, -3][group.slot])[0], run.last_exchange

    value, exchange = atoll.spawn(peer, 3)[0]
    assert value == pytest.approx(0.5)
    assert exchange.scores == pytest.approx({"peer-1": 0.375, "peer-2": -1.5})
    assert exchange.contributors == ["peer-0", "peer-1"] and list(exchange.rejected) == ["peer-2"]


def test_clipping_bounds_each_neighbors_pull():
    def peer(group):
        clip = robust.CenteredClip(3)
        options = {"method": "adapt-then-combine", "topology": topology.ring(), "defense": clip}
        with atoll.Gossip(np.zeros(4), group=group, **options) as run:
            own = run.step(run.params + [0, 0.3, 1e6][group.slot])[0]
        return own, run.params[0]

    own, final = atoll.spawn(peer, 3)[0]
    assert own == pytest.approx((0.3 + 1.5) / 3) and final < 1


@pytest.mark.parametrize("method", METHODS)
def test_pytorch_peers_start_from_one_model_learn_and_end_with_the_same_bits(peers, method):
    def peer(group):
        torch.manual_seed(group.slot)
        model = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1))
        model[0].weight.data = model[0].weight.data.t().contiguous().t()
        optimizer = torch.optim.Adam(model.parameters(), 0.02)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, 80)
        x = torch.randn(64, 4)
        options = {"method": method, "sync_every": 2, "scheduler": scheduler}
        with atoll.torch.Gossip(model, optimizer, **options) as run:
            for _ in run.steps(80):
                loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
                group.barrier()
        assert (model.eval()(x) - x.sum(1, keepdim=True)).square().mean() < 0.4
        return bits(model), run.last_round.metrics, scheduler.get_last_lr()

    assert all_equal(peers(3, peer))


def test_averaging_after_every_sgd_step_is_data_parallel(peers):
    def train(strategy, **options):
        def peer(group):
            model = make_model(group.slot)
            optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
            with strategy(model, optimizer, **options) as run:
                for step in run.steps(10):
                    take_step(model, optimizer, group.slot, step)
            return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()

        return peers(2, peer)[0]

    gossiped = train(atoll.torch.Gossip, method="adapt-then-combine")
    np.testing.assert_allclose(gossiped, train(atoll.torch.DataParallel), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "pushsum"}, "is no method of gossip; use adapt-while-combine, "),
        ({"topology": "ring"}, "topology must be one such as"),
        ({"sync_every": 0}, "sync_every must be at least 1"),
        ({"average_every": 0}, "average_every must be at least 1"),
        ({"outer_lr": 0.5}, "need the method diloco"),
        ({"grace": 3}, "need the method push-sum"),
        ({"method": "exact-diffusion", "topology": topology.exponential()}, "symmetric"),
        ({"topology": topology.from_matrix([[0.5, 0.5], [0.1, 0.9]])}, "columns of .* do not sum"),
        ({"defense": robust.Median()}, "too few neighbors for Median"),
        ({"defense": robust.Zeno()}, "Zeno needs `loss`"),
        ({"method": "gradient-tracking", "defense": robust.CenteredClip(1)}, "takes no defense"),
        ({"method": "push-sum", "defense": robust.Zeno(half_square, drop=1)}, "drop out"),
    ],
)
def test_options_that_cannot_work_are_refused(options, words):
    with pytest.raises((ValueError, TypeError), match=words):
        atoll.spawn(lambda group: descend(group, 1, **options), 1)


def test_a_peer_with_another_topology_is_refused_and_the_rest_go_on():
    def peer(group):
        try:
            return descend(group, 5, topology=topology.star() if group.slot == 2 else None)[1]
        except atoll.Mismatch as error:
            return str(error)

    first, second, odd = atoll.spawn(peer, 3)
    assert first == second == pytest.approx(0.5 * (1 - 0.9**5))
    assert "topology" in odd and "star()" in odd and "one_peer()" in odd


def test_the_regression_example_shows_which_methods_reach_the_optimum(tmp_path):
    command = [sys.executable, ROOT / "examples/gossip_regression.py", "--steps", "200"]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=PATIENCE)
    left = {name: float(x) for name, x in re.findall(r"Least squares, (\S+): (\S+)", printed)}
    assert list(left) == METHODS and (tmp_path / "gossip-regression.png").exists()
    assert max(left["exact-diffusion"], left["gradient-tracking"]) < 1e-3 < left[METHODS[1]] < 1
