"""Windows: their values, and neighbors that sleep, freeze, die and come back."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import atoll
from atoll import topology
from atoll.topology import full, ring
from harness import ATOLL, KILLED, PATIENCE, ROOT, Barrier, Event, Process, Value, die, wait_for


def settle(group, window):
    window.flush()
    group.barrier()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def is_frozen(pid):
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return all(") T " in (task / "stat").read_text() for task in tasks)


def test_a_put_and_an_update_give_the_published_neighbor_averages():
    def peer(group):
        results = []
        x = float(group.rank)
        windows = [group.window(x, t()) for t in (ring, topology.exponential, topology.star)]
        for window in windows:
            window.put(x)
        for window in windows:
            settle(group, window)
            results.append(window.update(x))
            window.close()
        return results

    wanted = [[4 / 3, 1, 2, 5 / 3], [5 / 3, 4 / 3, 1, 2], [1.5, 0.75, 1.5, 2.25]]
    np.testing.assert_allclose(np.transpose(atoll.spawn(peer, 4)), wanted)


def test_results_have_the_form_of_the_input_and_may_go_to_out():
    def tree(value):
        return {
            "half": torch.full((3, 2), value, dtype=torch.bfloat16).T,
            "more": [np.full((40_000, 3), value, "f4")[::2], (np.float16(value), value)],
        }

    def same(result, value):
        assert repr(result) == repr(tree(value))

    def peer(group):
        x = tree(4.0 * group.rank)
        with group.window(x, full(), zero=True) as window:
            same(window.collect(), 0.0)
            window.put(x)
            settle(group, window)
            same(window.update(x), 2.0)
            same(window.read(1 - group.rank), 4.0 - 4 * group.rank)
        for x in (torch.full((2, 3), 4.0 * group.rank), np.full((4, 3), 4.0 * group.rank)[::2]):
            with group.window(x, full()) as window:
                window.get()
                group.barrier()
                assert window.update(x, out=x) is x
                assert (x == 2).all()
                assert window.collect(out=x) is x
                assert (x == 4 - 4 * group.rank).all()

    atoll.spawn(peer, 2)


def test_weights_choose_neighbors_and_the_rest_goes_to_self():
    def peer(group):
        me, after, before = group.rank, (group.rank + 1) % 3, (group.rank - 1) % 3
        with group.window(0.0, ring(), zero=True) as window:
            window.put(10.0**me, {after: 2})
            settle(group, window)
            assert window.versions == {before: 1, after: 0}
            assert 0 <= window.ages[before] < window.ages[after]
            assert window.update(8.0, {before: 0.25}) == 6 + 10**before / 2
            assert window.update(8.0, {before: 1, after: 1, me: -1}) == 2 * 10**before - 8
            group.barrier()
            window.get()
            assert window.read(after) == 2 * 10**me - 8
            group.barrier()

    atoll.spawn(peer, 3)


def test_a_topology_that_varies_stands_for_its_mean():
    graph = topology.one_peer()

    def peer(group):
        with group.window(float(group.rank), graph) as window:
            window.get()
            group.barrier()
            return window.update(float(group.rank))

    mean = np.mean([graph.matrix(5, step) for step in range(graph.period(5))], axis=0)
    np.testing.assert_allclose(atoll.spawn(peer, 5), mean @ np.arange(5))


def test_integers_add_up_exactly_and_have_no_average():
    def peer(group):
        with group.window(0, full(), zero=True) as window:
            for _ in range(50):
                window.accumulate(2**55 + 1)
            settle(group, window)
            with pytest.raises(ValueError, match="update is for floating values"):
                window.update(1)
            with pytest.raises(ValueError, match="other than 1 is for floating values"):
                window.put(1, {window.out_neighbors[0]: 0.5})
            return window.collect()

    assert atoll.spawn(peer, 3) == [100 * (2**55 + 1)] * 3


def test_peers_that_open_different_windows_all_hear_of_it_and_go_on():
    def peer(group):
        odd = group.rank == 1
        x, turned = np.ones(3), ring(directed=True).matrix(3)
        differing = topology.from_function(lambda *_: turned.T if odd else turned, period=1)
        for arguments, text in [
            ((np.ones(3 + odd), ring()), r"\(4,\)"),
            ((x.astype("f4" if odd else "f8"), ring()), "float32"),
            (({"ab"[odd]: x}, ring()), "'b'"),
            ((x, full() if odd else ring()), r"full\(\)"),
            ((x, ring(), odd), "zero=true"),
            ((x, differing), "differ in their edges"),
        ]:
            with pytest.raises(atoll.Mismatch, match=text):
                group.window(*arguments)
        with pytest.raises(ValueError, match="NaN or infinity on rank 1"):
            group.window(x * (np.nan if odd else 1), ring())
        with pytest.raises(ValueError, match="no known period"):
            group.window(x, topology.from_function(lambda *_: turned))
        with pytest.raises(ValueError, match="2 peers"):
            group.window(x, topology.from_matrix(full().matrix(2)))
        with group.window(x, ring()) as window:
            return group.allreduce(len(window.get()))

    assert atoll.spawn(peer, 3) == [6] * 3


def test_a_wrong_call_says_why_and_changes_nothing():
    def peer(group):
        x, after = np.ones(3), (group.rank + 1) % 3
        bad = np.array([1, np.inf, 1])
        window = group.window(x, ring(directed=True), zero=True)
        window.push_sum(x)
        settle(group, window)
        for call, text in [
            (lambda: window.put(np.ones(4)), r"x has float64 of shape \(4,\) where the window"),
            (lambda: window.put([x]), "same arrays, lists and keys"),
            (lambda: window.collect(out=np.ones(3, "f4")), "out has float32"),
            (lambda: window.put(x, {after: 1, group.rank: 1}), "not among the out-neighbors"),
            (lambda: window.update(x, {after: 0.5}), "not among the in-neighbors"),
            (lambda: window.update(x, {(after + 1) % 3: 2}), "add up to over 1"),
            (lambda: window.accumulate(x, {after: np.nan}), "weights must be finite"),
            (lambda: window.push_sum(x, {after: 1}), "add up to under 1"),
            (lambda: window.flush(timeout=-1), "at least 0 seconds"),
            (lambda: window.put(bad), "NaN or infinity"),
            (lambda: window.accumulate(bad), "NaN or infinity"),
            (lambda: window.update(bad), "NaN or infinity"),
            (lambda: window.push_sum(bad), "NaN or infinity"),
        ]:
            with pytest.raises(ValueError, match=text):
                call()
        settle(group, window)
        assert list(window.versions.values()) == [1]
        mass = window.weight + window.collect()
        assert group.allreduce([mass[0], window.weight]) == pytest.approx([3, 3])
        with pytest.raises(ValueError, match="zero=True"):
            group.window(x, ring()).push_sum(x)
        with pytest.raises(TypeError, match="takes a topology"):
            group.window(x, "ring")
        window.close()
        window.close()
        with pytest.raises(atoll.Error, match="window is closed"):
            window.put(x)

    atoll.spawn(peer, 3)


def test_a_sum_that_overflows_is_an_error_and_not_a_result():
    def peer(group):
        x = np.full(2, 40_000, "f2")
        with group.window(x, full()) as window:
            window.accumulate(x)
            settle(group, window)
            for call in (lambda: window.update(x), window.collect):
                with pytest.raises(atoll.Error, match="too large for its dtype"):
                    call()
            return window.collect().tolist()

    assert atoll.spawn(peer, 2) == [[0, 0]] * 2


def test_reads_that_race_with_writes_are_whole_and_miss_nothing(peers, transport):
    def peer(group):
        ones = np.ones(200_000, "f4")
        sums, latest = group.window(ones, full(), zero=True), group.window(ones, full())
        total = 0
        for step in range(60):
            sums.accumulate(ones)
            latest.put(ones * step)
            taken, seen = sums.collect(), latest.read((group.rank + 1) % 3)
            assert np.ptp(taken) == np.ptp(seen) == 0
            total += taken[0]
            if step % 20 == 0:
                assert (group.allreduce(ones) == 3).all()
        latest.flush()
        settle(group, sums)
        return total + sums.collect()[0], latest.collect()[0]

    assert peers(3, peer, **transport) == [(120, 118)] * 3


def test_a_window_works_beside_messages_and_training_and_ends_with_its_subgroup():
    def peer(group):
        x, after = np.ones(100_000), (group.rank + 1) % 3
        with group.window(x, ring(), zero=True) as window:
            with atoll.DiLoCo(x, sync_every=2, compression="none") as run:
                for _ in run.steps(6):
                    window.accumulate(x)
                    run.step(run.params + group.rank)
            group.send(x, after)
            window.flush()
            assert group.recv((after + 1) % 3).sum() == x.size
            group.barrier()
            assert (window.collect() == 12).all()
        half = group.split(group.rank // 2)
        window = half.window(x, ring())
        half.close()
        with pytest.raises(atoll.Error, match="window is closed"):
            window.put(x)
        return run.fingerprint

    assert len(set(atoll.spawn(peer, 3))) == 1


def test_a_sleeping_peer_is_served_and_an_idle_window_costs_under_a_hundredth_of_a_core(peers):
    served = Event()

    def peer(group):
        window = group.window(np.full(1 << 20, group.rank, "f4"), full())
        if group.rank == 0:
            window.put(np.full(1 << 20, 7, "f4"))
            window.flush()
            window.get()
            served.set()
        assert served.wait(PATIENCE)
        start, used = time.monotonic(), time.process_time()
        time.sleep(2)
        assert (time.process_time() - used) / (time.monotonic() - start) < 0.01
        return window.read(1 - group.rank).mean()

    assert peers(2, peer) == [1, 7]


def resident_mebibytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def test_a_frozen_neighbor_holds_up_no_write_and_gets_all_of_them(peers, transport):
    frozen, opened = Value("i"), Barrier(2)

    def peer(group):
        x = np.ones(1 << 20, "f4")
        window = group.window(x, full(), zero=True)
        opened.wait()
        if group.rank == 1:
            frozen.value = os.getpid()
            freeze()
        else:
            wait_for(lambda: frozen.value and is_frozen(frozen.value), "the freeze")
            Path("/proc/self/clear_refs").write_text("5")
            before = resident_mebibytes()
            for write in [window.put] * 50 + [window.accumulate] * 50:
                write(x)
            assert resident_mebibytes() - before < 8 * 4
            for call in (window.flush, window.get):
                with pytest.raises(atoll.Timeout, match="timed out waiting for peer-1"):
                    call(timeout=0.01)
                with pytest.raises(KeyboardInterrupt):
                    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                    call()
            os.kill(frozen.value, signal.SIGCONT)
        settle(group, window)
        return window.collect().mean(), window.versions[0] if group.rank else None

    assert peers(2, peer, silence=60, **transport)[1] == (51, 100)


def test_what_a_killed_neighbor_never_got_comes_back_and_the_window_heals(peers, transport):
    frozen, opened, fetched = Value("i"), Barrier(4), Barrier(3)

    def peer(group):
        x = float(10**group.slot)
        window = group.window(x, ring(), zero=True)
        other = group.window(x, topology.from_matrix(ring().matrix(4)))
        opened.wait()
        if group.slot == 1:
            frozen.value = os.getpid()
            freeze()
        if group.slot == 0:
            wait_for(lambda: frozen.value and is_frozen(frozen.value), "the freeze")
            for _ in range(5):
                window.accumulate(1.0, {1: 1})
            with pytest.raises(atoll.Timeout):
                window.flush(timeout=0.01)  # The first is on its way.
            os.kill(frozen.value, signal.SIGKILL)
            window.flush()
            window.accumulate(10.0, {1: 1})
            assert window.collect() == 14
        wait_for(lambda: window.lost == [1], "word of the loss")

        assert 1 not in other.get()
        fetched.wait()
        alone = other.update(x)
        group.heal()
        assert window.lost == []
        for each in (window, other):
            each.put(x)
            settle(group, each)
        return alone, window.update(x), other.update(x)

    results = peers(4, peer, **transport)
    assert results.pop(1) == KILLED
    among = topology.from_matrix(ring().matrix(4)).among([0, 2, 3]).matrix(3)
    wanted = [[1002 / 3, 400, 367], [367] * 3, among @ [1, 100, 1000]]
    np.testing.assert_allclose(np.transpose(results), wanted)


def agree(group, window, x, tolerance=1e-9):
    while True:
        for _ in range(10):
            x = window.push_sum(x)
            window.flush()
        if np.ptp(group.allgather(x)) < tolerance:
            return x


def test_push_sum_reaches_the_true_mean_though_a_peer_is_removed_and_comes_back(peers):
    frozen, opened = Value("i"), Barrier(3)

    def peer(group):
        window = group.window(0.0, ring(directed=True), zero=True)
        opened.wait()
        x = window.push_sum(float(group.rank))
        if group.slot == 2:
            frozen.value = os.getpid()
            freeze()
            with pytest.raises(atoll.Error, match="removed from the run"):
                while True:
                    x = window.push_sum(x)
        while group.slot != 2 and not window.lost:
            x = window.push_sum(x)
            time.sleep(0.01)
        group.heal()
        if group.slot == 0:
            os.kill(frozen.value, signal.SIGCONT)
        while group.size < 3:
            x = window.push_sum(x)
            group.heal()
        return agree(group, window, x)

    assert peers(3, peer, silence=2) == pytest.approx([1] * 3, abs=1e-8)


def test_a_weight_that_dwindles_spoils_no_estimate():
    def peer(group):
        x = np.full(3, group.rank, "f4")
        with group.window(x, ring(directed=True), zero=True) as window:
            for _ in range(2000 * (group.rank == 0)):
                x = window.push_sum(x)
            assert (x == group.rank).all()
            assert group.allreduce(window.weight, "min") < 1e-100
            return agree(group, window, x, 1e-6)

    np.testing.assert_allclose(atoll.spawn(peer, 3), 1, atol=1e-4)


def test_a_restarted_peer_has_no_window_and_holds_nobody_up(serve):
    def survivor(group):
        window = group.window(float(group.rank), full(), zero=True)
        opened.set()
        wait_for(lambda: window.lost, "word of the loss")
        while group.heal() or group.size < 2:
            pass
        window.accumulate(3.0)
        window.flush()
        result = window.get(), window.collect(), window.update(5.0)
        window.close()
        with group.window(0.0, full()) as window:
            return result, window.get(), group.barrier()

    def victim(group):
        with group.window(1.0, full(), zero=True):
            opened.wait()
            die()

    def newcomer(group):
        with group.window(0.0, full()):
            group.barrier()

    opened = Event()
    coordinator = serve("--peers", 2, "--silence", 2)
    first, second = coordinator.start_in_order([survivor, victim])
    assert second.result() == KILLED
    wait_for(lambda: "lost peer-1" in coordinator.log(), "the loss")
    coordinator.start(newcomer, name="peer-1").result()
    assert first.result() == (([], 3, 5), [1], None)


def test_a_peer_that_closes_first_has_delivered_and_gives_back_what_it_no_longer_takes():
    def peer(group):
        window = group.window(0.0, full(), zero=True)
        if group.rank == 1:
            window.accumulate(3.0)
            window.accumulate(5.0)
            window.close()
        group.barrier()
        if group.rank == 0:
            assert (window.get(), window.lost, window.update(2.0)) == ([], [], 5)
            window.accumulate(0.5)
            window.flush()
            assert window.collect() == 8.5
        group.barrier()

    atoll.spawn(peer, 2)


def test_a_forked_child_cannot_use_a_window_or_harm_it(peers):
    def peer(group):
        window = group.window(np.full(1 << 19, group.rank, "f8"), full())

        def child():
            with pytest.raises(atoll.Error, match="forked child"):
                window.collect()
            window.close()

        Process(child).result()
        window.get()
        group.barrier()
        return window.collect().mean()

    assert peers(2, peer) == [1, 0]


def launch(*arguments):
    command = [ATOLL, "launch", "-n", "3", *arguments]
    return subprocess.check_output(command, text=True, timeout=PATIENCE)


def test_a_script_may_end_with_a_window_open_and_writes_on_their_way(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import os, sys, numpy, atoll\n"
        "x = numpy.ones(1 << 21)\n"
        "graph = atoll.topology.from_function(lambda n, _: numpy.full((n, n), 1 / n), period=1)\n"
        "window = atoll.connect().window(x, graph)\n"
        "if os.fork() == 0: sys.exit()\n"
        "os.wait()\n"
        "for _ in range(5): window.accumulate(x)\n"
        "print('done')\n"
    )
    assert launch(script).count("done") == 3


def test_the_manual_s_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", (ROOT / "docs/windows.md").read_text(), re.S):
        exec(example, names)


def test_the_example_reaches_the_true_mean(tmp_path):
    plot = tmp_path / "plot.png"
    command = [sys.executable, ROOT / "examples/push_sum.py", "--peers", "3", "--plot", plot]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    assert float(re.search(r"largest error (\S+)", output)[1]) < 1e-9
    assert plot.stat().st_size > 0
