"""Atoll as a back end of torch.distributed."""

import copy
import functools
import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import atoll
from harness import ATOLL, KILLED, PATIENCE, Process, die
from hosts import network_or_skip


@pytest.fixture
def ranks(tmp_path):
    """Runs function(rank) in processes that only PyTorch's store ties together, as mp.spawn's."""
    started = []

    def run(size, function, backend="atoll"):
        def main(rank):
            store = f"file://{tmp_path}/store{len(started) // size}"
            patience = timedelta(seconds=PATIENCE)
            dist.init_process_group(backend, store, patience, size, rank)
            result = function(rank)
            dist.destroy_process_group()
            return result

        for rank in range(size):
            started.append(Process(lambda rank=rank: main(rank)))
        return [process.result() for process in started[-size:]]

    yield run
    for process in started:
        process.kill()


def usual_calls(rank, group, async_op):
    """Gives what each call left in its outputs."""
    size = dist.get_world_size(group)
    results = {}

    def own(*shape, dtype=torch.float32):
        values = torch.arange(torch.Size(shape).numel()).view(shape) * (rank + 1) % 7 + 1
        return values.to(dtype)

    def call(name, out, function, *arguments, **options):
        work = function(*arguments, group=group, async_op=async_op, **options)
        if async_op:
            work.wait()
            assert work.is_completed()
        results[name] = [t.tolist() for t in out] if isinstance(out, list) else out.tolist()

    for op in "SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR":
        call(op, x := own(5, dtype=torch.int32), dist.all_reduce, x, getattr(ReduceOp, op))
    for dtype in torch.float16, torch.bfloat16, torch.float64, torch.uint8, torch.complex64:
        call(str(dtype), x := own(2, 3, dtype=dtype), dist.all_reduce, x)
    call("scalar", x := own(), dist.all_reduce, x)
    call("empty", x := own(0), dist.all_reduce, x)
    call("large", x := own(50_000), dist.all_reduce, x)
    call("transposed", x := own(2, 3).T, dist.all_reduce, x)
    call("broadcast", x := own(4), dist.broadcast, x, group_src=1)
    call("reduce", x := own(4), dist.reduce, x, group_dst=1)
    if dist.get_rank(group) != 1:
        del results["reduce"]

    def slots(*shape):
        return [torch.zeros(shape) for _ in range(size)]

    root = dist.get_rank(group) == 1
    parts = list(own(size, 3))
    call("all_gather", out := slots(2, 2), dist.all_gather, out, own(2, 2))
    call(
        "all_gather_single", out := torch.zeros(2 * size, 3), dist.all_gather_single, out, own(2, 3)
    )
    call("gather", out := slots(3), dist.gather, own(3), out if root else None, group_dst=1)
    call("scatter", out := torch.zeros(3), dist.scatter, out, parts if root else None, group_src=1)
    call("reduce_scatter", out := torch.zeros(3), dist.reduce_scatter, out, parts)
    call(
        "scatter_single",
        out := torch.zeros(2, 3),
        dist.reduce_scatter_single,
        out,
        own(2 * size, 3),
    )
    call("all_to_all", out := slots(3), dist.all_to_all, out, parts)
    call("even", out := torch.zeros(size, 2), dist.all_to_all_single, out, own(size, 2))
    taken, given = [dist.get_rank(group)] * size, list(range(size))
    out = torch.zeros(sum(taken), 2)
    call("uneven", out, dist.all_to_all_single, out, own(sum(given), 2), taken, given)
    call("barrier", [], dist.barrier)
    return results


def test_the_usual_calls_give_what_gloo_does_in_the_world_and_in_subgroups(ranks):
    def main(rank):
        assert dist.get_backend() == "atoll"
        compared = 0
        for members in [0, 1, 2], [0, 2]:
            ours = dist.new_group(members) if len(members) < 3 else None
            theirs = dist.new_group(members, backend="gloo")
            if rank in members:
                expected = usual_calls(rank, theirs, False)
                for async_op in False, True:
                    assert usual_calls(rank, ours, async_op) == expected
                    compared += 1
        dist.monitored_barrier()
        return compared

    assert ranks(3, main) == [4, 2, 4]


def test_calls_that_gloo_lacks(ranks):
    def main(rank):
        for dtype, mean in (torch.float32, 1.5), (torch.int64, 1):
            dist.all_reduce(x := torch.tensor(rank + 1, dtype=dtype), ReduceOp.AVG)
            assert x == mean
        dist.all_reduce(x := torch.tensor(rank + 1.0), ReduceOp.PREMUL_SUM(2.0))
        assert x == 6
        dist.broadcast(x := torch.tensor([rank + 1.0]).to(torch.float8_e4m3fn), 1)
        assert x.float() == 2
        dist.all_gather(out := [torch.zeros(1), torch.zeros(2)], torch.full([rank + 1], rank + 1.0))
        assert torch.cat(out).tolist() == [1, 2, 2]
        dist.reduce_scatter(out := torch.zeros(rank + 1), [torch.ones(1), torch.ones(2)])
        assert out.tolist() == [2] * (rank + 1)

        whole = torch.full([4], rank + 1.0)
        dist.all_gather_single(whole, whole[2 * rank : 2 * rank + 2])
        assert whole.tolist() == [1, 1, 2, 2]
        dist.reduce_scatter_single(whole[:2], whole)
        assert whole[:2].tolist() == [2 * rank + 2] * 2
        dist.all_gather_single((wide := torch.zeros(4, 2))[:, 0], torch.full([2], rank + 1.0))
        assert wide.T.tolist() == [[1, 1, 2, 2], [0] * 4]

        dist.all_reduce(sparse := torch.eye(3)[rank:].sum(0).to_sparse())
        assert sparse.to_dense().tolist() == [1, 2, 2]
        with dist._coalescing_manager():
            dist.all_reduce(first := torch.ones(2))
            dist.all_reduce(second := torch.ones(3))
        assert torch.cat([first, second]).tolist() == [2] * 5

        # Scripts reduce a result for their logs, and then go backward through it.
        y = (weight := torch.zeros(1, requires_grad=True)).exp()
        dist.all_reduce(y.detach())
        y.backward()
        assert weight.grad is not None

    ranks(2, main)


def test_objects_and_messages(ranks):
    def main(rank):
        dist.all_gather_object(everyone := [None] * 3, {"rank": rank, "text": "x" * rank})
        assert everyone == [{"rank": r, "text": "x" * r} for r in range(3)]
        dist.broadcast_object_list(objects := [rank, "from", (rank,)], 2)
        assert objects == [2, "from", (2,)]
        dist.gather_object(-rank, out := [None] * 3 if rank == 1 else None, 1)
        assert out == ([0, -1, -2] if rank == 1 else None)
        dist.scatter_object_list(out := [None], ["a", "bb", "ccc"])
        assert len(out[0]) == rank + 1

        before, after = (rank - 1) % 3, (rank + 1) % 3
        got = torch.zeros(2, 3).T
        calls = [dist.P2POp(dist.irecv, got, before)]
        calls.append(dist.P2POp(dist.isend, torch.arange(6.0).view(3, 2) + rank, after))
        for work in dist.batch_isend_irecv(calls):
            work.wait()
        assert torch.equal(got, torch.arange(6.0).view(3, 2) + before)

        # Groups keep their messages apart, and only members need make one.
        if rank < 2:
            pair = dist.new_group([0, 1], use_local_synchronization=True)
            for group, value in [(pair, 1.0), (None, 2.0)][:: 1 - 2 * rank]:
                x = torch.tensor(value * (1 - rank))
                dist.recv(x, 0, group) if rank else dist.send(x, 1, group)
                assert x == value

        if rank > 0:
            for number in range(3):
                dist.send(torch.tensor([rank, number]), 0, tag=5)
        dist.barrier()
        if rank == 0:
            seen = [(dist.recv(x := torch.zeros(2, dtype=int), tag=5), x.tolist())]
            other = 3 - seen[0][0]
            seen.append((dist.recv(x, other, tag=5), x.tolist()))
            seen += [(dist.recv(x, tag=5), x.tolist()) for _ in range(4)]
            for source in 1, 2:
                assert [x for s, x in seen if s == source] == [[source, n] for n in range(3)]
            assert dist.irecv(x, 1).get_future().wait()[0].tolist() == [7, 8]
        elif rank == 1:
            dist.send(torch.tensor([7, 8]), 0)

    ranks(3, main)


def test_futures_may_wait_for_calls_of_their_own(ranks):
    def main(rank):
        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

        work = dist.all_reduce(torch.tensor(rank + 1.0), async_op=True)
        return work.get_future().then(again).wait().item()

    assert ranks(2, main) == [6, 6]


def test_a_script_may_start_again_with_pytorchs_checks_on(ranks, tmp_path):
    def main(rank):
        dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.DETAIL)
        dist.init_process_group("atoll", f"file://{tmp_path}/again", rank=1 - rank, world_size=2)
        dist.broadcast(x := torch.tensor(rank), 0)
        return x.item()

    assert ranks(2, main) == [1, 1]


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))


@pytest.mark.parametrize("wrapper", ["ddp", "ddp-unused", "ddp-hook", "fsdp2"])
def test_a_wrapped_model_trains_as_one_process_does_on_all_the_data(ranks, wrapper):
    def train(model, rows):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for batch in torch.randn(4, 8, 5, generator=torch.Generator().manual_seed(1)):
            optimizer.zero_grad()
            model(batch[rows]).square().mean().backward()
            optimizer.step()

    def main(rank):
        alone = network()
        model = copy.deepcopy(alone)
        train(alone, slice(None))
        if wrapper == "fsdp2":
            for module in model[0], model[2], model:
                fully_shard(module)
        else:
            model[0].bias.data += rank  # DDP starts from rank 0's.
            model = DistributedDataParallel(model, find_unused_parameters=wrapper == "ddp-unused")
        if wrapper == "ddp-hook":
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        train(model, slice(rank, None, 2))
        for got, expected in zip(model.parameters(), alone.parameters(), strict=True):
            torch.testing.assert_close(got.full_tensor() if wrapper == "fsdp2" else got, expected)

    ranks(2, main)


def test_errors_are_pytorchs_and_name_their_cause(ranks):
    def main(rank):
        with pytest.raises(dist.DistBackendError, match=r"Mismatch.*shape"):
            dist.all_reduce(torch.zeros(rank + 1))
        with pytest.raises(ValueError, match="the output has 3 elements"):
            dist.all_gather_single(torch.zeros(3), torch.zeros(2))
        with pytest.raises(ValueError, match="no pg_options"):
            dist.new_group(pg_options=object())
        hasty = dist.new_group(timeout=timedelta(milliseconds=20))
        for source in 1 - rank, None:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.recv(torch.zeros(1), source, hasty)
        model = DistributedDataParallel(network())
        loss = model(torch.ones(5)).sum()
        dist.barrier()
        if rank == 1:
            dist.recv(torch.zeros(1), 0)
            die()
        dist.send(torch.zeros(1), 1)
        with pytest.raises(RuntimeError, match=r"PeerLost.*peer-1"):
            loss.backward()

    assert ranks(2, main) == [None, KILLED]


def test_it_may_serve_one_group_of_a_gloo_world(ranks):
    def main(rank):
        with pytest.raises(dist.DistBackendError, match="of all of them first"):
            dist.new_group([rank], backend="atoll", use_local_synchronization=True)
        dist.all_reduce(x := torch.ones(1), group=dist.new_group(backend="atoll"))
        return x.item()

    assert ranks(2, main, "gloo") == [2, 2]


def test_peers_of_an_invite_keep_the_ranks_that_they_give(serve):
    coordinator = serve("--peers", 2)

    def main(group):
        dist.init_process_group("atoll", "atoll://", rank=1 - group.rank, world_size=2)
        dist.all_gather_single(slots := torch.zeros(2, dtype=int), torch.tensor([group.slot]))
        dist.destroy_process_group()
        return slots.tolist(), group.allreduce(1)

    started = coordinator.start_in_order([main] * 2)
    assert [peer.result() for peer in started] == [([1, 0], 2)] * 2


def test_ranks_on_two_hosts_meet_by_tcp_and_by_invite(serve):
    def by_tcp(rank):
        dist.init_process_group("atoll", f"tcp://{hosts[0].address}:29500", rank=rank, world_size=2)
        dist.all_reduce(x := torch.tensor(rank + 1))
        assert "RANK" not in os.environ
        return x.item(), atoll.connect().local_size

    def by_invite(rank):
        os.environ["ATOLL_INVITE"] = str(coordinator.invite)
        dist.init_process_group("atoll")
        dist.all_reduce(x := torch.tensor(rank + 1), group=dist.new_group())
        with pytest.raises(RuntimeError, match="have no store"):
            dist.new_group(backend="gloo")
        return x.item(), atoll.connect().local_size

    with network_or_skip(2) as hosts:
        coordinator = serve("--peers", 2, "--listen", ":0", later=True)
        coordinator.prefix = hosts[0].prefix
        coordinator.serve()
        for main in by_tcp, by_invite:
            started = []
            for rank, host in enumerate(hosts):
                with host.inside():
                    started.append(Process(functools.partial(main, rank)))
            assert [process.result() for process in started] == [(3, 1)] * 2


SCRIPT = """
import os, sys, torch, torch.distributed as dist
assert "atoll" not in sys.modules
dist.init_process_group("atoll")
assert os.environ["RANK"] == os.environ["LOCAL_RANK"] == str(dist.get_rank())
x = torch.tensor(dist.get_rank() + 1.0)
dist.all_reduce(x, async_op=True).get_future().wait()
dist.all_reduce(x, group=dist.new_group(backend="gloo"))
sys.stdout.write(f"total {x.item()}\\n")
"""


@pytest.mark.parametrize("launcher", ["torchrun", "atoll launch"])
def test_a_script_that_never_imports_atoll_runs_under(launcher, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node"]
    command = [*torchrun, "2"] if launcher == "torchrun" else [ATOLL, "launch", "-n", "2"]
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([*command, script], text=True, timeout=280, env=hidden)
    assert output.count("total 6.0") == 2
