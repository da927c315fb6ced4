"""Quorum and grace: peers that are slow, stuck or busy elsewhere."""

import ctypes
import time

import numpy as np
import pytest
import torch

import atoll
from harness import Event
from journal import MEAN
from models import all_equal, bits, make_model, take_step


def test_a_slow_peer_is_called_in_and_contributes_to_every_round(serve, journal):
    def peer(group):
        pause = 0.03 if group.slot == 2 else 0.005
        return journal.train(group, steps=160, sync_every=40, grace=0.1, pause=pause)

    peers = serve("--peers", 3).start_in_order([peer] * 3)
    assert all_equal([one.result() for one in peers])
    journal.check_one_history()
    assert [(one["step"], len(one["contributors"])) for one in journal.rounds()] == [
        (40 * number, 3) for number in (1, 2, 3, 4)
    ]
    assert all(0 < one["taken"] < 40 for one in journal.entries() if one["slot"] == 2)


def test_with_no_grace_limit_a_slow_peer_takes_all_its_steps(serve, journal):
    def peer(group):
        pause = 0.8 * group.slot
        return journal.train(group, steps=4, sync_every=4, grace=None, pause=pause)

    peers = serve("--peers", 2, "--silence", 2).start_in_order([peer] * 2)
    assert all_equal([one.result() for one in peers])
    assert [one["taken"] for one in journal.entries()] == [4, 4]


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_stuck_peer_is_named_and_catches_up(serve, journal, size):
    """Its heartbeats go on, so it is never lost."""
    freed = Event()

    def peer(group):
        def before_step(run, step):
            if (group.slot, step) == (0, 5):
                freed.wait()

        return journal.train(group, grace=0.3, size=size, before_step=before_step)

    coordinator = serve("--peers", 2, "--silence", 2)
    peers = coordinator.start_in_order([peer] * 2)
    journal.await_round_of("peer-1")
    journal.await_round_of("peer-1")
    assert "did not answer" in journal.rounds()[2]["rejected"]["peer-0"]
    assert not journal.rounds()[3]["rejected"], "it is waited for only once"
    freed.set()
    journal.await_round_of("peer-0", "peer-1")
    journal.end.set()
    assert all_equal([one.result() for one in peers])
    journal.check_one_history()
    assert "lost" not in coordinator.log()


def test_a_peer_that_holds_the_gil_past_the_silence_is_not_declared_dead(serve, journal):
    def peer(group):
        def before_step(run, step):
            if (group.slot, step) == (1, 5):
                ctypes.PyDLL(None).sleep(5)

        return journal.train(group, before_step=before_step)

    coordinator = serve("--peers", 2, "--silence", 1.5)
    peers = coordinator.start_in_order([peer] * 2)
    journal.await_round_of("peer-0")
    journal.await_round_of("peer-0", "peer-1")
    journal.end.set()
    assert all_equal([one.result() for one in peers])
    assert "lost" not in coordinator.log()


def test_a_peer_whose_every_step_outlasts_the_grace_is_waited_for_after_two_misses(serve, journal):
    def peer(group):
        return journal.train(group, grace=0, pause=1.6 if group.slot else 0.02)

    peers = serve("--peers", 2).start_in_order([peer] * 2)
    first = journal.await_round_of("peer-0", "peer-1")["number"]
    assert sum("peer-1" in one["rejected"] for one in journal.rounds()[:first]) == 2
    assert journal.await_round_of("peer-0", "peer-1")["number"] <= first + 3
    journal.end.set()
    assert all_equal([one.result() for one in peers])
    journal.check_one_history()


def test_the_clock_starts_only_with_the_quorum(serve, journal):
    """One fast peer of three is no quorum, so it waits until a second has taken all its steps."""

    def peer(group):
        pause = [0, 0.05, 0.25][group.slot]
        return journal.train(group, steps=10, sync_every=10, quorum=2, grace=0, pause=pause)

    peers = serve("--peers", 3).start_in_order([peer] * 3)
    assert all_equal([one.result() for one in peers])
    taken = {one["slot"]: one["taken"] for one in journal.entries()}
    assert taken[0] == taken[1] == 10 > taken[2]


def test_a_called_in_peer_ends_on_the_same_step_at_the_same_rate(peers):
    def peer(group):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        rates = {}
        options = {"sync_every": 30, "grace": 0.05, "scheduler": scheduler}
        with atoll.torch.DiLoCo(model, optimizer, **options) as run:
            for step in run.steps(90):
                rates[step] = optimizer.param_groups[0]["lr"]
                time.sleep(0.05 * group.slot)
                take_step(model, optimizer, group.slot, step)
                scheduler.step()
        return rates, (bits(model), run.last_round.step, scheduler.get_last_lr())

    (all_rates, fast), (some_rates, slow) = peers(2, peer)
    assert fast == slow
    assert len(some_rates) < len(all_rates) == 90
    assert some_rates.items() < all_rates.items()


def test_a_collective_that_a_called_in_peer_skipped_is_a_mismatch_and_no_hang(peers):
    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=50, grace=0, **MEAN) as run:
            for step in run.steps(100):
                time.sleep(0.02 * group.slot)
                run.step(run.params + 1)
                if (group.slot, step) == (0, 49):
                    with pytest.raises(atoll.Mismatch, match="peer-1 waits for it in a round"):
                        group.barrier()
        return run.params[0]

    assert all_equal(peers(2, peer))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"quorum": 0}, "quorum must be at least 1"),
        ({"grace": -1}, "grace must be at least 0"),
        ({"grace": float("nan")}, "grace must be"),
        ({"quorum": 2, "grace": None}, "quorum has no effect"),
    ],
)
def test_a_bad_quorum_or_grace_is_named(peers, options, cause):
    def peer(group):
        with pytest.raises(ValueError, match=cause), atoll.DiLoCo(np.zeros(1), **options):
            pass

    peers(1, peer)
