import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import atoll

NUMPY_DTYPES = ["float16", "float32", "float64", "int8", "uint8", "int16", "int32", "int64", "bool"]
REFERENCE = {"sum": np.sum, "mean": np.mean, "min": np.min, "max": np.max, "prod": np.prod}


def values(rank, shape, dtype):
    """Small whole numbers, so that every order of summing gives the same result."""
    return np.random.default_rng(rank).integers(0, 3, shape).astype(dtype)


def check_all(group, shape, dtype, op, root):
    everyone = np.stack([values(rank, shape, dtype) for rank in range(group.size)])
    x = np.array(everyone[group.rank])
    if op != "mean" or x.dtype.kind == "f":
        expected = REFERENCE[op](everyone.astype("f8"), axis=0).astype(
            "f8" if op == "mean" else "i8"
        )
        np.testing.assert_array_equal(
            group.allreduce(x, op=op), expected.astype(dtype), strict=True
        )
    np.testing.assert_array_equal(group.broadcast(x, root=root), everyone[root], strict=True)
    joined = np.concatenate(everyone) if shape else everyone
    np.testing.assert_array_equal(group.allgather(x), joined, strict=True)
    np.testing.assert_array_equal(x, everyone[group.rank])


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7])
def test_every_collective_works_at_every_size(peers, transport, size):
    def peer(group):
        for count in (0, 1, size - 1, 1000, 32_769, 700_001):
            check_all(group, (count,), "float32", "sum", count % size)
        for dtype in NUMPY_DTYPES:
            for op in REFERENCE:
                check_all(group, (3, 5), dtype, op, size - 1)
            check_all(group, (150_001,), dtype, "max", 0)
        group.barrier()
        return group.rank, group.size, group.local_rank, group.local_size, group.engine

    assert peers(size, peer, **transport) == [(k, size, k, size, "stream") for k in range(size)]


@settings(
    max_examples=5,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    size=st.integers(2, 4),
    calls=st.lists(
        st.tuples(
            st.lists(st.integers(0, 60), max_size=3).map(tuple),
            st.sampled_from(NUMPY_DTYPES),
            st.sampled_from(list(REFERENCE)),
            st.integers(0, 1),
        ),
        min_size=25,
        max_size=25,
    ),
)
def test_random_calls_agree_with_numpy(peers, size, calls):
    def peer(group):
        for call in calls:
            check_all(group, *call)
        return len(calls)

    assert peers(size, peer) == [25] * size


def test_inexact_sums_have_the_same_bits_everywhere(peers):
    def peer(group):
        x = np.random.default_rng(group.rank).normal(size=300_000).astype("f4")
        return x, group.allreduce(x), group.allreduce(x[:100])

    (a, whole, part), (b, *second), (c, *third) = peers(3, peer)
    for result in (whole, second[0], third[0]):
        np.testing.assert_array_equal(result, a + b + c)
    for result in (part, second[1], third[1]):
        np.testing.assert_array_equal(result, whole[:100])


def test_results_have_the_type_that_was_given(peers):
    def peer(group):
        for x, expected in [(2, 4), (1.5, 3.0), (True, True), (np.float16(1), np.float16(2))]:
            result = group.allreduce(x)
            assert (type(result), result) == (type(expected), expected)
        assert group.allreduce(2**53 + 1) == 2**54 + 2
        for name in [*NUMPY_DTYPES, "bfloat16"]:
            x = torch.ones(4, dtype=getattr(torch, name))
            torch.testing.assert_close(group.allreduce(x), x + x, rtol=0, atol=0)
        result = group.allreduce(torch.ones(2, requires_grad=True))
        assert not result.requires_grad
        return group.allgather(group.rank).tolist(), group.allgather(torch.tensor(7)).tolist()

    assert peers(2, peer) == [([0, 1], [7, 7])] * 2


def test_allgather_joins_different_lengths(peers):
    rows = [0, 40_000, 3]

    def peer(group):
        return group.allgather(np.full((rows[group.rank], 2), group.rank, "i4"))

    for result in peers(3, peer):
        np.testing.assert_array_equal(result, np.repeat([[0, 0], [1, 1], [2, 2]], rows, axis=0))


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda g: g.allreduce(np.ones(4, "f4")), ["(4,)", "(2, 2)"]),
        (lambda g: g.allreduce(np.ones(10**6, "f4")), ["(1000000,)", "(2, 2)"]),
        (lambda g: g.allreduce(np.ones((2, 2), "i4"), op="mean"), ["int32", "float32"]),
        (lambda g: g.allreduce(np.ones((2, 2), "f4"), op="max"), ["op=max", "op=sum"]),
        (lambda g: g.broadcast(np.ones((2, 2), "f4")), ["broadcast", "allreduce"]),
        (lambda g: g.barrier(), ["barrier", "allreduce"]),
    ],
)
def test_disagreement_is_a_mismatch_on_every_peer_and_the_group_goes_on(peers, odd, words):
    def peer(group):
        x = np.ones((2, 2), "f4")
        with pytest.raises(atoll.Mismatch) as caught:
            odd(group) if group.rank == 2 else group.allreduce(x, out=x)
        assert (x == 1).all()
        return str(caught.value), group.allreduce(1)

    for message, total in peers(3, peer):
        assert all(word in message for word in [*words, "peer-0", "peer-2"]), message
        assert total == 3


def test_different_roots_and_row_shapes_are_mismatches(peers, transport):
    def peer(group):
        with pytest.raises(atoll.Mismatch, match=r"root=0.*root=5"):
            group.broadcast(np.ones(3), root=5 * group.rank)
        with pytest.raises(atoll.Mismatch, match=r"\(2, 1\).*\(2, 2\)"):
            group.allgather(np.ones((2, 1 + group.rank)))
        return group.allreduce(1)

    assert peers(2, peer, **transport) == [2, 2]


def layouts(base):
    """Tensors with the values of `base`, of shape (2, 3, 4, 5), laid out in different ways."""
    padded = torch.zeros(2, 3, 4, 11)
    padded[..., 1::2] = base
    return [
        base,
        base.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
        base.contiguous(memory_format=torch.channels_last),
        padded[..., 1::2],
    ]


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x.numpy()], ids=["torch", "numpy"])
def test_values_go_by_logical_index_whatever_the_layout(peers, convert):
    def peer(group):
        base = torch.arange(120.0).reshape(2, 3, 4, 5)
        for i in range(4):
            x = convert(layouts(base.clone())[(i + group.rank) % 4])
            out = convert(layouts(torch.zeros_like(base))[i])
            assert (group.allreduce(x) == convert(2 * base)).all()
            assert (group.allgather(x) == convert(torch.cat([base, base]))).all()
            assert group.broadcast(x, root=1, out=out) is out
            assert (out == convert(base)).all()
            assert group.allreduce(x, out=x) is x
            assert (x == convert(2 * base)).all()

        expanded = convert(torch.arange(3.0).expand(2, 3))
        assert group.allreduce(expanded).tolist() == [[0, 2, 4]] * 2
        with pytest.raises(ValueError, match="expanded"):
            group.allreduce(expanded, out=expanded)
        assert tuple(group.allreduce(convert(torch.zeros(0, 3))).shape) == (0, 3)
        scalar = group.allreduce(convert(torch.tensor(2.0)))
        assert (tuple(scalar.shape), float(scalar)) == ((), 4)

        line = convert(torch.arange(100_000.0))
        group.allreduce(line[:-1], out=line[1:])
        return line[1:].tolist()

    assert peers(2, peer) == [list(range(0, 199_998, 2))] * 2


def test_unusual_numpy_arrays(peers):
    def peer(group):
        read_only = np.arange(4.0)
        read_only.flags.writeable = False
        with pytest.raises(ValueError, match="read-only"):
            group.allreduce(read_only, out=read_only)
        unaligned = np.frombuffer(b"\0" + read_only.tobytes(), offset=1)
        swapped = read_only.astype(">f8")
        backwards = np.arange(3.0, -1, -1)[::-1]
        return [group.allreduce(x).tolist() for x in (read_only, unaligned, swapped, backwards)]

    assert peers(2, peer) == [[[0, 2, 4, 6]] * 4] * 2


def test_writing_in_place_is_seen_by_autograd(peers):
    def peer(group):
        weight = torch.ones(3, requires_grad=True)
        loss = (weight * weight).sum()
        group.allreduce(weight, out=weight)
        with pytest.raises(RuntimeError, match="inplace"):
            loss.backward()
        return weight.tolist()

    assert peers(2, peer) == [[2, 2, 2]] * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_mean_neither_overflows_nor_flushes(peers, dtype):
    info = torch.finfo(dtype)

    def peer(group):
        extremes = torch.tensor([info.max, -info.max, info.tiny, info.tiny * info.eps], dtype=dtype)
        assert extremes[3] > 0
        tensors = (extremes, extremes.repeat(50_000))
        return [torch.equal(group.allreduce(x, op="mean"), x) for x in tensors]

    assert peers(3, peer) == [[True, True]] * 3


def test_wrong_calls_say_what_is_wrong_and_leave_the_group_usable(peers):
    def peer(group):
        x = np.ones(3, "f4")
        for call, error, words in [
            (lambda: group.allreduce(np.ones(3, "i4"), op="mean"), ValueError, "cast them"),
            (lambda: group.allreduce(x, op="avg"), ValueError, "choose from sum, mean"),
            (lambda: group.broadcast(x, root=2), ValueError, "ranks are 0 to 1"),
            (lambda: group.allreduce("text"), TypeError, "not str"),
            (lambda: group.allreduce(2**70), ValueError, "int64"),
            (lambda: group.allreduce(np.ones(3, "c8")), TypeError, "complex64"),
            (lambda: group.allreduce(torch.ones(3).to_sparse()), TypeError, "sparse"),
            (lambda: group.allreduce(torch.ones(3, device="meta")), TypeError, "meta"),
            (lambda: group.allreduce(x, out=np.ones(4, "f4")), ValueError, r"shape \(4,\)"),
            (lambda: group.allreduce(x, out=torch.ones(3)), TypeError, "NumPy array"),
        ]:
            with pytest.raises(error, match=words):
                call()
        return group.allreduce(1)

    assert peers(2, peer) == [2, 2]
