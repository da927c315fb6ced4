"""CUDA tensors through each engine, against the results on the CPU. Peers take the GPUs in turn,
so one is enough."""

import os
import re
import signal
import subprocess
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import atoll
from atoll import faults, robust
from harness import ATOLL, KILLED, PATIENCE, Barrier, Process, die
from models import all_equal, bits, flat, loss_at, make_model, take_step

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
DTYPES = [
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "int8",
    "uint8",
    "int16",
    "int32",
    "int64",
    "bool",
]


@pytest.fixture(params=["stream", "nccl"])
def engine(request):
    return request.param


def take_gpu(group):
    # NCCL lets peers share a GPU only if it takes them to be on different machines.
    os.environ.update(NCCL_HOSTID=group.name, NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    torch.cuda.set_device(group.slot % torch.cuda.device_count())


def same(on_gpu, on_cpu):
    assert on_gpu.is_cuda
    torch.testing.assert_close(on_gpu.cpu(), on_cpu, rtol=0, atol=0, equal_nan=True)


def hold_stream(cycles=200_000_000):
    torch.cuda._sleep(cycles)


@needs_gpu
@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_collective_dtype_and_layout_agrees_with_the_cpu(peers, engine, size):
    def peer(group):
        take_gpu(group)
        torch.manual_seed(group.rank)
        for name in DTYPES:
            for shape in [(), (0, 2), (7, 3), (300_001,)]:
                x = torch.randint(0, 3, shape).to(getattr(torch, name))
                ops = ["sum", "min", "max", "prod", *["mean"] * x.is_floating_point()]
                for op in ops if shape == (7, 3) else ops[-1:]:
                    same(group.allreduce(x.cuda(), op=op), group.allreduce(x, op=op))
                same(group.broadcast(x.cuda(), size - 1), group.broadcast(x, size - 1))
                same(group.allgather(x.cuda()), group.allgather(x))

        for dtype in (torch.float16, torch.bfloat16, torch.float32):
            info = torch.finfo(dtype)
            extremes = torch.tensor([info.max, info.tiny * info.eps], dtype=dtype)
            same(group.allreduce(extremes.cuda(), op="mean"), extremes)
        with_nan = torch.tensor([torch.nan if group.rank == 0 else 1.0, 2])
        same(group.allreduce(with_nan.cuda(), op="max"), torch.tensor([torch.nan, 2]))

        ragged = torch.randn(50_000 * group.rank, 2)
        same(group.allgather(ragged.cuda()), group.allgather(ragged))
        x = torch.randn(300, 500)
        view = x.cuda().T
        assert group.allreduce(view, op="mean", out=view) is view
        same(view, group.allreduce(x, op="mean").T)
        unaligned = x.cuda().half().flatten()[1:]
        group.allreduce(unaligned, out=unaligned)
        same(unaligned, group.allreduce(x.half().flatten()[1:]))

        if size > 1:
            with pytest.raises(atoll.Mismatch, match="shape"):
                group.allreduce(torch.ones(1 + group.rank).cuda())
        return group.allreduce(torch.ones(1).cuda()).item(), group.engine

    assert peers(size, peer, engine=engine) == [(size, engine)] * size


@needs_gpu
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("background", [False, True])
def test_shares_lists_and_messages_agree_with_the_cpu(peers, engine, size, background):
    def peer(group):
        def call(name, *arguments, **options):
            hold_stream(2_000_000)
            result = getattr(group, name + "_async" * background)(*arguments, **options)
            return result.wait() if background else result

        take_gpu(group)
        torch.manual_seed(group.rank)
        on_cpu = [torch.randint(9, (n, 3)).float() for n in (0, 5, 200_001)]
        on_cpu.append(torch.randint(9, (7,)))
        for name, options in [
            ("allreduce", {}),
            ("allreduce", {"compression": "int8"}),
            ("allreduce", {"algorithm": "ring"}),
            ("broadcast", {"root": size - 1}),
            ("reduce", {"root": size - 1, "op": "max"}),
            ("reduce_scatter", {}),
            ("allgather", {}),
            ("alltoall", {}),
        ]:
            expected = getattr(group, name)(on_cpu, **options) or []
            results = call(name, [x.cuda() * 1 for x in on_cpu], **options) or []
            for result, wanted in zip(results, expected, strict=True):
                same(result, wanted)

        group.send([on_cpu[2].cuda(), on_cpu[2]], (group.rank + 1) % size)
        same(*call("recv", (group.rank - 1) % size))
        return True

    assert peers(size, peer, engine=engine) == [True] * size


@needs_gpu
def test_data_parallel_agrees_with_the_cpu_through_a_nan_and_a_kill(peers, engine):
    def train(group, device):
        model = make_model(group.slot).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.002, 0.9)
        with atoll.torch.DataParallel(model, optimizer, bucket_bytes=1000) as run:
            for step in run.steps(6):
                if (step, run.slot) == (4, 2):
                    die()
                loss = loss_at(model, run.slot, step)
                (loss * (torch.nan if (step, run.slot) == (2, 1) else 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
            return flat(model)

    def on_gpu(group):
        take_gpu(group)
        return train(group, "cuda")

    first, second, _ = peers(3, on_gpu, engine=engine)
    assert (first == second).all()
    assert first == pytest.approx(peers(3, lambda group: train(group, "cpu"))[0], abs=1e-4)


@needs_gpu
def test_a_tensor_larger_than_the_scratch_memory(peers, engine):
    def peer(group):
        take_gpu(group)
        x = torch.arange(80_000_001, device="cuda").remainder(4093).float()
        return torch.equal(group.allreduce(x + 2 * group.rank, op="mean"), x + 1)

    assert peers(2, peer, engine=engine) == [True, True]


@needs_gpu
def test_cpu_and_gpu_peers_share_a_collective(peers, engine):
    def peer(group):
        take_gpu(group)
        device = "cuda" if group.rank == 0 else "cpu"
        results = [group.allreduce(torch.ones(n, device=device)) for n in (3, 500_000)]
        results.append(group.allgather(torch.full((2,), 2.0, device=device)))
        return [(result.device.type == device, result.unique().tolist()) for result in results]

    assert peers(2, peer, engine=engine) == [[(True, [2])] * 3] * 2


@needs_gpu
def test_work_follows_the_callers_stream_and_waits_for_no_other(peers, engine):
    def peer(group):
        take_gpu(group)
        model = nn.Linear(1000, 1000, bias=False, device="cuda")
        model.weight.data.zero_()
        model.weight.grad = torch.full_like(model.weight, -1.0 - 2 * group.rank)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        torch.cuda.synchronize()
        own, other = torch.cuda.Stream(), torch.cuda.Stream()

        def work():
            x = torch.zeros(1_000_000, device="cuda")
            hold_stream()
            total = group.allreduce(x.add_(1 + group.rank))
            del x
            torch.full((1_000_000,), 9.0, device="cuda")  # Takes the memory that x had.
            hold_stream()
            optimizer.step()
            return total.unique().tolist(), model.weight.unique().tolist()

        with (
            torch.cuda.stream(own),
            atoll.torch.DiLoCo(model, optimizer, sync_every=1, compression="none"),
        ):
            # Loading a kernel and allocating wait for the whole device, but only the first time.
            first = work()
            with torch.cuda.stream(other):
                hold_stream(15_000_000_000)
            return first, work(), other.query()

    assert peers(2, peer, engine=engine) == [(([3], [2]), ([3], [4]), False)] * 2


@needs_gpu
@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8", "int4", "topk"])
def test_cpu_gpu_and_offloading_peers_end_with_the_same_bits(peers, compression):
    def peer(group):
        take_gpu(group)
        torch.manual_seed(group.slot)
        model = nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 700), nn.Linear(700, 700))
        model.extend([nn.Linear(700, 8).requires_grad_(False), make_model(group.slot)])
        model.half_precision = nn.Parameter(torch.randn(999, dtype=torch.float16))
        model.brain_float = nn.Parameter(torch.randn(999, dtype=torch.bfloat16))
        model.register_forward_hook(
            lambda own, _, y: y + own.half_precision[0] + own.brain_float[-1]
        )
        options = [{}, {"offload": False}, {"offload": True}][group.slot]
        model.to("cuda" if options else "cpu")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        rejected = []
        with atoll.torch.DiLoCo(
            model,
            optimizer,
            sync_every=2,
            outer_warmup=1,
            compression=compression,
            on_round=lambda run: rejected.append(list(run.last_round.rejected)),
            **options,
        ) as run:
            start = bits(model)
            for step in run.steps(9):
                committed = bits(model)
                run.log(loss=take_step(model, optimizer, run.slot, step))
                if (group.slot, step) == (1, 4):
                    model[2].weight.data[-1, -1] = torch.inf
            local = bits(model)
            with run.shared():
                assert bits(model) == committed != local
            assert bits(model) == local != start
        return bits(model), run.fingerprint, rejected, run.last_round.metrics["loss"] > 0

    results = peers(3, peer)
    assert all_equal(results)
    assert results[0][2:] == ([[], [], ["peer-1"], [], []], True)


@needs_gpu
@pytest.mark.parametrize("compression", ["none", "fp16", "bf16", "int8", "int4"])
@pytest.mark.parametrize("rows", [2, 1500], ids=["19 blocks", "many chunks"])
def test_rounds_through_nccl_have_the_bits_of_rounds_on_the_cpu(peers, compression, rows):
    def peer(group, device):
        take_gpu(group)
        torch.manual_seed(group.slot)
        shapes = {"large": (rows, 1001), "tiny": (3,), "huge values": (200,)}
        params = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
        rounds = []
        options = {"compression": compression, "weight": [1, 0.3, 0][group.slot]}
        with atoll.DiLoCo(params, sync_every=1, outer_warmup=2, **options) as run:
            for step in run.steps(5):
                update = {name: torch.randn(shape) for name, shape in shapes.items()}
                update["huge values"][0] = {0: 3e38, 1: -3e38}.get(step, 0)
                if group.slot == 1:
                    update["tiny"][0] = {2: torch.nan, 3: 3e38}.get(step, 0)
                run.step({name: run.params[name] + update[name].to(device) for name in shapes})
                rounds.append((run.fingerprint, run.last_round.rejected))
        assert rows == 2 or run.last_round.bytes_sent > 500_000
        return rounds, run.params["large"].cpu().numpy().tobytes(), group.engine

    on_cpu = peers(3, lambda group: peer(group, "cpu"))[0]
    assert [list(rejected) for _, rejected in on_cpu[0]] == [[], [], ["peer-1"], ["peer-1"], []]
    assert peers(3, lambda group: peer(group, "cuda"), engine="nccl") == [(*on_cpu[:2], "nccl")] * 3


@needs_gpu
@pytest.mark.parametrize("delay", [0.002, 0.01, 0.03, 0.1])
def test_a_kill_in_a_round_costs_the_survivors_nothing(peers, engine, delay):
    def peer(group):
        take_gpu(group)
        with atoll.DiLoCo(torch.zeros(30_000_000, device="cuda"), sync_every=1) as run:
            for step in run.steps(4):
                if (group.slot, step) == (1, 1):
                    threading.Timer(delay, die).start()
                if (group.slot, step) == (1, 3):
                    signal.pause()
                run.step(run.params + 127)
                assert group.name in run.last_round.contributors
        return run.params.round().unique().tolist()

    assert peers(3, peer, engine=engine, silence=1000) == [[508], KILLED, [508]]


@needs_gpu
def test_a_round_goes_through_host_memory_if_nccl_fails(peers, capfd):
    def peer(group):
        take_gpu(group)
        os.environ["NCCL_NET"] = "no such network"
        with atoll.DiLoCo(torch.zeros(5, device="cuda"), sync_every=1, compression="none") as run:
            for _ in run.steps(2):
                run.step(run.params + 2 * group.slot)
        return run.params.unique().tolist()

    assert peers(2, peer, engine="nccl") == [[2], [2]]
    assert re.search("NCCL failed.*through host memory from now on", capfd.readouterr().err)


@needs_gpu
@pytest.mark.parametrize("when", ["before set-up", "between calls", "in a call"])
def test_survivors_go_on_after_a_kill(peers, engine, when):
    together = Barrier(3)

    def peer(group):
        take_gpu(group)
        x = torch.ones(2_000_000, device="cuda")
        if when != "before set-up":
            group.atomic(lambda: group.allreduce(x))
        together.wait()
        if group.slot == 1 and when != "in a call":
            die()

        def block():
            if group.slot == 1:
                # Its opening goes out at once, and its data waits behind this.
                hold_stream(20_000_000_000)
                threading.Timer(1, die).start()
            return group.allreduce(x)

        total = group.atomic(block).unique().tolist()
        model = make_model().cuda()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with atoll.torch.DiLoCo(model, optimizer, sync_every=1) as run:
            take_step(model, optimizer, run.slot, 0)
        return total, bits(model)

    first, victim, last = peers(3, peer, engine=engine, silence=1000)
    assert (victim, first[0]) == (KILLED, [2])
    assert first == last


@needs_gpu
def test_peers_on_one_gpu_refuse_nccl_by_name_and_do_without_it_by_default(peers, monkeypatch):
    def peer(group):
        try:
            return group.allreduce(torch.ones(1, device="cuda:0")).item(), group.engine
        except atoll.Error as error:
            return str(error)

    assert all("two peers share one" in error for error in peers(2, peer, engine="nccl"))
    monkeypatch.setenv("ATOLL_ONE_JOB", "1")
    assert peers(2, peer) == [(2, "stream")] * 2


@needs_gpu
def test_a_default_nccl_that_fails_on_one_peer_gives_way_to_host_memory(peers, monkeypatch):
    def peer(group):
        take_gpu(group)
        if group.slot == 1:
            os.environ["NCCL_NET"] = "no such network"
        return [group.allreduce(torch.ones(1).cuda()).item() for _ in range(2)], group.engine

    monkeypatch.setenv("ATOLL_ONE_JOB", "1")
    assert peers(3, peer) == [([3, 3], "stream")] * 3


@needs_gpu
def test_nccl_is_the_default_only_inside_one_job(peers, tmp_path):
    def peer(group):
        take_gpu(group)
        return group.allreduce(torch.ones(1).cuda()).item(), group.engine

    assert peers(2, peer) == [(2, "stream")] * 2
    (tmp_path / "script.py").write_text(
        "import os, torch, atoll\n"
        "os.environ.update(NCCL_HOSTID=os.environ['ATOLL_NAME'], NCCL_IB_DISABLE='1')\n"
        "group = atoll.connect()\n"
        "total = group.allreduce(torch.ones(1).cuda()).item()\n"
        "print(total, group.engine, os.environ['CUDA_VISIBLE_DEVICES'].count(','))\n"
    )
    command = [ATOLL, "launch", "-n", "2", tmp_path / "script.py"]
    output = subprocess.check_output(command, text=True, timeout=PATIENCE)
    assert sorted(output.splitlines()) == ["[peer-0] 2.0 nccl 0", "[peer-1] 2.0 nccl 0"]


def test_launch_deals_out_the_visible_gpus():
    command = [ATOLL, "launch", "-n", "3", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]
    output = subprocess.check_output(
        command, env={**os.environ, "CUDA_VISIBLE_DEVICES": "5,GPU-8f"}, text=True
    )
    assert sorted(output.splitlines()) == ["[peer-0] 5", "[peer-1] GPU-8f", "[peer-2] 5"]


def test_asking_for_nccl_with_no_gpu_says_what_is_missing():
    def main():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with pytest.raises(atoll.Error, match=r"GPU|CUDA"):
            atoll.connect(engine="nccl")
        return "raised"

    assert Process(main).result() == "raised"


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_robust_rules_and_faults_agree_with_the_cpu(peers, dtype):
    def peer(group):
        torch.manual_seed(0)
        x = (torch.randn(9, 30_001) * torch.linspace(0.5, 2, 9)[:, None] + 1).to(dtype)
        x[3, -1] = torch.nan
        zeno = robust.Zeno(lambda point, batch: point.double().square().sum())
        exact = [robust.Mean(), robust.Median(), robust.TrimmedMean(2), robust.Krum(2, keep=3)]
        exact += [robust.NearestMix(2, then=robust.Custom(lambda x: x[1]))]
        exact += [lambda x: faults.LittleIsEnough()(x[0], x[:3]), faults.SignFlip()]
        close = [robust.GeometricMedian(), robust.AdaptiveClip(2, then=robust.CenteredClip(99))]
        close += [lambda x: zeno(x, at=x[0], reference=x[1]), lambda x: faults.Noise(seed=0)(x[0])]
        with torch.cuda.stream(torch.cuda.Stream()):
            for call in exact + close:
                on_gpu = x.cuda()
                hold_stream(10_000_000)
                result = call(on_gpu.T.contiguous().T)
                if call in exact:
                    same(result, call(x))
                else:
                    torch.testing.assert_close(result, call(x).cuda())

    peers(1, peer)


@needs_gpu
def test_a_window_takes_and_gives_tensors_on_the_callers_stream(peers, engine):
    def peer(group):
        take_gpu(group)
        ramp = torch.arange(200_000.0)
        with torch.cuda.stream(torch.cuda.Stream()):
            x = ramp.cuda()
            with group.window(x, atoll.topology.ring(), zero=True) as window:
                hold_stream(10_000_000)
                window.put(x.mul_(2 * group.rank))
                window.flush()
                group.barrier()
                same(window.update(x), ramp)
                same(window.collect(), ramp * (2 - 2 * group.rank))

    peers(2, peer, engine=engine)


@needs_gpu
def test_neighbors_windows_and_gossip_agree_with_the_cpu(peers, engine):
    def run_on(group, device):
        ring = atoll.topology.ring()
        x = torch.full((70_001,), float(group.rank), device=device)
        results = [group.neighbor_allreduce(x, ring), group.neighbor_allgather(x, ring)]
        with group.window(x, ring) as window:
            window.put(x + 1)
            window.flush()
            group.barrier()
            results.append(window.update(x))
        model = make_model().to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with atoll.torch.Gossip(model, optimizer) as run:
            for step in run.steps(5):
                take_step(model, optimizer, group.slot, step)
        return results, flat(model)

    def peer(group):
        take_gpu(group)
        (on_gpu, trained), (on_cpu, expected) = run_on(group, "cuda"), run_on(group, "cpu")
        for pair in zip(on_gpu, on_cpu, strict=True):
            same(*pair)
        torch.testing.assert_close(trained, expected, rtol=0, atol=1e-4)

    peers(3, peer, engine=engine)


@needs_gpu
def test_an_island_holds_the_bits_that_it_does_on_the_cpu(tmp_path):
    def train_on(device):
        model = make_model().to(device)
        model.register_buffer("count", torch.zeros(3, device=device))
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        options = {"sync_every": 4, "fragments": 2, "overlap": 1}
        with atoll.torch.DiLoCo(model, optimizer, island=dist.group.WORLD, **options) as run:
            for _ in run.steps(7):
                for parameter in model.parameters():
                    parameter.grad = parameter.detach() / 4
                model.count += 1
                optimizer.step()
            with run.shared():
                shared = bits(model)
        return shared, bits(model), run.fingerprint

    def rank(number):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=number, world_size=2)
        torch.cuda.set_device(number % torch.cuda.device_count())
        assert train_on("cuda") == train_on("cpu")

    for process in [Process(lambda number=number: rank(number)) for number in range(2)]:
        process.result()


@needs_gpu
def test_ddp_and_sync_batch_norm_agree_with_the_cpu(peers, engine, tmp_path):
    def trained_on(device, rank):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(device)
        wrapped = nn.parallel.DistributedDataParallel(model)
        x = (torch.randn(6, 4) + rank).to(device).requires_grad_()
        wrapped(x).square().sum().backward()
        atoll.torch.SyncBatchNorm(4).to(device)(x).sin().sum().backward()
        gathered = torch.empty(12, 4, device=device)
        torch.distributed.all_gather_single(gathered, x.grad, async_op=True).wait()
        return [gathered.cpu(), *(p.grad.cpu() for p in model.parameters())]

    def peer(group):
        from atoll.torch.distributed import register

        take_gpu(group)
        register()  # A prebuilt tree has no entry points.
        store = f"file://{tmp_path}/store"
        torch.distributed.init_process_group("atoll", store, rank=group.rank, world_size=2)
        on_gpu, on_cpu = trained_on("cuda", group.rank), trained_on("cpu", group.rank)
        torch.testing.assert_close(on_gpu, on_cpu, rtol=1e-3, atol=1e-3)

    peers(2, peer, engine=engine)
