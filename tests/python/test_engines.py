"""What is particular to the MPI and Gloo engines: how they start, end and lose peers."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import atoll
import native_calls
from harness import ATOLL, KILLED, PATIENCE, Barrier, Event, Process, Value, die, wait_for
from hosts import network_or_skip

MPIRUN = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["mpirun.mpich"],
}
LARGE = 2_000_000


def has_module(name):
    return (Path(atoll._core.__file__).parent / f"libatoll_{name}.so").exists()


needs_gloo = pytest.mark.skipif(not has_module("gloo"), reason="Atoll was built without Gloo")


def name_mpich_for_mpi4py(folder):
    """Its wheel knows the library by another name than Debian does."""
    libraries = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH"))
    (folder / "libmpi.so.12").symlink_to(libraries / "libmpich.so.12")
    return folder


class MpiJob:
    """A function of mpi_peers.py under mpirun."""

    def __init__(self, mpi, folder, count, invite, function, *arguments, **variables):
        self.folder, self.count = folder, count
        folder.mkdir()
        script = Path(__file__).with_name("mpi_peers.py")
        command = [*MPIRUN[mpi], "-n", count, sys.executable, script, function, folder, *arguments]
        variables |= {"ATOLL_INVITE": str(invite), "ATOLL_ENGINE": "mpi", "MPI4PY_MPIABI": mpi}
        if mpi == "mpich":
            variables["LD_LIBRARY_PATH"] = str(name_mpich_for_mpi4py(folder))
        with (folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def output(self):
        return (self.folder / "output").read_text()

    def reports(self):
        files = [self.folder / f"{rank}.json" for rank in range(self.count)]
        return [json.loads(file.read_text()) if file.exists() else None for file in files]

    def results(self):
        assert self.process.wait(PATIENCE) == 0, self.output()
        return self.reports()

    def failure(self):
        assert self.process.wait(PATIENCE) != 0, self.output()
        return self.output()


@pytest.fixture(params=list(MPIRUN))
def mpirun(request, serve, tmp_path):
    """mpirun(n, function, *arguments) starts a job, with a coordinator unless it has an invite."""
    mpi, jobs = request.param, []
    if not has_module(mpi) or shutil.which(MPIRUN[mpi][0]) is None:
        pytest.skip(f"needs {MPIRUN[mpi][0]}, and Atoll built with {mpi}")

    def start(count, *call, silence=10, invite=None, **variables):
        invite = invite or serve("--peers", count, "--silence", silence).invite
        jobs.append(MpiJob(mpi, tmp_path / f"job{len(jobs)}", count, invite, *call, **variables))
        return jobs[-1]

    yield start
    for job in jobs:
        job.process.terminate()
        job.process.wait()


def share_of_a_core(pid, seconds=2):
    def used():
        threads = Path(f"/proc/{pid}/task").iterdir()
        return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds


def test_mpi_carries_collectives_and_rounds_and_ends_quietly(mpirun):
    job = mpirun(3, "collectives_and_a_round")
    assert job.results() == [["mpi", [6, 6, 6], [1.0]]] * 3
    assert job.output() == ""


@pytest.mark.parametrize("chosen", ["default", "named"])
def test_mpi_leaves_neighbors_to_shared_memory_unless_it_was_named(mpirun, chosen):
    shares = [chosen == "default"] * 2 + [False]
    assert mpirun(3, "by_default", chosen).results() == [["mpi", [6, 6, 1], one] for one in shares]


def test_mpi_outlives_a_group(mpirun, serve):
    invites = [serve("--peers", 2).invite for _ in range(2)]
    assert mpirun(2, "connect_twice", *invites, invite=invites[0]).results() == [[3, 3]] * 2


@pytest.mark.parametrize("imported", ["before", "after", "finalized by hand"])
def test_mpi_is_shared_with_mpi4py(mpirun, imported):
    job = mpirun(2, "beside_mpi4py", imported)
    assert job.results() == [[3, 11], [3, 10]]
    assert job.output() == ""  # UCX names each request that is still open at the end.


# MPICH aborts if it is finalized while another thread is in one of its calls.
@pytest.mark.parametrize("mpirun", ["openmpi"], indirect=True)
def test_mpi_may_be_finalized_under_calls_in_flight(mpirun):
    assert mpirun(2, "finalizes_under_calls").results() == ["raised"] * 2


@pytest.mark.parametrize("mpirun", ["mpich"], indirect=True)
def test_mpi_job_ends_when_its_finalize_exits(mpirun):
    job = mpirun(2, "exits_in_finalize")
    assert "is stuck" not in job.failure()
    assert job.reports() == [None, None]


@pytest.mark.parametrize("mpirun", ["mpich"], indirect=True)
def test_mpi_job_ends_when_its_finalize_is_stuck(mpirun):
    assert "MPI_Finalize is stuck" in mpirun(2, "is_stuck_in_finalize", silence=1.5).failure()


def test_mpi_that_was_started_for_one_thread_is_refused(mpirun):
    for message in mpirun(2, "too_few_threads").results():
        assert "needs MPI_THREAD_MULTIPLE" in message


def test_mpi_is_left_alone_by_a_forked_child_that_exits(mpirun):
    assert mpirun(2, "forks").results() == [[0, 3]] * 2


def test_mpi_job_ends_when_a_peer_raises_whatever_the_others_do(mpirun):
    job = mpirun(3, "one_raises")
    assert "the peer's own fault" in job.failure()
    assert job.reports() == ["lost", None, None]


def test_mpi_job_ends_when_a_peer_is_killed(mpirun):
    job = mpirun(2, "one_is_killed")
    assert "signal 9" in job.failure()


@pytest.mark.parametrize("started_by", ["atoll", "mpi4py"])
def test_mpi_job_with_a_frozen_peer_ends_after_the_others_finish(mpirun, started_by):
    job = mpirun(3, "one_freezes", started_by, silence=2)
    assert "MPI rank 1 is silent" in job.failure()
    assert job.reports() == [4, None, 4]


def test_mpi_job_waits_for_a_process_that_ends_late(mpirun):
    assert mpirun(2, "one_ends_late", 2, silence=2).results() == ["ended"] * 2


def test_mpi_delivers_while_the_sender_computes(mpirun):
    # Over TCP the receiver cannot fetch a message by itself.
    tcp = {"OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    tcp |= {"UCX_TLS": "self,tcp", "UCX_NET_DEVICES": "lo"}
    assert mpirun(2, "the_sender_computes", **tcp).results() == ["sent", 30_000]


def test_mpi_collectives_are_exact_in_any_subgroup(mpirun):
    for taken in mpirun(4, "natively").results():
        assert {"broadcast", "allgather", "alltoall", "reduce_scatter f4 sum"} <= set(taken)
        assert {"allreduce f4 sum", "allreduce i8 prod", "reduce i4 min"} <= set(taken)


def test_mpi_collectives_work_after_a_call_was_given_up(mpirun):
    assert mpirun(3, "one_gives_up").results() == [3] * 3


def test_mpi_job_ends_when_a_peer_freezes_in_a_native_call(mpirun):
    job = mpirun(2, "one_freezes_in_a_native_call", silence=2)
    assert "MPI rank 1 fell silent in a collective" in job.failure()


def test_mpi_sleeps_while_it_waits(mpirun):
    job = mpirun(2, "one_waits")
    wait_for((job.folder / "asleep").exists, "the wait")
    share = share_of_a_core(job.reports()[1])
    (job.folder / "measured").touch()
    job.results()
    assert share < 0.01


def test_mpi_refuses_a_peer_of_another_job(mpirun, serve):
    invite = serve("--peers", 2).invite
    jobs = [mpirun(1, "collectives_and_a_round", invite=invite) for _ in range(2)]
    assert "only the processes of one MPI job" in "".join(job.failure() for job in jobs)


def test_mpi_without_a_launcher_says_what_to_do(serve):
    error = serve().start(lambda group: None, may_raise=atoll.Error, engine="mpi").result()
    assert "Start the program with mpirun" in error


@pytest.mark.parametrize(
    ("engine", "launcher", "package"),
    [
        ("gloo", "NO_LAUNCHER", "libgloo-dev"),
        ("mpi", "OMPI_COMM_WORLD_SIZE", "libopenmpi-dev"),
        ("mpi", "PMI_RANK", "libmpich-dev"),
    ],
)
def test_a_missing_engine_says_what_to_install(serve, tmp_path, engine, launcher, package):
    bare = tmp_path / "bare" / "atoll"
    shutil.copytree(Path(atoll.__file__).parent, bare, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(atoll._core.__file__, bare)
    program = (
        "import sys, atoll; print(atoll.connect().allreduce(7)); atoll.connect().close();"
        "import os; os.environ[sys.argv[3]] = '1'; atoll.connect(sys.argv[1], engine=sys.argv[2])"
    )
    # Without the site module, an editable install cannot put its own folder first.
    done = subprocess.run(
        [sys.executable, "-S", "-c", program, serve().invite, engine, launcher],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(bare.parent), *sys.path])},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout == "7\n"
    assert f"Install {package}" in done.stderr


def total(group):
    result = group.allreduce(np.ones(LARGE, "f4"))
    assert (result == result[0]).all()
    return int(result[0])


@needs_gloo
def test_gloo_heals_after_a_kill_and_admits_a_newcomer(serve):
    healed = Barrier(3)

    def survivor(group):
        assert total(group) == 3
        group.barrier()
        with pytest.raises(atoll.PeerLost, match="peer-2"):
            while True:
                total(group)
        group.heal()
        assert total(group) == 2
        healed.wait()
        while group.size < 3:
            group.heal()
        return group.engine, total(group)

    def victim(group):
        total(group)
        group.barrier()
        if os.fork() == 0:  # It holds Gloo's sockets open.
            healed.wait(PATIENCE)
            os._exit(0)
        die()

    coordinator = serve("--peers", 3, "--silence", 10 * PATIENCE)
    *survivors, killed = coordinator.start_in_order([survivor, survivor, victim], engine="gloo")
    assert killed.result() == KILLED
    assert coordinator.start(total, engine="gloo").result() == 3
    assert [peer.result() for peer in survivors] == [("gloo", 3)] * 2


@needs_gloo
def test_gloo_loses_a_frozen_peer_and_waits_for_a_slow_one(serve):
    def peer(group):
        total(group)
        group.barrier()
        if group.slot == 2:
            os.kill(os.getpid(), signal.SIGSTOP)
        with pytest.raises(atoll.PeerLost, match="peer-2"):
            total(group)
        group.heal()
        if group.slot == 1:
            time.sleep(4)
        return total(group)

    coordinator = serve("--peers", 3, "--silence", 2)
    first, second, _ = coordinator.start_in_order([peer] * 3, engine="gloo")
    assert (first.result(), second.result()) == (2, 2)


@needs_gloo
@pytest.mark.parametrize("fault", ["kill", "freeze", "restart of the coordinator"])
def test_gloo_is_rebuilt_and_training_goes_on(serve, fault):
    """A killed peer is started again, and a frozen one wakes. All three train on to one model."""
    rounds, size, end = Value("q", 0), Value("q", 0), Value("q", 10**9)

    def peer(group):
        options = {"outer_lr": 1, "outer_momentum": 0, "compression": "none"}
        with atoll.DiLoCo(np.zeros(200_000, "f4"), sync_every=1, **options) as run:
            for _ in run.steps(10**9):
                run.step(run.params + 1)
                if group.slot == 0:
                    size.value = len(run.last_round.contributors)
                    rounds.value = run.last_round.number
                    if done.is_set() and end.value == 10**9:
                        end.value = rounds.value + 3
                if run.last_round.number >= end.value:
                    break
        np.testing.assert_allclose(run.params, run.last_round.number, rtol=1e-3)
        return group.engine, run.fingerprint, total(group)

    def await_round_of(count):
        after = rounds.value + 2
        wait_for(lambda: rounds.value > after and size.value == count, f"a round of {count}")

    done = Event()
    coordinator = serve("--peers", 3, "--silence", 2)
    started = coordinator.start_in_order([peer] * 3, engine="gloo")
    await_round_of(3)
    if fault == "kill":
        started.pop().kill()
        await_round_of(2)
        started.append(coordinator.start(peer, engine="gloo"))
    elif fault == "freeze":
        os.kill(started[2].pid, signal.SIGSTOP)
        wait_for(lambda: "lost peer-2" in coordinator.log(), "the loss")
        await_round_of(2)
        os.kill(started[2].pid, signal.SIGCONT)
    else:
        coordinator.server.kill()
        coordinator.server.wait()
        coordinator.serve()
    await_round_of(3)
    done.set()
    results = [one.result() for one in started]
    assert results == [("gloo", results[0][1], 3)] * 3
    assert coordinator.log().count("lost") == (fault in ("kill", "freeze"))


@needs_gloo
def test_gloo_collectives_are_exact_in_any_subgroup(peers):
    for taken in peers(4, native_calls.check_all, engine="gloo"):
        assert {"broadcast", "allgather", "alltoall"} <= set(taken)
        assert {"allreduce f4 sum", "allreduce f4 max", "allreduce i1 sum"} <= set(taken)


@needs_gloo
def test_gloo_collectives_work_after_a_call_was_given_up(peers):
    assert peers(3, native_calls.give_up_and_go_on, engine="gloo") == [3] * 3


@needs_gloo
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP, signal.SIGINT], ids=str)
def test_gloo_lets_go_of_the_arrays_when_a_native_call_is_cut_short(serve, fate):
    def peer(group):
        x, out = np.ones(10 * LARGE, "f4"), np.zeros(10 * LARGE, "f4")

        def strike():
            while not out[:: LARGE // 10].any():
                time.sleep(0.0005)
            os.kill(os.getpid(), fate)

        if group.slot == 2:
            threading.Thread(target=strike).start()
        with pytest.raises((atoll.PeerLost, KeyboardInterrupt)):
            while True:
                group.allreduce(x, out=out, algorithm="native")
        out[:] = -1
        group.heal()
        return total(group), bool((out == -1).all())

    coordinator = serve("--peers", 3, "--silence", 2)
    started = coordinator.start_in_order([peer] * 3, engine="gloo")
    left = 3 if fate == signal.SIGINT else 2
    assert [peer.result() for peer in started[:left]] == [(left, True)] * left


@needs_gloo
def test_gloo_works_beside_the_gloo_of_pytorch(peers, tmp_path):
    def peer(group):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=group.rank, world_size=2)
        theirs = torch.ones(LARGE)
        work = dist.all_reduce(theirs, async_op=True)
        ours = total(group)
        work.wait()
        dist.destroy_process_group()
        return ours, theirs.unique().tolist()

    assert peers(2, peer, engine="gloo") == [(2, [2.0])] * 2


@needs_gloo
def test_gloo_is_not_confused_with_that_of_a_linked_pytorch(serve):
    coordinator = serve("--peers", 2)
    library = Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"
    program = (
        "import ctypes, sys, atoll, numpy; ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL);"
        "group = atoll.connect(sys.argv[2], engine='gloo');"
        f"print(group.allreduce(numpy.ones({LARGE}, 'f4')).max())"
    )
    other = coordinator.start(total, engine="gloo")
    command = [sys.executable, "-c", program, library, coordinator.invite]
    assert subprocess.check_output(command, text=True, timeout=PATIENCE) == "2.0\n"
    assert other.result() == 2


@needs_gloo
def test_gloo_on_one_host_uses_only_loopback_and_sleeps_while_it_waits(serve):
    waiting, measured = Event(), Event()

    def peer(group):
        total(group)
        if group.slot == 0:
            waiting.set()
            measured.wait(PATIENCE)
        group.barrier()

    started = serve("--peers", 2).start_in_order([peer, peer], engine="gloo")
    assert waiting.wait(PATIENCE)
    share = share_of_a_core(started[1].pid)
    sockets = subprocess.check_output(["ss", "-Htanp"], text=True).splitlines()
    measured.set()
    own = [line.split()[3] for line in sockets if f"pid={started[1].pid}," in line]
    assert {address.rpartition(":")[0] for address in own} == {"127.0.0.1"}
    assert share < 0.01
    assert [peer.result() for peer in started] == [None, None]


@needs_gloo
def test_gloo_finds_the_interface_between_hosts_and_notices_a_cut(tmp_path):
    invite = tmp_path / "run/owner.invite"
    linked, cut = Barrier(4), Event()

    def peer():
        with atoll.connect(invite, engine="gloo") as group:
            assert total(group) == 3
            group.barrier()
            linked.wait(PATIENCE)
            cut.wait(PATIENCE)
            try:
                return group.atomic(lambda: total(group))
            except atoll.Error as error:
                return str(error)

    with network_or_skip(3) as hosts:
        command = [ATOLL, "serve", "--out", invite.parent, "--peers", "3", "--silence", "2"]
        server = subprocess.Popen([*hosts[0].prefix, *command])
        started = []
        for host in hosts:
            # As a container bridge is: on every host, and leading to none of the others.
            host.ip("link add bridge0 up type bridge", "address add 172.17.0.1/16 dev bridge0")
            with host.inside():
                started.append(Process(peer))
        linked.wait(PATIENCE)
        hosts.cut(hosts[1], hosts[2])
        cut.set()
        first, *others = [peer.result() for peer in started]
    server.wait()
    removed, kept = sorted(others, key=lambda result: result == 2)
    assert (first, kept) == (2, 2)
    assert "does not work" in removed
