"""Differentiable collectives, and what else users of Horovod and BlueFog expect."""

import argparse
import copy
import functools
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch

import atoll
import atoll.torch as at
from atoll import topology
from harness import ROOT

N = 3
SKEW = np.array([[0.5, 0.5, 0], [0.1, 0.6, 0.3], [0.8, 0, 0.2]])
SPLITS = [[0, 1, 1], [3, 0, 0], [1, 1, 2]]


def mixed(w):
    return lambda xs, r: sum(w[r][j] * xs[j] for j in range(N))


# By name: the rows of each rank's input, the call, and its result from all inputs.
CASES = {
    "sum": ([2] * N, lambda x, r: at.allreduce(x), lambda xs, r: sum(xs)),
    "mean": ([2] * N, lambda x, r: at.allreduce(x, "mean"), lambda xs, r: sum(xs) / N),
    "max": ([2] * N, lambda x, r: at.allreduce(x, "max"), lambda xs, r: torch.stack(xs).amax(0)),
    "prod": ([2] * N, lambda x, r: at.allreduce(x, "prod"), lambda xs, r: torch.stack(xs).prod(0)),
    "broadcast": ([2] * N, lambda x, r: at.broadcast(x, 1), lambda xs, r: xs[1]),
    "reduce": ([2] * N, lambda x, r: at.reduce(x, 2), lambda xs, r: sum(xs) * (r == 2)),
    "allgather": ([2] * N, lambda x, r: at.allgather(x), lambda xs, r: torch.cat(xs)),
    "ragged": ([2, 0, 3], lambda x, r: at.allgather(x), lambda xs, r: torch.cat(xs)),
    "scalars": (
        [1] * N,
        lambda x, r: at.allgather(x.sum()),
        lambda xs, r: torch.stack([x.sum() for x in xs]),
    ),
    "reduce_scatter": (
        [4] * N,
        lambda x, r: at.reduce_scatter(x, "mean"),
        lambda xs, r: (sum(xs) / N).tensor_split(N)[r],
    ),
    "alltoall": (
        [4] * N,
        lambda x, r: at.alltoall(x),
        lambda xs, r: torch.cat([x.tensor_split(N)[r] for x in xs]),
    ),
    "splits": (
        [2, 3, 4],
        lambda x, r: at.alltoall(x, SPLITS[r])[0],
        lambda xs, r: torch.cat([x.split(s)[r] for x, s in zip(xs, SPLITS, strict=True)]),
    ),
    "topology": (
        [2] * N,
        lambda x, r: at.neighbor_allreduce(x, topology.from_matrix(SKEW)),
        mixed(SKEW),
    ),
    "varying": (
        [2] * N,
        lambda x, r: at.neighbor_allreduce(x, topology.exponential(one_peer=True), step=1),
        mixed(topology.exponential(one_peer=True).matrix(N, 1)),
    ),
    "weights": (
        [2] * N,
        lambda x, r: at.neighbor_allreduce(
            x, src_weights={(r - 1) % N: 0.25}, dst_weights={(r + 1) % N: r + 2}
        ),
        lambda xs, r: 0.75 * xs[r] + 0.25 * ((r - 1) % N + 2) * xs[r - 1],
    ),
    "neighbors": (
        [1, 2, 3],
        lambda x, r: at.neighbor_allgather(x, topology.from_matrix(SKEW)),
        lambda xs, r: torch.cat([xs[j] for j in range(N) if SKEW[r, j] and j != r]),
    ),
    "ranks": (
        [1, 2, 3],
        lambda x, r: at.neighbor_allgather(x, src_ranks=[(r + 2) % N, (r + 1) % N]),
        lambda xs, r: torch.cat([xs[(r + 2) % N], xs[(r + 1) % N]]),
    ),
}


def two_orders(loss, inputs):
    first = torch.autograd.grad(loss, inputs, create_graph=True)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


def test_gradients_of_two_orders_are_those_of_the_sum_of_all_losses(peers):
    def main(group):
        rank = group.rank
        for name, (rows, call, whole) in CASES.items():
            torch.manual_seed(0)
            xs = [torch.randn(n, 2, dtype=torch.float64, requires_grad=True) for n in rows]
            y = call(xs[rank], rank)
            torch.testing.assert_close(y, whole(xs, rank), msg=name)
            assert not call(xs[rank].detach(), rank).requires_grad
            total = sum((whole(xs, r) + r).sin().sum() for r in range(N))
            total = total + sum(x.cos().sum() for x in xs)
            own = two_orders((y + rank).sin().sum() + xs[rank].cos().sum(), [xs[rank]])
            for (got,), expected in zip(own, two_orders(total, xs), strict=True):
                torch.testing.assert_close(got, expected[rank], msg=name)
        with pytest.raises(TypeError, match="one tensor, not list"):
            at.allreduce([xs[0]])

    peers(N, main)


@pytest.mark.parametrize("sizes", [(4, 1, 3), (3, 0, 2)])
def test_sync_batch_norm_under_data_parallel_equals_one_large_batch(peers, sizes):
    def main(group):
        torch.manual_seed(0)
        nn = torch.nn
        alone = nn.Sequential(
            *(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh()),
            *(nn.Conv1d(3, 3, 1), nn.BatchNorm1d(3, momentum=None), nn.Conv1d(3, 1, 1)),
        ).double()
        alone.shift = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        model = copy.deepcopy(at.SyncBatchNorm.convert(copy.deepcopy(alone)))
        batches = torch.randn(3, sum(sizes), 2, 5, dtype=torch.float64) + 100
        optimizer = torch.optim.SGD(alone.parameters(), lr=0.01)
        for batch in batches:
            optimizer.zero_grad()
            y = alone(batch)
            ((y.sin().sum() + (y[: sizes[0]] * alone.shift).sum()) / N).backward()
            optimizer.step()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        # Only rank 0 uses the shift, so only there could its bucket go before the norms' calls.
        with at.DataParallel(model, optimizer, bucket_bytes=1):
            for batch in batches:
                optimizer.zero_grad()
                y = model(batch.split(sizes)[group.rank])
                (y.sin().sum() + ((y * model.shift).sum() if group.rank == 0 else 0)).backward()
                optimizer.step()
        torch.testing.assert_close(model.state_dict(), alone.state_dict(), atol=1e-4, rtol=1e-4)
        if group.rank == 0:
            assert model.eval()(batches[0]).shape == (sum(sizes), 1, 5)

    peers(N, main)


def test_objects_arrive_as_they_were_and_no_class_travels():
    def of(rank):
        return {"text": "é\0" * rank, (1, 2): [None, 2**70, b"\0"], "set": {rank}}

    def main(group):
        assert group.allgather_object(of(group.rank)) == [of(r) for r in range(N)]
        arrays = OrderedDict(
            a=torch.arange(6).view(2, 3).T, b=torch.ones((), dtype=torch.bfloat16), c=torch.ones(0)
        )
        sent = arrays, np.array(["ab", "c"])
        got, words = group.broadcast_object(sent if group.rank == 1 else None, 1)
        torch.testing.assert_close(got, arrays)
        assert words.tolist() == ["ab", "c"]
        expected = (TypeError, "Namespace") if group.rank == 0 else (atoll.Error, "of rank 0")
        for call in group.broadcast_object, group.allgather_object:
            with pytest.raises(expected[0], match=expected[1]):
                call(argparse.Namespace() if group.rank == 0 else 1)
        return group.allreduce(1)

    assert atoll.spawn(main, N) == [N] * N


def test_a_subgroup_needs_only_its_members():
    def main(group):
        for ranks, reason in ([0, 1, 2, 3], "from 0 to 2"), ([0, 0], "once"), ([], "not among"):
            with pytest.raises(ValueError, match=reason):
                group.subgroup(ranks)
        return None if group.rank == 1 else group.subgroup([2, 0]).allgather(group.rank).tolist()

    assert atoll.spawn(main, N) == [[2, 0], None, [2, 0]]


def test_a_fresh_peer_gets_the_roots_model_and_optimizer(peers):
    def main(group):
        torch.manual_seed(group.rank)
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
        model.tied = torch.nn.Linear(2, 2)
        model.tied.weight = model[0].weight
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1 * (group.rank + 1))

        def step():
            optimizer.zero_grad()
            model(torch.arange(6.0).view(3, 2)).sin().sum().backward()
            optimizer.step()
            return [value.tolist() for value in model.state_dict().values()]

        if group.rank == 1:
            step()
        at.broadcast_parameters(model.named_parameters(), 1)
        at.broadcast_parameters(model, 1)
        at.broadcast_optimizer_state(optimizer, 1)
        assert optimizer.param_groups[0]["lr"] == 0.2
        return step()

    first, second = peers(2, main)
    assert first == second


def paper_adasum(a, b):
    return (1 - a @ b / (2 * a @ a)) * a + (1 - a @ b / (2 * b @ b)) * b


def test_adasum_follows_the_paper_for_each_tensor():
    xs = torch.randn(5, 7, generator=torch.Generator().manual_seed(0))

    def main(group):
        own = [xs[group.rank], torch.eye(5)[group.rank], torch.ones(1, 2), torch.zeros(3)]
        return at.adasum(own)

    tree = paper_adasum(paper_adasum(paper_adasum(*xs[:2]), paper_adasum(*xs[2:4])), xs[4])
    for result in atoll.spawn(main, 5):
        torch.testing.assert_close(result, [tree, torch.ones(5), torch.ones(1, 2), torch.zeros(3)])


def test_adasum_combines_the_optimizers_steps():
    gradients = torch.tensor([[1.0, 2.0], [3.0, -1.0]])

    def main(group):
        model = torch.nn.Linear(2, 1, bias=False)
        torch.nn.init.constant_(model.weight, group.rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
        with at.Adasum(model, optimizer):
            model(gradients[group.rank]).backward()
            optimizer.step()
        return model.weight[0]

    for weight in atoll.spawn(main, 2):
        torch.testing.assert_close(weight, paper_adasum(*(-0.5 * gradients)))


def test_inner_outer_puts_one_peer_of_each_host_on_the_network():
    graph = topology.inner_outer(3, 4)
    assert graph.is_doubly_stochastic(12)
    assert graph.spectral_gap(12) > 0.05
    for step in range(graph.period(12)):
        sources = [graph.in_neighbors(rank, 12, step) for rank in range(12)]
        crossing = [rank for rank, (source,) in enumerate(sources) if source // 4 != rank // 4]
        assert crossing == [step % 4 + 4 * host for host in range(3)]
    with pytest.raises(ValueError, match="does not fit 8"):
        graph.matrix(8)


def test_the_names_on_the_migration_page_exist():
    page = (ROOT / "docs/migrating.md").read_text()
    owners = {"atoll": atoll, "group": atoll.Group, "window": atoll.Window}
    owners |= {"handle": atoll.Handle, "topology": topology.Topology, "run": at.DataParallel}
    names = set(re.findall(rf"(?<![\w.])((?:{'|'.join(owners)})(?:\.\w+)+)", page))
    assert len(names) > 60
    for name in names:
        first, *rest = name.split(".")
        if rest[0] in ("tensorflow", "keras", "mxnet"):  # Slow to import, or not installed here.
            source = (ROOT / "python/atoll" / rest[0] / "__init__.py").read_text()
            assert all(f'"{part}"' in source for part in rest[1:]), name
        elif rest != ["md"]:
            functools.reduce(getattr, rest, owners[first])
