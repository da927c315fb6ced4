"""Peers that die, leave early or come late."""

import os
import threading
import time

import numpy as np
import pytest

import atoll
from harness import KILLED, Barrier, Event, die, wait_for
from models import all_equal

MEAN = {"compression": "none", "outer_lr": 1, "outer_momentum": 0}


def count_up(steps, by=1.0, size=3, before_step=lambda run, step: None, **options):
    """Adds `by` at each step, and gives the run and its rounds."""
    rounds = []
    options = {
        "sync_every": 2,
        **MEAN,
        "on_round": lambda run: rounds.append(run.last_round),
        **options,
    }
    with atoll.DiLoCo(np.zeros(size, "f4"), **options) as run:
        for step in run.steps(steps):
            run.params += np.float32(by)
            before_step(run, step)
            run.step(run.params)
    return run, rounds


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("fraction", [0, 0.2, 0.4, 0.6, 0.8, 1])
def test_survivors_keep_their_work_wherever_a_kill_lands(peers, transport, victim, fraction):
    """The silence outlasts the test, so survivors cannot be waiting for a timeout. The
    simulator tries every message, and checks the time."""
    together = Barrier(3)

    def peer(group):
        def before_step(run, step):
            if step == 5:
                together.wait()
                if group.slot == victim:
                    threading.Timer(fraction * run.last_round.seconds, die).start()
            if step == 6 and group.slot == victim:
                time.sleep(1000)

        run, rounds = count_up(10, by=2**group.slot, size=3_000_000, before_step=before_step)
        expected = 0
        for one in rounds:
            assert group.name in one.contributors
            expected += 2 * np.mean([2 ** int(name[-1]) for name in one.contributors])
        np.testing.assert_allclose(run.params, expected, rtol=1e-6)
        assert (len(rounds), len(rounds[-1].contributors), group.size) == (5, 2, 2)
        return run.params.tobytes(), run.is_leader

    results = peers(3, peer, silence=1000, **transport)
    assert results.pop(victim) == KILLED
    assert results[0][0] == results[1][0]
    assert [leader for _, leader in results] == [True, False]


def test_the_last_peer_trains_on_and_admits_a_newcomer(serve, transport):
    """The newcomer needs the momentum too, or it would drift."""
    alone = Event()

    def peer(group):
        def before_step(run, step):
            last = run.last_round
            if step == 3 and group.slot == 0:
                die()
            if last and len(last.contributors) == 1:
                alone.set()
            elif last and alone.is_set():
                run.stop()

        options = {"outer_lr": 0.7, "outer_momentum": 0.9, "outer_warmup": 0, "compression": "int8"}
        run, rounds = count_up(10**9, size=100_000, before_step=before_step, **options)
        assert not any(one.rejected for one in rounds)
        return run.params.tobytes(), run.fingerprint, run.id, rounds[-1].contributors

    coordinator = serve("--peers", 2)
    _, survivor = coordinator.start_in_order([peer, peer], **transport)
    alone.wait()
    results = [coordinator.start(peer, name="new", **transport).result(), survivor.result()]
    assert all_equal(results)
    assert results[0][-1] == ["new", "peer-1"]


@pytest.mark.parametrize("early", [0, 2])
def test_an_early_leavers_work_counts_and_the_rest_reach_the_end(peers, early):
    """Eleven steps are no multiple of four, and one peer has data for five."""

    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=4, **MEAN) as run:
            for step in run.steps(11):
                if group.slot == early and step == 5:
                    break
                run.step(run.params + 3)
        # The early one waits here for the others.
        assert group.allreduce(1) == 3
        return run.params[0], run.finished, run.is_leader

    results = peers(3, peer)
    assert results.pop(early) == (12 + 9, False, False)
    assert results == [(12 + 9 + 9, True, True), (12 + 9 + 9, True, False)]


def test_changes_after_the_last_step_are_committed_too(peers):
    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=1, **MEAN) as run:
            run.step(run.params + 1)
            run.params += 4 * group.slot
        return run.params[0]

    assert peers(2, peer) == [5, 5]


def test_a_connected_peer_that_misses_every_round_still_gets_the_final_model(serve):
    connected = Event()
    coordinator = serve()

    def founder(group):
        return count_up(4, before_step=lambda run, step: connected.wait())[0].params.tolist()

    def slow(group):
        connected.set()
        wait_for(lambda: "to fetch the final model" in coordinator.log(), "the run's end")
        with atoll.DiLoCo(np.ones(3, "f4"), sync_every=2, **MEAN) as run:
            assert list(run.steps(4)) == []
        return run.params.tolist()

    first = coordinator.start(founder)
    wait_for(lambda: "the run starts" in coordinator.log(), "the founding")
    assert coordinator.start(slow).result() == first.result() == [4, 4, 4]


def test_a_peer_that_cannot_get_the_model_raises(serve):
    """It must never pass its own fresh weights off as the run's."""
    trained = Event()

    def founder(group):
        count_up(10, before_step=lambda run, step: step == 3 and (trained.set(), time.sleep(1000)))

    def latecomer(group):
        os.kill(first.pid, 9)
        with pytest.raises(atoll.Error, match="reached round 1, and no peer that holds its model"):
            count_up(10)
        return "raised"

    coordinator = serve()
    first = coordinator.start(founder)
    trained.wait()
    assert coordinator.start(latecomer, timeout=2).result() == "raised"


def test_a_finished_run_gives_no_steps_even_after_its_coordinator_restarts(serve, capfd):
    def peer(group):
        run, rounds = count_up(4)
        return len(rounds), run.finished, run.is_leader, run.id

    coordinator = serve()
    *first, run_id = coordinator.start(peer).result()
    assert first == [2, True, True]
    invite = coordinator.invite.read_text()
    coordinator.stop()
    coordinator.serve()
    assert coordinator.invite.read_text() == invite
    assert coordinator.start(peer).result() == (0, True, False, run_id)
    assert "the run finished at step 4 before this peer came" in capfd.readouterr().err


def test_a_script_may_make_one_run_after_another(peers):
    def peer(group):
        runs = [count_up(steps)[0] for steps in (2 + 2 * group.slot, 6)]
        assert runs[0].id != runs[1].id
        return runs[1].params[0], runs[1].last_round.contributors

    assert peers(2, peer) == [(6, ["peer-0", "peer-1"])] * 2


def test_on_round_may_call_collectives(peers):
    def peer(group):
        sums = []
        count_up(4, on_round=lambda run: sums.append(run.group.allreduce(run.last_round.number)))
        return sums

    assert peers(3, peer) == [[3, 6]] * 3


def test_a_peer_that_advertises_a_wrong_port_calls_the_others_instead(serve):
    def peer(group):
        return count_up(4)[1][-1].contributors

    coordinator = serve("--peers", 3)
    options = {"shared_memory": False}
    # Nothing listens on port 1, so the two that come later cannot call the first.
    (hidden,) = coordinator.start_in_order([peer], advertise="127.0.0.1:1", **options)
    others = coordinator.start_in_order([peer, peer], **options)
    results = [one.result() for one in (hidden, *others)]
    assert results == [["peer-0", "peer-1", "peer-2"]] * 3


def test_with_no_way_and_no_relay_a_peer_is_removed_and_told_why(serve):
    coordinator = serve("--peers", 2, "--silence", 1)
    options = {"engine": "gloo", "advertise": "127.0.0.1:1", "may_raise": atoll.Error}
    started = coordinator.start_in_order([lambda group: group.allreduce(1)] * 2, **options)
    for text in (one.result() for one in started):
        assert "the link between peer-0 and peer-1" in text and "ATOLL_ADVERTISE" in text


@pytest.mark.parametrize("loop", ["plain", "steps", "stop", "break"])
def test_peers_that_end_together_agree_although_one_skipped_steps(peers, loop):
    """The skipping peer's loop ends in the round before the other's does."""

    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=5, **MEAN) as run:
            for step in range(23) if loop == "plain" else run.steps(23 if loop == "steps" else 99):
                if group.slot == 0 or step >= 4:
                    run.step(run.params + 1)
                if step == 22 and loop == "stop":
                    run.stop()
                if step == 22 and loop == "break":
                    break
        return run.params[0]

    assert peers(2, peer) == [15 + 4.5 + 3] * 2


def test_a_lone_peer_is_told_what_became_of_a_run_that_needed_two(serve):
    coordinator = serve("--peers", 2)
    started = [coordinator.start(lambda group: len(count_up(4)[1])) for _ in range(2)]
    assert [peer.result() for peer in started] == [2, 2]
    assert coordinator.start(lambda group: len(count_up(4)[1])).result() == 0


def test_a_peer_that_stops_waits_at_most_one_more_round(peers):
    """Its loop makes eight passes a step, so the other's is far behind it."""

    def peer(group):
        passes = 8 if group.slot == 0 else 1
        with atoll.DiLoCo(np.zeros(1), sync_every=1, **MEAN) as run:
            for number in run.steps(20 * passes):
                if number % passes == passes - 1:
                    run.step(run.params + 1)
                if (group.slot, number) == (0, 39):
                    run.stop()
        return run.last_round.number

    assert peers(2, peer) == [7, 20]
