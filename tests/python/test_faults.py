"""Freezes, splits, restarts, flipped bits and SIGTERM, in the middle of a run."""

import multiprocessing
import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import atoll
from harness import Event, wait_for
from hosts import network_or_skip
from journal import MEAN
from models import all_equal, bits, make_model, take_step

ALL = ["peer-0", "peer-1", "peer-2"]


def finish(journal, peers):
    journal.end.set()
    results = [peer.result() for peer in peers]
    assert results == results[:1] * len(peers)
    journal.check_one_history()


@pytest.mark.parametrize("size", [3, 300_000])
def test_a_frozen_peer_is_left_out_and_rejoins_without_its_stale_work(
    serve, journal, transport, size
):
    coordinator = serve("--peers", 3, "--silence", 2)
    peers = coordinator.start_in_order(
        [lambda group: journal.train(group, size=size)] * 3, **transport
    )
    journal.await_round_of(*ALL)
    peers[1].signal(signal.SIGSTOP)
    journal.await_round_of("peer-0", "peer-2")
    assert "lost peer-1: it was silent for 2 s" in coordinator.log()
    peers[1].signal(signal.SIGCONT)
    assert journal.await_round_of(*ALL)["size"] == 3
    finish(journal, peers)


def test_a_frozen_data_parallel_peer_rejoins_with_the_others_optimizer_and_rate(serve):
    alone, back = Event(), Event()

    def peer(group):
        model = make_model(group.slot)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
        together = 0
        with atoll.torch.DataParallel(model, optimizer, scheduler=scheduler) as run:
            for step in run.steps(10**9):
                if (group.slot, step) == (1, 5):
                    os.kill(os.getpid(), signal.SIGSTOP)
                take_step(model, optimizer, group.slot, step)
                scheduler.step()
                if len(run.last_round.contributors) == 1:
                    alone.set()
                elif alone.is_set() and (together := together + 1) == 5:
                    back.set()
                    break
        return bits(model), scheduler.get_last_lr(), run.last_round.number

    first, second = serve("--peers", 2, "--silence", 2).start_in_order([peer, peer])
    alone.wait()
    second.signal(signal.SIGCONT)
    assert all_equal([first.result(), second.result()])
    assert back.is_set()


def test_a_peer_that_restarts_before_its_death_is_noticed_leaves_no_ghost(serve, journal):
    coordinator = serve("--peers", 2, "--silence", 1000)
    (first,) = coordinator.start_in_order([journal.train], name="a")
    (ghost,) = coordinator.start_in_order([journal.train], name="b", may_raise=atoll.Refused)
    journal.await_round_of("a", "b")
    ghost.signal(signal.SIGSTOP)
    (second,) = coordinator.start_in_order([journal.train], name="b")
    assert journal.await_round_of("a", "b")["size"] == 2
    ghost.signal(signal.SIGCONT)
    assert "another peer connected under the name b" in ghost.result()
    journal.await_round_of("a", "b")
    assert {one["slot"] for one in journal.entries() if one["name"] == "b"} == {1}
    finish(journal, [first, second])


@pytest.fixture
def on_hosts(serve, journal):
    """The coordinator on host 3, and peer k on host k."""
    with network_or_skip(4) as network:
        coordinator = serve("--peers", 3, "--silence", 2, "--listen", ":0", later=True)
        coordinator.prefix = network[3].prefix
        coordinator.serve()
        peers = []
        for host in list(network)[:3]:
            with host.inside():
                peers += coordinator.start_in_order([journal.train])
        journal.await_round_of(*ALL)
        yield network, coordinator, peers


def test_a_split_network_has_one_history_and_heals(on_hosts, journal):
    """The larger side has lost the coordinator, so it must commit nothing."""
    network, _, peers = on_hosts
    pairs = [(network[a], network[b]) for a in (0, 1) for b in (2, 3)]
    for pair in pairs:
        network.cut(*pair)
    journal.await_round_of("peer-2")
    for pair in pairs:
        network.mend(*pair)
    journal.await_round_of(*ALL)
    finish(journal, peers)


def test_two_peers_that_lose_only_each_other_cost_one_of_them_for_a_while(on_hosts, journal):
    network, coordinator, peers = on_hosts
    network.cut(network[0], network[1])
    wait_for(lambda: "the link between peer-0 and peer-1" in coordinator.log(), "the report")
    network.mend(network[0], network[1])
    journal.await_round_of(*ALL)
    assert all(len(one["contributors"]) >= 2 for one in journal.rounds())
    assert all("peer-2" in one["contributors"] for one in journal.rounds())
    finish(journal, peers)


def test_a_coordinator_that_is_cut_off_from_all_loses_no_round(on_hosts, journal):
    network, coordinator, peers = on_hosts
    network.cut(network[3])
    wait_for(lambda: coordinator.log().count("it was silent") == 3, "the losses")
    network.mend(network[3])
    journal.await_round_of(*ALL)
    assert "lost" not in coordinator.log().partition("resumes")[2].partition("\n")[0]
    finish(journal, peers)


def test_a_coordinator_that_dies_and_comes_back_costs_no_round_and_no_peer(
    serve, journal, transport
):
    """Rounds follow each other at once, so the kills land all over them."""
    coordinator = serve("--peers", 3)
    peers = coordinator.start_in_order(
        [lambda group: journal.train(group, pause=0)] * 3, **transport
    )
    for _ in range(8):
        journal.await_round_of(*ALL)
        assert "lost peer" not in coordinator.log()
        coordinator.restart()
    last = journal.await_round_of(*ALL)["number"]
    assert all(one["contributors"] == ALL for one in journal.rounds()[:last])
    finish(journal, peers)


def test_a_coordinator_that_freezes_and_wakes_evicts_nobody(serve, journal, capfd):
    coordinator = serve("--peers", 3, "--silence", 2)
    peers = coordinator.start_in_order([lambda group: journal.train(group, pause=0)] * 3)
    journal.await_round_of(*ALL)
    coordinator.server.send_signal(signal.SIGSTOP)
    said = []
    wait_for(
        lambda: (
            said.append(capfd.readouterr().err) or "".join(said).count("lost the coordinator") == 3
        ),
        "the peers",
    )
    coordinator.server.send_signal(signal.SIGCONT)
    last = journal.await_round_of(*ALL)["number"]
    assert all(one["contributors"] == ALL for one in journal.rounds()[:last])
    assert "lost peer" not in coordinator.log()
    finish(journal, peers)


def test_data_parallel_and_atomic_blocks_go_on_through_coordinator_restarts(serve):
    end, moving = Event(), Event()

    def peer(group):
        model = make_model(group.slot)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
        with atoll.torch.DataParallel(model, optimizer) as run:
            for step in run.steps(10**9):
                take_step(model, optimizer, group.slot, step)
                assert (run.last_round.number, len(run.last_round.contributors)) == (step + 1, 2)
                assert group.atomic(lambda step=step: group.allreduce(step)) == 2 * step
                moving.set()
                if group.allreduce(end.is_set(), op="max"):
                    break
        return bits(model)

    coordinator = serve("--peers", 2)
    peers = coordinator.start_in_order([peer, peer])
    for _ in range(8):
        assert moving.wait(60)
        coordinator.restart()
        moving.clear()
    end.set()
    assert all_equal([one.result() for one in peers])


def flip_a_bit_of(values):
    """Finds Atoll's float32 copy of these float64 values in this process, and changes it."""
    wanted = values[:256].astype("f4").tobytes()
    huge_page = 2 << 20  # The copy starts near the start of one.
    flipped = 0
    with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
        for line in Path("/proc/self/maps").read_text().splitlines():
            span, mode, *rest = line.split()
            start, end = (int(address, 16) for address in span.split("-"))
            if mode != "rw-p" or len(rest) > 3:
                continue
            for page in range(start + -start % huge_page, end, huge_page):
                if (at := os.pread(memory.fileno(), 4096, page).find(wanted)) >= 0:
                    os.pwrite(memory.fileno(), bytes([wanted[0] ^ 1]), page + at)
                    flipped += 1
    assert flipped > 0


@pytest.mark.parametrize(("count", "flipped_at"), [(3, 2), (3, 5), (3, 6), (2, 6)])
def test_a_flipped_bit_is_repaired_in_the_last_round_too(peers, count, flipped_at):
    """It hits the lowest slot, which wins a tie."""

    def peer(group):
        with atoll.DiLoCo(np.arange(5000.0) + 1000.25, sync_every=2, **MEAN) as run:
            for step in run.steps(7):
                if (group.slot, step) == (0, flipped_at):
                    flip_a_bit_of(run.params - step % 2)
                run.step(run.params + 1)
        return run.params.tobytes(), run.fingerprint

    results = peers(count, peer)
    assert all_equal(results)
    np.testing.assert_allclose(np.frombuffer(results[0][0]), np.arange(5000.0) + 1007.25, rtol=1e-6)


def test_a_damaged_state_is_neither_given_to_a_newcomer_nor_saved(serve, tmp_path):
    flipped = Event()
    coordinator = serve()

    def holder(group):
        options = {"sync_every": 2, "checkpoint": tmp_path / "saved", **MEAN}
        with atoll.DiLoCo(np.arange(5000.0) + 1000.25, **options) as run:
            for step in run.steps(4):
                if step == 2:
                    flip_a_bit_of(run.params)
                    flipped.set()
                    wait_for(lambda: "new connected" in coordinator.log(), "the newcomer")
                    break
                run.step(run.params + 1)

    def newcomer(group):
        with atoll.DiLoCo(np.zeros(5000), sync_every=2, **MEAN):
            pass

    options = {"may_raise": atoll.Error, "timeout": 2}
    first = coordinator.start(holder, **options)
    flipped.wait()
    assert (
        "no peer that holds its model"
        in coordinator.start(newcomer, name="new", **options).result()
    )
    assert "no peer that holds its model" in first.result()
    assert not list((tmp_path / "saved").rglob("*.safetensors"))


def test_sigterm_makes_a_peer_leave_in_mid_round_and_its_work_counts(serve, journal):
    """The round would never end by itself."""
    stepping = [Event(), Event()]

    def peer(group):
        return journal.train(
            group, sync_every=10**8, before_step=lambda run, step: stepping[group.slot].set()
        )

    staying, leaving = serve("--peers", 2).start_in_order([peer, peer])
    stepping[1].wait()
    leaving.signal(signal.SIGTERM)
    assert isinstance(leaving.result(), bytes)
    assert journal.rounds()[0]["contributors"] == ["peer-0", "peer-1"]
    journal.end.set()
    staying.result()
    journal.check_one_history()


def test_sigterm_ends_a_plain_loop_once_its_work_is_committed(serve, journal):
    def plain(group):
        with atoll.DiLoCo(np.zeros(3), sync_every=10**8, **MEAN) as run:
            run.step(run.params + 1)
            os.kill(os.getpid(), signal.SIGTERM)
            while True:
                run.step(run.params + 1)

    staying, leaving = serve("--peers", 2).start_in_order(
        [lambda group: journal.train(group, sync_every=10**8), plain]
    )
    assert leaving.exit_code() == -signal.SIGTERM
    assert journal.rounds()[0]["contributors"] == ["peer-0", "peer-1"]
    journal.end.set()
    staying.result()


def test_sigterm_is_left_to_a_handler_of_the_programs_own_and_still_kills_a_child(peers):
    def peer(group):
        with atoll.DiLoCo(np.zeros(1)):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(1000,))
            child.start()
            child.terminate()
            child.join()
        caught = []
        signal.signal(signal.SIGTERM, lambda *_: caught.append(1))
        with atoll.DiLoCo(np.zeros(1)) as run:
            os.kill(os.getpid(), signal.SIGTERM)
            steps = list(run.steps(3))
        return child.exitcode, caught, steps

    assert peers(1, peer) == [(-signal.SIGTERM, [1], [0, 1, 2])]
