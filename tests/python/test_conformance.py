"""One suite for every engine. Groups of fewer than eight peers are subgroups."""

import hashlib
import itertools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import atoll
import oracle
from crew import ENGINES, Crew
from oracle import ALGORITHMS, DTYPES, OPS, REDUCING, Case

PEERS = 8


@pytest.fixture(scope="module", params=ENGINES)
def crew(request, tmp_path_factory):
    if reason := Crew.lacks(request.param):
        pytest.skip(reason)
    made = Crew(request.param, PEERS, tmp_path_factory.mktemp("crew"))
    yield made
    made.stop()


def among(group, size, function, *arguments):
    """Runs it on the last `size` peers, with their ranks reversed."""
    if size < group.size:
        group = group.split(0 if group.rank >= group.size - size else None, -group.rank)
    return function(group, *arguments) if group else None


def run_among(crew, size, function, *arguments):
    return crew.run(among, size, function, *arguments)[-size:]


def check_cases(group, cases):
    return [oracle.check(group, case) for case in cases]


def assert_cases(crew, size, cases):
    first, *others = run_among(crew, size, check_cases, cases)
    assert all(digests == first for digests in others), "peers hold different bits"


def name_engine(group):
    return group.engine, group.rank, group.size


def test_it_is_the_engine_that_was_named(crew):
    name = {"gloo": "gloo", "openmpi": "mpi", "mpich": "mpi"}.get(crew.engine, "stream")
    assert crew.run(name_engine) == [(name, rank, PEERS) for rank in range(PEERS)]


@pytest.mark.parametrize("size", range(1, PEERS + 1))
def test_every_operation_and_algorithm_works_at_every_size(crew, size):
    cases = [
        Case(kind, (("float32", (count,)),), algorithm=algorithm, root=count, ragged=count % 2)
        for kind, algorithms in ALGORITHMS.items()
        for algorithm in algorithms
        for count in (0, size - 1, 1001, 40_000 + 10_001 * size)
    ]
    assert_cases(crew, size, cases)


def test_every_dtype_and_reduction_works_in_every_algorithm(crew):
    cases = [
        Case(kind, ((dtype, shape),), op, algorithm)
        for kind, dtype, op in itertools.product(REDUCING, DTYPES, OPS)
        for algorithm in ALGORITHMS[kind]
        for shape in [(7, 5), (140_000,)][: 1 + (algorithm == "auto" and kind == "allreduce")]
        if op != "mean" or "float" in dtype
    ]
    assert_cases(crew, 3, cases)


@st.composite
def cases(draw):
    kind = draw(st.sampled_from(list(ALGORITHMS)))
    op = draw(st.sampled_from(list(OPS))) if kind in REDUCING else "sum"
    dtypes = [dtype for dtype in DTYPES if op != "mean" or "float" in dtype]
    shapes = st.lists(
        st.integers(0, 45), min_size=kind in ("reduce_scatter", "alltoall"), max_size=3
    )
    array = st.tuples(st.sampled_from(dtypes), shapes.map(tuple))
    arrays = tuple(draw(st.lists(array, min_size=1, max_size=draw(st.sampled_from([1, 6])))))
    lossy = op in ("sum", "mean") and any("float" in dtype for dtype, _ in arrays)
    return Case(
        kind,
        arrays,
        op,
        draw(st.sampled_from(ALGORITHMS[kind])),
        draw(st.sampled_from(["none", "none", *oracle.ROUNDING])) if lossy else "none",
        *draw(st.tuples(st.integers(0, 2), st.integers(0, 7), *[st.booleans()] * 3)),
    )


@settings(
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(size=st.integers(1, PEERS), drawn=st.lists(cases(), min_size=20, max_size=20))
def test_random_calls_agree_with_numpy(crew, size, drawn):
    assert_cases(crew, size, drawn)


def test_large_lists_of_mixed_arrays_travel_whole_and_compressed(crew):
    arrays = (
        ("float32", (70_001,)),
        ("int64", (9, 2)),
        ("bfloat16", (3, 30_001)),
        ("float32", (5,)),
    )
    cases = [
        Case(kind, arrays, "sum", algorithm, compression, in_place=True, ragged=True)
        for kind, algorithms in ALGORITHMS.items()
        for algorithm in algorithms
        for compression in ("none", "int8")
    ]
    many = (("float32", (3,)), ("int16", (2, 2))) * 400
    assert_cases(crew, 3, cases + [Case(kind, many, ragged=True) for kind in ALGORITHMS])


def inexact_sums(group):
    noise = [np.random.default_rng(rank).normal(size=300_000) for rank in range(group.size)]
    digests = []
    for algorithm, dtype in itertools.product(ALGORITHMS["allreduce"], ["f2", "f4"]):
        result = group.allreduce(noise[group.rank].astype(dtype), algorithm=algorithm)
        exact = np.sum([x.astype(dtype) for x in noise], axis=0, dtype="f8")
        # A float16 sum is rounded once, however many hops it takes.
        np.testing.assert_allclose(result, exact, rtol=2**-11 if dtype == "f2" else 0, atol=1e-5)
        digests.append(hashlib.sha256(result).digest())
    return digests


def test_inexact_sums_have_the_same_bits_everywhere(crew):
    first, *others = run_among(crew, 5, inexact_sums)
    assert all(digests == first for digests in others)


def disagree(group):
    x = np.ones((2, 2), "f4")
    large = np.ones(10**6, "f4")
    messages = []
    for usual, odd in [
        (x, lambda: group.allreduce(np.ones(4, "f4"))),
        (x, lambda: group.allreduce(large)),
        (large, lambda: group.allreduce(x)),
        (x, lambda: group.allreduce(x.astype("i4"), op="mean")),
        (x, lambda: group.allreduce(x, op="max")),
        (x, lambda: group.allreduce(x, compression="int8")),
        (x, lambda: group.allreduce([x] * 1000)),
        ({"a": x}, lambda: group.allreduce({"b": x})),
        (x, lambda: group.broadcast(x, root=1)),
        (x, lambda: group.alltoall_async(x).wait()),
        (x, lambda: group.barrier()),
    ]:
        with pytest.raises(atoll.Mismatch) as caught:
            odd() if group.rank == 2 else group.allreduce(usual, out=usual)
        messages.append(str(caught.value))
        assert (x == 1).all() and (large == 1).all() and group.allreduce(1) == 3
    with pytest.raises(atoll.Mismatch, match=r"root=0.*root=5"):
        group.reduce(x, root=5 * group.rank)
    with pytest.raises(atoll.Mismatch, match=r"\(2, 1\).*\(2, 2\)"):
        group.allgather(np.ones((2, 1 + group.rank)))
    with pytest.raises(ValueError if group.rank == 1 else atoll.Mismatch, match="add up to the 2"):
        group.alltoall(x, splits=[1, 1, group.rank % 2])
    return messages, group.allgather(np.frombuffer(group.name.encode().ljust(16), "u1")).tobytes()


def test_disagreement_is_a_mismatch_on_every_peer_and_the_group_goes_on(crew):
    (messages, names), *others = run_among(crew, 3, disagree)
    assert others == [(messages, names)] * 2
    first, _, third = names.decode().split()
    words = [
        ["(2, 2)", "(4,)"],
        ["(2, 2)", "(1000000,)"],
        ["(1000000,)", "(2, 2)"],
        ["float32", "int32"],
        ["op=sum", "op=max"],
        ["compression=int8"],
        ["1000 arrays"],
        ["'a'", "'b'"],
        ["allreduce", "broadcast", "root=1"],
        ["allreduce", "alltoall"],
        ["allreduce", "barrier"],
    ]
    for message, expected in zip(messages, words, strict=True):
        assert all(word in message for word in [*expected, first, third]), message


def extreme_means(group):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        info = torch.finfo(dtype)
        extremes = torch.tensor([info.max, -info.max, info.tiny, info.tiny * info.eps], dtype=dtype)
        assert extremes[3] > 0
        for algorithm in ALGORITHMS["allreduce"]:
            for x in (extremes, extremes.repeat(50_000), extremes[2:].repeat(50_000)):
                mean = group.allreduce(x, op="mean", algorithm=algorithm)
                assert torch.equal(mean, x), (dtype, algorithm, mean)
        x = extremes.repeat(3, 50_000)
        assert torch.equal(group.reduce_scatter(x, op="mean"), x[:1])
    for op, count in itertools.product(["min", "max"], [3, 300_000]):
        x = np.ones(count, "f4")
        x[group.rank] = np.nan
        assert np.isnan(group.allreduce(x, op=op)).sum() == 3
    return True


def test_a_mean_neither_overflows_nor_flushes_and_nan_is_not_lost(crew):
    assert run_among(crew, 3, extreme_means) == [True] * 3


def large_integers(group):
    x = np.full(300_000, 2**61 + 1 + group.rank)
    with pytest.raises(ValueError, match="cast them"):
        group.allreduce(x, op="mean")
    sums = [group.allreduce(x, algorithm=algorithm) for algorithm in ALGORITHMS["allreduce"]]
    return np.unique(sums).tolist(), group.allreduce(2**53 + 1)


def test_large_integers_are_exact_and_have_no_mean(crew):
    assert run_among(crew, 3, large_integers) == [([3 * 2**61 + 6], 3 * 2**53 + 3)] * 3


def huge(group):
    marks = [0, 2**31 - 1, 2**31, 2**31 + 4096]
    x = np.zeros(marks[-1] + 1, "u1")
    x[marks] = 1 + group.rank
    group.allreduce(x, out=x)
    summed = x[marks].tolist()
    x[marks] += group.rank
    group.broadcast(x, root=1, out=x)
    return summed, x[marks].tolist(), np.count_nonzero(x)


def test_a_tensor_may_have_over_two_gibibytes(crew):
    assert run_among(crew, 2, huge) == [([3] * 4, [4] * 4, 4)] * 2


def native_calls(group):
    cases = [
        Case(kind, ((dtype, (1 + 60_000 * large,)),), op, "native", in_place=large, ragged=large)
        for kind in ALGORITHMS
        for dtype, op in [
            ("float32", "sum"),
            ("float64", "mean"),
            ("int32", "max"),
            ("float16", "mean"),
        ]
        for large in (False, True)
        if kind != "send"
    ]
    served = set()
    for case in cases:
        try:
            oracle.check(group, case)
            served.add((case.kind, case.arrays[0][0]))
        except ValueError as error:
            assert "no collective of its own" in str(error)
    return served


@pytest.mark.parametrize("size", [3, PEERS])
def test_an_engines_own_collectives_are_right_or_refused(crew, size):
    first, *others = run_among(crew, size, native_calls)
    assert all(served == first for served in others)
    assert (("allreduce", "float32") in first) == (crew.engine not in ("shared-memory", "tls"))
    assert ("allreduce", "float16") not in first


def diloco(group):
    with atoll.DiLoCo(
        np.zeros(100_000), sync_every=5, outer_warmup=0, compression="none", group=group
    ) as run:
        params = run.params
        for _ in run.steps(15):
            params = run.step(params - 0.1 * (params - [1, 2, 6, 3][group.rank % 4]))
    return run.fingerprint, run.params[-1]


def test_diloco_gives_the_published_recurrence(crew):
    (result,) = set(crew.run(diloco))
    assert result[1] == pytest.approx(3.978049, abs=1e-5)


def gossip(group, method):
    options = {"method": method, "topology": atoll.topology.ring(), "group": group}
    with atoll.Gossip(np.zeros(100_000), **options) as run:
        for _ in run.steps(3):
            run.step(run.params + group.rank)
        own = run.params[-1]
    return own, run.fingerprint, run.params[-1]


@pytest.mark.parametrize("method", ["adapt-then-combine", "push-sum"])
def test_gossip_mixes_with_neighbors_and_ends_with_the_mean(crew, method):
    own, fingerprints, final = zip(*crew.run(gossip, method), strict=True)
    assert len(set(fingerprints)) == 1 and final[0] == pytest.approx(3 * 3.5, abs=1e-4)
    if method != "push-sum":
        w = np.array(atoll.topology.ring().matrix(PEERS))
        assert own == pytest.approx((w + w @ w + w @ w @ w) @ np.arange(PEERS), abs=1e-5)


def window_calls(group, topology, count):
    """Each peer holds the NumPy model of all."""
    w, me = topology.matrix(group.size), group.rank
    linked = (w != 0) & ~np.eye(group.size, dtype=bool)
    x = np.random.default_rng(count).normal(size=(group.size, count))
    factors = np.arange(group.size**2).reshape(w.shape) / 8

    def expect(result, wanted):
        np.testing.assert_allclose(result, wanted[me], rtol=0, atol=1e-12)
        group.barrier()

    def settle():
        window.flush()
        group.barrier()

    with group.window(x[me], topology) as window:
        expect(window.update(x[me]), x)
        assert window.get() == window.in_neighbors == list(np.flatnonzero(linked[me]))
        group.barrier()
        expect(window.update(x[me]), w @ x)
        for scale in (5, 3, 2):
            window.put(scale * x[me])
        window.accumulate(x[me], {to: factors[to, me] for to in window.out_neighbors})
        window.accumulate(x[me])
        settle()
        assert window.versions == dict.fromkeys(window.in_neighbors, 6)
        expect(window.collect(), linked * (3 + factors) @ x)
        expect(window.collect(), 0 * x)


@pytest.mark.parametrize("size", [1, 3, PEERS])
def test_windows_agree_with_numpy(crew, size):
    for name, count in [("exponential", 70_001), ("star", 5), ("ring", 0)]:
        run_among(crew, size, window_calls, getattr(atoll.topology, name)(), count)


def average_ranks(group, name):
    graph = getattr(atoll.topology, name)()
    values = [float(group.rank)]
    for step in range(graph.period(group.size)):
        values.append(group.neighbor_allreduce(values[-1], graph, step=step))
    return values[1:]


def test_neighbor_averages_give_the_published_values(crew):
    for name, expected in [
        ("ring", [[4 / 3, 1, 2, 5 / 3]]),
        ("exponential", [[5 / 3, 4 / 3, 1, 2]]),
        ("exponential", [[4.25, 3.25, 2.25, 3.25, 2.25, 3.25, 4.25, 5.25]]),
        ("star", [[1.5, 0.75, 1.5, 2.25]]),
        ("mesh", [[1, 4 / 3, 5 / 3, 2]]),
        ("mesh", [[1.25, 1.75, 2.75, 2.25, 3.25, 3.75]]),
        ("one_peer", [[0.5, 0.5, 2], [0.5, 1.5, 1], [1, 1, 1]]),
        ("ring", [[0]]),
    ]:
        size = len(expected[0])
        by_rank = run_among(crew, size, average_ranks, name)[:: 1 if size == PEERS else -1]
        np.testing.assert_allclose(np.transpose(by_rank), expected, atol=1e-14)


def neighbor_calls(group):
    def arrays_of(rank, dtypes, rows):
        random = torch.Generator().manual_seed(rank)
        shapes = [(rows, 3), (), (0, 2), (rows // 100, 7)]
        return [
            (10 * torch.rand(shape, generator=random)).to(getattr(torch, dtype))
            for dtype in dtypes
            for shape in shapes
        ]

    floats = [dtype for dtype in DTYPES if "float" in dtype]
    everyone = [arrays_of(rank, floats, 30_001) for rank in range(group.size)]
    graphs = [atoll.topology.exponential(), atoll.topology.star(), atoll.topology.one_peer()]
    for step, compression in enumerate(["none", "none", "none", "int8", "bf16", "fp16"]):
        graph = graphs[step % 3]
        x = [array.clone() for array in everyone[group.rank]]
        options = {"step": step, "compression": compression, "out": x if step % 2 else None}
        result = group.neighbor_allreduce(x, graph, **options)
        weights = graph.matrix(group.size, step)[group.rank]
        for got, *inputs in zip(result, *everyone, strict=True):
            exact = sum(w * array.double() for w, array in zip(weights, inputs, strict=True))
            error = {"none": 0, "int8": 10 / 127, "bf16": 2**-4, "fp16": 2**-7}[compression]
            assert got.dtype == inputs[0].dtype
            rounding = torch.finfo(got.dtype).eps * (0.501 if got.itemsize == 2 else 3)
            np.testing.assert_allclose(
                got.double().numpy(),
                exact.numpy(),
                rtol=rounding,
                atol=error + 1e-7 * (got.itemsize < 8),
            )

    everyone = [arrays_of(rank, DTYPES, 4000 * rank) for rank in range(group.size)]
    for graph in graphs:
        result = group.neighbor_allgather_async(everyone[group.rank], graph, step=2).wait()
        sources = graph.in_neighbors(group.rank, group.size, 2)
        for got, *inputs in zip(result, *map(torch.atleast_1d, everyone), strict=True):
            assert torch.equal(got, torch.cat([inputs[0][:0], *(inputs[i] for i in sources)]))
    return True


def test_neighbor_operations_agree_with_the_matrix_in_every_dtype_and_codec(crew):
    assert run_among(crew, 5, neighbor_calls) == [True] * 5


def disagree_with_neighbors(group):
    """On a ring of five, rank 2 differs. Ranks 0 and 4 have no edge to it."""
    ring = atoll.topology.ring()
    outcomes = []
    for count in (3, 600_000):
        x = np.full(count, group.rank, "f4")
        for odd in [
            lambda x: group.neighbor_allreduce(x[1:], ring),
            lambda x: group.neighbor_allreduce(x.astype("i4"), ring),
            lambda x: group.neighbor_allgather(x, ring),
            lambda x: group.neighbor_allreduce(x, src_weights=[1, 3]),
            lambda x: group.neighbor_allreduce(x, atoll.topology.star()),
        ]:
            try:
                result = odd(x) if group.rank == 2 else group.neighbor_allreduce(x, ring)
                outcomes.append(np.unique(result).tolist())
            except atoll.Mismatch as error:
                outcomes.append(str(error))
            assert group.allreduce(1) == 5
    return outcomes


def test_neighbors_that_disagree_get_a_mismatch_and_the_others_their_results(crew):
    by_rank = run_among(crew, 5, disagree_with_neighbors)[::-1]
    assert by_rank[0] == [pytest.approx([5 / 3])] * 10
    assert by_rank[4] == [pytest.approx([7 / 3])] * 10
    words = ["shape", "int32", "neighbor_allgather", "its own neighbors", "as a neighbor"] * 2
    for rank in (1, 2, 3):
        for word, message in zip(words, by_rank[rank], strict=True):
            assert word in message and "(rank 2)" in message, message
