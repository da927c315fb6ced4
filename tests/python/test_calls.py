"""Async calls, timeouts, messages, subgroups and spawn."""

import gc
import os
import signal
import threading
import time
from collections import OrderedDict

import numpy as np
import pytest
import torch

import atoll
from harness import KILLED, PATIENCE, Event, Process, die, wait_for

LARGE = 3_000_000


def ramp(factor, count=LARGE):
    return np.arange(count, dtype="i4") * factor


def test_async_calls_run_by_themselves_and_in_order(peers, transport):
    def peer(group):
        x = ramp(1 + group.rank)
        handles = [group.allreduce_async(x, out=x), group.broadcast_async(group.rank, root=1)]
        wait_for(handles[-1].done, "the calls")
        assert handles[0].done() and (x == ramp(3)).all()
        group.allreduce_async(ramp(1))  # Nobody holds this one's handle or its array.
        gc.collect()
        handles += [group.allgather_async(np.ones(group.rank)), group.barrier_async()]
        assert group.allreduce(1) == 2 and all(handle.done() for handle in handles)
        assert handles[0].wait() is x and handles[2].wait() is handles[2].wait()
        return handles[1].wait(), handles[2].wait().tolist(), handles[3].wait()

    assert peers(2, peer, **transport) == [(1, [1], None)] * 2


def test_a_handle_is_not_done_before_the_others_call(peers):
    looked = Event()

    def peer(group):
        assert group.rank == 0 or looked.wait(PATIENCE)
        handle = group.allreduce_async(1)
        assert group.rank == 1 or not handle.done()
        looked.set()
        return handle.wait()

    assert peers(2, peer) == [2, 2]


def test_a_loss_fails_every_pending_call_and_the_group_heals(peers, transport):
    def peer(group):
        if group.rank == 2:
            group.recv(0), group.recv(1)
            die()
        handles = [group.allreduce_async(ramp(1)), group.barrier_async(), group.recv_async(2)]
        group.send_async(0, 2)
        for handle in [*handles, *handles]:
            with pytest.raises(atoll.PeerLost, match="peer-2"):
                handle.wait()
        group.heal()
        return group.allreduce_async(1).wait()

    assert peers(3, peer, **transport) == [2, 2, KILLED]


def test_async_results_inside_atomic_are_written_only_on_commit(peers):
    def peer(group):
        x, y = np.ones(3), np.zeros(3)

        def block():
            if group.slot == 2:
                die()
            handle = group.allreduce_async({"x": x}, out={"x": x})
            group.send(np.full(3, group.size, "f8"), (group.rank + 1) % group.size)
            wait_for(handle.done, "the call")
            handle.wait()
            group.recv((group.rank - 1) % group.size, out=y)
            assert (x == 1).all() and (y == 0).all()

        group.atomic(block)
        return x.tolist(), y.tolist()

    assert peers(3, peer) == [([2] * 3, [2] * 3)] * 2 + [KILLED]


@pytest.mark.parametrize("queued", [False, True])
def test_a_collective_times_out_naming_the_peer_and_the_group_heals(peers, queued):
    over = Event()

    def peer(group):
        if group.rank == 1:
            assert over.wait(PATIENCE)
            if queued:
                group.barrier()
            with pytest.raises(atoll.PeerLost, match="peer-0"):
                group.allreduce(ramp(1))
        else:
            first = group.barrier_async() if queued else None
            with pytest.raises(atoll.Timeout, match="an earlier one" if queued else "peer-1"):
                group.allreduce(ramp(1), timeout=0.05)
            over.set()
            assert first is None or first.wait() is None
        group.heal()
        return group.allreduce(1, timeout=PATIENCE)

    assert peers(2, peer) == [2, 2]


def test_messages_keep_their_form_and_go_by_tag(peers, transport):
    message = OrderedDict(
        z=[torch.ones(2, 3, dtype=torch.bfloat16).T, (np.float16(2), 3, None)], a={(1, "b"): 1.5}
    )

    def peer(group):
        if group.rank == 0:
            for tag, x in [(1, ramp(1)), (-7, message), (1, True), (2**40, ramp(2)), (5, [])]:
                group.send(x, to=1, tag=tag)
            return None
        assert group.recv(0, tag=5) == []
        assert (group.recv(source=0, tag=2**40) == ramp(2)).all()
        got = group.recv(0, -7)
        assert list(got) == ["z", "a"] and got["a"] == message["a"]
        torch.testing.assert_close(got["z"][0], message["z"][0])
        assert [(type(x), x) for x in got["z"][1]] == [(type(x), x) for x in message["z"][1]]
        out = np.zeros((LARGE, 2), "i4")[:, 0]
        with pytest.raises(atoll.Mismatch, match=r"\(3000000,\).*\(5,\)"):
            group.recv(0, 1, out=out[:5])
        assert group.recv(0, 1, out=out) is out and (out == ramp(1)).all()
        return group.recv(0, 1)

    assert peers(2, peer, **transport) == [None, True]


def test_peers_that_all_send_before_they_receive_do_not_wait_for_each_other(peers, transport):
    def peer(group):
        for to in range(group.size):
            group.send(ramp(group.rank), to)
        group.barrier()
        return [(group.recv(source) == ramp(source)).all() for source in range(group.size)]

    assert peers(3, peer, **transport) == [[True] * 3] * 3


def test_messages_and_collectives_do_not_wait_for_each_other(peers, transport):
    def peer(group):
        if group.rank == 2:
            token = group.recv(1)
            return token, group.allreduce(ramp(1))[1]
        total = group.allreduce_async(ramp(1))
        late = group.recv_async(1, tag=9) if group.rank == 0 else None
        token = group.send(ramp(5), 1) if group.rank == 0 else group.send(int(group.recv(0)[1]), 2)
        total.wait()
        return late.wait() if late else group.send(4, 0, tag=9) or token, total.wait()[1]

    assert peers(3, peer, **transport) == [(4, 3), (None, 3), (5, 3)]


def test_threads_may_send_and_receive_beside_collectives(peers, transport):
    def peer(group):
        other, received = 1 - group.rank, []
        threads = [
            threading.Thread(
                target=lambda: [group.send(ramp(i, 50_000), other) for i in range(50)]
            ),
            threading.Thread(
                target=lambda: received.extend(group.recv(other)[1] for _ in range(50))
            ),
        ]
        for thread in threads:
            thread.start()
        sums = [group.allreduce(ramp(i, 100_000))[1] for i in range(50)]
        for thread in threads:
            thread.join()
        return received, sums

    assert peers(2, peer, **transport) == [(list(range(50)), list(range(0, 100, 2)))] * 2


def test_a_message_that_times_out_or_is_cancelled_spoils_nothing(peers, transport):
    tried, given_up = Event(), Event()

    def peer(group):
        if group.rank == 0:
            assert tried.wait(PATIENCE)
            with pytest.raises(atoll.Timeout, match="send timed out waiting for peer-1"):
                group.send(np.zeros(10**8, "u1"), 1, timeout=0.2)
            given_up.set()
            group.send(7, 1)
        else:
            with pytest.raises(atoll.Timeout, match="recv timed out waiting for peer-0"):
                group.recv(0, timeout=0)
            handle = group.recv_async(0)
            handle.cancel()
            with pytest.raises(atoll.Error, match="cancelled"):
                handle.wait()
            tried.set()
            assert given_up.wait(PATIENCE)
            assert group.recv(0, timeout=PATIENCE) == 7
        return group.allreduce(1)

    assert peers(2, peer, **transport) == [2, 2]


def test_a_recv_ends_when_its_message_can_never_come(peers, transport):
    def peer(group):
        if group.rank == 0:
            return group.send(ramp(1, 1000), 3)
        if group.rank == 1:
            group.recv(3)
            die()
        if group.rank == 3:
            group.send(0, 1)
            assert group.recv(0)[1] == 1
            for source, name in [(0, "peer-0"), (1, "peer-1"), (2, "peer-1")]:
                with pytest.raises(atoll.PeerLost, match=name):
                    group.recv(source)
        group.heal()
        if group.rank == 1:
            with pytest.raises(atoll.Mismatch, match="message that peer-2 has not sent"):
                group.recv(0)
        return group.atomic(lambda: group.allreduce(1))

    assert peers(4, peer, **transport) == [None, KILLED, 2, 2]


def test_a_pending_recv_outlasts_rounds_and_healing_drops_old_messages(peers):
    def peer(group):
        other = 1 - group.rank
        pending = group.recv_async(other)
        group.atomic(group.barrier)
        group.send(-1, other, tag=1)
        group.send(1, other)
        assert pending.wait() == 1
        group.heal()
        group.send(2, other, tag=1)
        return group.recv(other, tag=1)

    assert peers(2, peer) == [2, 2]


def test_subgroups_have_their_own_ranks_calls_and_messages(peers, transport):
    def peer(group):
        half = group.split(None if group.rank == 4 else group.rank % 2, key=-group.rank)
        if half is None:
            return group.allreduce(0), None
        for _ in range(1 + group.rank % 2):
            members = half.allgather(group.rank).tolist()
        group.send(False, members[1 - half.rank])
        half.send(True, 1 - half.rank)
        assert half.recv(1 - half.rank) and not group.recv(members[1 - half.rank])
        with half.split(half.rank) as single:
            assert (single.size, single.allreduce(5)) == (1, 5)
        with pytest.raises(atoll.Error, match="subgroup is closed"):
            single.barrier()
        for refused in (
            half.heal,
            lambda: half.atomic(int),
            atoll.DiLoCo(1.0, group=half).__enter__,
        ):
            with pytest.raises(atoll.Error, match="a subgroup cannot"):
                refused()
        return group.allreduce(half.rank), members

    assert peers(5, peer, **transport) == [(2, [2, 0]), (2, [3, 1])] * 2 + [(2, None)]


def test_a_loss_stops_only_its_own_subgroup_which_then_shrinks(peers, transport):
    noticed = Event()

    def peer(group):
        part = group.split(group.rank // 3)
        if group.rank == 0:
            for rank in range(1, 5):
                group.recv(rank)
            die()
        group.send(0, 0)
        if group.slot < 3:
            with pytest.raises(atoll.PeerLost, match="peer-0"):
                part.barrier()
            noticed.set()
        else:
            assert noticed.wait(PATIENCE)
            assert [part.allreduce(ramp(1))[1] for _ in range(3)] == [2] * 3
        group.heal()
        return part.rank, part.allgather(group.slot).tolist()

    expected = [KILLED, (0, [1, 2]), (1, [1, 2]), (0, [3, 4]), (1, [3, 4])]
    assert peers(5, peer, **transport) == expected


def test_calls_of_two_groups_in_different_orders_are_an_error(peers):
    def peer(group):
        same = group.split(0)
        with pytest.raises((atoll.Mismatch, atoll.PeerLost)) as caught:
            (group if group.rank else same).barrier()
        group.heal()
        return str(caught.value), same.allreduce(1)

    results = peers(2, peer)
    assert any("different groups" in message for message, _ in results)
    assert [total for _, total in results] == [2, 2]


def test_lists_may_repeat_and_swap_their_arrays(peers):
    def peer(group):
        a, b = ramp(1), ramp(10)
        tied = [a, a]
        group.allreduce(tied, out=tied)
        group.allreduce_async([a, b], out=[b, a]).wait()
        with pytest.raises(ValueError, match="same lists and keys"):
            group.allreduce({"a": a}, out={"b": a})
        mixed = group.allreduce({"loss": 1.5, "n": (2, torch.ones(1)), "none": None, "no": []})
        assert mixed == {"loss": 3.0, "n": (4, torch.full([1], 2.0)), "none": None, "no": []}
        return (a == ramp(20)).all(), (b == ramp(4)).all(), group.allreduce([])

    assert peers(2, peer) == [(True, True, [])] * 2


def test_wrong_options_say_what_is_wrong(peers):
    def peer(group):
        x = np.ones(3, "f4")
        for call, error, words in [
            (lambda: group.allreduce(x, timout=1), TypeError, "no option 'timout'"),
            (lambda: group.allreduce(x, timeout=-1), ValueError, "at least 0"),
            (lambda: group.allreduce(x, timeout=np.nan), ValueError, "at least 0"),
            (lambda: group.allreduce(x, compression="zip"), ValueError, "choose from none"),
            (lambda: group.allreduce(1, compression="int8"), ValueError, "floating values"),
            (lambda: group.allreduce(x, "max", compression="int8"), ValueError, "sum and mean"),
            (lambda: group.allgather(x, algorithm="ring"), ValueError, "choose from auto, direct"),
            (lambda: group.reduce_scatter(1.0), ValueError, "no axes"),
            (lambda: group.alltoall(x, splits=[3]), ValueError, "each of the 2 peers"),
            (lambda: group.send(x, 2), ValueError, "to is 2, and the ranks are 0 to 1"),
            (lambda: group.recv_async(-1).wait(), ValueError, "source is -1"),
            (lambda: group.send({object(): x}, 0), TypeError, "a key"),
        ]:
            with pytest.raises(error, match=words):
                call()
        return group.allreduce(1, timeout=np.inf)

    assert peers(2, peer) == [2, 2]


def test_compression_keeps_each_array_to_its_own_scale_and_shows_nan(peers):
    def peer(group):
        noise = np.random.default_rng(0).normal(size=1000)
        arrays = [noise * 1e6, noise * 1e-20, np.array([1, np.inf]), np.array([2**60])]
        large, tiny, bad, whole = group.allreduce(arrays, op="sum", compression="int8")
        np.testing.assert_allclose(large, 2e6 * noise, atol=1e5)
        np.testing.assert_allclose(tiny, 2e-20 * noise, atol=1e-21)
        return np.isfinite(bad[1]), whole.tolist()

    assert peers(2, peer) == [(False, [2**61])] * 2


def test_closing_fails_what_is_pending(peers):
    closed = Event()

    def peer(group):
        if group.rank == 1:
            return closed.wait(PATIENCE)
        handles = [group.barrier_async(), group.barrier_async(), group.recv_async(1)]
        group.close()
        closed.set()
        for handle in handles:
            with pytest.raises(atoll.Error, match="closed"):
                handle.wait()
        return True

    assert peers(2, peer) == [True, True]


def test_ctrl_c_interrupts_a_wait_and_pending_calls_use_no_processor(peers):
    done = Event()

    def peer(group):
        if group.rank == 1:
            assert done.wait(PATIENCE)
            group.send(3, 0)
            return group.allreduce(1)
        handles = [group.recv_async(1), group.allreduce_async(1)]
        start = time.process_time()
        time.sleep(1)
        assert time.process_time() - start < 0.05
        for wait in (handles[0].wait, handles[1].wait, lambda: group.recv(1, tag=1)):
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
        done.set()
        return [handle.wait() for handle in handles]

    assert peers(2, peer) == [[3, 2], 2]


def test_spawn_runs_a_group_on_threads():
    def peer(group):
        assert atoll.connect() is group
        with atoll.DiLoCo(np.zeros(3), sync_every=1) as run:
            run.step(run.params + group.slot)
        return group.rank, group.size, group.allreduce(ramp(1, 100_000))[1], round(run.params[0], 1)

    assert Process(lambda: atoll.spawn(peer, 20)).result() == [(k, 20, 20, 9.5) for k in range(20)]


def test_spawn_raises_the_first_cause_and_can_be_interrupted():
    def failing(group):
        return 1 / 0 if group.rank == 2 else group.barrier()

    def endless(group):
        if group.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        while group.rank < 2:
            time.sleep(0.01)
        group.recv(0)

    def main():
        with pytest.raises(ZeroDivisionError):
            atoll.spawn(failing, 4)
        with pytest.raises(KeyboardInterrupt):
            atoll.spawn(endless, 3)
        with pytest.raises(ValueError, match="from 1 to 64"):
            atoll.spawn(failing, 0)
        return atoll.spawn(lambda group: group.allreduce(1), 1)

    assert Process(main).result() == [1]


def test_a_recv_in_atomic_ends_when_its_senders_block_fails(peers):
    def peer(group):
        def block():
            if group.slot == 0:
                raise KeyError("mine")
            return group.recv(0) if group.size == 2 else "alone"

        return group.atomic(block)

    assert peers(2, peer, may_raise=KeyError) == ["'mine'", "alone"]


def test_frames_of_a_failed_collective_do_not_hold_up_messages(peers, transport):
    def peer(group):
        if group.rank == 2:
            return group.recv(0), group.recv(1)
        failing = group.barrier_async()
        group.send(0, 2)
        with pytest.raises(atoll.PeerLost):
            failing.wait()
        group.heal()
        group.send(ramp(1, 10**7), 1 - group.rank)
        return group.recv(1 - group.rank)[-1]

    assert peers(3, peer, **transport) == [10**7 - 1] * 2 + [(0, 0)]


def test_atomic_answers_for_calls_that_nobody_waits_for_and_not_for_those_given_up(peers):
    def peer(group):
        x, unwritten = np.ones(2), np.zeros(2)

        def block():
            if group.slot == 2:
                die()
            group.recv_async(1 - group.rank, out=unwritten).cancel()
            group.allreduce_async(x, out=x)

        group.atomic(block)
        return x.tolist(), unwritten.tolist()

    assert peers(3, peer) == [([2, 2], [0, 0])] * 2 + [KILLED]


def test_another_threads_recv_is_no_part_of_an_atomic_block(peers):
    def peer(group):
        out = np.zeros(2)

        def block():
            group.send(np.ones(2), 1 - group.rank)
            thread = threading.Thread(target=lambda: group.recv(1 - group.rank, out=out))
            thread.start()
            thread.join()
            return out.tolist()

        return group.atomic(block)

    assert peers(2, peer) == [[1, 1]] * 2


@pytest.mark.parametrize("compression", ["none", "bf16"])
def test_a_recv_that_is_cancelled_halfway_leaves_its_message_whole(serve, compression):
    coordinator = serve("--peers", 2)
    message = {"whole": ramp(1, 30_000_000), "real": np.ones(200_000, "f4")}

    def sender(group):
        return group.send(message, 1, compression=compression)

    def receiver(group):
        out = {key: np.zeros_like(array) for key, array in message.items()}
        handle = group.recv_async(0, out=out)
        while not out["whole"][1]:
            os.sched_yield()
        handle.cancel()
        try:
            got = handle.wait()
        except atoll.Error:
            out["whole"][:] = -1
            got = group.recv(0)
        return all((got[key] == array).all() for key, array in message.items())

    started = coordinator.start_in_order([sender, receiver])
    assert [one.result() for one in started] == [None, True]


def test_a_message_goes_only_into_its_own_keys_and_closing_a_subgroup_ends_its_recv(peers):
    def peer(group):
        group.send({"a": np.ones(1), "b": np.zeros(1)}, 1 - group.rank)
        with pytest.raises(atoll.Mismatch, match=r"'a'.*'c'"):
            group.recv(1 - group.rank, out={"b": np.zeros(1), "c": np.zeros(1)})
        with group.split(0) as part:
            handle = part.recv_async(1 - group.rank)
        with pytest.raises(atoll.Error, match="subgroup was closed"):
            handle.wait()
        group.barrier()
        return group.recv(1 - group.rank, out={"b": np.ones(1), "a": np.zeros(1)})

    assert peers(2, peer) == [{"a": 1, "b": 0}] * 2
