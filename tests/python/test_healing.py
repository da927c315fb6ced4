import os
import signal

import numpy as np
import pytest

import atoll
from harness import KILLED, Event, die


def test_a_lost_peer_is_named_and_the_rest_heal(peers, transport):
    def peer(group):
        if group.rank == 1:
            die()
        x = np.ones(500_000, "f4")
        for _ in range(2):
            with pytest.raises(atoll.PeerLost, match="peer-1") as caught:
                group.allreduce(x)
        assert (x == 1).all()
        group.heal()
        return caught.value.peers, group.rank, group.slot, group.allreduce(1)

    assert peers(3, peer, **transport) == [(["peer-1"], 0, 0, 2), KILLED, (["peer-1"], 1, 2, 2)]


def test_a_frozen_peer_is_lost_after_the_silence_and_heals_when_it_wakes(serve, transport):
    healed = Event()

    def survivor(group):
        with pytest.raises(atoll.PeerLost, match=r"peer-2 \(it was silent for 2 s\)"):
            group.barrier()
        group.heal()
        assert group.allreduce(1) == 2
        healed.set()
        while group.size < 3:
            group.heal()
        return group.allreduce(1)

    def sleeper(group):
        os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(atoll.Error, match="removed from the run"):
            while True:
                group.barrier()
        group.heal()
        return group.name, group.allreduce(1)

    coordinator = serve("--peers", 3, "--silence", 2)
    first, second, third = coordinator.start_in_order([survivor, survivor, sleeper], **transport)
    healed.wait()
    os.kill(third.pid, signal.SIGCONT)
    assert (first.result(), second.result(), third.result()) == (3, 3, ("peer-2", 3))


def test_a_coordinator_that_never_returns_is_an_error_and_not_a_hang(serve):
    connected = Event()

    def waiter(group):
        connected.set()
        with pytest.raises(atoll.Timeout, match="lost the coordinator"):
            group.barrier()
        return "raised"

    coordinator = serve("--peers", 2, "--silence", 1)
    first, _ = coordinator.start_in_order([waiter, lambda group: signal.pause()], timeout=3)
    connected.wait()
    coordinator.server.send_signal(signal.SIGSTOP)
    assert first.result() == "raised"


def test_heal_admits_a_newcomer(serve):
    def founder(group):
        while group.size < 2:
            group.heal()
        return group.allreduce(1)

    coordinator = serve()
    started = coordinator.start_in_order([founder, lambda group: group.allreduce(1)])
    assert [peer.result() for peer in started] == [2, 2]


def test_atomic_runs_again_on_the_survivors_and_writes_only_on_commit(peers, transport):
    def peer(group):
        x = np.full(200_000, 10.0**group.slot)
        attempts = []

        def block():
            attempts.append(group.size)
            first = group.allreduce(x, out=x)
            assert (x == 10.0**group.slot).all()
            if group.slot == 1:
                die()
            return group.allreduce(first)[0]

        return group.atomic(block), attempts, x[-1], group.size

    survivor = (202, [3, 2], 101, 2)
    assert peers(3, peer, **transport) == [survivor, KILLED, survivor]


def test_a_peer_whose_block_raises_is_left_out_until_the_group_heals(peers):
    def peer(group):
        def block():
            if group.slot == 0:
                raise KeyError("mine")
            return group.allreduce(1)

        if group.slot == 0:
            with pytest.raises(KeyError, match="mine"):
                group.atomic(block)
            with pytest.raises(atoll.Error, match="out of the view"):
                group.barrier()
            group.heal()
        else:
            assert group.atomic(block) == 2
            while group.size < 3:
                group.heal()
        return group.allreduce(1)

    assert peers(3, peer) == [3, 3, 3]


def test_a_mismatch_inside_atomic_is_raised_on_every_peer(peers):
    def peer(group):
        with pytest.raises(atoll.Mismatch):
            group.atomic(lambda: group.allreduce(np.ones(1 + group.rank)))
        return group.atomic(lambda: group.atomic(lambda: group.allreduce(1)))

    assert peers(2, peer) == [2, 2]


def test_a_collective_that_waits_for_a_peer_in_a_round_is_a_mismatch(peers):
    def peer(group):
        if group.rank == 0:
            with pytest.raises(atoll.Mismatch, match=r"peer-1 waits for it in atomic\(\)"):
                group.barrier()
        return group.atomic(lambda: group.allreduce(1))

    assert peers(2, peer) == [2, 2]


def test_peers_that_wait_for_each_other_in_different_rounds_do_not_hang(peers):
    def peer(group):
        if group.rank == 0:
            with pytest.raises(atoll.Mismatch, match=r"atomic\(\) while peer-1 entered a round"):
                group.atomic(group.barrier)
        with atoll.DiLoCo(np.zeros(1)):
            return group.allreduce(1)

    assert peers(2, peer) == [2, 2]
