"""Neighbor operations. test_conformance.py has their results on every engine."""

import re
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch

import atoll
from atoll import topology
from crew import Crew
from harness import KILLED, PATIENCE, ROOT, die
from hosts import network_or_skip

RING = topology.ring()
LARGE = 1_000_000


def outcome(call):
    try:
        return call()
    except (atoll.Mismatch, ValueError) as error:
        return f"{type(error).__name__}: {error}"


def test_a_peer_waits_only_for_its_neighbors():
    """Rank 3 starts only once rank 0, three hops away, has taken two steps."""
    ahead = threading.Event()

    def peer(group):
        assert group.rank != 3 or ahead.wait(PATIENCE)
        x = float(group.rank)
        for _ in range(2):
            x = group.neighbor_allreduce(x, RING)
        if group.rank == 0:
            ahead.set()
        return x

    np.testing.assert_allclose(atoll.spawn(peer, 6), RING.matrix(6) @ RING.matrix(6) @ range(6))


def test_one_peer_gives_the_exact_mean_in_subgroups_of_every_size():
    def peer(group):
        for size in range(1, group.size + 1):
            if some := group.split(0 if group.rank < size else None):
                x = np.array([some.rank**2], "f8")
                for step in range(topology.one_peer().period(size)):
                    some.neighbor_allreduce(x, topology.one_peer(), step=step, out=x)
                assert x[0] == pytest.approx((size - 1) * (2 * size - 1) / 6, rel=1e-14)
        return True

    assert all(atoll.spawn(peer, 13))


def test_trees_views_and_async_calls_keep_their_form_and_order():
    def peer(group):
        base = np.full((4, 6), 3.0 * group.rank, "f4")
        x = {"view": base[:, ::2], "pair": (torch.tensor([3.0 * group.rank]), 3.0 * group.rank)}
        first = group.neighbor_allreduce_async(x, topology.full())
        second = group.neighbor_allgather_async(group.rank, topology.ring(directed=True))
        total = group.allreduce_async(1)
        y = first.wait()
        assert y["view"].shape == (4, 3) and isinstance(y["pair"][0], torch.Tensor)
        group.neighbor_allreduce(base.T, topology.full(), out=base.T)
        return y["pair"][1], np.unique(base).tolist(), second.wait().tolist(), total.wait()

    assert atoll.spawn(peer, 3) == [(3, [3], [source], 3) for source in (2, 0, 1)]


def test_weights_and_partners_can_be_given_call_by_call():
    def peer(group):
        x, before, after = float(group.rank), (group.rank - 1) % 4, (group.rank + 1) % 4
        pulled = {"self_weight": 0.25, "src_weights": {before: 0.75}, "dst_weights": [after]}
        pushed = {"self_weight": 0.5, "src_weights": {before: 1}, "dst_weights": {after: x / 8}}
        unheard = {"self_weight": 1, "src_weights": {group.rank ^ 1: 0}}
        return [
            group.neighbor_allreduce(x, **pulled),
            group.neighbor_allreduce(x, **pushed),
            group.neighbor_allreduce(x, src_weights=[before, after]),
            group.neighbor_allreduce(x, src_weights={group.rank ^ 1: 0.25}),
            group.neighbor_allreduce(x if group.rank else np.inf, **unheard),
            *group.neighbor_allgather(x, src_ranks=[after, before]),
        ]

    expected = [
        [2.25, 0.25, 1.25, 2.25],
        [9 / 8, 0.5, 9 / 8, 2],
        [4 / 3, 1, 2, 5 / 3],
        [0.25, 0.75, 2.25, 2.75],
        [np.inf, 1, 2, 3],
        [1, 2, 3, 0],
        [3, 0, 1, 2],
    ]
    np.testing.assert_allclose(np.transpose(atoll.spawn(peer, 4)), expected)


def test_compression_keeps_the_sum_of_the_peers_values():
    def peer(group):
        x = np.random.default_rng(group.rank).normal(size=1000)
        before = group.allreduce(x)
        for _ in range(30):
            group.neighbor_allreduce(x, topology.exponential(), compression="int8", out=x)
        np.testing.assert_allclose(group.allreduce(x), before, atol=1e-12)
        return np.abs(x - before / 5).max()

    assert 0 < max(atoll.spawn(peer, 5)) < 0.02


def test_a_description_may_take_many_frames():
    def peer(group):
        x = {"k" * 300_000: np.ones(2), "n": 1.0}
        mixed = group.neighbor_allreduce(x, RING)["n"]
        x["n"] = np.ones(1 + group.rank)
        return (
            mixed,
            len(group.neighbor_allgather(x, RING)["n"]),
            outcome(lambda: group.neighbor_allreduce(x, RING))[:8],
        )

    assert atoll.spawn(peer, 2) == [(1, 2, "Mismatch"), (1, 1, "Mismatch")]


def test_a_call_that_is_wrong_says_why_and_the_group_goes_on():
    def peer(group):
        x, other = np.ones(3), 1 - group.rank
        fixed = topology.from_matrix(np.full((3, 3), 1 / 3))
        for arguments, options, reason in [
            ((x, topology.one_peer()), {}, "needs a step"),
            ((x, RING), {"step": -1}, "at least 0"),
            ((x.astype("i8"), RING), {}, "cast them"),
            ((x, fixed), {}, "for 3 peers, not 2"),
            ((x, RING), {"algorithm": "ring"}, "no algorithm"),
            ((x, RING), {"src_weights": [other]}, "one or the other"),
            ((x,), {"src_weights": [2]}, "ranks are 0 to 1"),
            ((x,), {"src_weights": [group.rank]}, "own"),
            ((x,), {"src_weights": [other, other]}, "twice"),
            ((x,), {"src_weights": {other: np.nan}}, "weight is nan"),
        ]:
            with pytest.raises(ValueError, match=reason):
                group.neighbor_allreduce(*arguments, **options)
        with pytest.raises(TypeError, match="needs a topology"):
            group.neighbor_allreduce(x, topology.ring)
        handle = group.neighbor_allreduce_async(
            x, topology.from_function(lambda n, k: 1 / k), step=0
        )
        with pytest.raises(ZeroDivisionError):
            handle.wait()
        return group.neighbor_allreduce(float(group.rank), RING)

    assert atoll.spawn(peer, 2) == [0.5, 0.5]


@pytest.mark.parametrize("count", [1, LARGE])
def test_partners_that_do_not_match_are_a_mismatch_and_never_a_hang(count):
    def peer(group):
        x, rank = np.ones(count, "f4"), group.rank
        mix = group.neighbor_allreduce
        w = np.full((3, 3), 1 / 3) if rank else np.full((3, 3), 0.25) + np.eye(3) / 4
        calls = [
            # Each waits for one that waits for another.
            lambda: mix(x, src_weights=[(rank + 1) % 3]),
            # Both ends of each edge would only give.
            lambda: mix(x, self_weight=1, dst_weights={0, 1, 2} - {rank}),
            lambda: mix(x, topology.exponential(one_peer=True), step=rank // 2),
            lambda: mix(x, topology.from_function(lambda n, step: w, period=1)),
            lambda: mix(x, RING) if rank else group.allreduce(x),
            lambda: mix(x, RING, two_level=rank == 0),
            lambda: group.barrier() if rank else mix(x, self_weight=1).sum(),
        ]
        return [outcome(call) for call in calls], group.allreduce(1)

    words = [
        "without it",
        "gives values to",
        "at step 1",
        "weighs",
        "collective|neighbor operation",
    ]
    for rank, (outcomes, total) in enumerate(atoll.spawn(peer, 3)):
        assert total == 3 and (rank or outcomes.pop() == count)
        for word, message in zip([*words, "between hosts", "barrier"], outcomes, strict=False):
            assert re.match(f"Mismatch: .*({word})", message), message


@pytest.mark.parametrize("then", ["leaves", "heals", "stays busy"])
def test_a_peer_that_was_left_out_is_told_whatever_the_other_does_next(then):
    told = threading.Event()

    def peer(group):
        busy = group.split(0 if group.rank else None)
        if group.rank == 0:
            message = outcome(lambda: group.neighbor_allreduce(np.ones(LARGE), src_weights=[1]))
            told.set()
        else:
            message = group.neighbor_allreduce(1.0, src_weights=[3 - group.rank])
        while then == "stays busy" and busy and not busy.allreduce(told.is_set()):
            pass
        if then == "heals":
            group.heal()
        return message

    first, *others = atoll.spawn(peer, 3)
    assert first.startswith("Mismatch") and others == [1, 1]


def test_a_timeout_names_the_neighbor_and_the_group_heals():
    gave_up = threading.Event()

    def peer(group):
        if group.rank == 0:
            with pytest.raises(atoll.Timeout, match="waiting for peer-1;"):
                group.neighbor_allreduce(1.0, src_weights=[1], timeout=0.05)
            gave_up.set()
        assert gave_up.wait(PATIENCE)
        group.heal()
        return group.neighbor_allreduce(3.0 * group.rank, RING)

    assert atoll.spawn(peer, 3) == [3, 3, 3]


def test_a_loss_reaches_every_peer_and_the_ring_closes_after_healing(peers, transport):
    def peer(group):
        x = np.full(LARGE, group.rank, "f4")
        with pytest.raises(atoll.PeerLost, match="peer-4"):
            for step in range(10):
                if group.rank == 4 and step == 2:
                    die()
                group.neighbor_allreduce(x, RING)
        group.heal()
        return float(group.neighbor_allreduce(x, RING)[-1])

    *survivors, lost = peers(5, peer, **transport)
    assert survivors == pytest.approx([4 / 3, 1, 2, 5 / 3]) and lost == KILLED


def test_inside_atomic_the_survivors_mix_once_from_their_first_values(peers):
    def peer(group):
        x = np.full(LARGE, group.rank, "f4")

        def block():
            group.neighbor_allreduce(x, RING, out=x)
            if group.rank == 4:
                die()
            group.barrier()

        group.atomic(block)
        return float(x[-1])

    assert peers(5, peer)[:4] == pytest.approx([4 / 3, 1, 2, 5 / 3])


def mix_between_hosts(group):
    host = group.allgather(group.local_size)[group.rank]  # Hosts have 1, 2 and 3 peers.
    x = np.full(200_000, 10 * host + group.local_rank, "f4")
    one_way = topology.ring(directed=True)
    mixed = group.neighbor_allreduce(x, one_way, two_level=True)
    packed = group.neighbor_allreduce(x, one_way, two_level=True, compression="int8")
    np.testing.assert_allclose(packed, mixed, rtol=1e-5)
    odd = x[1:] if group.local_rank == 2 else x
    failure = outcome(lambda: group.neighbor_allreduce(odd, one_way, two_level=True))
    return host, np.unique(mixed).tolist(), failure, group.allreduce(1)


def test_two_levels_mix_the_means_of_hosts(tmp_path):
    with network_or_skip(3) as hosts:
        crew = Crew("shared-memory", 6, tmp_path, [hosts[i] for i in (0, 1, 2, 1, 2, 2)])
        try:
            results = crew.run(mix_between_hosts)
        finally:
            crew.stop()
    order = list(dict.fromkeys(host for host, *_ in results))
    means = {1: 10, 2: 20.5, 3: 31}
    for host, mixed, failure, total in results:
        assert mixed == pytest.approx([(means[host] + means[order[order.index(host) - 1]]) / 2])
        assert failure.startswith("Mismatch") and "(199999,)" in failure and total == 6


def test_the_consensus_example_runs(tmp_path):
    command = [sys.executable, ROOT / "examples/consensus.py", "--peers", "6", "--out", tmp_path]
    table = subprocess.check_output(command, text=True, timeout=PATIENCE)
    assert re.search(r"one_peer\(\) .* 4$", table, re.MULTILINE)
    assert {path.name for path in tmp_path.iterdir()} == {"consensus.png", "topologies.png"}


def test_the_manual_s_examples_run():
    manual = (ROOT / "docs/topologies.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    assert len(blocks) >= 3
    atoll.spawn(lambda group: exec("\n".join(blocks), {}), 4)


def test_flat_lists_and_dicts_match_the_same_trees_in_another_order_or_type():
    def peer(group):
        x = float(group.rank)
        named = {"b": x, "a": 10 * x} if group.rank else {"a": 10 * x, "c": None, "b": x}
        mixed = group.neighbor_allreduce(named, RING)
        listed = group.neighbor_allreduce([x, 10 * x] if group.rank else (x, 10 * x), RING)
        return mixed["a"], mixed["b"], listed

    assert atoll.spawn(peer, 2) == [(5, 0.5, (0.5, 5)), (5, 0.5, [0.5, 5])]
