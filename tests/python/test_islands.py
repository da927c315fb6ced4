"""Groups of torch.distributed, on Gloo, as peers."""

import itertools
import os
import re
import signal
import subprocess
import sys
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel

import atoll
import atoll.torch
from atoll.robust import Krum, Median, Zeno
from harness import ATOLL, KILLED, PATIENCE, ROOT, Process, wait_for
from hosts import move_to, network_or_skip
from journal import Flag
from models import all_equal, make_model


@pytest.fixture
def job(tmp_path):
    """job(size, function) starts the ranks of a job, and gives their processes."""
    started = []
    numbers = itertools.count()

    def start(size, function, hosts=None, **variables):
        store = f"file://{tmp_path}/store{next(numbers)}"

        def main(rank):
            if hosts:
                move_to(hosts[rank].path)
            os.environ.update({"GLOO_SOCKET_IFNAME": "lo"}, RANK=str(rank), WORLD_SIZE=str(size))
            os.environ.update({name: str(value) for name, value in variables.items()})
            timeout = timedelta(seconds=PATIENCE)
            dist.init_process_group("gloo", store, timeout, rank=rank, world_size=size)
            try:
                return function()
            finally:
                if group := atoll.group.open_group():
                    group.close()

        started.extend(Process(lambda rank=rank: main(rank)) for rank in range(size))
        return started[-size:]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def site(job):
    """site(coordinator, kind, size, function) starts the next slot's peer, which runs
    function(kind), and gives its processes."""

    def start(coordinator, kind, size, function, **variables):
        before = coordinator.log().count("connected, in slot")
        ranks = job(size, lambda: function(kind), ATOLL_INVITE=coordinator.invite, **variables)
        wait_for(lambda: coordinator.log().count("connected, in slot") > before, "a peer")
        return ranks

    return start


def results(processes):
    return [process.result() for process in processes]


def spread(model, kind, ranks=None):
    """Gives what to train, and the option that makes it an island."""
    if kind == "plain":
        return model, None
    ranks = ranks or dist.group.WORLD
    if kind == "ddp":
        return DistributedDataParallel(model, process_group=ranks), ranks
    if kind == "hsdp":
        mesh = DeviceMesh("cpu", torch.arange(4).view(2, 2), mesh_dim_names=("copies", "shards"))
    else:
        mesh = DeviceMesh.from_group(ranks, "cpu")

    def by_columns(parameter):
        return Shard(1) if parameter.dim() == 2 and parameter.shape[1] % 2 == 0 else None

    for part in [*(one for one in model if isinstance(one, nn.Linear)), model]:
        fully_shard(part, mesh=mesh, shard_placement_fn=by_columns if kind == "hsdp" else None)
    return model, ranks


def whole(model):
    """Every tensor's bits, under a plain peer's names. A collective."""
    state = getattr(model, "module", model).state_dict()
    full = {k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in state.items()}
    return {k: v.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for k, v in full.items()}


def local(tensor):
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()


def mixed_model(seed=0, dtype=torch.float32):
    """Three chunks of int8, in shapes that no island's size divides."""
    torch.manual_seed(seed)
    layers = [nn.Linear(8, 302), nn.BatchNorm1d(302), nn.Linear(302, 901), nn.Linear(901, 46)]
    layers[3].requires_grad_(False)
    return nn.Sequential(*layers, nn.Linear(46, 1)).to(dtype)


def nudge(model, optimizer, slot, step):
    """A step with the same bits however the model is sharded."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
            local(parameter.grad).copy_(
                local(parameter) * (slot + 1) * 0.5 + (step % 3 - slot) / 64
            )
    for buffer in model.buffers():
        buffer += slot + 1
    optimizer.step()
    optimizer.zero_grad()


def sgd(model, momentum=0.0):
    return torch.optim.SGD(model.parameters(), lr=2**-4, momentum=momentum)


def test_two_fsdp_islands_match_two_plain_peers_on_the_joined_batches(serve, site):
    def train(kind):
        model, island = spread(make_model(), kind)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        options = {"sync_every": 4, "compression": "none", "outer_warmup": 0, "grace": None}
        with atoll.torch.DiLoCo(model, optimizer, island=island, **options) as run:
            for step in run.steps(14):
                torch.manual_seed(1000 * run.slot + step)
                x = torch.randn(16, 8).chunk(dist.get_world_size())[dist.get_rank()]
                loss = (model(x).squeeze(-1) - x.sum(1)).square().mean()
                loss.backward()
                run.log(loss=loss)
                optimizer.step()
                optimizer.zero_grad()
        values = np.frombuffer(b"".join(whole(model).values()), np.float32)
        return values, run.last_round.metrics["loss"], run.is_leader, run.slot, run.slots

    def run_of(kind, size):
        coordinator = serve("--peers", 2)
        return results([*itertools.chain(*(site(coordinator, kind, size, train) for _ in "ab"))])

    (expected, loss, *_), _ = run_of("plain", 1)
    start = np.frombuffer(b"".join(whole(make_model()).values()), np.float32)
    assert np.abs(expected - start).max() > 0.1
    for kind in "fsdp", "ddp":
        ranks = run_of(kind, 2)
        assert all_equal([values.tobytes() for values, *_ in ranks])
        np.testing.assert_allclose(ranks[0][0], expected, atol=2e-5)
        assert [one[1] for one in ranks] == pytest.approx([loss] * 4, rel=1e-4)
        assert [one[2:] for one in ranks] == [(True, 0, 2), (False, 0, 2), *[(False, 1, 2)] * 2]


def zeno():
    def loss(model, batch):
        return model(batch["x"]).square().mean()

    batches = ({"x": torch.randn(4, 8)} for _ in itertools.count())
    return Zeno(loss, batches, drop=1)


SETTINGS = {
    "int8": dict,
    "bfloat16": lambda: {"dtype": torch.bfloat16, "compression": "bf16", "fragments": 2},
    "overlap": lambda: {"compression": "none", "fragments": 2, "overlap": 1},
    "topk": lambda: {"compression": "topk", "overlap": 2},
    "median": lambda: {"defense": Median(), "compression": "int4"},
    "krum": lambda: {"defense": Krum(0), "transform": lambda update: update.flip(0)},
    "zeno": lambda: {"defense": zeno()},
    "zeno with overlap": lambda: {"defense": zeno(), "fragments": 2, "overlap": 1},
}


def go_through_settings(kind):
    """Each peer starts from a model of its own. Gives what is seen in and after each run."""
    seen = {}
    for name, make in SETTINGS.items():
        options = {"sync_every": 4, "outer_warmup": 1, "grace": None, **make()}
        model = mixed_model(int(os.environ["ATOLL_NAME"]), options.pop("dtype", torch.float32))
        model, island = spread(model, kind)
        optimizer = sgd(model)
        rounds = []

        def on_round(run, rounds=rounds):
            last = run.last_round
            rounds.append((last.number, last.contributors, last.scores, run.fingerprint))

        with atoll.torch.DiLoCo(model, optimizer, island=island, on_round=on_round, **options) as r:
            for step in r.steps(9):
                nudge(model, optimizer, r.slot, step)
                if step == (7 if "overlap" in options else 6):
                    with r.shared():
                        shared = hash_of(whole(model))
                    own = hash_of(whole(model))
        seen[name] = rounds, shared, hash_of(whole(model)), own
    return seen


def hash_of(state):
    return hash(tuple(state.items()))


def test_islands_of_any_kind_and_size_hold_the_bits_that_plain_peers_would(serve, site, capfd):
    def run_of(*sites):
        coordinator = serve("--peers", 3)
        started = [
            site(coordinator, kind, size, go_through_settings, ATOLL_NAME=slot, ATOLL_LOG="info")
            for slot, (kind, size) in enumerate(sites)
        ]
        return [results(ranks) for ranks in started]

    plain = run_of(*[("plain", 1)] * 3)
    _, shared, _, own = plain[0][0]["overlap"]
    assert shared != own
    for sites, direct in [
        ([("fsdp", 3), ("fsdp", 1), ("fsdp", 2)], True),
        ([("plain", 1), ("hsdp", 4), ("ddp", 2)], False),
    ]:
        for [expected], ranks in zip(plain, run_of(*sites), strict=True):
            for name, seen in itertools.product(SETTINGS, ranks):
                assert seen[name] == expected[name], (name, sites)
        assert ("over links of their own" in capfd.readouterr().err) == direct


class Training:
    """Peers that train until they are told to end, and note each round's contributors."""

    def __init__(self, folder, **options):
        self._options = options
        self.end = Flag()
        self._path = folder / "rounds"
        self._path.touch()

    def __call__(self, kind, before_step=lambda run, step: None, seed=0):
        model, island = spread(mixed_model(seed), kind)
        optimizer = sgd(model)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))

        def on_round(run):
            if run.is_leader:
                with self._path.open("a") as file:
                    print("".join(sorted(run.last_round.contributors)), file=file)

        options = {"sync_every": 3, "scheduler": scheduler, "on_round": on_round}
        options |= self._options
        try:
            with atoll.torch.DiLoCo(model, optimizer, island=island, **options) as run:
                steps = []
                for step in run.steps(10**6):
                    steps.append(step)
                    time.sleep(0.005)
                    before_step(run, step)
                    nudge(model, optimizer, run.slot, step)
                    assert scheduler.last_epoch in (run._core.step_count - 1, run._core.step_count)
                    if self.end.is_set():
                        run.stop()
        except atoll.Error as error:
            return f"{type(error).__name__}: {error}"
        return run.fingerprint, hash_of(state := whole(model)), steps, state["3.bias"]

    def rounds(self):
        return self._path.read_text().split()

    def await_round_of(self, names):
        seen = len(self.rounds())
        wait_for(lambda: names in self.rounds()[seen:], f"a round of {names}")


@pytest.mark.parametrize(
    ("victim", "options"),
    [
        (0, {"sync_every": timedelta(seconds=0.1)}),
        (2, {"sync_every": 6, "fragments": 2, "overlap": 2}),
    ],
)
def test_an_island_fails_as_one_and_rejoins_at_another_size(serve, site, tmp_path, victim, options):
    coordinator = serve("--peers", 2)
    train = Training(tmp_path, **options)
    first = site(coordinator, "fsdp", 2, train, ATOLL_NAME="a")
    second = site(coordinator, "fsdp", 3, train, ATOLL_NAME="b")
    train.await_round_of("ab")
    second[victim].signal(signal.SIGKILL)
    lost = f"PeerLost: rank {victim} of this island has died"
    assert results(second) == [KILLED if rank == victim else lost for rank in range(3)]
    train.await_round_of("a")

    second = site(coordinator, "ddp", 2, lambda kind: train(kind, seed=1), ATOLL_NAME="b")
    train.await_round_of("ab")
    for rank in first[1], second[1]:
        rank.signal(signal.SIGTERM)
    for ranks in map(results, (first, second)):
        assert all_equal(ranks)
    assert ranks[0][2][0] > 0
    assert ranks[0][3] == whole(mixed_model())["3.bias"]


def test_the_others_go_on_while_a_frozen_rank_holds_its_island_in_a_collective(
    serve, site, tmp_path
):
    coordinator = serve("--peers", 2, "--silence", 1)
    train = Training(tmp_path, grace=None)
    woken = Flag()

    def freeze(_, step):
        if step == 4 and dist.get_rank() == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        if step == 4 and dist.get_rank() == 0:
            wait_for(woken.is_set, "the collective's timeout")

    plain = site(coordinator, "plain", 1, train, ATOLL_NAME="a")
    ranks = site(coordinator, "fsdp", 3, lambda kind: train(kind, freeze), ATOLL_NAME="b")
    train.await_round_of("a")
    woken.set()
    assert results(ranks[:2]) == ["PeerLost: rank 2 of this island has been silent for 1 s"] * 2
    ranks[2].signal(signal.SIGCONT)
    assert ranks[2].result().startswith("PeerLost")
    train.end.set()
    assert results(plain)[0][2][-1] > 4


ONLY_NAMED_PORTS = """
table ip wall {
  chain input {
    type filter hook input priority 0;
    iifname "wire" tcp sport != { 7000, 7001 } tcp dport != { 7000, 7001 } drop
  }
}
"""


def test_rounds_go_through_the_first_ranks_once_a_firewall_parts_the_others(
    serve, site, tmp_path, capfd
):
    train = Training(tmp_path)
    logged = []

    def await_log(text):
        wait_for(lambda: logged.append(capfd.readouterr().err) or text in "".join(logged), text)

    with network_or_skip(2) as network:
        listen = f"{network[0].address}:7000"
        coordinator = serve("--peers", 2, "--silence", 1, "--listen", listen, later=True)
        coordinator.prefix = network[0].prefix
        coordinator.serve()
        ranks = []
        for name, host in zip("ab", network, strict=True):
            variables = {"ATOLL_NAME": name, "ATOLL_LISTEN": "0.0.0.0:7001", "ATOLL_LOG": "info"}
            with host.inside():
                ranks.append(site(coordinator, "fsdp", 2, train, **variables))
        await_log("over links of their own")
        train.await_round_of("ab")
        for host in network:
            host.run("nft", "-f", "-", stdin=ONLY_NAMED_PORTS)
        await_log("cannot all reach each other")
        train.await_round_of("ab")
        rounds = train.rounds()
        train.end.set()
        assert all(map(all_equal, map(results, ranks)))
    assert "a link between two islands' ranks broke" in "".join(logged)
    assert set(rounds) == {"ab"}


def test_an_islands_ranks_may_be_on_several_hosts(job):
    def train(kind):
        model, island = spread(mixed_model(), kind)
        optimizer = sgd(model)
        with atoll.torch.DiLoCo(model, optimizer, island=island, sync_every=2) as run:
            for step in run.steps(3):
                nudge(model, optimizer, 0, step)
        return run.fingerprint, hash_of(whole(model))

    with network_or_skip(2) as network:
        ranks = job(2, lambda: train("fsdp"), hosts=network, GLOO_SOCKET_IFNAME="wire")
        assert all_equal(results(ranks + job(1, lambda: train("plain"))))


def test_all_ranks_of_a_slow_island_are_called_in_and_skip_the_same_steps(serve, site, tmp_path):
    coordinator = serve("--peers", 2)
    train = Training(tmp_path, sync_every=10, grace=0.2)

    def dawdle(run, _):
        if run.slot == 1 and dist.get_rank() == 1:
            time.sleep(0.1)

    def member(kind):
        return train(kind, dawdle)

    plain = site(coordinator, "plain", 1, member, ATOLL_NAME="a")
    ranks = site(coordinator, "fsdp", 2, member, ATOLL_NAME="b")
    for _ in range(3):
        train.await_round_of("ab")
    train.end.set()
    one, other = results(ranks)
    assert one == other
    assert max(np.diff(one[2])) > 1
    results(plain)


def test_a_bad_value_on_one_rank_leaves_out_its_island_and_repairs_all_ranks(serve, site):
    def train(kind):
        model, island = spread(mixed_model(), kind)
        optimizer = sgd(model, momentum=0.5)
        with atoll.torch.DiLoCo(model, optimizer, island=island, sync_every=2, grace=None) as run:
            for step in run.steps(2):
                if run.slot == 1 and dist.get_rank() == 1:
                    local(model[2].weight)[-1, -1] = torch.nan
                nudge(model, optimizer, run.slot, step)
        return run.last_round.rejected, hash_of(whole(model)), bool(optimizer.state)

    coordinator = serve("--peers", 2)
    ranks = [*itertools.chain(*(site(coordinator, "fsdp", 2, train, ATOLL_NAME=n) for n in "ab"))]
    rejected, bits, has_state = zip(*results(ranks), strict=True)
    assert rejected == ({"b": "its update holds NaN or infinity"},) * 4
    assert all_equal(bits)
    assert has_state == (True, True, False, False)


def test_an_island_may_be_a_guest_and_a_host(serve, site, job):
    def train(kind):
        def loss(model, batch):
            return model(batch).square().mean()

        rule = None if kind == "ddp" else Zeno(loss, itertools.repeat(torch.ones(2, 8)))
        model, island = spread(mixed_model(0 if rule else 1), kind)
        optimizer = sgd(model)
        with atoll.torch.DiLoCo(model, optimizer, island=island, sync_every=2, defense=rule) as run:
            for step in run.steps(10**6):
                nudge(model, optimizer, 0, step)
                if rule and run.last_round and "guest" in run.last_round.scores:
                    run.stop()
        return run.fingerprint, hash_of(whole(model))

    coordinator = serve()
    owner = site(coordinator, "fsdp", 2, train)
    invite = coordinator.command("invite")
    guest = job(2, lambda: train("ddp"), ATOLL_INVITE=invite, ATOLL_NAME="guest")
    assert all_equal(results(owner + guest))


def test_sigterm_on_one_rank_ends_a_plain_loop_on_all_after_a_checkpoint(job, tmp_path):
    def train(is_first):
        model, island = spread(make_model(), "fsdp")
        optimizer = torch.optim.AdamW(model.parameters())
        with atoll.torch.DiLoCo(model, optimizer, island=island, checkpoint=tmp_path / "saved"):
            for step in range(5 if is_first else 1):
                if step == 2 and dist.get_rank() == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                nudge(model, optimizer, 0, step)
        return optimizer.state[model[0].weight]["step"].item()

    assert [rank.exit_code() for rank in job(2, lambda: train(True))] == [-signal.SIGTERM] * 2
    assert results(job(2, lambda: train(False))) == [4, 4]


class Place:
    def __init__(self):
        self.value = None

    def state_dict(self):
        return self.value

    def load_state_dict(self, value):
        self.value = value


def test_an_island_resumes_with_each_ranks_optimizer_or_at_another_size(job, tmp_path, capfd):
    def train(kind, total, folder=tmp_path / "saved"):
        model, island = spread(mixed_model(), kind)
        optimizer = sgd(model, momentum=0.5)
        place = Place()
        options = {"sync_every": 2, "compression": "topk", "checkpoint": folder}
        with atoll.torch.DiLoCo(model, optimizer, island=island, **options) as run:
            run.track("place", place)
            at_entry = hash_of(whole(model)), place.value, bool(optimizer.state)
            for step in run.steps(total):
                nudge(model, optimizer, 0, step)
                place.value = dist.get_rank(), step
        return at_entry, hash_of(whole(model))

    def alone(kind, size, *arguments):
        return results(job(size, lambda: train(kind, *arguments)))

    [(_, unbroken)] = alone("plain", 1, 8, None)
    (_, half), _ = alone("fsdp", 2, 4)
    assert alone("fsdp", 2, 8) == [((half, (rank, 3), True), unbroken) for rank in range(2)]
    assert "afresh" not in capfd.readouterr().err
    (entry, later), _ = alone("ddp", 2, 10)
    assert entry == (unbroken, (0, 7), False)
    assert "sharded another way" in capfd.readouterr().err
    entries, ends = zip(*alone("fsdp", 3, 12), strict=True)
    assert entries == ((later, None, False),) * 3
    assert "each rank of an island of 3" in capfd.readouterr().err

    subprocess.run([ATOLL, "export", tmp_path / "saved", tmp_path / "model"], check=True)
    model = mixed_model(1)
    model.load_state_dict(load_file(tmp_path / "model"))
    assert hash_of(whole(model)) == ends[0]


@pytest.mark.parametrize("has_invite", [False, True])
def test_one_job_divides_into_islands(job, serve, has_invite):
    def train():
        halves = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        half = dist.get_rank() % 2
        model, island = spread(mixed_model(), ["ddp", "fsdp"][half], halves[half])
        optimizer = sgd(model)
        with atoll.torch.DiLoCo(model, optimizer, island=island, sync_every=2) as run:
            for step in run.steps(3):
                nudge(model, optimizer, run.slot, step)
                if dist.get_rank() == 2 and step == 2:
                    own = model.module[1].num_batches_tracked.item()
                    with run.shared():
                        assert model.module[1].num_batches_tracked == own - run.slot - 1
            if dist.get_rank() >= 2:
                with pytest.raises(atoll.Error, match="only an island's first rank"):
                    run.group.allreduce(1)
        return run.group.name, run.slot, run.last_round.contributors, hash_of(whole(model))

    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": os.getpid()}
    if has_invite:
        variables = {"ATOLL_INVITE": serve("--peers", 2).invite, "ATOLL_NAME": "lab"}
    names, slots, contributors, bits = zip(*results(job(4, train, **variables)), strict=True)
    assert names == (("lab-0", "lab-1") if has_invite else ("peer-0", "peer-1")) * 2
    assert slots in [(0, 1, 0, 1), (1, 0, 1, 0)]
    assert [sorted(one) for one in contributors] == [list(names[:2])] * 4
    assert all_equal(bits)


def test_mistakes_raise_on_every_rank_and_name_their_cause(job):
    def attempt(model, body=lambda run, optimizer: None, **options):
        optimizer = sgd(model)
        try:
            with atoll.torch.DiLoCo(model, optimizer, **options) as run:
                body(run, optimizer)
        except Exception as error:
            return f"{type(error).__name__}: {error}"

    def mistakes():
        rank, island = dist.get_rank(), dist.group.WORLD
        sharded, _ = spread(make_model(), "fsdp")
        own = [dist.new_group([one]) for one in range(2)][rank]

        def fail(run, optimizer):
            if rank == 1:
                raise KeyError("own")
            optimizer.step()

        return [
            attempt(sharded),
            attempt(sharded, island="world"),
            attempt(sharded, island=island, offload=False),
            attempt(nn.Linear(2, 2 + rank), island=island),
            attempt(sharded, lambda _, optimizer: rank and optimizer.step(), island=island),
            attempt(sharded, fail, island=island),
            atoll.group.open_group() and atoll.group.open_group().close(),
            attempt(sharded, island=own),
        ]

    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 1, "TORCHELASTIC_RUN_ID": os.getpid()}
    for rank, said in enumerate(results(job(2, mistakes, **variables))):
        expected = [
            "TypeError: .* island=",
            "TypeError: island must be a process group",
            "ValueError: .* offload",
            "Mismatch: rank 1 of this island has another model.* weight",
            "Mismatch: rank 1 of this island is to take a step, where its rank 0 is to leave",
            "KeyError" if rank else "PeerLost: rank 1 of this island has left the run by an error",
            "None",
            "Mismatch: the island's shards of 0.weight do not make up the whole",
        ]
        for pattern, text in zip(expected, said, strict=True):
            assert re.match(pattern, str(text)), text


def test_the_example_runs_under_torchrun(tmp_path):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/islands.md").read_text(), re.S)[1]
    (tmp_path / "train.py").write_text(example)
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--nproc-per-node=2"]
    printed = subprocess.check_output(
        [*command, "train.py"], cwd=tmp_path, text=True, timeout=PATIENCE
    )
    losses = [float(one) for one in re.findall(r"loss (\S+)", printed)]
    assert len(losses) == 4
    assert losses[-1] < losses[0] / 2
