"""Gossip among real processes that die, freeze, lag, come and go."""

import os
import signal
import subprocess
import time
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import atoll
import atoll.torch
from atoll import topology
from harness import ATOLL, KILLED, die, wait_for
from journal import Flag
from models import all_equal, bits, make_model, take_step

MODES = ["adapt-while-combine", "exact-diffusion", "push-sum"]


class Rounds:
    """Peers that pull towards their slots until told to end, and the sizes of their runs."""

    def __init__(self, folder):
        self._path = folder / "rounds"
        self._path.touch()
        self.end = Flag()

    def train(self, group, size=3, each_step=lambda run, step: None, **options):
        def on_round(run):
            with self._path.open("a") as file:
                file.write(f"{group.slot} {len(run.last_round.contributors)} {group.size}\n")

        with atoll.Gossip(np.zeros(size, "f4"), on_round=on_round, **options) as run:
            for step in run.steps(10**9):
                if self.end.is_set():
                    break
                time.sleep(0.002)
                run.step(run.params - 0.1 * (run.params - group.slot))
                each_step(run, step)
        return run.params.tobytes()

    def await_size(self, size, slot=0):
        def seen():
            lines = self._path.read_text().split("\n")[:-1]
            return [line for line in lines if line.startswith(f"{slot} ")][-1:]

        wait_for(lambda: seen() and seen()[0].endswith(f" {size}"), f"a run of {size}")

    def finish(self, peers):
        self.end.set()
        (result,) = {peer.result() for peer in peers}
        return np.frombuffer(result, "f4")


@pytest.fixture
def rounds(tmp_path):
    return Rounds(tmp_path)


@pytest.mark.parametrize("method", MODES)
def test_survivors_of_a_kill_rebuild_the_graph_and_reach_their_own_mean(peers, method, transport):
    def peer(group):
        with atoll.Gossip(np.zeros(70_000), method=method, topology=topology.ring()) as run:
            while run.last_round is None:
                if group.slot == 1 and run.last_exchange is not None:
                    die()
                run.step(run.params)
            run.params += group.slot
            for _ in range(200):
                run.step(run.params)
                group.barrier()
            return run.params[-1], run.last_round.contributors

    first, second, *others = peers(4, peer, **transport)
    assert second == KILLED
    for result in (first, *others):
        assert result == (pytest.approx(5 / 3, abs=1e-4), ["peer-0", "peer-2", "peer-3"])


def test_a_graph_of_a_fixed_size_stays_connected_without_its_hub(peers):
    star = topology.from_matrix(topology.star().matrix(4))

    def peer(group):
        with atoll.Gossip(np.zeros(1), topology=star) as run:
            for step in run.steps(100):
                if (group.slot, step) == (0, 2):
                    die()
                run.step(run.params + (group.slot if step == 20 else 0))
            return run.params[0]

    assert peers(4, peer) == [KILLED, *[pytest.approx(2, abs=1e-4)] * 3]


@pytest.mark.parametrize("method", MODES)
def test_a_frozen_peer_is_left_out_and_comes_back(serve, rounds, method):
    stepping = Flag()

    def peer(group):
        return rounds.train(group, method=method, each_step=lambda *_: stepping.set())

    peers = serve("--peers", 3, "--silence", 2).start_in_order([peer] * 3)
    wait_for(stepping.is_set, "a step")
    peers[1].signal(signal.SIGSTOP)
    rounds.await_size(2)
    peers[1].signal(signal.SIGCONT)
    rounds.await_size(3)
    assert (rounds.finish(peers) > 0).all()


def test_a_newcomer_gets_the_model_and_a_place_in_the_collectives(serve):
    stepping = Flag()

    def peer(group):
        with atoll.Gossip(np.full(3, 5.0 * group.slot)) as run:
            assert run.params[0] == 0
            for step in run.steps(10**9):
                assert (group.allgather(np.array([step])) == step).all()
                stepping.set()
                last = run.last_exchange
                mixed = last is not None and "peer-2" in last.contributors[1:]
                if group.allreduce(int(mixed), op="max"):
                    break
                run.step(run.params)
        return group.size

    coordinator = serve("--peers", 2)
    peers = coordinator.start_in_order([peer] * 2)
    wait_for(stepping.is_set, "a step")
    peers += coordinator.start_in_order([peer])
    assert [one.result() for one in peers] == [3] * 3


@pytest.mark.parametrize("method", MODES)
def test_a_peer_that_raises_or_is_told_to_stop_holds_nobody_up(serve, rounds, method):
    def trouble(run, step):
        if step >= 5 and run.slot == 1:
            raise atoll.Error("its own fault")

    def peer(group):
        try:
            return rounds.train(group, method=method, each_step=trouble)
        except atoll.Error:
            wait_for(rounds.end.is_set, "the end")

    first, failing, stopped = serve("--peers", 3).start_in_order([peer] * 3)
    rounds.await_size(3, slot=2)
    stopped.signal(signal.SIGTERM)
    assert isinstance(stopped.result(), bytes)
    rounds.finish([first])
    assert failing.result() is None


@pytest.mark.parametrize("method", MODES)
def test_a_peer_whose_data_ends_early_gets_the_final_model(peers, method):
    def peer(group):
        with atoll.Gossip(np.zeros(1), method=method) as run:
            for _ in range(3 if group.slot == 0 else 30):
                run.step(run.params + 1)
        return run.params[0]

    (final,) = set(peers(3, peer))
    # In push-sum one peer may do its steps after the others have left, and they then count in full.
    assert 18 < final < (63 if method == "push-sum" else 30.01)


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_in_push_sum_a_sleeping_peer_blocks_nobody_and_takes_no_memory(peers, transport):
    size, done = 500_000, [Flag(), Flag()]

    def peer(group):
        options = {"method": "push-sum", "topology": topology.ring(), "grace": None}
        with atoll.Gossip(np.zeros(size, "f4"), **options) as run:
            before = resident_bytes()
            run.params += group.slot
            if group.slot == 2:
                wait_for(lambda: all(flag.is_set() for flag in done), "the others")
            for _ in run.steps(300):
                run.step(run.params)
            if group.slot < 2:
                done[group.slot].set()
            assert resident_bytes() - before < 20 * 4 * size
        return run.params[-1]

    assert peers(3, peer, **transport) == [pytest.approx(1, abs=1e-5)] * 3


@pytest.mark.parametrize("method", ["adapt-while-combine", "push-sum", "diloco"])
def test_a_killed_run_resumes_from_its_checkpoint_with_fewer_peers(serve, tmp_path, method):
    folder = tmp_path / "saves"

    def peer(group, total):
        model = make_model(group.slot)
        optimizer = torch.optim.Adam(model.parameters())
        options = {"method": method, "sync_every": 2, "checkpoint_every": 0}
        with atoll.torch.Gossip(model, optimizer, checkpoint=folder, **options) as run:
            steps = []
            had_state = bool(optimizer.state)
            for step in run.steps(10**9):
                if len(steps) == total:
                    break
                steps.append(step)
                take_step(model, optimizer, group.slot, step)
                if total is None and run.last_round and run.last_round.number >= 4:
                    die()
        return (
            steps[0] > 0,
            had_state,
            bits(model),
            {k: v.numpy() for k, v in model.state_dict().items()},
        )

    first = serve("--peers", 3).start_in_order([lambda group: peer(group, None)] * 3)
    assert [one.result() for one in first] == [KILLED] * 3
    second = serve("--peers", 2).start_in_order([lambda group: peer(group, 5)] * 2)
    results = [one.result() for one in second]
    assert all_equal([one[:3] for one in results]) and results[0][:2] == (True, True)

    subprocess.run([ATOLL, "export", folder, tmp_path / "model.safetensors"], check=True)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        np.testing.assert_array_equal(tensor, results[0][3][name])


def test_checkpoints_do_not_upset_the_loops_own_collectives(peers, tmp_path):
    def peer(group):
        options = {"checkpoint": tmp_path / "saves", "checkpoint_every": 0.01 * group.slot}
        with atoll.Gossip(np.zeros(3), topology=topology.ring(), **options) as run:
            for step in run.steps(100):
                run.step(run.params + 1)
                if step % 3 == 0:
                    assert group.allreduce(step) == 4 * step
        return run.last_round.number > 5, run.params[0]

    assert peers(4, peer) == [(True, 100)] * 4


def test_in_push_sum_the_rest_mix_around_a_sleeper_and_their_steps_keep_their_length(peers):
    mixed = [Flag(), Flag(), Flag()]

    def peer(group):
        with atoll.Gossip(np.zeros(1), method="push-sum", grace=None) as run:
            plain_steps = 0
            for _ in run.steps(10**9):
                if group.slot == 1:  # The only neighbor of the other two.
                    wait_for(lambda: mixed[0].is_set() and mixed[2].is_set(), "the others")
                if mixed[0].is_set() and mixed[2].is_set():
                    break
                before = run.params[0]
                moved = run.step(run.params + 1)[0] - before
                heard = len(run.last_exchange.contributors) > 1
                plain_steps += not heard and moved == pytest.approx(1, abs=0.01)
                if heard and plain_steps > 1:
                    mixed[group.slot].set()
                time.sleep(0.001 * (1 + group.slot) * (plain_steps % 3))
        return run.params[0]

    assert len(set(peers(3, peer))) == 1


@pytest.mark.parametrize("method", ["adapt-while-combine", "adapt-then-combine"])
@pytest.mark.parametrize("in_atomic", [False, True])
def test_skipped_steps_do_not_hang_the_loops_own_collectives(peers, method, in_atomic):
    def peer(group):
        with atoll.Gossip(np.zeros(3), method=method, topology=topology.ring()) as run:
            for step in run.steps(30):
                if group.slot != 1 or step not in (2, 3, 4):
                    run.step(run.params + 1)
                if step % 10 == 9:
                    total = partial(group.allreduce, step)
                    assert (group.atomic(total) if in_atomic else total()) == 4 * step
        return run.params[0], len(run.last_exchange.contributors), run.last_round.step

    assert peers(4, peer) == [(pytest.approx(30 - 3 / 4, abs=0.5), 3, 30)] * 4


def test_a_collective_that_only_one_peer_calls_is_a_mismatch(peers):
    def peer(group):
        with atoll.Gossip(np.zeros(3)) as run:
            for step in run.steps(200):
                run.step(run.params + 1)
                if (group.slot, step) == (1, 3):
                    group.barrier()
        return run.finished

    first, second = peers(2, peer, may_raise=atoll.Mismatch)
    assert first is True and "peer-0 has not called" in second


def test_peers_that_lose_the_coordinator_for_good_save_their_own_models(serve, tmp_path):
    stepping = Flag()

    def peer(group, total=10**9):
        with atoll.Gossip(np.zeros(3), checkpoint=tmp_path / "saves") as run:
            start = run.params[0]
            for step in run.steps(total):
                run.step(run.params + 1)
                time.sleep(0.002)
                if step > 10:
                    stepping.set()
        return start

    first = serve("--peers", 2)
    peers = first.start_in_order([peer] * 2, may_raise=atoll.Timeout, timeout=3)
    wait_for(stepping.is_set, "some steps")
    first.server.kill()
    assert all("lost the coordinator" in one.result() for one in peers)
    assert serve().start(lambda group: peer(group, 0)).result() > 10


@pytest.mark.parametrize("steps", [3, 10**9], ids=["for the end", "for its neighbor"])
def test_sigterm_ends_a_peer_that_waits(serve, steps):
    paused, done = Flag(), Flag()

    def peer(group):
        with atoll.Gossip(np.zeros(3)) as run:
            for step in run.steps(steps if group.slot == 0 else 10):
                run.step(run.params + 1)
                if (group.slot, step) == (1, 6):
                    paused.set()
                    wait_for(done.is_set, "the other's end")
        return run.params[0]

    first, second = serve("--peers", 2, "--silence", 2).start_in_order([peer] * 2)
    wait_for(paused.is_set, "the pause")
    first.signal(signal.SIGTERM)
    assert first.result() >= 3
    done.set()
    assert second.result() >= 9


def test_a_peer_that_is_behind_at_a_round_skips_no_pass_and_outruns_no_schedule(peers):
    ahead = Flag()

    def peer(group):
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=20)
        passes = []
        with atoll.torch.Gossip(model, optimizer, sync_every=10, scheduler=scheduler) as run:
            for step in run.steps(20):
                if (group.slot, step) == (0, 7):
                    ahead.set()
                elif group.slot > 0 and step == 2:
                    wait_for(ahead.is_set, "the first peer")
                    if group.slot == 2:
                        die()
                    with pytest.raises(atoll.PeerLost):
                        group.recv(source=2)
                take_step(model, optimizer, group.slot, step)
                scheduler.step()
                passes.append(step)
        return passes, run.last_round.step, bits(model)

    first, second, _ = peers(3, peer)
    assert first == second and first[:2] == (list(range(20)), 20)
