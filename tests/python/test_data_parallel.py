import contextlib
import copy
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import atoll
from atoll.torch import DataParallel
from harness import KILLED, PATIENCE, Event, die, wait_for
from hosts import Network, Unavailable

ROWS = 4


def network(seed=0, width=16):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(8, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1)
    )


def batch(step, *slots):
    parts = [np.random.default_rng([step, slot]).normal(size=(ROWS, 8)) for slot in slots]
    return torch.from_numpy(np.concatenate(parts)).float()


def loss_of(model, x):
    return (model(x)[:, 0] - x.sum(1)).square().mean()


def flat(model):
    values = [value.detach().double().flatten() for value in model.state_dict().values()]
    return torch.cat(values).numpy()


def train(model, optimizer, x):
    loss_of(model, x).backward()
    optimizer.step()
    optimizer.zero_grad()


def gentle(parameters):
    """A wide network diverges at the usual rate."""
    return torch.optim.SGD(parameters, 0.002, 0.9)


def alone(slots_by_step, make=lambda p: torch.optim.SGD(p, 0.05, 0.9), **shape):
    """One process on the joined batches."""
    model = network(**shape)
    optimizer = make(model.parameters())
    for step, slots in enumerate(slots_by_step):
        train(model, optimizer, batch(step, *slots))
    return flat(model)


def assert_replicas(results, expected=None, atol=2e-6):
    for result in results:
        np.testing.assert_array_equal(result, results[0])
    if expected is not None:
        np.testing.assert_allclose(results[0], expected, rtol=1e-5, atol=atol)


@pytest.mark.parametrize(("size", "width"), [(1, 16), (3, 16), (2, 700)])
def test_it_matches_one_process_on_the_joined_batch(peers, transport, size, width):
    def peer(group):
        model = network(group.slot, width)
        optimizer = gentle(model.parameters())
        rounds = []
        with DataParallel(model, optimizer, on_round=lambda r: rounds.append(r.last_round)) as run:
            for step in run.steps(6):
                run.log(slot=run.slot)
                train(model, optimizer, batch(step, run.slot))
        assert [(r.number, r.step, len(r.contributors)) for r in rounds] == [
            (step, step, size) for step in range(1, 7)
        ]
        assert rounds[-1].metrics == {"slot": (size - 1) / 2}
        assert run.finished
        return flat(model)

    expected = alone([range(size)] * 6, gentle, width=width)
    assert_replicas(peers(size, peer, **transport), expected)


class Branching(nn.Module):
    """With an embedding, a tied and a frozen weight, and layers that go unused."""

    def __init__(self, sparse):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(50, 8, sparse=sparse)
        self.first, self.tied, self.sometimes, self.never, self.frozen = (
            nn.Linear(8, 8) for _ in range(5)
        )
        self.tied.weight = self.first.weight
        self.frozen.requires_grad_(False)

    def forward(self, x, rare):
        x = self.tied(self.frozen(self.first(x + self.table((x[:, 0].abs() * 9).long()))).tanh())
        return self.sometimes(x) if rare else x


@pytest.mark.parametrize("sparse", [False, True])
def test_it_matches_ddp_with_accumulation_clipping_and_unused_parameters(peers, tmp_path, sparse):
    def run_loop(model, forward, wrapper, optimizers, slot):
        seen = []
        for step in range(5):
            for part in range(3):
                with wrapper.no_sync() if part < 2 else contextlib.nullcontext():
                    rare = (step, part, slot) in [(1, 0, 0), (3, 2, 1)]
                    forward(batch(3 * step + part, slot), rare).square().mean().backward()
            dense = [p for p in model.parameters() if p is not model.table.weight]
            norm = nn.utils.clip_grad_norm_(dense, 0.1).item()
            seen.append([norm, *(p.grad is None for p in dense), model.table.weight.grad.is_sparse])
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return flat(model), np.array(seen)

    def make():
        model = Branching(sparse)
        table, *rest = model.parameters()
        kind = torch.optim.SparseAdam if sparse else torch.optim.Adam
        return model, [kind([table], 0.01), torch.optim.AdamW(rest, 0.01, weight_decay=0.5)]

    def peer(group):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=group.rank, world_size=2)
        model, optimizers = make()
        ddp = DistributedDataParallel(model, find_unused_parameters=True)
        theirs = run_loop(model, ddp, ddp, optimizers, group.slot)
        model, optimizers = make()
        with DataParallel(model, optimizers, bucket_bytes=100) as run:
            return run_loop(model, model, run, optimizers, group.slot), theirs

    ((first, seen), (expected, seen_by_ddp)), ((second, _), _) = peers(2, peer)
    assert_replicas([first, second], expected)
    np.testing.assert_allclose(seen, seen_by_ddp, rtol=1e-5)
    assert (seen[:, 0] > 0.1).all()


def bytes_on_loopback():
    (line,) = [
        line for line in Path("/proc/self/net/dev").read_text().splitlines() if "lo:" in line
    ]
    return int(line.split(":")[1].split()[0])


def test_buckets_travel_while_backward_still_runs(serve):
    """The pass stands still at the first layer until the second's gradients have crossed."""
    second_layer = 4 * 600 * 600

    def peer(group):
        def midway(_):
            wait_for(lambda: bytes_on_loopback() - before > 2 * second_layer, "a bucket")

        model = network(width=600)
        optimizer = gentle(model.parameters())
        model[0].weight.register_hook(midway)
        with DataParallel(model, optimizer) as run:
            for step in run.steps(3):
                before = bytes_on_loopback()
                group.barrier()
                train(model, optimizer, batch(step, run.slot))
                assert run.last_round.bytes_sent < 1.1 * second_layer, "it was sent twice"
        return flat(model)

    with contextlib.ExitStack() as stack:
        try:
            (host,) = stack.enter_context(Network(1))
        except Unavailable as reason:
            pytest.skip(str(reason))
        stack.enter_context(host.inside())
        started = serve("--peers", 2).start_in_order([peer] * 2, shared_memory=False)
        assert_replicas([one.result() for one in started])


def test_a_loss_scaler_skips_the_step_on_every_peer(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        scales = []
        with DataParallel(model, optimizer) as run:
            scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            for step in run.steps(4):
                with torch.autocast("cpu", torch.float16):
                    loss = loss_of(model, batch(step, run.slot))
                before = flat(model)
                scaler.scale(loss * (1e9 if (step, run.slot) == (1, 1) else 1)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scales.append((scaler.get_scale(), (flat(model) != before).any()))
        assert scales == [(1024, True), (512, False), (512, True), (512, True)]
        assert run.last_round.step == 3
        return flat(model)

    assert_replicas(peers(3, peer))


def test_gradients_that_are_not_finite_are_left_out_and_named(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        rejected = []
        with DataParallel(model, optimizer) as run:
            for step in run.steps(4):
                bad = (step, run.slot) == (1, 2)
                train(model, optimizer, batch(step, run.slot) * (np.nan if bad else 1))
                rejected.append(list(run.last_round.rejected))
        assert rejected == [[], ["peer-2"], [], []]
        return flat(model)

    assert_replicas(peers(3, peer), alone([range(3), range(2), range(3), range(3)]))


def test_steps_with_no_usable_gradient_change_nothing_and_then_raise(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.AdamW(model.parameters())
        with pytest.raises(atoll.Error, match="3 rounds in a row"):
            with DataParallel(model, optimizer) as run:
                for step in run.steps(9):
                    train(model, optimizer, batch(step, run.slot) * np.inf)
        return flat(model)

    assert_replicas(peers(2, peer), flat(network()), atol=0)


def test_peers_whose_data_ends_early_still_get_the_final_model(peers):
    lengths = [2, 6, 0, 4]

    def peer(group):
        model = network(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer) as run:
            for step in range(lengths[run.slot]):
                train(model, optimizer, batch(step, run.slot))
        assert group.allreduce(1) == 4
        return flat(model)

    slots = [[slot for slot in range(4) if step < lengths[slot]] for step in range(6)]
    assert_replicas(peers(4, peer), alone(slots))


def test_a_peer_that_stops_leaves_at_once(peers):
    gone = Event()

    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer) as run:
            for step in run.steps(4):
                assert step < 3 or gone.wait(PATIENCE)
                train(model, optimizer, batch(step, run.slot))
                if (step, run.slot) == (1, 0):
                    run.stop()
        gone.set()
        return flat(model)

    early, *rest = peers(3, peer)
    assert_replicas([early], alone([range(3)] * 2))
    assert_replicas(rest, alone([range(3)] * 2 + [[1, 2]] * 2))


@pytest.mark.parametrize("when", ["before backward", "within backward", "after backward"])
@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_peer_costs_no_step(peers, transport, when, victim):
    def peer(group):
        def die_if(moment):
            if (step, group.slot, when) == (2, victim, moment):
                die()

        model = network(width=300)
        model[0].weight.register_hook(lambda _: die_if("within backward"))
        optimizer = gentle(model.parameters())
        with DataParallel(model, optimizer, bucket_bytes=1000) as run:
            for step in run.steps(5):
                die_if("before backward")
                loss_of(model, batch(step, run.slot)).backward()
                die_if("after backward")
                optimizer.step()
                optimizer.zero_grad()
        assert (run.last_round.number, run.last_round.step) == (5, 5)
        return flat(model)

    results = peers(3, peer, **transport)
    assert results.pop(victim) is KILLED
    whole = 3 if when == "after backward" else 2
    survivors = [slot for slot in range(3) if slot != victim]
    assert_replicas(
        results, alone([range(3)] * whole + [survivors] * (5 - whole), gentle, width=300)
    )


@pytest.mark.parametrize("scheduled", [True, False])
def test_a_newcomer_becomes_a_replica_with_the_optimizers_state(serve, scheduled):
    coordinator = serve("--peers", 2)
    begun = Event()

    def peer(group):
        model = nn.Sequential(network(group.slot), nn.BatchNorm1d(1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=3)
        steps = []
        with DataParallel(model, optimizer, scheduler=scheduler if scheduled else None) as run:
            for step in run.steps(10**6):
                with run.no_sync():
                    scaler.scale(loss_of(model, batch(2 * step, run.slot))).backward()
                scaler.scale(loss_of(model, batch(2 * step + 1, run.slot))).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
                scheduler.step()
                if step == 3:
                    begun.set()
                if len(run.last_round.contributors) == 3:
                    steps.append((step, run.fingerprint, scaler._growth_tracker.item()))
                if len(steps) == 4:
                    break
        return steps

    founders = coordinator.start_in_order([peer] * 2)
    assert begun.wait(PATIENCE)
    late = coordinator.start(peer)
    first, *others = [one.result() for one in [*founders, late]]
    assert others == [first] * 2
    assert first[0][0] > 3


def test_a_peer_whose_rate_differs_is_told_before_it_drifts(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer) as run:
            for step in run.steps(3):
                if (step, run.slot) == (1, 1):
                    optimizer.param_groups[0]["lr"] = 0.5
                train(model, optimizer, batch(step, run.slot))
        return flat(model)

    first, message = peers(2, peer, may_raise=atoll.Mismatch)
    assert "lr=0.5" in message and "lr=0.05" in message
    assert_replicas([first], alone([[0, 1], [0, 1], [0]]))


def test_a_replica_that_has_drifted_is_repaired_at_the_end(peers):
    def peer(group):
        model = network()
        with DataParallel(model, torch.optim.SGD(model.parameters())) as run:
            model[0].bias.data += run.slot == 0
        return flat(model)

    assert_replicas(peers(3, peer), flat(network()), atol=0)


@pytest.mark.parametrize("compression", ["none", "bf16", "int8", "int4"])
def test_weights_set_each_peers_share(peers, compression):
    def peer(group):
        model = network(width=300)
        optimizer = gentle(model.parameters())
        weight = [1, 2, 0][group.slot]
        with DataParallel(model, optimizer, weight=weight, compression=compression) as run:
            for step in run.steps(3):
                train(model, optimizer, batch(step, run.slot))
        return flat(model)

    expected = alone([[0, 1, 1]] * 3, gentle, width=300)
    assert_replicas(peers(3, peer), expected, {"none": 2e-6, "int4": 2e-2}.get(compression, 1e-3))


def test_buffers_are_averaged_and_layouts_are_kept(peers):
    def make():
        torch.manual_seed(0)
        model = nn.Sequential(nn.BatchNorm2d(2), nn.Conv2d(2, 3, 2), nn.Flatten())
        model.register_buffer("mask", torch.tensor([0, -np.inf]))
        return model

    def images(step, slot):
        return batch(step, slot).reshape(ROWS, 2, 2, 2)

    def peer(group):
        model = make().to(memory_format=[torch.channels_last, torch.contiguous_format][group.slot])
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with DataParallel(model, optimizer) as run:
            for step in run.steps(3):
                model(images(step, run.slot)).square().mean().backward()
                assert model[1].weight.grad.stride() == model[1].weight.stride()
                optimizer.step()
                optimizer.zero_grad(set_to_none=False)
            return flat(model)

    model = make()
    for step in range(3):
        twins = [copy.deepcopy(model) for _ in range(2)]
        for slot, twin in enumerate(twins):
            twin(images(step, slot)).square().mean().backward()
            torch.optim.SGD(twin.parameters(), 0.05).step()
        states = [twin.state_dict() for twin in twins]
        model.load_state_dict({key: (states[0][key] + states[1][key]) / 2 for key in states[0]})
    assert_replicas(peers(2, peer), flat(model))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_layers_may_share_a_weight(peers, reentrant):
    def loss(model, x, wrap):
        hidden = model[0](x)
        for _ in range(2):
            hidden = wrap(model[2], hidden).tanh()
        return wrap(model[4], hidden).square().mean()

    def run_loop(model, optimizer, slots, wrap, after=lambda: None):
        for step in range(4):
            loss(model, batch(step, *slots), wrap).backward()
            after()
            optimizer.step()
            optimizer.zero_grad()
        return flat(model)

    def peer(group):
        def wrap(layer, x):
            return checkpoint(layer, x, use_reentrant=reentrant)

        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        numbers = []
        with DataParallel(model, optimizer, bucket_bytes=1) as run:
            result = run_loop(
                model, optimizer, [run.slot], wrap, lambda: numbers.append(run.last_round.number)
            )
        assert numbers == [1, 2, 3, 4]
        return result

    model = network()
    expected = run_loop(model, torch.optim.SGD(model.parameters(), 0.05), [0, 1], lambda f, x: f(x))
    assert_replicas(peers(2, peer), expected)


def test_a_backward_pass_that_fails_can_be_made_again(peers):
    def peer(group):
        def fail(_):
            if failing.is_set():
                failing.clear()
                raise MemoryError

        failing = threading.Event()
        model = network()
        model[0].weight.register_hook(fail)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer, bucket_bytes=1) as run:
            for step in run.steps(3):
                if (step, run.slot) == (1, 1):
                    failing.set()
                    with pytest.raises(MemoryError):
                        loss_of(model, batch(99, 0) * np.nan).backward()
                    optimizer.zero_grad()
                train(model, optimizer, batch(step, run.slot))
        return flat(model)

    assert_replicas(peers(2, peer), alone([[0, 1]] * 3))


@pytest.mark.parametrize("how", ["by hand", "no_sync", "closure", "compiled"])
def test_gradients_are_averaged_however_they_come(peers, how):
    def peer(group):
        model = network()
        forward = torch.compile(model, backend="aot_eager") if how == "compiled" else model
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(forward, optimizer) as run:
            for step in run.steps(3):
                loss = loss_of(forward, batch(step, run.slot))
                if how == "by hand":
                    found = torch.autograd.grad(loss, list(model.parameters()))
                    for parameter, gradient in zip(model.parameters(), found, strict=True):
                        parameter.grad = gradient
                elif how != "closure":
                    with run.no_sync() if how == "no_sync" else contextlib.nullcontext():
                        loss.backward()
                optimizer.step(loss.backward if how == "closure" else None)
                optimizer.zero_grad()
            assert run.last_round.number == 3
            return flat(model)

    assert_replicas(peers(2, peer), alone([[0, 1]] * 3))


def test_the_odd_peer_is_refused_and_mistakes_are_named(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with pytest.raises(ValueError, match="bucket_bytes"):
            DataParallel(model, optimizer, bucket_bytes=0)
        with pytest.raises(TypeError, match="sync_every"):
            DataParallel(model, optimizer, sync_every=1)
        model[0].requires_grad_(False)
        with (atoll.torch.DiLoCo if group.slot == 2 else DataParallel)(model, optimizer):
            train(model, optimizer, batch(0, group.slot))
            model[0].requires_grad_(True)
            train(model, optimizer, batch(1, group.slot))

    *unfrozen, odd = peers(3, peer, may_raise=atoll.Error)
    assert "the strategy is DiLoCo on this peer and DataParallel in the run" in odd
    assert all("0.weight was frozen" in message for message in unfrozen)


def test_a_peer_that_is_left_out_keeps_no_gradient_of_its_own(peers):
    def peer(group):
        model = nn.ModuleList([network(), nn.Embedding(4, 8, sparse=True), nn.Linear(8, 8)])
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        with DataParallel(model, optimizer) as run:
            x = batch(0, run.slot)
            if run.slot == 0:
                x = model[2](x + model[1](torch.arange(4))) * np.nan
            loss_of(model[0], x).backward()
            return [p.grad is None for p in model[1:].parameters()]

    assert peers(2, peer) == [[True] * 3] * 2


def test_a_scaler_of_earlier_work_does_not_let_nan_through(peers):
    def peer(group):
        stale = torch.amp.GradScaler("cpu")
        stale.scale(torch.ones(1))
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer) as run:
            for step in run.steps(3):
                train(model, optimizer, batch(step, run.slot) * (np.nan if run.slot else 1))
            return flat(model)

    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for step in (1, 2):
        train(model, optimizer, batch(step, 0))
    assert_replicas(peers(2, peer), flat(model))


def test_a_peer_that_always_overflows_is_left_out_in_the_end(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        scaler = torch.amp.GradScaler("cpu", init_scale=4 if group.slot == 0 else 1024)
        with DataParallel(model, optimizer, scaler=scaler) as run:
            for step in run.steps(5):
                x = batch(step, run.slot) * (np.nan if run.slot else 1)
                scaler.scale(loss_of(model, x)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return run.last_round.step, list(run.last_round.rejected), scaler.get_scale()

    assert peers(2, peer) == [(2, ["peer-1"], 0.5)] * 2


def test_a_newcomer_falls_in_with_two_optimizers_of_which_one_has_skipped(serve):
    coordinator = serve("--peers", 1)
    begun = Event()

    def peer(group):
        model = nn.ModuleList([network(group.slot), network(9), nn.Linear(8, 8)])
        optimizers = [torch.optim.Adam(part.parameters(), 0.001) for part in (model[:1], model[1:])]
        scalers = [torch.amp.GradScaler("cpu", init_scale=1024) for _ in range(2)]
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.999)
        seen = []
        with DataParallel(model, optimizers, scaler=scalers, scheduler=schedule) as run:
            for step in run.steps(10**6):
                for part, (optimizer, scaler) in enumerate(zip(optimizers, scalers, strict=True)):
                    loss = loss_of(model[part], model[2](batch(step, run.slot)))
                    scaler.scale(loss * (np.inf if (step, part) == (2, 0) else 1)).backward()
                    scaler.step(optimizer)
                    scaler.update()
                    model.zero_grad()
                if step == 3:
                    model[2].requires_grad_(False)
                    optimizers[0].param_groups[0]["eps"] = 0.1
                    begun.set()
                if len(run.last_round.contributors) == 2:
                    seen.append((step, run.fingerprint, model[2].bias.requires_grad))
                if len(seen) == 3:
                    break
        return seen

    founder = coordinator.start(peer)
    assert begun.wait(PATIENCE)
    assert coordinator.start(peer).result() == founder.result()


def test_a_peer_that_makes_a_pass_of_its_own_is_told(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), torch.tensor(0.05))
        with DataParallel(model, optimizer) as run:
            for step in run.steps(4):
                if (step, run.slot) == (1, 0):
                    loss_of(model, batch(9, 9)).backward()
                train(model, optimizer, batch(step, run.slot))
        return "done"

    odd, *rest = peers(3, peer, may_raise=atoll.Mismatch)
    assert "lr=0.05 after [1] optimizer steps, where the run has lr=0.05 after [2]" in odd
    assert rest == ["done"] * 2


def test_a_replica_that_drifts_is_repaired_while_the_run_goes_on(peers, capfd):
    def peer(group):
        model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Flatten()).to(
            memory_format=torch.channels_last
        )
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with DataParallel(model, optimizer) as run:
            model[0].weight.data.fill_(1)
            same = []
            for step in run.steps(6):
                model(batch(step, run.slot).reshape(ROWS, 2, 2, 2)).square().mean().backward()
                assert step > 0 or (model[0].weight == 1).all()
                optimizer.step()
                optimizer.zero_grad()
                model[0].weight.data += (step, run.slot) == (2, 0)
                same.append(len(set(group.allgather(int(run.fingerprint[:15], 16)))) == 1)
        return same

    assert peers(3, peer) == [[True, True, False, False, True, True]] * 3
    assert "peer-0: its model had drifted" in capfd.readouterr().err


def test_an_early_finishers_scheduler_is_ready_for_the_next_run(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for _ in range(2):
            with DataParallel(model, optimizer, scheduler=scheduler) as run:
                for step in range(1 + run.slot):
                    train(model, optimizer, batch(step, run.slot))
                    scheduler.step()
        return scheduler.get_last_lr(), flat(model).tolist()

    first, second = peers(2, peer)
    assert first == second and first[0] == [0.05 / 16]


def test_nested_runs_lbfgs_and_a_step_that_makes_nan_are_errors(peers):
    def peer(group):
        model = network()
        with pytest.raises(TypeError, match="LBFGS"):
            DataParallel(model, torch.optim.LBFGS(model.parameters()))
        optimizer = torch.optim.SGD(model.parameters(), 1e38)
        with pytest.raises(atoll.Error, match=r"optimizer has made \d\.\w+ NaN or infinite"):
            with DataParallel(model, optimizer):
                with pytest.raises(atoll.Error, match="in a run already"):
                    DataParallel(model, optimizer).__enter__()
                train(model, optimizer, 100 * batch(0, group.slot))
        return torch.autograd.is_multithreading_enabled()

    assert peers(2, peer) == [True, True]


def test_gradients_that_the_loop_holds_are_neither_overwritten_nor_replaced(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        flat_buffer = torch.zeros(16)
        model[0].bias.grad = flat_buffer[:]
        held = []
        with DataParallel(model, optimizer) as run:
            for step in run.steps(3):
                loss_of(model, batch(step, run.slot)).backward()
                held.append((model[0].weight.grad[1:], model[0].weight.grad[1:].clone()))
                assert torch.equal(flat_buffer, model[0].bias.grad) and flat_buffer.any()
                optimizer.step()
                optimizer.zero_grad()
                model[0].bias.grad = flat_buffer.zero_()[:]
            assert all(torch.equal(*pair) for pair in held)
            return flat(model)

    assert_replicas(peers(2, peer), alone([[0, 1]] * 3))


@pytest.mark.parametrize("strategy", [DataParallel, atoll.torch.DiLoCo])
def test_a_run_that_was_never_entered_says_so_at_the_first_step(peers, strategy):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters())
        strategy(model, optimizer)
        with pytest.raises(atoll.Error, match="put the loop in a `with` block"):
            train(model, optimizer, batch(0, 0))
        return flat(model)

    assert_replicas(peers(1, peer), flat(network()), atol=0)


def test_metrics_in_atomic_outlive_a_peer_that_dies_between_steps(peers):
    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        counts = []
        with DataParallel(model, optimizer) as run:
            for step in run.steps(4):
                train(model, optimizer, batch(step, run.slot))
                if (step, run.slot) == (1, 0):
                    die()
                counts.append(group.atomic(lambda: group.allreduce(1)))
        return counts

    assert peers(3, peer) == [KILLED, [3, 2, 2, 2], [3, 2, 2, 2]]


@pytest.mark.parametrize("after_backward", [False, True])
def test_a_peer_that_catches_its_error_and_stays_connected_holds_nobody_up(peers, after_backward):
    done = [Event(), Event()]

    def peer(group):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
        with contextlib.suppress(KeyError), DataParallel(model, optimizer) as run:
            for step in run.steps(6):
                if (group.slot, step, after_backward) == (2, 3, False):
                    raise KeyError
                loss_of(model, batch(step, group.slot)).backward()
                if (group.slot, step) == (2, 3):
                    raise KeyError
                optimizer.step()
                optimizer.zero_grad()
        if group.slot == 2:
            return all(one.wait(PATIENCE / 2) for one in done)
        done[group.slot].set()
        return flat(model)

    *survivors, went_on = peers(3, peer)
    assert went_on
    expected = alone([(0, 1, 2)] * (3 + after_backward) + [(0, 1)] * (3 - after_backward))
    for values in survivors:
        np.testing.assert_allclose(values, expected, atol=1e-5)
