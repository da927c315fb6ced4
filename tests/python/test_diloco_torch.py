"""Models and training loops as people write them."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import atoll
from harness import Process, wait_for
from models import all_equal, bits, flat, loss_at, make_model, take_step


def hand_written_diloco(size, rounds, sync_every):
    shared = make_model()
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    models = [copy.deepcopy(shared) for _ in range(size)]
    inner = [torch.optim.AdamW(model.parameters(), lr=1e-3) for model in models]
    for number in range(rounds):
        for slot, model in enumerate(models):
            model.load_state_dict(shared.state_dict())
            for step in range(number * sync_every, (number + 1) * sync_every):
                take_step(model, inner[slot], slot, step)
        for start, *ends in zip(
            shared.parameters(), *(m.parameters() for m in models), strict=True
        ):
            start.grad = torch.stack([start.data - end.data for end in ends]).mean(0)
        outer.step()
    return flat(shared)


@pytest.mark.parametrize("size", [1, 3, 4])
def test_it_matches_a_hand_written_diloco_from_different_seeds(peers, transport, size):
    def peer(group):
        model = make_model(seed=group.slot)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        with atoll.torch.DiLoCo(
            model, optimizer, sync_every=5, compression="none", outer_warmup=0
        ) as run:
            assert bits(model) == bits(make_model(seed=0))
            for step in run.steps(20):
                run.log(loss=take_step(model, optimizer, run.slot, step))
        assert run.finished and run.last_round.metrics["loss"] > 0
        return flat(model), run.is_leader

    results = peers(size, peer, **transport)
    expected = Process(lambda: hand_written_diloco(size, 4, 5)).result()
    np.testing.assert_allclose(results[0][0], expected, rtol=0, atol=2e-6)
    for slot, (parameters, is_leader) in enumerate(results):
        np.testing.assert_array_equal(parameters, results[0][0])
        assert is_leader == (slot == 0)


def train(model, steps=6, optimizer=None, **options):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=1e-2)
    with atoll.torch.DiLoCo(model, optimizer, **{"sync_every": 2, **options}) as run:
        for step in run.steps(steps):
            take_step(model, optimizer, run.slot, step)
    return run


@pytest.mark.parametrize(
    ("change", "options", "words"),
    [
        (lambda m: m.insert(2, nn.Identity()), {}, "has 3.weight where the run has 2.weight"),
        (lambda m: m.append(nn.Linear(1, 1)), {}, "has 3.weight, and the run does not"),
        (lambda m: m[2].half(), {}, "2.weight is trained float16 .* and trained float32"),
        (lambda m: m[0].bias.requires_grad_(False), {}, "0.bias is frozen"),
        (lambda m: None, {"sync_every": 3}, "sync_every is 3 on this peer and 2 in the run"),
    ],
)
def test_the_odd_peer_is_refused_and_the_run_goes_on(peers, change, options, words):
    """The odd one has the lowest slot, so only the majority can tell."""

    def peer(group):
        model = make_model()
        if group.slot != 0:
            return train(model).last_round.contributors
        change(model)
        with pytest.raises(atoll.Mismatch, match=words):
            train(model, **options)

    assert peers(3, peer) == [None, ["peer-1", "peer-2"], ["peer-1", "peer-2"]]


class Adapted(nn.Module):
    """A large frozen layer, a low-rank adapter, a tied pair and a parameter that nothing uses."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 400).requires_grad_(False)
        self.base = nn.Linear(400, 400).requires_grad_(False)
        self.down = nn.Linear(400, 4, bias=False)
        self.tied = nn.Linear(400, 4, bias=False)
        self.tied.weight = self.down.weight
        self.unused = nn.Parameter(torch.randn(5))

    def forward(self, x):
        x = self.base(self.first(x))
        return (self.down(x) + self.tied(x)).sum(-1)


def test_frozen_tied_and_unused_parameters(peers):
    def peer(group):
        torch.manual_seed(0)
        model = Adapted()
        start = bits(model)
        if group.slot == 1:
            model.first.weight += 1
            model.down.weight.data += 1
        run = train(model, compression="none", outer_warmup=0)
        end = bits(model)
        assert model.tied.weight is model.down.weight
        assert [name for name in start if start[name] != end[name]] == [
            "down.weight",
            "tied.weight",
        ]
        assert run.last_round.bytes_sent < 1.2 * 4 * model.down.weight.numel()
        return end

    assert all_equal(peers(2, peer))


def test_frozen_parameters_that_are_already_equal_are_not_sent(peers):
    """Only a TLS link's bytes show in the kernel's count of what a process wrote."""

    def written():
        with open("/proc/self/io") as io:
            return int(dict(line.split(": ") for line in io)["wchar"])

    def sent_by_donor(spoil):
        def peer(group):
            torch.manual_seed(0)
            model = Adapted()
            if group.slot == 1:
                spoil(model).add_(1)
            before = written()
            train(model, steps=0)
            return written() - before

        return peers(2, peer, shared_memory=False)[0]

    base_bytes = 400 * 400 * 4
    assert sent_by_donor(lambda model: model.first.weight) < base_bytes / 10
    assert sent_by_donor(lambda model: model.base.weight) > base_bytes


def test_unfreezing_a_parameter_is_an_error_and_not_a_silent_drift():
    def main():
        model = make_model()
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with pytest.raises(atoll.Error, match=r"0\.weight was frozen"):
            with atoll.torch.DiLoCo(model, optimizer, sync_every=1):
                model.requires_grad_(True)
                take_step(model, optimizer, 0, 0)
        return "raised"

    assert Process(main).result() == "raised"


def test_buffers_are_averaged_without_momentum_and_constants_are_left_alone(peers):
    def peer(group):
        model = nn.Sequential(nn.BatchNorm1d(8, momentum=1.0), nn.Linear(8, 1))
        model.register_buffer("mask", torch.tensor([0, -torch.inf, torch.nan, -0.0]))
        model.register_buffer("large", torch.tensor(2**60 + 1))
        model.register_buffer("rotation", torch.tensor([1j]))
        model.register_buffer("positions", torch.arange(3).expand(2, 3))
        model.register_buffer("mixed", torch.tensor([-torch.inf, 0]))
        model.register_buffer("cache", torch.tensor(group.slot), persistent=False)
        start = bits(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=2, outer_warmup=0) as run:
            for _ in run.steps(4):
                model(torch.tensor([[0.0], [1e-5]]).expand(2, 8) + group.slot).sum().backward()
                model.mixed = torch.tensor([-torch.inf, 3.0 * group.slot])
                optimizer.step()
        end = bits(model)
        assert all(start[name] == end[name] for name in ("mask", "large", "rotation", "positions"))
        assert (model.mixed.tolist(), model.cache.item()) == ([-torch.inf, 1.5], group.slot)
        assert model[0].running_mean.tolist() == pytest.approx([0.500005] * 8)
        assert model[0].running_var.tolist() == pytest.approx([5e-11] * 8, rel=0.01, abs=0)
        assert (model[0].num_batches_tracked.dtype, model[0].num_batches_tracked.item()) == (
            torch.int64,
            4,
        )
        return end

    assert all_equal(peers(2, peer))


def test_peers_may_lay_their_parameters_out_differently(peers):
    def peer(group):
        torch.manual_seed(group.slot)
        model = nn.Conv2d(3, 4, 3)
        if group.slot == 1:
            model.to(memory_format=torch.channels_last)
        stride = model.weight.stride()
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1, compression="none"):
            start = model.weight.detach().clone()
            model.weight.grad = torch.zeros_like(model.weight).add(
                torch.arange(108.0).view(4, 3, 3, 3)
            )
            optimizer.step()
        torch.testing.assert_close(model.weight.data, start - model.weight.grad)
        assert model.weight.stride() == stride
        return bits(model)

    assert all_equal(peers(2, peer))


@pytest.mark.parametrize("skipped", [{3}, {0, 1, 2, 3, 4, 5}], ids=["one", "more-than-a-round"])
def test_amp_skipping_steps_on_one_peer_keeps_rounds_aligned(peers, skipped):
    def peer(group):
        model = make_model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        scaler = torch.amp.GradScaler("cpu")
        numbers = []
        with atoll.torch.DiLoCo(
            model,
            optimizer,
            sync_every=4,
            on_round=lambda run: numbers.append(run.last_round.number),
        ) as run:
            for step in run.steps(12):
                overflow = torch.inf if group.slot == 1 and step in skipped else 1
                scaler.scale(loss_at(model, run.slot, step) * overflow).backward()
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return numbers, run.last_round.step, bits(model)

    results = peers(2, peer)
    assert all_equal(results)
    assert results[0][:2] == ([1, 2, 3], 12)


def test_accumulation_and_several_optimizers_count_whole_steps(peers):
    def peer(group):
        model = make_model()
        scale = nn.Parameter(torch.ones(()))
        optimizers = [
            torch.optim.SGD([*model[0].parameters(), scale], lr=0.01),
            torch.optim.Adam(model[2].parameters()),
        ]
        rounds = []
        with atoll.torch.DiLoCo(
            model,
            optimizers,
            sync_every=2,
            on_round=lambda run: rounds.append((batch, run.last_round.step)),
        ) as run:
            for batch in run.steps(12):
                (scale * loss_at(model, run.slot, batch)).backward()
                if batch % 3 == 2:
                    for optimizer in optimizers[:: 1 - 2 * group.slot]:
                        optimizer.step()
                        optimizer.zero_grad()
        return rounds, bits(model), scale.item()

    results = peers(2, peer)
    assert all_equal(results)
    assert results[0][0] == [(5, 2), (11, 4)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_updates_too_small_for_the_parameters_dtype_add_up(peers, dtype):
    """One peer of four moves by one unit in the last place: a quarter each round."""
    unit = torch.finfo(dtype).eps

    def peer(group):
        model = nn.Linear(1, 1, bias=False, dtype=dtype)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1) as run:
            for _ in run.steps(12):
                model.weight.grad = torch.full_like(model.weight, -unit if group.slot == 0 else 0)
                optimizer.step()
        return model.weight.dtype, model.weight.item()

    assert peers(4, peer) == [(dtype, 1 + 3 * unit)] * 4


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adagrad])
def test_a_peer_with_nan_is_left_out_repaired_and_contributes_again(peers, kind):
    def peer(group):
        model = make_model()
        optimizer = kind(model.parameters(), lr=1e-2)
        rounds = []
        with atoll.torch.DiLoCo(
            model, optimizer, sync_every=2, on_round=lambda run: rounds.append(run.last_round)
        ) as run:
            for step in run.steps(6):
                poison = torch.nan if (group.slot, step) == (1, 2) else 1
                (loss_at(model, run.slot, step) * poison).backward()
                optimizer.step()
                optimizer.zero_grad()
        assert np.isfinite(flat(model)).all()
        return [(one.contributors, one.rejected) for one in rounds], bits(model)

    results = peers(2, peer)
    assert all_equal(results)
    both = (["peer-0", "peer-1"], {})
    assert results[0][0] == [
        both,
        (["peer-0"], {"peer-1": "its update holds NaN or infinity"}),
        both,
    ]


def test_shared_swaps_in_the_committed_model_and_an_exception_commits_nothing(peers):
    def peer(group):
        model = nn.Sequential(nn.BatchNorm1d(8), make_model())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        with pytest.raises(KeyError), atoll.torch.DiLoCo(model, optimizer, sync_every=2) as run:
            for step in range(3):
                committed = bits(model)
                take_step(model, optimizer, run.slot, step)
            local = bits(model)
            with run.shared():
                assert bits(model) == committed != local
                model(torch.randn(4, 8))
            assert bits(model) == local
            raise KeyError
        assert (bits(model), run.last_round.step, run.is_leader) == (local, 2, False)
        take_step(model, optimizer, 0, 0)
        return train(model).last_round.step, bits(model)

    results = peers(2, peer)
    assert all_equal(results)
    assert results[0][0] == 6


@pytest.mark.parametrize(("user_steps_it", "resumed_at"), [(True, 0), (False, 0), (True, 1000)])
def test_a_joiners_first_step_uses_the_runs_rate(serve, user_steps_it, resumed_at):
    """The founder trains alone until the newcomer is in."""

    def peer(group):
        warnings.simplefilter("error")
        model = make_model(seed=group.slot)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))
        for _ in range(resumed_at):
            optimizer.step()
            scheduler.step()
        rates = {}
        optimizer.register_step_post_hook(
            lambda *_: rates.update({step: optimizer.param_groups[0]["lr"]})
        )
        with atoll.torch.DiLoCo(model, optimizer, sync_every=3, scheduler=scheduler) as run:
            for step in run.steps(10**9):
                take_step(model, optimizer, run.slot, step)
                if user_steps_it:
                    scheduler.step()
                if run.last_round and len(run.last_round.contributors) == 2:
                    run.stop()
        assert not run.finished
        return rates, bits(model)

    coordinator = serve()
    founder = coordinator.start(peer)
    wait_for(lambda: "round 2 committed" in coordinator.log(), "the founder's rounds")
    rates, final = coordinator.start(peer).result()
    assert min(rates) >= 6
    assert rates == {step: pytest.approx(0.01 / (1 + resumed_at + step)) for step in rates}
    assert founder.result()[1] == final


def add_a_head(model, optimizer, scheduler):
    model[2] = nn.Linear(300, 1)
    optimizer.add_param_group({"params": model[2].parameters()})


def step_by_the_epoch(model, optimizer, scheduler):
    for step in range(10):
        take_step(model, optimizer, 0, step)
    scheduler.step()


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (add_a_head, "a parameter that it did not have"),
        (step_by_the_epoch, "less often than its optimizer"),
        (
            lambda model, *_: model.load_state_dict(make_model(1).state_dict()),
            "before the `with` line",
        ),
    ],
)
def test_mistakes_that_would_spoil_the_run_in_silence_are_errors(mistake, words):
    def main():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
        with pytest.raises(atoll.Error, match=words):
            with atoll.torch.DiLoCo(model, optimizer, sync_every=1, scheduler=scheduler):
                copy.deepcopy(model).load_state_dict(model.state_dict())
                mistake(model, optimizer, scheduler)
                take_step(model, optimizer, 0, 0)
        model.load_state_dict(model.state_dict())
        return "raised"

    assert Process(main).result() == "raised"


def test_saving_and_restoring_before_the_first_step_is_no_mistake():
    def main():
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1) as run:
            saved = copy.deepcopy(model.state_dict())
            model.load_state_dict(make_model(1).state_dict())
            model.load_state_dict(saved)
            take_step(model, optimizer, 0, 0)
        return run.last_round.number

    assert Process(main).result() == 1


def test_a_loop_that_steps_another_optimizer_is_warned_of(capfd):
    def main():
        model = make_model()
        given, other = (torch.optim.SGD(model.parameters(), lr=0.01) for _ in range(2))
        with atoll.torch.DiLoCo(model, given) as run:
            for step in run.steps(5):
                take_step(model, other, 0, step)

    Process(main).result()
    assert "5 passes with no step of the optimizer" in capfd.readouterr().err
