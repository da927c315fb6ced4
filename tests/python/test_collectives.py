import numpy as np
import pytest
import torch

import atoll
from oracle import NUMPY_DTYPES


def test_sums_on_one_host_run_in_rank_order_at_any_size(peers):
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


@pytest.mark.parametrize("make", [np.full, lambda size, value: torch.full((size,), value)])
def test_a_large_result_is_recycled_only_once_nothing_sees_it(make):
    def address(x):
        return np.asarray(x).ctypes.data

    def peer(group):
        size = 300_007
        first = group.allreduce(make(size, 1.0))
        where, view = address(first), first[5:]
        del first
        others = [group.allreduce(make(size, 2.0)) for _ in range(3)]
        assert (view == 1).all() and where not in map(address, others)
        del view
        again = group.allreduce(make(size, 3.0))
        assert address(again) == where and (again == 3).all()

    atoll.spawn(peer, 1)
