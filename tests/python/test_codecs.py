"""What each codec sends, and topk in a run."""

import struct

import numpy as np
import pytest
import torch
from torch import nn

import atoll
import atoll.torch
from atoll.robust import (
    AdaptiveClip,
    CenteredClip,
    Custom,
    GeometricMedian,
    Krum,
    Mean,
    Median,
    NearestMix,
    TrimmedMean,
)
from harness import Barrier, wait_for
from hosts import network_or_skip
from rogue import UPDATE, Rogue
from test_guests import GROWTH, rejections

TOPK = {"sync_every": 1, "grace": None, "compression": "topk"}
PAPER = {**TOPK, "outer_lr": 1, "outer_momentum": 0}
SIZE = 33 * 4096  # Two chunks.
UPDATE_BYTES = 33 * 172


def update(slot, step, size=SIZE):
    """Whole numbers of different sizes, so that subtracting them is exact."""
    random = np.random.default_rng([slot, step])
    return (random.permutation(size) * random.choice([-1, 1], size)).astype("f4")


class Sender:
    """One peer's side of SparseLoCo."""

    feedback = np.float32(0)

    def __call__(self, values):
        tiles = (np.float32(0.95) * self.feedback + values).reshape(-1, 4096)
        places = np.argsort(-abs(tiles), 1, kind="stable")[:, :128]
        picks = np.take_along_axis(tiles, places, 1).astype("f8")
        large = abs(picks) > abs(picks).mean(1, keepdims=True)
        low, high = (abs(picks).mean(1, where=some, keepdims=True) for some in (~large, large))
        sent = np.zeros_like(tiles)
        np.put_along_axis(sent, places, np.sign(picks) * np.where(large, high, low), 1)
        self.feedback = (tiles - sent).ravel()
        return sent.ravel()


def assert_nearly_all_close(actual, expected):
    """Rounding may swap two values at the edge of the picks, or between their levels."""
    scale = abs(expected).max()
    assert np.count_nonzero(abs(actual - expected) > 1e-3 * scale) <= len(actual) // 10_000


def test_bytes_on_the_wire_against_float32_data_parallel(serve):
    """A round stands for 500 steps. The count has all headers, and the coordinator's messages."""
    targets = {"none": 490, "int8": 1900, "int4": 3500, "topk": 20_000}
    barrier = Barrier(2)
    with network_or_skip(2) as network:
        coordinator = serve("--peers", 2, "--listen", ":0", later=True)
        coordinator.prefix = network[0].prefix
        coordinator.serve()

        def count():
            barrier.wait()
            total = sum(host.bytes_received() for host in network)
            barrier.wait()
            return total

        def peer(group):
            model = nn.ParameterList([torch.zeros(8_000_000)])
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            noise = torch.randn(8_000_000, generator=torch.Generator().manual_seed(group.slot))

            def bytes_of_a_step(run):
                with run:
                    before = count()
                    (model[0] @ noise).backward()
                    optimizer.step()
                    return count() - before

            every_step = 500 * bytes_of_a_step(atoll.torch.DataParallel(model, optimizer))
            return {
                codec: every_step
                / bytes_of_a_step(
                    atoll.torch.DiLoCo(model, optimizer, **TOPK | {"compression": codec})
                )
                for codec in targets
            }

        started = []
        for host in network:
            with host.inside():
                started.append(coordinator.start(peer))
        savings, _ = (one.result() for one in started)
    print(savings)
    assert all(targets[codec] <= savings[codec] < 2 * targets[codec] for codec in targets), savings


@pytest.mark.parametrize(
    ("count", "options", "gain"), [(1, PAPER, 1), (8, {"outer_warmup": 1}, 1.33)]
)
def test_topk_is_sparseloco_and_its_bytes_stay_small(count, options, gain):
    def peer(group):
        steps = []
        with atoll.DiLoCo(np.zeros(SIZE, "f4"), **TOPK | options) as run:
            for step in run.steps(3):
                start = run.params.copy()
                steps.append(start - run.step(start - update(group.slot, step)))
        return np.array(steps), run.last_round.bytes_sent

    steps, sent = zip(*atoll.spawn(peer, count), strict=True)
    assert len({one.tobytes() for one in steps}) == 1
    senders = [Sender() for _ in range(count)]
    for step, actual in enumerate(steps[0]):
        mean = np.mean([send(update(slot, step)) for slot, send in enumerate(senders)], 0)
        assert_nearly_all_close(actual, mean * (gain if step else 1))
    assert sum(sent) <= 1.05 * (count - 1) * (count + 1) * UPDATE_BYTES


def train(group, steps, make=update, **options):
    with atoll.DiLoCo(np.zeros(SIZE, "f4"), **PAPER | options) as run:
        for step in run.steps(steps):
            run.step(run.params - make(group.slot, step))
    return run.params


def test_an_update_that_is_not_finite_leaves_the_feedback_as_it_was():
    def spoil(slot, step):
        values = update(slot, step - (step > 1))
        values[-1] = np.inf if step == 1 else values[-1]
        return values

    [spoiled] = atoll.spawn(lambda group: train(group, 4, spoil), 1)
    [plain] = atoll.spawn(lambda group: train(group, 3), 1)
    np.testing.assert_array_equal(spoiled, plain)


@pytest.mark.parametrize("fragments", [1, 3])
def test_each_slot_resumes_with_its_own_feedback(tmp_path, fragments):
    """Each step moves only the fragment that is next, so all ways of cutting end alike."""

    def by_fragment(slot, step):
        return update(slot, step // fragments) * (
            np.arange(SIZE) * fragments // SIZE == step % fragments
        )

    options = {
        "fragments": fragments,
        "sync_every": fragments,
        "checkpoint": tmp_path,
        "checkpoint_every": 0,
    }
    atoll.spawn(lambda group: train(group, 3 * fragments, by_fragment, **options), 2)
    assert len(list(tmp_path.glob("*error-feedback*"))) == 2 * 2
    resumed = atoll.spawn(lambda group: train(group, 5 * fragments, by_fragment, **options), 2)
    straight = atoll.spawn(lambda group: train(group, 5), 2)
    np.testing.assert_array_equal(resumed, straight)


@pytest.mark.parametrize(
    "rule",
    [
        Krum(1, keep=2),
        GeometricMedian(),
        CenteredClip(1e6),
        NearestMix(1, then=Mean()),
        AdaptiveClip(1, then=Krum(1)),
        Custom(lambda updates: updates[1]),
    ],
    ids=lambda rule: type(rule).__name__,
)
def test_a_distance_rule_takes_topk_and_its_result_stays_sparse(rule):
    def scaled(slot, step):
        return update(slot, step) * 2**slot

    def peer(group):
        rounds = []
        end = train(
            group, 1, scaled, defense=rule, on_round=lambda run: rounds.append(run.last_round)
        )
        return end, rounds[0].bytes_sent

    ends, sent = zip(*atoll.spawn(peer, 5), strict=True)
    assert len({end.tobytes() for end in ends}) == 1
    expected = rule(np.array([Sender()(scaled(slot, 0)) for slot in range(5)]))
    dense = isinstance(rule, Custom)
    np.testing.assert_allclose(
        -ends[0], expected, atol=abs(expected).max() * (0.01 if dense else 1e-4)
    )
    assert dense or sum(sent) < 2 * 4 * 6 * UPDATE_BYTES


def test_guests_keep_feedback_and_follow_the_run_under_zeno(serve, capfd):
    """All push the model up, which the loss likes, but for the last guest."""
    coordinator = serve("--peers", 2)
    invite = coordinator.command("invite")
    barrier = Barrier(4)

    def push(name, step):
        return abs(update("abgx".index(name), step)) * (1 if name == "x" else -1)

    def peer(group):
        options = {} if group.is_guest else {**PAPER, "defense": GROWTH}
        rounds = []
        with atoll.DiLoCo(np.zeros(SIZE, "f4"), **options) as run:
            barrier.wait()
            for step in run.steps(3):
                start = run.params.copy()
                rounds.append((start - run.step(start - push(group.name, step)), run.last_round))
        return rounds

    peers = [coordinator.start(peer, name=name) for name in "ab"]
    peers += [coordinator.start(peer, name=name, invite=invite) for name in "gx"]
    senders = {name: Sender() for name in "abg"}
    for step, seen in enumerate(zip(*(one.result() for one in peers), strict=True)):
        assert len({change.tobytes() for change, _ in seen}) == 1
        change, last = seen[0]
        assert sorted(last.contributors) == ["a", "b", "g"] and list(last.rejected) == ["x"]
        assert seen[2][1].bytes_sent < 1.05 * UPDATE_BYTES
        total = sum(send(push(name, step)) for name, send in senders.items())
        # Zeno chooses the factor.
        assert_nearly_all_close(change, total * np.median(change[total != 0] / total[total != 0]))
    assert "fetching it again" not in capfd.readouterr().err


@pytest.mark.parametrize(
    "streaming", [{}, {"fragments": 2, "overlap": 1}], ids=["whole", "streaming"]
)
def test_a_newcomer_joins_and_a_peer_dies(serve, journal, streaming):
    def peer(group):
        return journal.train(group, size=600_000, sync_every=4, compression="topk", **streaming)

    coordinator = serve("--peers", 2)
    peers = coordinator.start_in_order([peer] * 2)
    journal.await_round_of("peer-0", "peer-1")
    peers.append(coordinator.start(peer, name="new"))
    journal.await_round_of("peer-0", "peer-1", "new")
    peers.pop(0).kill()
    journal.await_round_of("peer-1", "new")
    journal.end.set()
    assert len({one.result() for one in peers}) == 1
    journal.check_one_history(mean=False)


def test_a_guest_whose_picks_share_a_place_is_dropped(serve, journal):
    coordinator = serve("--peers", 1)
    owner = coordinator.start(
        lambda g: journal.train(g, compression="topk", defense=GROWTH), name="a"
    )
    journal.await_round_of("a")
    with Rogue(coordinator.command("invite"), coordinator.folder).lodge() as one:
        one.tell_host(UPDATE, struct.pack("<IffI160x", 1, 1, 1, 0b11))
        wait_for(lambda: "malformed" in str(rejections(journal, "rogue")), "the rejection")
    journal.end.set()
    assert isinstance(owner.result(), bytes)


def test_topk_is_refused_where_it_cannot_work():
    def peer(group):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        x = np.ones(3, "f4")
        for call in (
            lambda: group.allreduce(x, compression="topk"),
            lambda: group.neighbor_allreduce(x, atoll.topology.ring(), compression="topk"),
            lambda: atoll.Gossip(x, compression="topk").__enter__(),
            lambda: atoll.torch.DataParallel(model, optimizer, compression="topk").__enter__(),
        ):
            with pytest.raises(ValueError, match="topk is only for DiLoCo"):
                call()
        for rule in (Median(), TrimmedMean(1), NearestMix(1, then=Median())):
            with pytest.raises(ValueError, match="cannot be used with topk"):
                atoll.DiLoCo(x, compression="topk", defense=rule).__enter__()

    atoll.spawn(peer, 1)
