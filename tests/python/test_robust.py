"""The robust rules and the faults, called alone."""

import copy
import math
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from atoll import faults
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
    Zeno,
)
from rival import byzfl

NAN, INF = math.nan, math.inf


def sturdy(f):
    return [
        Median(),
        TrimmedMean(f),
        Krum(f),
        Krum(f, keep=3),
        GeometricMedian(),
        CenteredClip(5.0),
        CenteredClip(5.0, iterations=3),
        NearestMix(f, then=Median()),
        NearestMix(f, then=Krum(f)),
        AdaptiveClip(f, then=TrimmedMean(f)),
        AdaptiveClip(f, then=CenteredClip(5.0)),
        AdaptiveClip(f, then=NearestMix(f, then=GeometricMedian())),
    ]


def every(f):
    second = Custom(lambda x: x[1])
    return [Mean(), second, NearestMix(f, then=Mean()), AdaptiveClip(f, then=second), *sturdy(f)]


def norms(x):
    return np.linalg.norm(x, axis=-1)


def clip(x, limit):
    return x * np.minimum(1, limit / np.maximum(norms(x), 1e-300))[:, None]


def plainly(rule, x):
    """The rule from its definition, on finite float64 updates."""
    n, f = len(x), getattr(rule, "f", 0)
    apart = norms(x[:, None] - x)
    match rule:
        case Mean() | TrimmedMean():
            return np.sort(x, axis=0)[f : n - f].mean(0)
        case Median():
            return np.median(x, axis=0)
        case Custom():
            return rule.fn(x)
        case Krum():
            scores = (np.sort(apart)[:, 1 : n - f - 1] ** 2).sum(1)
            return x[np.argsort(scores, kind="stable")[: rule.keep]].mean(0)
        case CenteredClip():
            center = np.zeros(x.shape[1])
            for _ in range(rule.iterations):
                center += clip(x - center, rule.radius).mean(0)
            return center
        case GeometricMedian():
            point = np.median(x, axis=0)
            for _ in range(400):
                point = np.average(x, axis=0, weights=1 / np.maximum(norms(x - point), 1e-14))
            return point
        case NearestMix():
            return plainly(rule.then, x[np.argsort(apart, kind="stable")[:, : n - f]].mean(1))
        case AdaptiveClip():
            return plainly(rule.then, clip(x, np.sort(norms(x))[n - 1 - 2 * f * (n - f) // n]))


def draw(seed, n, d):
    random = np.random.default_rng(seed)
    return random.normal(size=(n, d)) * random.uniform(0.5, 2, size=(n, 1)) + random.normal(size=d)


@pytest.mark.parametrize(
    ("rule", "values", "result", "kept"),
    [
        (Median(), [1, 2, 3, 4, NAN], 2.5, [0, 1, 2, 3]),
        (TrimmedMean(1), [1, 2, 3, 4, 1e10], 3, [0, 1, 2, 3, 4]),
        (Krum(1), [1, 7, 10, 13, 14, 18], 14, [4]),
        (GeometricMedian(), [100, 101, 102, 103, 0], 101, [1]),
        (GeometricMedian(), [5, 9, 5], 5, [0]),
        (Mean(), [1, -INF, 2, 3], 2, [0, 2, 3]),
        (Krum(0), [3, 1], 3, [0]),
        (Krum(1, keep=2), [4, 3, 2, 1, 0], 2.5, [1, 2]),
    ],
)
def test_known_values(rule, values, result, kept):
    for given in (values, np.array(values, np.float32)[:, None], torch.tensor(values)[:, None]):
        found = rule.explain(given)
        assert (found.result, found.kept) == (result, kept)


def test_scores_say_why():
    assert Krum(1).explain([1, 7, 10, 13, 14, 18]).scores == [261, 81, 34, 35, 33, 105]
    assert_array_equal(Median().explain([1, 2, INF, 6]).scores, [1, 0, NAN, 4])
    assert_array_equal(GeometricMedian().explain([1, 2, NAN, 6]).scores, [1, 0, NAN, 4])
    assert CenteredClip(1).explain([[3, 4], [0, 1]]).scores == [5, 1]
    assert NearestMix(1, then=Median()).explain([0, 1, 100]).kept == [0, 1, 2]
    assert NearestMix(1, then=Krum(1)).explain([0, 1, 100, 2, 3]).kept == [0, 1, 3, 4]


@pytest.mark.parametrize("seed", range(12))
def test_rules_follow_their_definitions(seed):
    random = np.random.default_rng(seed)
    n, d = int(random.integers(5, 24)), int(random.integers(20, 700))
    x = draw(seed, n, d)
    for rule in every(int(random.integers(0, (n - 3) // 2 + 1))):
        assert_allclose(rule(x), plainly(rule, x), rtol=0, atol=1e-6, err_msg=str(rule))


def test_sorting_is_right_for_every_count():
    for n in [*range(1, 70), 100, 129, 257]:
        x = np.random.default_rng(n).integers(-50, 50, size=(n, 300)).astype(np.float32)
        assert_array_equal(Median()(x), np.median(x, axis=0))
        expected = np.sort(x, axis=0)[n // 4 : n - n // 4].mean(0, np.float64)
        assert_array_equal(TrimmedMean(n // 4)(x), expected.astype(np.float32))


@pytest.mark.parametrize("d", [1, 2, 3])
def test_the_geometric_median_has_the_least_sum_of_distances(d):
    for seed in range(60):
        x = draw(seed, 1 + seed % 9, d)
        x = np.round(x) if seed % 2 else x
        found = GeometricMedian()(x)
        nudges = (
            np.random.default_rng(seed).normal(size=(100, d)) * np.logspace(-4, 0, 100)[:, None]
        )
        others = np.concatenate([x, found + nudges])
        assert norms(x - found).sum() <= norms(x - others[:, None]).sum(1).min() + 1e-7


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("array", [np.array, lambda x: torch.tensor(x, dtype=torch.float32)])
def test_rules_and_faults_agree_with_byzfl(seed, array):
    theirs, attacks = byzfl("aggregators"), byzfl("attacks")
    n, f = 9 + 4 * seed, 2 + seed
    x = draw(seed, n, 300)
    pairs = [
        (Mean(), theirs.Average()),
        (Median(), theirs.Median()),
        (TrimmedMean(f), theirs.TrMean(f)),
        # ByzFL counts one neighbor more than the paper does.
        (Krum(f), theirs.Krum(f + 1)),
        (Krum(f, keep=n - f - 1), theirs.MultiKrum(f + 1)),
        (GeometricMedian(), theirs.GeometricMedian(nu=1e-9, T=60)),
        (CenteredClip(25), theirs.CenteredClipping(tau=25.0)),
        (CenteredClip(25, iterations=4), theirs.CenteredClipping(L=4, tau=25.0)),
        (NearestMix(f, then=Median()), lambda x: theirs.Median()(theirs.NNM(f)(x))),
        (AdaptiveClip(f, then=Median()), lambda x: theirs.Median()(theirs.ARC(f)(x))),
        (lambda x: faults.InnerProduct(2)(x[0], x), attacks.InnerProductManipulation(2.0)),
        (lambda x: faults.LittleIsEnough()(x[0], x), attacks.ALittleIsEnough()),
        (lambda x: faults.Mimic(3)(x[0], x), attacks.Mimic(3)),
    ]
    for ours, rival in pairs:
        assert_allclose(ours(array(x)), rival(array(x)), rtol=0, atol=1e-5, err_msg=str(ours))


@pytest.mark.parametrize("poison", [NAN, INF, -INF])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_updates_that_are_not_finite_are_dropped_and_count_against_f(poison, dtype):
    x = draw(0, 11, 600).astype(dtype)
    x[0, 599] = x[7, 3] = poison
    finite = np.delete(x, [0, 7], axis=0)
    for f in (1, 4):
        for rule, rest in zip(every(f), every(max(f - 2, 0)), strict=True):
            found = rule.explain(x)
            assert_allclose(found.result, rest(finite), rtol=0, atol=1e-6, err_msg=str(rule))
            assert np.flatnonzero(np.isnan(found.scores)).tolist() == [0, 7]
            assert not {0, 7} & set(found.kept)


@pytest.mark.parametrize(
    ("dtype", "size"), [("f4", 1e6), ("f4", 3e38), ("f8", 1e100), ("f8", 1e308)]
)
def test_a_huge_minority_cannot_move_the_result_far(dtype, size):
    x = draw(1, 11, 40).astype(dtype)
    x[:4] = size * np.sign(x[:4])
    for rule in sturdy(4):
        assert norms(rule(x) - x[4:].mean(0)) < norms(x[4:]).max(), rule


@pytest.mark.parametrize("stray", [0, -1e9, 1e30])
def test_distances_keep_their_precision_far_from_zero(stray):
    x = draw(2, 9, 2000)
    x[:, 300:] += 1e9
    x[0] = stray
    expected = (np.sort(norms(x[:, None] - x))[:, 1:6] ** 2).sum(1)
    assert_allclose(Krum(2).explain(x).scores, expected, rtol=1e-10)
    assert_allclose(GeometricMedian()(x), plainly(GeometricMedian(), x), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_means_of_the_largest_values_do_not_overflow(dtype):
    x = np.full((6, 3), np.finfo(dtype).max)
    for rule in (Mean(), Median(), TrimmedMean(1)):
        assert_allclose(rule(x), x[0], rtol=1e-15)


def test_ties_go_to_the_earlier_update():
    x = draw(3, 9, 1000).astype(np.float32)
    x[[2, 5, 6, 8]] = x.mean(0)
    assert Krum(1).explain(x).kept == [2]
    assert Krum(1, keep=3).explain(x).kept == [2, 5, 6]
    assert NearestMix(1, then=Custom(lambda x: x[1]))([0, 1, 2]) == 0.5


def test_clipping_measures_from_the_center():
    x, center = draw(4, 7, 300), draw(5, 1, 300)[0]
    for rule in (CenteredClip(9), CenteredClip(9, 3), AdaptiveClip(2, then=Krum(2))):
        assert_allclose(rule(x, center=center), center + plainly(rule, x - center), atol=1e-9)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_result_is_like_an_update_in_any_layout(dtype):
    x = torch.from_numpy(draw(5, 7, 6 * 50)).to(dtype).view(7, 6, 50)
    before = x.clone()
    forms = [x, list(x), x.mT.contiguous().mT, x.repeat_interleave(2, -1)[..., ::2]]
    forms.append(x.clone().requires_grad_())
    if dtype is not torch.bfloat16:
        forms += [x.numpy(), np.asfortranarray(x.numpy()), tuple(x.numpy())]
    for rule in every(2):
        expected = torch.from_numpy(plainly(rule, x.flatten(1).double().numpy())).view(6, 50)
        for given in forms:
            result = rule(given)
            assert (type(result), result.dtype) == (type(given[0]), given[0].dtype)
            tolerance = max(8 * torch.finfo(dtype).eps, 1e-6)
            torch.testing.assert_close(
                torch.as_tensor(result).double(), expected, rtol=0, atol=tolerance
            )
    assert torch.equal(x, before)


def test_one_update_and_empty_updates():
    for rule in [rule for rule in sturdy(0) if getattr(rule, "keep", 1) == 1]:
        assert_allclose(rule([[1.0, 2.0]]), [1, 2])
        assert rule(np.zeros((3, 0))).shape == (0,)


def test_a_custom_function_owns_its_argument_and_its_errors_pass():
    x, seen = draw(6, 3, 4), []

    def spoil(updates):
        seen.append(updates)
        updates *= 2
        return updates.sum(0).tolist()

    assert_allclose(Custom(spoil)(x), 2 * x.sum(0))
    assert_array_equal(seen[0], 2 * x)
    with pytest.raises(ZeroDivisionError):
        NearestMix(1, then=Custom(lambda x: 1 // 0))(x)


def test_a_rule_is_a_value():
    rule = AdaptiveClip(3, then=NearestMix(2, then=Krum(2, keep=4)))
    assert rule == pickle.loads(pickle.dumps(rule)) == copy.deepcopy(rule) != Krum(2, keep=4)
    rules = [rule, Mean(), Median(), TrimmedMean(9), Custom(len, f=1), Zeno(drop=6), Zeno()]
    assert [each.tolerates(10) for each in rules] == [2, 0, 4, 4, 1, 6, 9]


ONES = np.ones((4, 2))


def bowl(point, batch):
    return (point**2).sum() / 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: TrimmedMean(2)(ONES), ValueError, "needs at least 5 updates, and has 4"),
        (lambda: Krum(1)(ONES), ValueError, "needs at least 5"),
        (lambda: Krum(0, keep=5)(ONES), ValueError, "needs at least 5"),
        (lambda: NearestMix(2, then=Mean())(ONES), ValueError, "needs at least 5"),
        (lambda: AdaptiveClip(1, then=Krum(1))(ONES), ValueError, "needs at least 5"),
        (lambda: TrimmedMean(-1), ValueError, "f must be at least 0"),
        (lambda: TrimmedMean(0.2), TypeError, "f must be an integer"),
        (lambda: Krum(1, keep=0), ValueError, "keep must be at least 1"),
        (lambda: CenteredClip(0), ValueError, "radius must be positive"),
        (lambda: CenteredClip(NAN), ValueError, "radius must be positive"),
        (lambda: CenteredClip("1"), TypeError, "radius must be a number"),
        (lambda: NearestMix(1, then=Median), TypeError, "then must be a rule"),
        (lambda: NearestMix(1, then=Zeno()), ValueError, "cannot follow a pre-step"),
        (lambda: Custom(3), TypeError, "takes a function"),
        (lambda: Custom(lambda x: x)(ONES), ValueError, "result has shape (4, 2)"),
        (lambda: Median()([]), ValueError, "no updates"),
        (lambda: Median()(3.0), ValueError, "not one number"),
        (lambda: Median()("abc"), TypeError, "not str"),
        (lambda: Median()(ONES * 1j), TypeError, "complex"),
        (lambda: Median()(ONES * NAN), ValueError, "no update is finite"),
        (lambda: Krum(0)(ONES * INF), ValueError, "no update is finite"),
        (lambda: Krum(0)(ONES * 1e200), ValueError, "overflow float64"),
        (
            lambda: Median()([np.ones(2), np.ones(3)]),
            ValueError,
            "update 1 is float64 of shape (3,)",
        ),
        (lambda: Median()([np.ones(2), np.ones(2, "f4")]), ValueError, "update 1 is float32"),
        (lambda: Median()([np.ones(2), torch.ones(2)]), TypeError, "update 1 is a Tensor"),
        (lambda: Median()(ONES, center=ONES[0]), ValueError, "no use for `center`"),
        (lambda: CenteredClip(1)(ONES, center=[0, NAN]), ValueError, "`center` holds NaN"),
        (lambda: Zeno(drop=-1), ValueError, "drop must be at least 0"),
        (lambda: Zeno(rho=-1), ValueError, "rho must be"),
        (lambda: Zeno(3), TypeError, "loss must be a function"),
        (lambda: Zeno(bowl, 3), TypeError, "data must give batches"),
        (lambda: Zeno(drop=1)(ONES, at=[1, 2]), ValueError, "needs `loss`"),
        (lambda: Zeno(bowl, drop=1)(ONES), ValueError, "needs `at`"),
        (lambda: Zeno(bowl, drop=4)(ONES, at=[1, 2]), ValueError, "needs at least 5"),
        (lambda: Zeno(bowl, drop=1)(ONES, at=[1]), ValueError, "at has shape (1,)"),
        (lambda: Zeno(bowl, drop=1)(ONES, at=[1, 2], lr=0), ValueError, "lr must be positive"),
        (lambda: Zeno(bowl, drop=1)(ONES * NAN, at=[1, 2]), ValueError, "no update has a finite"),
        (lambda: Zeno(bowl, [], drop=1)(ONES, at=[1, 2]), ValueError, "no batch left"),
        (lambda: Zeno(lambda *_: NAN, drop=1)(ONES, at=[1, 2]), ValueError, "loss at `at` is nan"),
        (lambda: Zeno(bowl)(ONES, at=[1, 2]), ValueError, "needs `reference`"),
        (lambda: Zeno(bowl)(ONES, at=[1, 2], reference=[NAN, 1]), ValueError, "holds NaN"),
        (lambda: Zeno(bowl, drop=1)(ONES, at=[1, 2], reference=[1, 2]), ValueError, "no use for"),
        (lambda: faults.Scale(INF), ValueError, "factor must be finite"),
        (lambda: faults.Noise(-1), ValueError, "std must be at least 0"),
        (lambda: faults.Mimic(4)(ONES[0], ONES), ValueError, "honest has only 4"),
        (lambda: faults.Mimic()(ONES[0], []), ValueError, "one or more updates"),
        (lambda: faults.Mimic()(ONES[0], ONES.T), ValueError, "has shape (4,)"),
        (lambda: faults.flip_labels(ONES), TypeError, "must be integers"),
        (lambda: faults.flip_labels(np.array([10])), ValueError, "only 10 classes"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("array", [np.array, lambda x: torch.tensor(x, dtype=torch.float64)])
def test_zeno_gives_the_known_scores(array):
    updates = array([[1, 2], [0.8, 2.2], [-1, -2], [-1, -2], [30, 60]])
    found = Zeno(bowl, drop=3).explain(updates, at=array([1.0, 2.0]), lr=0.1)
    assert_allclose(found.scores, [0.4725, 0.48986, -0.5275, -0.5275, -9.75])
    assert_allclose(found.result, [0.9, 2.1])
    assert found.kept == [0, 1]
    assert Zeno(bowl, drop=2).explain(updates, at=[1, 2], lr=0.1).kept == [0, 1, 2]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_zeno_never_keeps_a_score_that_is_not_finite(bad):
    def loss(point, batch):
        return bad if point[0] > 1.05 else bowl(point, batch)

    updates = [[-1, 0], [NAN, 0], [1, 2], [0, -1]]
    assert Zeno(loss, drop=0).explain(updates, at=[1, 2], lr=0.1).kept == [2, 3]
    assert Zeno(loss, drop=3).explain(updates, at=[1, 2], lr=0.1).kept == [2]
    assert Zeno(loss).explain(updates, at=[1, 2], reference=[1, 2]).kept == [2]


def test_zeno_scores_a_call_on_one_batch_and_starts_its_data_again():
    seen = []
    rule = Zeno(lambda point, batch: seen.append((batch, point)) or 0, data="ab", drop=0)
    for batch in (None, None, "given", None):
        rule([1.0, 2.0], at=0, lr=1, batch=batch)
    assert seen == [(batch, x) for batch in ("a", "b", "given", "a") for x in (0, -1, -2)]


def test_zeno_steps_in_the_dtype_of_the_parameters():
    updates = torch.tensor([[-1.0], [1.0]], dtype=torch.bfloat16)
    found = Zeno(bowl, drop=1).explain(updates, at=torch.tensor([100.0]), lr=0.01)
    assert (found.kept, found.result.dtype) == ([1], torch.bfloat16)


AT = np.array([1.0, 2.0, 2.0])
ACROSS = np.array([2.0, 1.0, -2.0])


def adapt(*updates, reference=AT):
    return Zeno(bowl).explain(list(updates), at=AT, reference=reference)


def test_adaptive_zeno_clips_and_keeps_what_helps():
    found = adapt(-AT, AT, ACROSS, 1e30 * AT, 0 * AT, NAN * AT, 0.2 * AT + ACROSS)
    assert found.kept == [1, 3]
    assert_allclose(found.scores, [-1.98, 1.62, -0.18, 2.295, 0, NAN, 0.1728], atol=1e-12)
    assert_allclose(found.result, 1.25 * AT)


def test_adaptive_zeno_lets_a_short_update_in_without_shortening_the_step():
    found = adapt(AT, 0.2 * AT)
    assert found.kept == [0, 1]
    assert_allclose(found.result, AT)
    assert_allclose(adapt(AT, *[1e-6 * AT] * 20).result, AT)


def test_adaptive_zeno_falls_back_when_a_crowd_sits_just_over_the_bar():
    crowd = 0.36 * AT + 0.93 * ACROSS
    assert adapt(*[AT] * 20, crowd).kept == list(range(21))
    found = adapt(AT, *[crowd] * 20)
    assert found.kept == []
    assert_array_equal(found.result, AT)


def test_adaptive_zeno_passes_no_harm_when_the_reference_raises_the_loss():
    assert adapt(-0.01 * AT, AT, reference=-AT).kept == [1]
    assert adapt(AT, reference=0 * AT).kept == []


@pytest.mark.parametrize("kind", faults.KINDS)
def test_zeno_descends_through_a_faulty_majority(kind):
    random = np.random.default_rng(0)
    fault = faults.Noise(seed=0) if kind == "noise" else faults.KINDS[kind]()
    for rule in (Zeno(bowl, drop=6), Zeno(bowl)):
        point = np.full(50, 10.0)
        for _ in range(25):
            honest = point + 0.1 * random.normal(size=(3, 50))
            updates = [*(fault(honest[0], honest) for _ in range(6)), *honest]
            point -= 0.2 * rule(updates, at=point, reference=None if rule.drop else honest[0])
        assert norms(point) < 1


def test_faults_do_what_they_say():
    x = np.array([3.0, -4.0])
    size = math.sqrt(12.5)
    expected = [
        (faults.SignFlip(), -x),
        (faults.SignFlip(2), -2 * x),
        (faults.Scale(), 100 * x),
        (faults.Scale(0), 0 * x),
        (faults.Scale(1e308), [INF, -INF]),
        (faults.NaN(), [NAN, NAN]),
        (faults.Infinity(), [INF, INF]),
        (faults.InnerProduct(), -0.1 * x),
        (faults.LittleIsEnough(2), x + 2 * size),
        (faults.Mimic(), x),
    ]
    for fault, result in expected:
        assert_allclose(fault(x), result, err_msg=str(fault))
    labels = torch.tensor([0, 3, 9, -100])
    assert faults.flip_labels(labels).tolist() == [9, 6, 0, -100]
    assert faults.flip_labels(np.array([0, 200], np.uint8), 256).tolist() == [255, 55]


def test_noise_is_seeded_fresh_and_as_large_as_the_update():
    x, fault = np.full(20_000, 3, np.float32), faults.Noise(seed=1)
    first = fault(x)
    assert_allclose(
        [first.mean(), first.std(), faults.Noise(1, seed=2)(x).std()], [0, 3, 1], atol=0.1
    )
    assert_array_equal(faults.Noise(seed=1)(torch.from_numpy(x)), first)
    assert abs(np.corrcoef(first, fault(x))[0, 1]) < 0.05


@pytest.mark.parametrize("kind", faults.KINDS)
def test_a_fault_keeps_the_form_and_leaves_its_input_alone(kind):
    update = {"w": [torch.ones(3, 2, dtype=torch.bfloat16).T, np.ones(2, "f4"), 1.0], "n": 7}
    for honest in (None, [update, update]):
        sent = faults.KINDS[kind]()(update, honest)
        assert sent["n"] == 7
        assert [type(leaf) for leaf in sent["w"]] == [torch.Tensor, np.ndarray, float]
        for made, given in zip(sent["w"][:2], update["w"], strict=False):
            assert (made.dtype, made.shape) == (given.dtype, given.shape)
            made[...] = 0
            assert (given == 1).all()


def test_the_manual_s_examples_run():
    text = (Path(__file__).parents[2] / "docs/robust.md").read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, names)
    assert names["found"].kept == [0, 1]
