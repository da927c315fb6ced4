"""Newcomers on a slow link, which fetch the state while the others train."""

import signal

import pytest

import atoll
from harness import wait_for
from hosts import INTERFACE, network_or_skip
from models import all_equal

MOMENTUM = {"compression": "int8", "outer_lr": 0.7, "outer_momentum": 0.9, "outer_warmup": 0}


def received(host):
    with host.inside(), open("/proc/thread-self/net/dev") as counters:
        return next(int(line.split()[1]) for line in counters if INTERFACE in line)


@pytest.fixture
def run_with_a_slow_link(serve, journal):
    """Three peers share a host. A newcomer on the other gets 20 Mbit/s."""
    with network_or_skip(2, bits_per_second=20e6) as network:
        coordinator = serve("--peers", 3, "--silence", 2, "--listen", ":0", later=True)
        coordinator.prefix = network[0].prefix
        coordinator.serve()

        def start(size, pause):
            def peer(group):
                return journal.train(group, size=size, pause=pause, **MOMENTUM)

            with network[0].inside():
                peers = coordinator.start_in_order([peer] * 3)
            journal.await_round_of("peer-0", "peer-1", "peer-2")
            with network[1].inside():
                newcomer = coordinator.start(peer, name="new", may_raise=atoll.Error)
            return network[1], peers, newcomer

        yield start


def test_a_download_outlasts_rounds_and_a_donor_and_the_run_never_waits(
    run_with_a_slow_link, journal
):
    """The state is 8 MB, which takes over 3 s. A round takes 1 s, and its result is 1 MB."""
    host, peers, newcomer = run_with_a_slow_link(size=1_000_000, pause=0.5)
    started = len(journal.rounds())
    wait_for(lambda: received(host) > 2e6, "the download")
    peers.pop(0).signal(signal.SIGKILL)
    wait_for(lambda: any(one["name"] == "new" for one in journal.entries()), "the newcomer")
    first = next(one for one in journal.entries() if one["name"] == "new")
    assert first["number"] >= started + 3
    # In the round that admitted it, nobody sent it as much as the state.
    assert all(one["bytes_sent"] < 5e6 for one in journal.entries())
    journal.await_round_of("new", "peer-1", "peer-2")
    journal.end.set()
    assert all_equal([one.result() for one in (*peers, newcomer)])
    journal.check_one_history(mean=False)


def test_a_link_that_can_never_catch_up_is_told_what_it_needs(run_with_a_slow_link, journal):
    _, peers, newcomer = run_with_a_slow_link(size=2_000_000, pause=0.1)
    assert "It needs a link of about" in newcomer.result()
    journal.await_round_of("peer-0", "peer-1", "peer-2")
    journal.end.set()
    assert all_equal([one.result() for one in peers])


def test_a_small_model_with_rounds_too_quick_to_follow_is_fetched_in_a_round(
    run_with_a_slow_link, journal
):
    _, peers, newcomer = run_with_a_slow_link(size=100_000, pause=0)
    journal.await_round_of("new", "peer-0", "peer-1", "peer-2")
    journal.end.set()
    assert all_equal([one.result() for one in (*peers, newcomer)])
