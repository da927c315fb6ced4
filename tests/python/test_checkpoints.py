"""Runs that outlive their peers, and the files that they leave."""

import collections
import contextlib
import ctypes
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn
from torch.optim import lr_scheduler

import atoll
import atoll.torch
from atoll.torch._scheduler import SchedulerClock
from harness import ATOLL, KILLED, PATIENCE, Barrier, Event, Process, die, wait_for
from models import bits, loss_at, make_model, take_step
from test_launchers import jobs, mpirun  # noqa: F401

STRATEGIES = {
    "diloco": lambda *loop, **options: atoll.torch.DiLoCo(
        *loop, sync_every=3, outer_warmup=1, grace=None, **options
    ),
    "data-parallel": atoll.torch.DataParallel,
}
strategies = pytest.mark.parametrize("strategy", STRATEGIES)


class Holder:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Loader:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def draw(self):
        return torch.from_numpy(self.random.normal(size=(16, 8)).astype("f4"))

    def state_dict(self):
        return self.random.bit_generator.state

    def load_state_dict(self, state):
        self.random.bit_generator.state = state


def states(folder):
    """The files of the shared state, oldest first."""
    return sorted(path for path in folder.glob("round-*.safetensors") if ".slot" not in path.name)


def manifest(path):
    with safetensors.safe_open(path, "np") as file:
        return json.loads(file.metadata()["atoll_manifest"])


def rounds(folder):
    return [int(path.name.split("-")[1]) for path in states(folder)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def await_saved(run, folder, *objects):
    number = f"round-{run.last_round.number:08}-*"
    wanted = [f"{number}.slot-{run.slot}.{name}.safetensors" for name in objects]
    wait_for(
        lambda: (
            run.last_round.number in rounds(folder) and all(any(folder.glob(w)) for w in wanted)
        ),
        "a checkpoint",
    )


def train(group, strategy, folder=None, before_step=lambda run, step: None, seed=0):
    """Gives the steps that it took, its model and its last rate."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 30), nn.BatchNorm1d(30), nn.Tanh(), nn.Linear(30, 1))
    model[0].bias.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 20)
    saving = {"checkpoint": folder, "checkpoint_every": 0} if folder else {}
    loader, steps = Loader(group.slot), []
    with STRATEGIES[strategy](model, optimizer, scheduler=scheduler, **saving) as run:
        run.track("loader", loader)
        for step in run.steps(14):
            before_step(run, step)
            x = loader.draw()
            (model(x).squeeze(-1) - x.sum(1)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            steps.append(step)
    return steps, bits(model), scheduler.get_last_lr()


def kill_all(coordinator, count, strategy, folder_of):
    """Trains until every peer has saved step 6."""
    together = Barrier(count)

    def peer(group):
        def before_step(run, step):
            if step == 6:
                own = ["inner-optimizer"] if strategy == "diloco" else []
                await_saved(run, folder_of(group.slot), "loader", *own)
                together.wait()
                die()

        train(group, strategy, folder_of(group.slot), before_step)

    assert [p.result() for p in coordinator.start_in_order([peer] * count)] == [KILLED] * count


def count_up(folder, steps, before_step=lambda run, step: None, size=3, start=0, **options):
    """Adds 1 at each step, which is a round. Gives the steps that it took, and its model."""
    taken = []
    mean = {"sync_every": 1, "compression": "none", "outer_lr": 1, "outer_momentum": 0}
    options = {"checkpoint": folder, "checkpoint_every": 0, "grace": None, **mean, **options}
    with atoll.DiLoCo(np.full(size, start, "f4"), **options) as run:
        for step in run.steps(steps):
            before_step(run, step)
            run.step(run.params + 1)
            taken.append(step)
    return taken, float(run.params[0])


def alone(function):
    return atoll.spawn(function, 1)[0]


def count_alone(folder, steps, *arguments, **options):
    return alone(lambda group: count_up(folder, steps, *arguments, group=group, **options))


def export(*arguments, status=0):
    done = subprocess.run([ATOLL, "export", *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


def writing():
    with contextlib.suppress(OSError):
        return any(n.read_text() == "atoll-save\n" for n in Path("/proc/self/task").glob("*/comm"))
    return True


def flip_in_memory(value, count):
    """In each run of `count` such float32 values in the memory that no forked child gets."""
    found = 0
    for mapping in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        if re.search(r"VmFlags:.* wf", mapping):
            first, end = (int(address, 16) for address in mapping.split()[0].split("-"))
            values = np.frombuffer((ctypes.c_char * (end - first)).from_address(first), "f4")
            if len(places := np.flatnonzero(values == value)) == count:
                values.view("u4")[places[7]] ^= 1 << 20
                found += 1
    return found


# Resuming


@strategies
@pytest.mark.parametrize("folders", ["shared", "separate"])
def test_a_killed_run_resumes_bit_for_bit(serve, peers, tmp_path, strategy, folders):
    def folder_of(slot):
        return tmp_path / "saves" / (str(slot) if folders == "separate" else "all")

    calm = peers(2, lambda group: train(group, strategy))
    kill_all(serve("--peers", 2), 2, strategy, folder_of)
    resumed = peers(2, lambda group: train(group, strategy, folder_of(group.slot), seed=5))
    assert resumed == [(list(range(6, 14)), *ending) for _, *ending in calm]
    assert [manifest(path)["step"] for path in states(folder_of(1))][-1] == 14
    assert len(states(folder_of(1))) == 2
    assert len(list(folder_of(1).glob("frozen-*"))) == 1
    assert not list(folder_of(1).glob("*.part"))


@strategies
@pytest.mark.parametrize(("before", "after"), [(3, 1), (1, 3)])
def test_a_run_resumes_with_another_number_of_peers(
    serve, peers, tmp_path, strategy, before, after
):
    """Each has a disk of its own, so the new ones have nothing."""
    kill_all(serve("--peers", before), before, strategy, lambda slot: tmp_path / str(slot))

    def peer(group):
        seen = []

        def before_step(run, step):
            seen.append((run.id, run._optimizers[0].param_groups[0]["lr"]))

        return *train(group, strategy, tmp_path / str(group.slot), before_step, group.slot), seen[0]

    results = peers(after, peer)
    assert results == [results[0]] * after
    steps, _, _, (run_id, first_rate) = results[0]
    assert steps == list(range(6, 14))
    assert run_id == manifest(states(tmp_path / "0")[0])["run"]
    assert first_rate == pytest.approx(0.005 * (1 + np.cos(np.pi * 6 / 20)))


def die_at(last, folder):
    def before_step(run, step):
        if step == last:
            await_saved(run, folder)
            die()

    return before_step


def test_fresh_weights_wait_for_a_checkpoint_once_all_holders_are_gone(serve, tmp_path, capfd):
    coordinator = serve("--silence", 0.5)
    saves = tmp_path / "saves"
    first = coordinator.start(lambda _: count_up(saves, 8, die_at(4, saves)))
    assert first.result() == KILLED
    fresh = coordinator.start(lambda _: count_up(tmp_path / "empty", 8, start=100))
    said = []
    wait_for(lambda: said.append(capfd.readouterr().err) or "checkpoint" in "".join(said), "why")
    assert not states(tmp_path / "empty")
    holder = coordinator.start(lambda _: count_up(saves, 8, start=50))
    assert fresh.result() == holder.result() == ([4, 5, 6, 7], 8)


@pytest.fixture
def disks(tmp_path):
    """One run's folders at rounds 2 and 5, and an empty one."""
    count_alone(tmp_path / "new", 9, lambda run, step: step == 1 and run.stop())
    shutil.copytree(tmp_path / "new", tmp_path / "old")
    count_alone(tmp_path / "new", 9, lambda run, step: step == 4 and run.stop())
    assert (rounds(tmp_path / "old"), rounds(tmp_path / "new")) == ([1, 2], [4, 5])
    return tmp_path


@pytest.mark.parametrize(
    "order", ["new old empty", "old empty new", "empty new old", "old old new"]
)
def test_the_newest_disk_wins_in_any_order(serve, disks, order):
    peers = [lambda _, d=disk: count_up(disks / d, 8, start=100) for disk in order.split()]
    started = serve("--peers", 3).start_in_order(peers)
    assert [peer.result() for peer in started] == [([5, 6, 7], 8)] * 3


@pytest.mark.parametrize("late", ["ahead", "another run"])
def test_a_checkpoint_that_is_ahead_or_of_another_run_is_refused_and_kept(serve, disks, late):
    if late == "another run":
        count_alone(disks / "other", 1)
    folder = disks / ("new" if late == "ahead" else "other")
    before = contents(folder)
    coordinator = serve()
    training, refused = Event(), Event()

    def before_step(run, step):
        training.set()
        refused.wait()

    first = coordinator.start(lambda _: count_up(disks / "old", 4, before_step))
    training.wait()
    why = coordinator.start(lambda _: count_up(folder, 8), may_raise=atoll.Refused).result()
    assert ("ahead" if late == "ahead" else "its checkpoint is of run") in why
    refused.set()
    assert first.result() == ([2, 3], 4)
    assert contents(folder) == before


@pytest.mark.parametrize("coordinator", ["the same", "a new one"])
def test_a_restart_after_the_end_takes_no_steps_and_has_the_model(serve, tmp_path, coordinator):
    saves = tmp_path / "saves"
    first = serve()

    def peer(_, start):
        best = Holder(start)
        with atoll.DiLoCo(np.full(1, start), sync_every=1, outer_lr=1, checkpoint=saves) as run:
            run.track("best", best)
            steps = [run.step(run.params + 1) is not None for _ in run.steps(3)]
        return len(steps), run.params.tolist(), best.state

    steps, *ending = first.start(lambda group: peer(group, 0.0)).result()
    assert steps == 3
    before = contents(saves)
    second = first if coordinator == "the same" else serve()
    assert second.start(lambda group: peer(group, 100.0)).result() == (0, *ending)
    assert contents(saves) == before


def test_a_job_that_mpirun_ended_resumes(jobs, mpirun):  # noqa: F811
    script = jobs.script(
        """
        import glob, numpy as np
        class Steps(list):
            def state_dict(self):
                return {"taken": np.array(self, "u2")}
            def load_state_dict(self, state):
                self[:] = [*state["taken"].tolist(), 99]
        options = dict(sync_every=2, compression="none", outer_lr=1, outer_momentum=0, grace=None)
        with atoll.DiLoCo(np.zeros(3), checkpoint="saves", checkpoint_every=0, **options) as run:
            run.track("steps", steps := Steps())
            for step in run.steps(8):
                if step == 5 and "FAIL" in os.environ:
                    while run.slot == 0 or len(glob.glob("saves/round-00000002-*tensors")) < 3:
                        time.sleep(0.01)
                    os.kill(os.getpid(), 9)
                steps.append(step)
                run.step(run.params + 2 * run.slot)
        assert "torch" not in sys.modules
        report(run.group.engine, steps, run.params[0])
        """
    )
    command = mpirun, "-n", 2, sys.executable, script
    failing = jobs.start(*command, FAIL="1")
    failing.communicate(timeout=PATIENCE)
    assert failing.returncode != 0
    jobs.run(*command)
    assert jobs.reports() == [["mpi", [0, 1, 2, 3, 99, 4, 5, 6, 7], 8]] * 2


def test_sigterm_saves_the_unfinished_round(serve, tmp_path):
    def before_step(run, step):
        if step == 6:
            os.kill(os.getpid(), signal.SIGTERM)

    options = {"sync_every": 5, "checkpoint_every": None}
    first = serve().start(lambda _: count_up(tmp_path / "saves", 9, before_step, **options))
    assert first.result() == (list(range(7)), 7)
    assert count_alone(tmp_path / "saves", 9, **options) == ([7, 8], 9)


def test_data_parallel_keeps_a_teacher_and_a_loss_scale(tmp_path):
    def peer(group, folder, steps, scale):
        student, teacher = make_model(), make_model(1).requires_grad_(False)
        both = nn.ModuleList([student, teacher])
        optimizer = torch.optim.Adam(student.parameters(), 0.01)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        saving = {"checkpoint": folder, "checkpoint_every": 0, "group": group}
        with atoll.torch.DataParallel(both, optimizer, scaler=scaler, **saving) as run:
            for step in run.steps(steps):
                teacher[0].weight.lerp_(student[0].weight.detach(), 0.5)
                scaler.scale(loss_at(student, 0, step)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return bits(both), scaler.get_scale()

    calm = alone(lambda group: peer(group, tmp_path / "calm", 8, 64))
    alone(lambda group: peer(group, tmp_path / "cut", 5, 64))
    assert alone(lambda group: peer(group, tmp_path / "cut", 8, 2)) == calm
    assert len(list(tmp_path.glob("cut/frozen-*"))) == 2


# Disks that fail


def test_a_full_disk_is_a_warning_and_in_the_end_an_error(tmp_path, capfd):
    def before_step(run, step):
        if step == 2:
            await_saved(run, tmp_path)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    def peer():
        with pytest.raises(atoll.Error, match=r"round 5 was not saved.*too large"):
            count_alone(tmp_path, 5, before_step, size=50_000)

    Process(peer).result()
    assert "round 3 was not saved" in capfd.readouterr().err
    assert len(contents(tmp_path)) == 2
    assert count_alone(tmp_path, 4, size=50_000) == ([2, 3], 4)


def test_a_kill_during_a_write_leaves_the_one_before(tmp_path):
    def before_step(run, step):
        if step == 2:
            await_saved(run, tmp_path)
        while step > 2 and not any(tmp_path.glob("*.part")) and step not in rounds(tmp_path):
            pass
        if step > 2 and any(tmp_path.glob("*.part")):
            die()

    size = 4_000_000
    assert Process(lambda: count_alone(tmp_path, 100, before_step, size)).result() == KILLED
    saved = rounds(tmp_path)[-1]
    assert count_alone(tmp_path, saved + 1, size=size) == ([saved], saved + 1)
    assert not any(tmp_path.glob("*.part"))


def test_a_damaged_checkpoint_is_named_and_the_one_before_loads(tmp_path, capfd):
    count_alone(tmp_path, 3)
    older, newest = states(tmp_path)
    flip_a_bit(newest)
    assert "round 2" in export(tmp_path, tmp_path / "model.safetensors")
    assert "is damaged" in export(newest, tmp_path / "model.safetensors", status=1)
    assert count_alone(tmp_path, 2, start=100) == ([], 2)
    assert f"{newest} is damaged" in capfd.readouterr().err

    older.write_bytes(older.read_bytes()[:-1])
    before = contents(tmp_path)
    with pytest.raises(atoll.Error, match=f"{newest.name} is damaged.*{older.name} is damaged"):
        count_alone(tmp_path, 5)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("when", [2, 4])
def test_a_replica_that_lost_a_bit_is_not_saved(peers, tmp_path, when):
    start = np.float32(1234.5)

    def peer(group):
        def before_step(run, step):
            if (step, group.slot) == (when, 1):
                await_saved(run, tmp_path / "1")
                wait_for(lambda: not writing(), "the snapshot to be freed")
                assert flip_in_memory(start + step, 4096)

        folder = tmp_path / str(group.slot)
        return count_up(folder, 5, before_step, 4096, start, checkpoint_keep=9)

    assert peers(3, peer) == [([0, 1, 2, 3, 4], start + 5)] * 3
    assert rounds(tmp_path / "1")[-1] == 5
    for path in states(tmp_path / "1"):
        values = safetensors.numpy.load_file(path)["model/params"]
        assert (values == start + manifest(path)["step"]).all()


def test_peers_that_share_a_folder_write_its_model_about_once(peers, tmp_path):
    def peer(_):
        count_up(tmp_path / "saves", 6, size=1_000_000)
        with open("/proc/self/io") as counts:
            return int(dict(map(str.split, counts))["wchar:"])

    written = sum(peers(3, peer))
    assert 6 <= written / states(tmp_path / "saves")[0].stat().st_size < 12


def test_by_default_only_leaving_saves_a_short_run(tmp_path):
    count_alone(tmp_path, 4, checkpoint_every=None)
    assert rounds(tmp_path) == [4]
    count_alone(tmp_path, 9, checkpoint_every=timedelta(0), checkpoint_keep=3)
    assert rounds(tmp_path) == [7, 8, 9]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"checkpoint": None, "checkpoint_every": 5}, ValueError, "need a folder"),
        (
            {"checkpoint": None, "checkpoint_every": None, "checkpoint_keep": 1},
            ValueError,
            "need a",
        ),
        ({"checkpoint": ""}, ValueError, "empty"),
        ({"checkpoint": 3}, TypeError, "path of a folder"),
        ({"checkpoint": f"{__file__}/saves"}, atoll.Error, "a file has that name"),
        ({"checkpoint_every": -1}, ValueError, "at least 0"),
        ({"checkpoint_every": float("nan")}, ValueError, "at least 0"),
        ({"checkpoint_every": "10m"}, TypeError, "seconds or a timedelta"),
        ({"checkpoint_keep": 0}, ValueError, "at least 1"),
        ({"grace": "soon"}, TypeError, "seconds or a timedelta"),
        ({"grace": -1}, ValueError, "at least 0"),
        ({"grace": "auto", "quorum": 0}, ValueError, "at least 1"),
        ({"size": 4}, atoll.Mismatch, r"shape \(3,\), where this peer has .* shape \(4,\)"),
    ],
)
def test_bad_options_are_refused_before_any_step(tmp_path, options, error, text):
    count_alone(tmp_path, 1)
    with pytest.raises(error, match=text):
        count_alone(tmp_path, 2, lambda *_: pytest.fail("it took a step"), **options)


# Tracked objects


def tracking(folder, steps, objects, inside=False, **options):
    def peer(group):
        run = atoll.DiLoCo(np.zeros(1), sync_every=1, checkpoint=folder, group=group, **options)
        for name, one in {} if inside else objects.items():
            run.track(name, one)
        early = {name: one.state_dict() for name, one in objects.items()}
        with run:
            for name, one in objects.items() if inside else {}:
                run.track(name, one)
            for _ in run.steps(steps):
                run.step(run.params)
        return early

    return alone(peer)


def assert_same(a, b):
    assert type(a) is type(b)
    if isinstance(a, torch.Tensor):
        assert (a.dtype, a.shape, a.layout) == (b.dtype, b.shape, b.layout)
        assert a.to_dense().tolist() == b.to_dense().tolist()
    elif isinstance(a, np.ndarray | np.generic):
        assert (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())
    elif isinstance(a, dict | list | tuple):
        for x, y in zip(*(c.items() if isinstance(c, dict) else c for c in (a, b)), strict=True):
            assert_same(x, y)
        assert getattr(a, "_metadata", None) == getattr(b, "_metadata", None)
    else:
        assert repr(a) == repr(b)


@pytest.mark.parametrize("inside", [False, True])
def test_tracked_objects_come_back_as_they_were(tmp_path, inside):
    optimizer = torch.optim.SGD(make_model().parameters(), 0.1)
    state = {
        "plain": [None, True, 2**130, -0.0, float("inf"), float("nan"), "é\udc80", 1j, range(3, 9)],
        "keys": {1: 2, (3, "a"): {b"k": (4.5,)}, None: [], np.int64(7): {}},
        "bytes": [b"\0\xff", b"", bytearray(b"ab"), {1, 2}, collections.deque([1], 5)],
        "random": [random.getstate(), np.random.get_state(), torch.get_rng_state()],
        "arrays": [
            np.arange(6, dtype=">u4").reshape(2, 3).T,
            np.array(["ab", "c"]),
            np.zeros((0, 2)),
        ],
        "scalars": [np.float64(1.5), np.bool_(True), np.array(3), torch.tensor(2.0), torch.int8],
        "tensors": [
            torch.randn(2, 3).T.bfloat16(),
            torch.randn(2, dtype=torch.complex64).conj(),
            torch.randn(3).to(torch.float8_e4m3fn),
            torch.eye(3).to_sparse(),
            torch.zeros(0, 4),
        ],
        "module": nn.BatchNorm1d(2).state_dict(),
        "milestones": lr_scheduler.MultiStepLR(optimizer, [2, 2, 5]).state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
    }
    tracking(tmp_path, 1, {"../a b": Holder(state), "other": Holder(1)}, inside)
    objects = {"../a b": Holder(), "unsaved": Holder(2)}
    early = tracking(tmp_path, 2, objects, inside)
    assert_same(objects["../a b"].state, state)
    assert objects["unsaved"].state == 2
    assert early["../a b"] is (None if inside else objects["../a b"].state)


def test_what_cannot_be_saved_is_refused_as_it_is_tracked(tmp_path):
    cycle = []
    cycle.append(cycle)
    for one, text in [
        (Holder({"hook": [print]}), "'x' holds a builtin_function_or_method"),
        (Holder(np.array([object()])), "'x' holds a ndarray"),
        (Holder(cycle), "holds itself"),
        (np.zeros(3), "needs state_dict"),
    ]:
        with pytest.raises(TypeError, match=text):
            tracking(tmp_path, 1, {"x": one})
    with pytest.raises(ValueError, match="1 to 48 bytes"):
        tracking(tmp_path, 1, {"x" * 49: Holder()})
    with pytest.raises(ValueError, match="tracked already"):
        count_alone(tmp_path, 2, lambda run, step: run.track("x", Holder()), checkpoint_every=600)
    assert not states(tmp_path)


@strategies
def test_what_the_loop_updates_after_the_optimizer_is_not_a_step_behind(tmp_path, strategy):
    def peer(group, folder, stop_at=None):
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = lr_scheduler.MultiStepLR(optimizer, [3, 6, 8], 0.5)
        passes = Holder(0)
        saving = {"checkpoint": folder, "checkpoint_every": 0, "group": group}
        run = STRATEGIES[strategy](model, optimizer, **saving)
        run.track("scheduler", scheduler)
        run.track("passes", passes)
        with run:
            for step in run.steps(stop_at or 12):
                take_step(model, optimizer, 0, step)
                scheduler.step()
                passes.state += 1
        return bits(model), passes.state, optimizer.param_groups[0]["lr"]

    calm = alone(lambda group: peer(group, tmp_path / "calm"))
    alone(lambda group: peer(group, tmp_path / "cut", 6))
    assert alone(lambda group: peer(group, tmp_path / "cut")) == calm


# Files and export


class Odd(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(5, 4, dtype=torch.bfloat16)
        self.head = nn.Linear(4, 5, dtype=torch.bfloat16)
        self.head.weight = self.embed.weight
        self.norm = self.again = nn.BatchNorm1d(4)
        self.image = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.base = nn.Conv2d(2, 3, 2).half().to(memory_format=torch.channels_last)
        self.base.requires_grad_(False)
        self.wide = nn.Parameter(torch.randn((), dtype=torch.float64))
        self.register_buffer("small", torch.randn(3).to(torch.float8_e4m3fn))
        self.register_buffer("phase", torch.randn(2, dtype=torch.complex64))
        self.register_buffer("mask", torch.rand(3) > 0.5)
        self.register_buffer("scratch", torch.ones(2), persistent=False)

    def forward(self):
        tokens = self.embed(torch.arange(5))
        parts = self.head(tokens), self.norm(tokens.float()), self.image(torch.ones(1, 2, 3, 3))
        return sum(part.float().sin().sum() for part in parts) * self.wide


@strategies
def test_an_odd_model_resumes_and_exports_whole(tmp_path, strategy):
    def peer(group, folder, steps, seed):
        model = Odd(seed)
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
        saving = {"checkpoint": folder, "checkpoint_every": 0, "group": group}
        with STRATEGIES[strategy](model, optimizer, **saving) as run:
            for _ in run.steps(steps):
                model().backward()
                optimizer.step()
                optimizer.zero_grad()
        return bits(model)

    saves, out = tmp_path / "saves", tmp_path / "model.safetensors"
    calm = alone(lambda group: peer(group, tmp_path / "calm", 9, 0))
    alone(lambda group: peer(group, saves, 6, 0))
    (frozen,) = saves.glob("frozen-*")
    written = frozen.stat().st_ino, frozen.stat().st_mtime_ns
    assert alone(lambda group: peer(group, saves, 9, 1)) == calm
    assert (frozen.stat().st_ino, frozen.stat().st_mtime_ns) == written

    for source in saves, states(saves)[-1]:
        assert "at step 9" in export(source, out)
        model, exported = Odd(2), safetensors.torch.load_file(out)
        assert {k: (v.dtype, v.shape) for k, v in exported.items()} == {
            k: (v.dtype, v.shape) for k, v in model.state_dict().items()
        }
        model.load_state_dict(exported, strict=True)
        assert bits(model) == calm
    for path in saves.iterdir():
        assert safetensors.torch.load_file(path)


def test_arrays_export_under_dotted_names_and_mistakes_are_explained(tmp_path):
    params = {"layers": [{"w": np.ones((2, 3), "f2")}], "count": np.arange(2)}

    def peer(group):
        with atoll.DiLoCo(params, checkpoint=tmp_path / "saves", group=group) as run:
            run.track("place", Holder(1))
            run.step(run.params)

    alone(peer)
    out = tmp_path / "out.safetensors"
    export(tmp_path / "saves", out)
    found = safetensors.numpy.load_file(out)
    assert_same(
        dict(sorted(found.items())),
        {"count": params["count"], "layers.0.w": params["layers"][0]["w"]},
    )

    before = contents(tmp_path / "saves"), out.read_bytes()
    for source, target, text in [
        (tmp_path, out, "holds no checkpoint"),
        (tmp_path / "none", out, "no file or folder"),
        (out, out, "not that of a checkpoint"),
        (next(tmp_path.glob("saves/*place*")), out, "only a part"),
        (tmp_path / "saves", states(tmp_path / "saves")[0], "is the name of a checkpoint"),
        (tmp_path / "saves", tmp_path / "none/out", "No such file"),
        (tmp_path / "saves", tmp_path / "saves", "not a regular file"),
    ]:
        assert text in export(source, target, status=1)
    assert (contents(tmp_path / "saves"), out.read_bytes()) == before
    assert len(list(tmp_path.iterdir())) == 2


# Schedulers


@pytest.mark.parametrize("loop_steps_it", [False, True])
def test_a_peer_that_skips_steps_stays_on_the_runs_rate(peers, loop_steps_it):
    def peer(group):
        warnings.simplefilter("error")
        model = make_model()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.9)
        used = {}
        options = {"sync_every": 20, "quorum": 1, "grace": timedelta(milliseconds=50)}
        with atoll.torch.DiLoCo(model, optimizer, scheduler=scheduler, **options) as run:
            optimizer.register_step_pre_hook(
                lambda *_: used.update({step: optimizer.param_groups[0]["lr"]})
            )
            for step in run.steps(60):
                time.sleep(0.04 * group.slot)
                take_step(model, optimizer, group.slot, step)
                if loop_steps_it:
                    scheduler.step()
        assert used == pytest.approx({step: 0.01 * 0.9**step for step in used})
        return len(used), scheduler.last_epoch, scheduler.get_last_lr()

    fast, slow = peers(2, peer)
    assert slow[0] < 60
    assert fast[1:] == slow[1:]
    assert slow[1:] == (60, pytest.approx([0.01 * 0.9**60]))


def test_a_scheduler_goes_back_with_a_step_count_that_does():
    optimizer = torch.optim.SGD(make_model().parameters(), 1)
    phases = [
        lr_scheduler.LinearLR(optimizer, 0.5, 1, 2),
        lr_scheduler.ExponentialLR(optimizer, 0.5),
    ]
    clock = SchedulerClock(lr_scheduler.SequentialLR(optimizer, phases, [2]), 0, 9)
    for step, rate in (4, 0.25), (1, 0.75):
        clock.jump(step, back=True)
        assert optimizer.param_groups[0]["lr"] == rate
