"""The round's arithmetic and corners, on NumPy arrays whose updates the tests choose."""

import collections
import sys
import threading

import numpy as np
import pytest

import atoll
from harness import Process
from models import all_equal

EXACT = {"compression": "none", "outer_warmup": 0}


def test_the_published_check_values(peers):
    def peer(group):
        center = [1, 2, 6][group.rank]
        seen = []
        with atoll.DiLoCo(
            np.zeros(1), sync_every=5, on_round=lambda run: seen.append(run.params[0]), **EXACT
        ) as run:
            x = run.params
            for _ in run.steps(15):
                x = run.step(x - 0.1 * (x - center))
        return seen

    for seen in peers(3, peer):
        assert seen == pytest.approx([1.633945, 3.074541, 3.978049], abs=1e-6)


def walk(steps, by=1.0, size=3, **options):
    """Adds `by` at each step, and gives the first value after each round."""
    seen = []
    with atoll.DiLoCo(
        np.zeros(size, "f4"), on_round=lambda run: seen.append(float(run.params[0])), **options
    ) as run:
        for _ in run.steps(steps):
            run.step(run.params + np.float32(by))
    return seen


def test_the_warm_up_is_plain_averaging_for_300_steps():
    seen = Process(lambda: walk(560, sync_every=140, compression="none")).result()
    assert seen == pytest.approx([140, 280, 420, 420 + 0.7 * 1.9 * 140])


def test_a_short_closing_round_moves_by_its_own_steps(peers):
    for seen in peers(2, lambda group: walk(21, sync_every=10, **EXACT)):
        assert len(seen) == 3
        assert seen[2] - seen[1] == pytest.approx(1, abs=1e-5)


def test_weights_set_each_peers_share(peers):
    def peer(group):
        return walk(
            1, by=10**group.rank, sync_every=1, weight=[3, 1, 0][group.rank], compression="none"
        )

    assert peers(3, peer) == [[3.25]] * 3


@pytest.mark.parametrize(
    ("compression", "error", "bytes_per_value"),
    [("none", 1e-6, 4), ("fp16", 2e-3, 2), ("bf16", 2e-2, 2), ("int8", 2e-2, 1 + 4 / 128)],
)
def test_compression_saves_bytes_and_keeps_tiny_updates_beside_an_outlier(
    peers, transport, compression, error, bytes_per_value
):
    size = 400_000

    def update(rank):
        values = np.random.default_rng(rank).uniform(-1e-9, 1e-9, size).astype("f4")
        values[0] = 1e3
        return values

    def peer(group):
        with atoll.DiLoCo(np.zeros(size, "f4"), sync_every=1, compression=compression) as run:
            run.step(update(group.rank))
        return run.params, run.last_round.bytes_sent

    (first, sent), (second, _) = peers(2, peer, **transport)
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(
        first[1024:], ((update(0) + update(1)) / 2)[1024:], rtol=0, atol=error * 1e-9
    )
    assert sent == pytest.approx(size * bytes_per_value, rel=0.03)


def test_nested_parameters_keep_their_form_and_the_callers_arrays_are_not_written(peers):
    Pair = collections.namedtuple("Pair", "left right")

    def peer(group):
        items = [
            ("w", [np.ones((2, 3), "f2").T, 1.0]),
            ("pair", Pair(np.float32(1), None)),
            ("n", np.array([4])),
        ]
        start = dict(items[:: 1 - 2 * group.rank])
        with atoll.DiLoCo(start, sync_every=1, compression="none") as run:
            mine = {**start, "w": [start["w"][0] * (2 + 2 * group.rank), 5.0 * group.rank]}
            params = run.step(mine)
        assert (start["w"][0] == 1).all() and (mine["w"][0] == 2 + 2 * group.rank).all()
        assert list(params) == list(start) and params["pair"] == Pair(1, None)
        assert (type(params["pair"].left), type(params["w"][1])) == (np.float32, float)
        assert (params["w"][0].dtype, params["n"].dtype) == ("f2", "i8")
        return params["w"][0].tolist(), params["w"][1], params["n"].tolist()

    assert peers(2, peer) == [([[3, 3]] * 3, 2.5, [4])] * 2


def test_shared_shows_the_last_commit_and_restores_local_work():
    def main():
        with atoll.DiLoCo(np.zeros(2), sync_every=2, compression="none") as run:
            for _ in range(3):
                run.params += 1
                run.step(run.params)
            with run.shared():
                kept = run.params
                with pytest.raises(atoll.Error, match=r"inside shared\(\)"):
                    run.step(kept)
            return kept.tolist(), run.params.tolist()

    assert Process(main).result() == ([2, 2], [3, 3])


@pytest.mark.parametrize(("dtype", "huge"), [("f4", 3e38), ("f2", 6e4)])
def test_an_update_that_would_overflow_is_rejected_and_named(peers, dtype, huge):
    def peer(group):
        with atoll.DiLoCo(np.zeros(300_000, dtype), sync_every=1, **EXACT) as run:
            local = run.params + 1
            if group.rank == 1:
                local[-1] = huge
            run.step(local)
        return run.params.tobytes(), float(run.params[-1]), run.last_round.rejected

    results = peers(3, peer)
    assert all_equal(results)
    _, last, rejected = results[0]
    assert last == pytest.approx(0.7 * 1.9, rel=1e-3)
    assert list(rejected) == ["peer-1"] and "overflow" in rejected["peer-1"]


@pytest.mark.parametrize(("by", "weight", "why"), [(np.nan, 1, "NaN"), (1, 0, "weight is zero")])
def test_rounds_with_no_usable_update_change_nothing_warn_and_then_raise(
    peers, capfd, by, weight, why
):
    def peer(group):
        with pytest.raises(atoll.Error, match=f"3 rounds in a row.*{why}"):
            with atoll.DiLoCo(np.ones(3), sync_every=1, weight=weight, **EXACT) as run:
                start = run.fingerprint
                for step in run.steps(10):
                    run.step(run.params + by)
                    assert (run.fingerprint, run.params.tolist()) == (start, [1, 1, 1])
                    assert (run.last_round.number, run.last_round.contributors) == (step + 1, [])
        return step

    assert peers(2, peer) == [2, 2]
    assert "round 1 had no usable update" in capfd.readouterr().err


def test_a_round_with_no_usable_update_keeps_the_momentum():
    def main():
        with atoll.DiLoCo(np.zeros(1), sync_every=1, **EXACT) as run:
            return [run.step(run.params + by)[0] for by in (1, np.inf, 0)]

    assert Process(main).result() == pytest.approx([1.33, 1.33, 1.33 + 0.7 * 0.81])


def test_metrics_are_the_peers_means(peers):
    key = 'a "key"\n<b>'

    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=2) as run:
            for step in run.steps(2):
                run.log(loss=step + 10 * group.rank, broken=np.nan)
                if group.rank == 0:
                    run.log(**{key: 7})
                run.step(run.params)
        last = run.last_round
        return last.number, last.step, last.contributors, last.metrics, last.seconds > 0

    assert peers(2, peer) == [(1, 2, ["peer-0", "peer-1"], {"loss": 5.5, key: 7}, True)] * 2


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"sync_every": 0}, ValueError, "sync_every must be at least 1"),
        ({"sync_every": 2.5}, TypeError, "sync_every must be a whole number"),
        ({"outer_lr": float("nan")}, ValueError, "outer_lr"),
        ({"outer_momentum": 1}, ValueError, "outer_momentum"),
        ({"outer_warmup": -1}, ValueError, "outer_warmup"),
        ({"compression": "zip"}, ValueError, "choose from none, fp16, bf16, int8"),
        ({"weight": -1}, ValueError, "weight"),
        ({"offload": True}, ValueError, "not on a GPU"),
        ({"sync_evry": 5}, TypeError, "sync_evry"),
        ({"params": np.array([np.nan])}, atoll.Error, "NaN or infinity before any training"),
        ({"params": np.arange(3)}, ValueError, "nothing to train"),
    ],
)
def test_bad_options_are_errors(options, error, words):
    def main():
        with pytest.raises(error, match=words), atoll.DiLoCo(**{"params": np.ones(1), **options}):
            pass
        return walk(1, sync_every=1, compression="none")

    assert Process(main).result() == [1]


def test_parameters_that_change_form_are_an_error():
    def main():
        for params, words in [
            ({"a": np.ones(3)}, r"params\['a'\] was .* \(2,\)"),
            ({"b": np.ones(2)}, "where they had"),
        ]:
            with (
                pytest.raises(ValueError, match=words),
                atoll.DiLoCo({"a": np.ones(2)}, sync_every=1) as run,
            ):
                run.step(params)
        return "raised"

    assert Process(main).result() == "raised"


def test_an_update_whose_momentum_would_overflow_later_is_rejected_now(peers):
    def peer(group):
        rejected = []
        with atoll.DiLoCo(np.zeros(1, "f2"), sync_every=1, **EXACT) as run:
            for step in run.steps(20):
                run.step(run.params + (30_000 if (group.rank, step) == (1, 0) else 0))
                rejected += run.last_round.rejected
        return rejected, float(run.params[0])

    assert peers(2, peer) == [(["peer-1"], 0)] * 2


def test_a_loop_that_keeps_its_own_array_works_and_is_warned_to_copy_the_result(peers):
    def peer(group):
        own = np.zeros(2)
        with pytest.warns(UserWarning, match="has replaced"):
            with atoll.DiLoCo(own, sync_every=2, compression="none") as run:
                for _ in run.steps(4):
                    own += 2 * group.rank
                    own[:] = run.step(own)
        return own.tolist()

    assert peers(2, peer) == [[4, 4]] * 2


def test_other_threads_may_log_and_watch():
    def main():
        with atoll.DiLoCo(np.zeros(1), sync_every=1, outer_momentum=0) as run:
            seen, keys = set(), set()
            done = threading.Event()

            def watch():
                while not done.is_set():
                    run.log(**{f"key {len(seen) % 50}": 1})
                    if last := run.last_round:
                        seen.update(last.contributors, last.metrics.values())

            watcher = threading.Thread(target=watch)
            watcher.start()
            sys.setswitchinterval(1e-5)
            for step in run.steps(10**9):
                run.log(own=1)
                run.step(run.params + 1)
                keys.update(run.last_round.metrics)
                if step >= 3000 and len(keys) > 1 and 1 in seen:
                    break
            done.set()
            watcher.join()
        return seen

    assert Process(main).result() == {"peer-0", 1}
