"""Fragments, rounds that overlap the steps, and rounds by the clock."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import nn

import atoll
from harness import KILLED, Barrier, Event, die, wait_for
from models import all_equal, bits, loss_at, make_model, take_step

MEAN = {"compression": "none", "outer_lr": 1, "outer_momentum": 0}
BLOCK = 128


def descend(x, slot):
    return x - np.float32(0.1) * (x - np.linspace(slot, 3 * slot + 1, x.size, dtype="f4"))


def by_the_formulas(peers, size, steps, sync_every, fragments, overlap, warmup):
    shared, momentum = np.zeros(size), np.zeros(size)
    local = np.zeros((peers, size))
    blocks = -(-size // BLOCK)
    number, landing = 0, None

    def sync(plain):
        nonlocal number
        first, end = (blocks * (number % fragments + k) // fragments * BLOCK for k in (0, 1))
        part = slice(first, end)
        update = shared[part] - local[:, part].mean(0)
        if not plain:
            momentum[part] = 0.9 * momentum[part] + update
            update = 0.7 * (update + 0.9 * momentum[part])
        shared[part] -= update
        number += 1
        return part

    for step in range(1, steps + 1):
        local = np.stack([descend(x, slot) for slot, x in enumerate(local)])
        if landing and min(landing[0], steps) == step:
            local[:, landing[1]] = (local[:, landing[1]] + shared[landing[1]]) / 2
        if step == (number + 1) * sync_every // fragments:
            part = sync(plain=step < sync_every or number < warmup * fragments)
            if overlap and step < steps:
                landing = step + overlap, part
            else:
                local[:, part] = shared[part]
    while (local != shared).any():
        part = sync(plain=True)
        local[:, part] = shared[part]
    return shared


@pytest.mark.parametrize(
    ("fragments", "overlap", "steps", "warmup"),
    [(3, 0, 30, 0), (1, 4, 32, 1), (3, 3, 30, 1), (4, 1, 27, 0), (9, 1, 25, 0)],
)
def test_streaming_follows_the_formulas(fragments, overlap, steps, warmup):
    options = {"sync_every": 10, "fragments": fragments, "overlap": overlap}

    def peer(group):
        x = np.zeros(900, "f4")
        settings = {"compression": "none", "outer_warmup": warmup, "grace": None, **options}
        with atoll.DiLoCo(x, group=group, **settings) as run:
            for _ in run.steps(steps):
                run.step(descend(run.params, group.rank))
        assert run.last_round.step == steps
        return run.params

    results = atoll.spawn(peer, 3)
    assert all_equal([x.tobytes() for x in results])
    expected = by_the_formulas(3, 900, steps, warmup=warmup, **options)
    np.testing.assert_allclose(results[0], expected, rtol=1e-4, atol=1e-5)


def test_a_round_commits_while_the_loops_are_elsewhere_and_lands_on_its_step(serve):
    coordinator = serve("--peers", 2)
    ahead = Event()

    def peer(group):
        seen = []
        with atoll.DiLoCo(np.zeros(1000, "f4"), sync_every=8, fragments=2, overlap=3) as run:
            for step in run.steps(8):
                if (group.slot, step) == (1, 3):
                    assert ahead.wait(60), "the other peer could not step during its round"
                if step == 6:
                    ahead.set()
                    wait_for(lambda: "round 1 committed" in coordinator.log(), "the commit")
                run.step(run.params + 1)
                seen.append(run.last_round and (run.last_round.number, run.last_round.step))
        return seen

    for one in coordinator.start_in_order([peer] * 2):
        assert one.result() == [None] * 6 + [(1, 4)] * 2


def test_overlap_does_not_count_again_what_topk_has_left_in_the_feedback():
    target = np.random.default_rng(9).standard_normal(8192, "f4")

    def peer(group, overlap):
        noise = np.random.default_rng(group.rank)
        options = {"sync_every": 10, "overlap": overlap, "compression": "topk", "grace": None}
        with atoll.DiLoCo(np.zeros_like(target), group=group, **options) as run:
            for _ in run.steps(600):
                gradient = run.params - target + noise.standard_normal(target.size, "f4")
                run.step(run.params - np.float32(0.02) * gradient)
        return np.square(run.params - target).mean()

    plain, *overlapped = (atoll.spawn(lambda g, n=n: peer(g, n), 2)[0] for n in (0, 1, 10))
    assert plain < 0.02
    assert overlapped == pytest.approx([plain] * 2, rel=0.25)


def test_a_message_may_follow_the_step_that_starts_a_round(peers):
    entered, asked, received = Event(), Event(), Event()

    def peer(group):
        with atoll.DiLoCo(np.zeros(3), sync_every=1, overlap=1, grace=None) as run:
            if group.slot == 0:
                run.step(run.params + 1)
                entered.set()
                assert asked.wait(60)
                time.sleep(0.2)
                return group.send(7, 1)
            if group.slot == 2:
                assert received.wait(60)
                return None
            assert entered.wait(60)
            time.sleep(0.2)  # For the coordinator's word that the sender is in the round.
            run.step(run.params + 1)
            asked.set()
            try:
                return group.recv(0)
            finally:
                received.set()

    assert peers(3, peer) == [None, 7, None]


def test_the_rounds_of_leaving_keep_the_last_metrics():
    def peer(group):
        losses = []
        note = {"on_round": lambda run: losses.append(run.last_round.metrics["loss"])}
        with atoll.DiLoCo(np.zeros(600, "f4"), sync_every=3, fragments=3, **note) as run:
            for step in run.steps(3):
                run.log(loss=step + group.rank)
                run.step(run.params + 1)
        return losses

    assert atoll.spawn(peer, 2) == [[0.5, 1.5, 2.5, 2.5, 2.5]] * 2


def test_a_round_sends_one_fragment():
    def peer(group, fragments):
        with atoll.DiLoCo(np.zeros(1 << 20, "f4"), sync_every=8, fragments=fragments) as run:
            run.step(run.params + 1)
        return run.last_round.number, run.last_round.bytes_sent

    (one, whole), (eight, part) = (atoll.spawn(lambda g, n=n: peer(g, n), 2)[0] for n in (1, 8))
    assert (one, eight) == (1, 8)
    assert part < whole / 5


def normed_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.Tanh(), nn.Linear(300, 1))
    model[0].bias.requires_grad_(False)
    return model


def test_steps_in_flight_survive_shared_collectives_and_buffers(peers):
    def peer(group, meddles):
        model = normed_model(group.slot)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        options = {"sync_every": 6, "fragments": 2, "overlap": 2, "grace": None}
        with atoll.torch.DiLoCo(model, optimizer, **options) as run:
            for step in run.steps(20):
                take_step(model, optimizer, group.slot, step)
                if meddles:
                    with run.shared():
                        assert all_equal(group.allgather(model[3].weight.detach()).tolist())
                    assert group.allreduce(step) == 2 * step
        return bits(model), int(model[1].num_batches_tracked)

    results = [r for meddles in (False, True) for r in peers(2, lambda g, m=meddles: peer(g, m))]
    assert all_equal(results)
    assert results[0][1] == 20


def zeno():
    return atoll.robust.Zeno(lambda model, batch: loss_at(model, 9, batch), range(10**6))


@pytest.mark.parametrize("defense", [None, zeno])
def test_a_kill_a_join_and_a_leave_with_fragments_in_flight(serve, transport, defense):
    """The newcomer has other frozen tensors, which only its donor's training thread may read."""
    killed = Event()
    coordinator = serve("--peers", 3)

    def peer(group):
        model = normed_model(group.slot)
        model.register_parameter("large", nn.Parameter(torch.zeros(100_000)))
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        options = {"sync_every": 6, "fragments": 3, "overlap": 2, "defense": defense and defense()}
        together = []

        def on_round(run):
            together.extend({"peer-3"} & {*run.last_round.contributors, *run.last_round.scores})
            if len(together) == 4:
                run.stop()

        with atoll.torch.DiLoCo(model, optimizer, on_round=on_round, **options) as run:
            for step in run.steps(10**9):
                take_step(model, optimizer, group.slot, step)
                time.sleep(0.002)
                if (group.slot, step) == (0, 7):
                    killed.set()
                    die()
        return bits(model)

    founders = coordinator.start_in_order([peer] * 3, **transport)
    assert killed.wait(60)
    newcomer = coordinator.start(peer, name="peer-3", **transport)
    results = [one.result() for one in [*founders, newcomer]]
    assert results[0] == KILLED
    assert all_equal(results[1:])


@pytest.mark.parametrize("defense", [atoll.robust.Median, zeno])
def test_a_defense_screens_each_fragment(peers, defense):
    def peer(group):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        options = {"sync_every": 6, "fragments": 3, "overlap": 1, "grace": None, **MEAN}
        fault = (lambda update: update * -1000) if group.slot == 2 else None
        with atoll.torch.DiLoCo(
            model, optimizer, defense=defense(), transform=fault, **options
        ) as run:
            for step in run.steps(30):
                take_step(model, optimizer, group.slot, step)
        return bits(model), loss_at(model, 7, 0).item()

    results = peers(3, peer)
    assert all_equal(results)
    assert results[0][1] < loss_at(make_model(), 7, 0).item() / 10


def test_a_guest_takes_the_fragments_from_the_run_and_keeps_its_work_in_the_others(serve):
    coordinator = serve("--peers", 1)
    invite = coordinator.command("invite")
    arrived = Event()

    def peer(group, guest):
        rule = atoll.robust.Zeno(lambda x, batch: float(np.square(x - 1000).sum()))
        options = {"sync_every": 4, "fragments": 2, "overlap": 1, "grace": None, "defense": rule}
        rounds = []
        settings = {"on_round": lambda run: rounds.append(run.last_round), **MEAN}
        with atoll.DiLoCo(np.zeros(600, "f4"), **settings, **({} if guest else options)) as run:
            arrived.set() if guest else arrived.wait(60)
            for step in run.steps(12):
                if step == 2 and guest:
                    assert run.params[-1] == 2
                run.step(run.params + 1)
        assert [len(one.contributors) for one in rounds] == [2] * 7
        return run.params.tolist()

    owner = coordinator.start(lambda group: peer(group, False))
    guest = coordinator.start(lambda group: peer(group, True), invite=invite)
    assert owner.result() == guest.result() == pytest.approx([12] * 600, abs=1.5)


def test_a_donor_that_is_stuck_with_a_round_in_flight_holds_nobody_up(serve):
    coordinator = serve("--peers", 2, "--silence", 1)
    stuck, free = Event(), Event()

    def peer(group):
        model = normed_model(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        reasons = {}

        def on_round(run):
            reasons.update(run.last_round.rejected)
            if "peer-0" in reasons:
                free.set()
            if len(run.last_round.contributors) == 3:
                run.stop()

        options = {"sync_every": 4, "overlap": 2, "grace": 60, "on_round": on_round}
        with atoll.torch.DiLoCo(model, optimizer, **options) as run:
            for step in run.steps(10**9):
                take_step(model, optimizer, group.slot, step)
                if (group.slot, step) == (0, 3):
                    stuck.set()
                    assert free.wait(60)
                if (group.slot, step) == (1, 2):
                    wait_for(lambda: coordinator.log().count("connected, in") == 3, "a newcomer")
                    time.sleep(1)
        return bits(model), reasons

    started = coordinator.start_in_order([peer] * 2)
    assert stuck.wait(60)
    started.append(coordinator.start(peer))
    results = [one.result() for one in started]
    assert all_equal([model for model, _ in results])
    assert "peer-0" in results[1][1]


def test_a_donor_may_take_each_step_on_another_thread(serve):
    coordinator = serve("--peers", 1)
    begun = Event()

    def on_round(run):
        begun.set()
        if len(run.last_round.contributors) == 2:
            run.stop()

    def peer(group):
        model = normed_model(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        threads = [ThreadPoolExecutor(1) for _ in range(2)]
        options = {"sync_every": 2, "overlap": 1, "grace": None, "on_round": on_round}
        with atoll.torch.DiLoCo(model, optimizer, **options) as run:
            for step in run.steps(10**9):
                if step % 2 == 0:
                    time.sleep(0.01)
                threads[step % 2].submit(take_step, model, optimizer, 0, step).result()
        return bits(model)

    donor = coordinator.start(peer)
    assert begun.wait(60)
    assert coordinator.start(peer).result() == donor.result()


def test_a_call_from_another_thread_does_not_hang_a_round_that_needs_the_loop(serve):
    coordinator = serve("--peers", 1, "--silence", 1)
    begun = Event()

    def on_round(run):
        begun.set()
        if len(run.last_round.contributors) == 2:
            run.stop()

    def peer(group):
        own = group.split(0) if group.slot == 0 else None
        model = normed_model(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), 0.001)
        options = {"sync_every": 2, "overlap": 1, "grace": None, "on_round": on_round}
        with atoll.torch.DiLoCo(model, optimizer, **options) as run, ThreadPoolExecutor(1) as other:
            for step in run.steps(10**9):
                take_step(model, optimizer, 0, step)
                if own:
                    other.submit(own.barrier).result()
                time.sleep(0.01)
        return bits(model)

    donor = coordinator.start(peer)
    assert begun.wait(60)
    assert coordinator.start(peer).result() == donor.result()


def test_nan_in_flight_is_left_out_and_repaired_in_every_fragment(peers):
    def peer(group):
        rejected = []
        options = {"sync_every": 4, "fragments": 2, "overlap": 1, "grace": None, **MEAN}
        note = {"on_round": lambda run: rejected.append(list(run.last_round.rejected))}
        with atoll.DiLoCo(np.zeros(600, "f4"), **options, **note) as run:
            for step in run.steps(12):
                run.step(run.params + (np.nan if (group.slot, step) == (1, 2) else 1))
        return run.params.tolist(), rejected

    first, second = peers(2, peer)
    assert first == second and np.isfinite(first[0]).all()
    assert first[1] == [[], ["peer-1"], [], [], [], [], []]


def test_sigterm_hands_in_every_fragment_without_waiting_for_their_turns(peers):
    gone = Event()

    def peer(group):
        rounds = []
        options = {"sync_every": 10**9, "fragments": 4, "overlap": 2, "grace": 0.1, **MEAN}
        note = {"on_round": lambda run: rounds.append(run.last_round.contributors)}
        with atoll.DiLoCo(np.zeros(600, "f4"), **options, **note) as run:
            for _ in run.steps(10**9):
                run.step(run.params + 8 * group.slot)
                time.sleep(0.005)
                if group.slot == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                elif gone.is_set():
                    run.stop()
        gone.set()
        return run.params.tolist(), rounds[:4]

    stayer, leaver = peers(2, peer)
    assert leaver == ([4] * 600, [["peer-0", "peer-1"]] * 4)
    assert min(stayer[0]) > 0


def test_a_run_killed_in_flight_resumes_with_other_fragments(peers, tmp_path):
    together = Barrier(2)

    def peer(group, fragments):
        options = {"sync_every": 6, "fragments": fragments, "overlap": 1, "grace": None, **MEAN}
        saves = {"checkpoint": tmp_path / "saves", "checkpoint_every": 0}
        with atoll.DiLoCo(np.zeros(3 * BLOCK, "f4"), **options, **saves) as run:
            start = run.params[::BLOCK].tolist()
            steps = []
            for step in run.steps(12):
                steps.append(step)
                run.step(run.params + 1)
                if fragments == 3 and step == 5:
                    wait_for(lambda: len([*tmp_path.glob("saves/*00002*")]) >= 1, "the file")
                    together.wait()
                    die()
        return start, steps, run.params.tobytes()

    assert peers(2, lambda group: peer(group, 3)) == [KILLED] * 2
    results = peers(2, lambda group: peer(group, 2))
    assert all_equal(results)
    assert results[0][:2] == ([2, 4, 0], list(range(4, 12)))


@pytest.mark.parametrize("streaming", [{}, {"fragments": 2, "overlap": 2}])
def test_with_a_duration_each_peer_takes_the_steps_that_it_can(peers, streaming):
    def peer(group):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, total_iters=120)
        rounds, passes = [], 0
        options = {"sync_every": timedelta(seconds=0.3), "scheduler": scheduler, **streaming}
        note = {"on_round": lambda run: rounds.append(run.last_round)}
        with atoll.torch.DiLoCo(model, optimizer, **options, **note) as run:
            for step in run.steps(120):
                take_step(model, optimizer, group.slot, step)
                scheduler.step()
                passes += 1
                time.sleep(0.05 if group.slot else 0.008)
        assert len(rounds) >= 3 and len(rounds[1].contributors) == 2
        return bits(model), rounds[-1].step, scheduler.last_epoch, passes

    fast, slow = peers(2, peer)
    assert fast[:3] == slow[:3] and fast[1] == 120
    assert slow[3] < fast[3]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"fragments": 0}, ValueError, "fragments must be from 1"),
        ({"fragments": 1.5}, TypeError, "fragments must be a whole number"),
        ({"sync_every": 3, "fragments": 4}, ValueError, "at most sync_every, 3"),
        ({"overlap": -1}, ValueError, "overlap must be at least 0"),
        ({"fragments": 4, "overlap": 26}, ValueError, "at most sync_every // fragments, 25"),
        ({"sync_every": timedelta(0)}, ValueError, "over 0 seconds"),
        ({"sync_every": 2.5}, TypeError, "steps or a timedelta"),
    ],
)
def test_settings_that_cannot_work_are_refused(options, error, text):
    def peer(group):
        with pytest.raises(error, match=text), atoll.DiLoCo(np.zeros(3), group=group, **options):
            pass

    atoll.spawn(peer, 1)
