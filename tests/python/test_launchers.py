"""One script under the real torchrun, mpirun, srun and ssh."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

import atoll
from cluster import Slurm, Ssh, find
from harness import ATOLL, PATIENCE, ROOT, Process, wait_for
from hosts import network_or_skip

PYTHON = sys.executable
TORCHRUN = [PYTHON, "-m", "torch.distributed.run"]
FIT_LINE = ROOT / "build/dev/examples/fit_line"

PRELUDE = """
import json, os, sys, time, atoll
def setting(*names):
    return next(int(os.environ[name]) for name in names if name in os.environ)
def launcher_rank():
    return setting("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
def report(*values):
    with open(os.environ["REPORTS"], "a") as file:
        file.write(json.dumps(values) + "\\n")
"""

# Connects twice, and trains. Peer k pulls towards k, so only an exchange leads to their mean.
TRAIN = """
import numpy as np
with atoll.connect() as group:
    assert group.allreduce(1) == group.size
group = atoll.connect()
with atoll.DiLoCo(np.zeros(3), sync_every=5, outer_lr=1, outer_momentum=0) as run:
    x = run.params
    for _ in run.steps(40):
        x = run.step(x + 0.5 * (group.slot - x))
report(group.rank, group.slot, group.local_rank, group.size, group.engine, round(run.params[0], 1))
"""
SAME_RANKS = """
assert group.rank == launcher_rank()
assert group.local_rank == setting(
    "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"
)
"""


def trained(local_ranks, engine="stream"):
    size = len(local_ranks)
    return [[k, k, local, size, engine, (size - 1) / 2] for k, local in enumerate(local_ranks)]


class Jobs:
    """Runs commands in a folder, and counts all processes that work there as theirs."""

    def __init__(self, folder):
        self.folder = folder
        self.temporary = Path(tempfile.mkdtemp())  # A short path, for the launchers' sockets.
        self._reports = folder / "reports"
        self.environment = {
            **os.environ,
            "REPORTS": str(self._reports),
            "TMPDIR": str(self.temporary),
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
            "OMPI_MCA_rmaps_base_oversubscribe": "1",
            # Daemons of two test hosts would write one file of shared topology, and crash.
            "OMPI_MCA_rtc_hwloc_vmhole": "none",
            "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
        }

    def script(self, text):
        (self.folder / "job.py").write_text(PRELUDE + textwrap.dedent(text))
        return "job.py"

    def start(self, *command, **variables):
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=self.folder,
            env={**self.environment, **variables},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="surrogateescape",
        )

    def finish(self, started, status=0):
        output = started.communicate(timeout=PATIENCE)[0]
        assert started.returncode == status, output
        return output

    def run(self, *command, status=0, **variables):
        return self.finish(self.start(*command, **variables), status)

    def reports(self, count=0):
        def read():
            return self._reports.read_text().splitlines() if self._reports.exists() else []

        wait_for(lambda: len(read()) >= count, f"{count} reports")
        return sorted(map(json.loads, read()))

    def processes(self):
        """Their command lines, by id."""
        found = {}
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if (process / "cwd").readlink() == self.folder:
                    found[int(process.name)] = (process / "cmdline").read_bytes()
        return found

    def coordinators(self):
        return [pid for pid, words in self.processes().items() if b"\0coordinate\0" in words]

    def assert_nothing_is_left(self):
        wait_for(lambda: not self.processes(), "the job's processes to end")
        assert [*self.temporary.glob("*atoll*"), *self.folder.glob(".atoll*")] == []


@pytest.fixture
def jobs(tmp_path):
    jobs = Jobs(tmp_path)
    try:
        yield jobs
        jobs.assert_nothing_is_left()
    finally:
        for pid in jobs.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        shutil.rmtree(jobs.temporary)


@pytest.fixture(scope="module")
def network():
    with network_or_skip(3) as network:
        yield network


@contextlib.contextmanager
def serving(kind, hosts):
    with tempfile.TemporaryDirectory() as folder:
        servers = kind(hosts, folder)
        try:
            yield servers
        finally:
            servers.stop()


@pytest.fixture(scope="module")
def slurm_servers(network):
    with serving(Slurm, network[:2]) as servers:
        yield servers


@pytest.fixture(scope="module")
def ssh(network):
    with serving(Ssh, network[:2]) as servers:
        yield servers


@pytest.fixture
def slurm(network, slurm_servers, jobs):
    """slurm("srun") is the start of a command line."""
    jobs.environment.update(slurm_servers.environment)
    return lambda program: [*network[0].prefix, find(program)]


@pytest.fixture
def launch(network, ssh):
    """`atoll launch` on a third host."""
    return [*network[2].prefix, ATOLL, "launch", "--ssh-config", ssh.config, "--env", "REPORTS"]


@pytest.fixture(params=["openmpi", "mpich"])
def mpirun(request):
    return find(f"mpirun.{request.param}")


def by_hand(jobs, rank, size=2, **variables):
    """Starts job.py with the variables of torch.distributed."""
    # On one host nothing dials this port. It only tells jobs apart.
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(os.getpid() % 60_000)}
    return jobs.start(PYTHON, "job.py", RANK=str(rank), WORLD_SIZE=str(size), **place, **variables)


# torchrun


def test_torchrun_restarts_and_trains_beside_a_torch_group_that_is_made_after_connect(jobs):
    path = jobs.script(
        "if setting('TORCHELASTIC_RESTART_COUNT') == 0:\n"
        "    os._exit(1) if atoll.connect().rank else time.sleep(1000)\n"
        + TRAIN
        + SAME_RANKS
        + "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(one := torch.ones(1))\n"
        "assert one == group.allreduce(1) == 2\n"
        "dist.destroy_process_group()\n"
    )
    jobs.run(*TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=1", path)
    assert jobs.reports() == trained([0, 1])


def test_torchrun_on_two_hosts_restarts_a_job_that_failed_while_it_connected(jobs, network):
    # Rank 2 fails once rank 1 has its invite, which the store's keys then show.
    path = jobs.script(
        "if launcher_rank() == 2 and not os.path.exists('failed'):\n"
        "    from torch.distributed import TCPStore\n"
        "    TCPStore(os.environ['MASTER_ADDR'], setting('MASTER_PORT')).wait(['atoll/got-1'])\n"
        "    open('failed', 'w').close()\n"
        "    sys.exit(1)\n" + TRAIN + SAME_RANKS
    )
    common = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-backend=c10d"]
    common += [f"--rdzv-endpoint={network[0].address}:29400", "--rdzv-id=job"]
    nodes = [
        jobs.start(
            *host.prefix, *TORCHRUN, *common, f"--local-addr={host.address}",
            f"--rdzv-conf=is_host={int(k == 0)},keep_alive_interval=1", path,
        )
        for k, host in enumerate(network[:2])
    ]  # fmt: skip
    for node in nodes:
        jobs.finish(node)
    assert (jobs.folder / "failed").exists()
    assert jobs.reports() == trained([0, 1, 0, 1])


def test_static_torchrun_nodes_may_share_a_machine_and_have_a_torch_group_first(jobs, network):
    path = jobs.script(
        "import torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n" + TRAIN + SAME_RANKS + "dist.barrier()\n"
        "store = dist.TCPStore('127.0.0.1', 29500)\n"
        "assert store.get('atoll/answer-1') == b'taken'\n"
        "dist.destroy_process_group()\n"
    )
    command = [*network[2].prefix, *TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1"]
    nodes = [
        jobs.start(*command, f"--node-rank={k}", path, GLOO_SOCKET_IFNAME="lo") for k in (0, 1)
    ]
    for node in nodes:
        jobs.finish(node)
    assert jobs.reports() == trained([0, 0])


def test_several_hosts_with_no_store_are_told_what_to_do(jobs, network):
    jobs.script("atoll.connect()")
    place = {"MASTER_ADDR": network[0].address, "MASTER_PORT": "1", "WORLD_SIZE": "2"}
    output = jobs.run(*network[1].prefix, PYTHON, "job.py", RANK="1", **place, status=1)
    assert "Start the job with torchrun, or call torch.distributed.init_process_group()" in output


# mpirun


def test_mpirun_trains_over_mpi(jobs, mpirun):
    jobs.run(mpirun, "-n", 3, PYTHON, jobs.script(TRAIN + SAME_RANKS))
    assert jobs.reports() == trained([0, 1, 2], "mpi")


@pytest.mark.parametrize("first", ["mpi4py", "atoll"])
def test_mpirun_leaves_mpi4py_working(jobs, mpirun, first):
    lines = ["from mpi4py import MPI", "group = atoll.connect()"]
    path = jobs.script(
        "\n".join(lines if first == "mpi4py" else reversed(lines)) + "\n"
        "report(group.engine, group.allreduce(1), MPI.COMM_WORLD.allreduce(1))\n"
        "group.close()\n"
        "MPI.COMM_WORLD.barrier()\n"
    )
    # mpi4py's wheel knows MPICH by a name that Debian does not give it.
    for library in Path("/usr/lib").glob("*/libmpich.so.12"):
        (jobs.folder / "libmpi.so.12").symlink_to(library)
    variables = {"MPI4PY_MPIABI": Path(mpirun).suffix[1:], "LD_LIBRARY_PATH": str(jobs.folder)}
    jobs.run(mpirun, "-n", 2, PYTHON, path, **variables)
    assert jobs.reports() == [["mpi", 2, 2]] * 2


def test_a_named_engine_wins_under_mpirun_and_starts_no_mpi(jobs, mpirun):
    path = jobs.script(TRAIN + SAME_RANKS + "assert 'libmpi' not in open('/proc/self/maps').read()")
    jobs.run(mpirun, "-n", 2, PYTHON, path, ATOLL_ENGINE="stream")
    assert jobs.reports() == trained([0, 1])


def test_a_cpp_program_on_its_own_runs_under_mpirun_and_names_the_missing_module(jobs, mpirun):
    program = shutil.copy(FIT_LINE, jobs.folder)
    output = jobs.run(mpirun, "-n", 2, program)
    assert "y = 3.00x + 1.00 after 4000 steps" in output
    assert "using the stream engine" in output
    assert "Install lib" in output


def test_open_mpi_on_two_hosts_sends_the_invite_through_mpi(jobs, network, ssh):
    options = ["--mca", "plm_rsh_args", f"-F {ssh.config}", "--mca", "btl", "tcp,self"]
    command = [*network[2].prefix, find("mpirun.openmpi"), *options, "-x", "REPORTS"]
    jobs.run(*command, "-host", "a:2,b:1", PYTHON, jobs.script(TRAIN + SAME_RANKS))
    assert jobs.reports() == trained([0, 1, 0], "mpi")


def test_mpirun_on_two_hosts_without_the_module_says_what_to_install(jobs, network, ssh):
    command = [
        *network[2].prefix,
        find("mpirun.openmpi"),
        "--mca",
        "plm_rsh_args",
        f"-F {ssh.config}",
    ]
    output = jobs.run(*command, "-host", "a,b", shutil.copy(FIT_LINE, jobs.folder), status=1)
    assert "only through MPI. Atoll has no module for Open MPI. Install libopenmpi-dev" in output


def test_mpich_on_two_hosts_sends_the_invite_through_mpi(jobs, network, ssh):
    shell = jobs.folder / "ssh"
    shell.write_text(f'#!/bin/sh\nexec ssh -F {ssh.config} "$@"\n')
    shell.chmod(0o700)
    options = ["-launcher-exec", shell, "-localhost", network[2].address, "-hosts", "a:2,b:1"]
    command = [*network[2].prefix, find("mpirun.mpich"), *options, "-n", 3]
    jobs.run(*command, PYTHON, jobs.script(TRAIN + SAME_RANKS))
    assert jobs.reports() == trained([0, 1, 0], "mpi")


# srun


@pytest.mark.parametrize(
    ("options", "local_ranks", "engine"),
    [
        ("--mpi=none -N1 -n3", [0, 1, 2], "stream"),
        ("--mpi=none -N2 --ntasks-per-node=2 --distribution=cyclic", [0, 0, 1, 1], "stream"),
        ("--mpi=pmi2 -N2 -n2", [0, 0], "mpi"),
        ("--mpi=pmix -N1 -n2", [0, 1], "mpi"),
    ],
)
def test_srun_trains(jobs, slurm, options, local_ranks, engine):
    jobs.run(*slurm("srun"), *options.split(), PYTHON, jobs.script(TRAIN + SAME_RANKS))
    assert jobs.reports() == trained(local_ranks, engine)


def test_a_cpp_program_trains_on_two_slurm_nodes(jobs, slurm):
    output = jobs.run(*slurm("srun"), "-N2", "-n3", FIT_LINE)
    assert "y = 3.00x + 1.00 after 6000 steps" in output


def test_the_innermost_launcher_wins_and_a_batch_script_runs_alone(jobs, slurm):
    path = jobs.script("report(sys.argv[1], atoll.connect().size)")
    srun = [find("srun"), "-N1", "-n2"]
    # Only one of srun's two tasks starts the inner launcher.
    first = [*srun, "sh", "-c", '[ "$SLURM_PROCID" = 1 ] || exec "$@"', "sh"]
    commands = [
        [PYTHON, path, "alone"],
        [*first, *TORCHRUN, "--standalone", "--nproc-per-node=3", path, "torchrun"],
        [*first, ATOLL, "launch", "-n", "1", path, "launch"],
    ]
    lines = " && ".join(shlex.join(command) for command in commands)
    jobs.run(*slurm("sbatch"), "-N1", "-n2", "--wrap", f"{lines}; touch done")
    wait_for((jobs.folder / "done").exists, "the batch script")
    assert jobs.reports() == [["alone", 1], ["launch", 1], *[["torchrun", 3]] * 3]


def test_a_batch_script_that_a_task_submits_runs_alone(jobs, slurm):
    path = jobs.script("report(os.environ['SLURM_STEP_NUM_TASKS'], atoll.connect(timeout=5).size)")
    submit = shlex.join([find("sbatch"), "-n1", "--wrap", shlex.join([PYTHON, path])])
    jobs.run(*slurm("srun"), "-N1", "-n2", "sh", "-c", f'[ "$SLURM_PROCID" = 1 ] || {submit}')
    assert jobs.reports(1) == [["2", 1]]


def test_rank_0_holds_its_slurm_node_until_the_others_are_done(jobs, slurm):
    path = jobs.script("""
        import atexit
        if launcher_rank() == 0:
            atexit.register(report, os.getpid())
        group = atoll.connect()
        if group.rank == 1:
            try:
                group.barrier()
            except atoll.PeerLost:
                group.heal()
            while not os.path.exists("go"): time.sleep(0.01)
            assert group.atomic(lambda: group.allreduce(1)) == 1
    """)
    job = jobs.start(*slurm("srun"), "-N2", "-n2", PYTHON, path)
    [[pid]] = jobs.reports(1)
    wait_for(lambda: "poll" in Path(f"/proc/{pid}/wchan").read_text(), "rank 0 to wait")
    (jobs.folder / "go").touch()
    jobs.finish(job)


def test_a_cancelled_step_leaves_nothing_in_the_shared_folder(jobs, slurm):
    path = jobs.script("time.sleep(1000) if launcher_rank() else atoll.connect()")
    job = jobs.start(*slurm("srun"), "-N2", "-n2", "--job-name=cancelled", PYTHON, path)
    wait_for(lambda: any(jobs.folder.glob(".atoll-*")), "the folder")
    assert [one.stat().st_mode & 0o777 for one in jobs.folder.glob(".atoll-*")] == [0o700]
    jobs.run(*slurm("scancel"), "--name=cancelled")
    job.communicate(timeout=PATIENCE)


@pytest.mark.parametrize("nodes", [1, 2])
def test_an_error_on_rank_0_reaches_the_others_and_all_can_try_again(jobs, slurm, nodes):
    path = jobs.script("""
        try:
            atoll.connect(listen=None if launcher_rank() else "nonsense")
        except (ValueError, atoll.Error) as error:
            report(launcher_rank(), str(error).split(";")[0], atoll.connect().allreduce(1))
    """)
    jobs.run(*slurm("srun"), f"-N{nodes}", "-n3", PYTHON, path)
    reason = 'ATOLL_LISTEN is "nonsense"'
    others = [[k, f"rank 0 could not connect: {reason}", 3] for k in (1, 2)]
    assert jobs.reports() == [[0, reason, 3], *others]


# Any launcher


def test_the_coordinator_outlives_rank_0_but_holds_none_of_its_pipes(jobs):
    jobs.script("""
        group = atoll.connect()
        if group.rank == 1:
            while not os.path.exists("go"): time.sleep(0.01)
            report(group.atomic(lambda: group.allreduce(1)))
    """)
    first, second = by_hand(jobs, 0), by_hand(jobs, 1)
    jobs.finish(first)
    assert len(jobs.coordinators()) == 1
    assert not any(b"atoll1-" in words for words in jobs.processes().values())
    (jobs.folder / "go").touch()
    jobs.finish(second)
    assert jobs.reports() == [[1]]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("ranks", [[0], [0, 1]], ids=["waiting", "connected"])
def test_the_coordinator_ends_with_its_job(jobs, stop, ranks):
    jobs.script("group = atoll.connect()\nreport()\ntime.sleep(1000)")
    started = [by_hand(jobs, rank) for rank in ranks]
    wait_for(jobs.coordinators, "the coordinator")
    jobs.reports(2 if len(ranks) == 2 else 0)
    for process in started:
        process.send_signal(stop)
    for process in started:
        jobs.finish(process, -stop)


def test_the_others_give_up_on_a_rank_0_that_fails_after_it_gave_the_invite(jobs):
    jobs.script("atoll.connect(timeout=3)")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first = by_hand(jobs, 0, ATOLL_LISTEN=f"127.0.0.1:{taken.getsockname()[1]}")
        second = by_hand(jobs, 1)
        assert "Address already in use" in jobs.finish(first, status=1)
    assert "rank 0 started the coordinator; see its output" in jobs.finish(second, status=1)


def test_a_rank_that_never_comes_is_named(jobs):
    jobs.script("atoll.connect(timeout=1)")
    output = jobs.finish(by_hand(jobs, 0, size=3), status=1)
    assert "Timeout: waited 1 s for ranks 1, 2 to call connect()" in output
    output = jobs.finish(by_hand(jobs, 2, size=3), status=1)
    assert "Timeout: waited 1 s for rank 0 to call connect()" in output


def test_a_spawned_worker_does_not_join_the_job(jobs, mpirun):
    path = jobs.script("""
        import multiprocessing
        group = atoll.connect()
        def size(): return group.size
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                report(pool.apply(size), group.allreduce(1))
    """)
    jobs.run(mpirun, "-n", 2, PYTHON, path)
    assert jobs.reports() == [[1, 2]] * 2


def test_an_invite_wins_and_brings_no_cluster_engine(jobs, serve):
    invite = str(serve("--peers", 3).invite)
    path = jobs.script("group = atoll.connect()\nreport(group.allreduce(1), group.engine)")
    other = jobs.start(PYTHON, path, ATOLL_INVITE=invite)
    jobs.run(find("mpirun.mpich"), "-n", 2, PYTHON, path, ATOLL_INVITE=invite)
    jobs.finish(other)
    assert jobs.reports() == [[3, "stream"]] * 3


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"RANK": "2"}, "RANK is '2', and must be a number from 0 to 1"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"MASTER_PORT": ""}, "MASTER_PORT is not set"),
        ({"ATOLL_NAME": "paris"}, "a peer is named for its rank"),
        ({"ATOLL_ENGINE": "mpi"}, "For the mpi engine, use mpirun"),
        ({"ATOLL_SILENCE": "0"}, "must be from 0.1 to"),
        ({"WORLD_SIZE": "1", "ATOLL_ENGINE": "mpi"}, "needs an MPI launcher"),
    ],
)
def test_a_job_that_cannot_work_is_an_error(variables, words):
    def main():
        os.environ.update(RANK="0", WORLD_SIZE="2", MASTER_ADDR="127.0.0.1")
        os.environ.update({"MASTER_PORT": str(os.getpid() % 60_000), **variables})
        with pytest.raises((atoll.Error, ValueError)) as raised:
            atoll.connect(timeout=1)
        return str(raised.value)

    assert words in Process(main).result()


def test_gloo_works_alone():
    def main():
        with atoll.connect(engine="gloo") as group:
            return group.engine, group.allreduce(2)

    assert Process(main).result() == ("gloo", 2)


def test_the_command_that_launch_gives_for_mpi_works(jobs):
    find("mpirun")
    path = jobs.script("report(atoll.connect().engine, *sys.argv[1:])")
    output = jobs.run(ATOLL, "launch", "-n", 2, "--engine", "mpi", path, "it's $HOME", status=1)
    jobs.run("sh", "-c", output.split("Run: ")[1])
    assert jobs.reports() == [["mpi", "it's $HOME"]] * 2


# atoll launch --hosts


def test_hosts_train_with_the_same_folder_python_and_arguments(jobs, launch):
    arguments = ["a b", "", "'\"\\", "$(touch bad); `touch bad` *", "two\nlines", "\udcff", "-n"]
    path = jobs.script(
        TRAIN + f"assert sys.argv[1:] == {arguments!r}\n"
        "names = 'PYTHONHASHSEED', 'MINE', 'SECRET', 'OMP_NUM_THREADS'\n"
        "print(os.getcwd(), sys.prefix, *map(os.environ.get, names))\n"
    )
    del jobs.environment["OMP_NUM_THREADS"]
    options = ["--hosts", "a,b", "-n", 3, "--env", "MINE=$x y"]
    output = jobs.run(*launch, *options, path, *arguments, PYTHONHASHSEED="7", SECRET="1")
    assert jobs.reports() == trained([0, 1, 0])
    for slot, neighbors in enumerate([2, 2, 1]):
        threads = max(len(os.sched_getaffinity(0)) // neighbors, 1)
        assert f"[peer-{slot}] {jobs.folder} {sys.prefix} 7 $x y None {threads}\n" in output


def test_each_host_deals_out_its_own_gpus(jobs, launch):
    options = ["--hosts", "a:1,b:3", "--env", "CUDA_VISIBLE_DEVICES=4,5"]
    output = jobs.run(*launch, *options, "printenv", "CUDA_VISIBLE_DEVICES")
    lines = sorted(line for line in output.splitlines() if line.startswith("["))
    assert lines == ["[peer-0] 4", "[peer-1] 4", "[peer-2] 5", "[peer-3] 4"]


def test_a_remote_peer_that_fails_is_reported_and_not_waited_for(jobs, launch):
    path = jobs.script("""
        if os.environ["ATOLL_NAME"] == "peer-1": sys.exit(3)
        report(atoll.connect().size)
    """)
    output = jobs.run(*launch, "--hosts", "a:1,b:2", path, status=1)
    assert "atoll: peer-1 exited with status 3 on b\n" in output
    assert jobs.reports() == [[2], [2]]


def test_a_remote_peer_is_restarted_when_it_dies_and_when_its_connection_does(jobs, launch):
    path = jobs.script("""
        name = os.environ["ATOLL_NAME"]
        with open(name, "a") as file: file.write("x")
        attempt = os.path.getsize(name)
        if name == "peer-1" and attempt == 1: sys.exit(3)
        if name == "peer-1" and attempt == 2: os.kill(os.getppid(), 9); time.sleep(1000)
        group = atoll.connect()
        report(group.slot, attempt, group.allreduce(1))
    """)
    output = jobs.run(*launch, "--hosts", "a:1,b:1", "--restart", 2, path)
    assert "peer-1 exited with status 3 on b; restarting it" in output
    assert "lost peer-1 with the connection to b" in output
    assert jobs.reports() == [[0, 1, 2], [1, 3, 2]]

    # Both kinds of death count against one limit.
    (jobs.folder / "peer-1").unlink()
    jobs.run(*launch, "--hosts", "a:1,b:1", "--restart", 1, path, status=1)
    assert [0, 2, 1] in jobs.reports()


def test_hosts_join_a_run_by_invite_and_leave_on_sigterm(jobs, launch, network, serve):
    with network[2].inside():
        coordinator = serve("--peers", 2, "--listen", f"{network[2].address}:0")
    path = jobs.script("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        group = atoll.connect()
        report(group.name, "joined")
        signal.sigwait([signal.SIGTERM])
        report(group.name, f"left with {group.allreduce(1)}")
    """)
    options = ["--hosts", "a:1,b:1", "--invite", coordinator.invite, "--name", "lab"]
    launcher = jobs.start(*launch, *options, path)
    jobs.reports(2)
    assert not any(b"atoll1-" in words for words in jobs.processes().values())
    launcher.terminate()
    jobs.finish(launcher, 143)
    assert jobs.reports() == [[f"lab-{k}", w] for k in (0, 1) for w in ("joined", "left with 2")]


WAIT_WITH_A_CHILD = """
import signal, subprocess
signal.signal(signal.SIGINT, lambda *_: (report("interrupted"), os._exit(0)))
group = atoll.connect()
subprocess.Popen(["sleep", "1000"])
report("waiting")
time.sleep(1000)
"""


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_launcher_that_is_stopped_leaves_nothing_on_any_host(jobs, launch, stop):
    launcher = jobs.start(*launch, "--hosts", "a:1,b:1", jobs.script(WAIT_WITH_A_CHILD))
    jobs.reports(2)
    commands = jobs.processes().values()
    assert sum(words.startswith(b"sleep") for words in commands) == 2
    assert not any(b"atoll1-" in words for words in commands)
    launcher.send_signal(stop)
    jobs.finish(launcher, 130 if stop == signal.SIGINT else -stop)
    assert jobs.reports().count(["interrupted"]) == (2 if stop == signal.SIGINT else 0)


def test_ctrl_z_pauses_the_peers_on_every_host(jobs, launch):
    path = jobs.script("""
        group = atoll.connect()
        report(os.getpid())
        while not os.path.exists("go"): time.sleep(0.01)
        assert group.allreduce(1) == 2
    """)
    launcher = jobs.start(*launch, "--hosts", "a:1,b:1", path)
    pids = [launcher.pid, *(pid for [pid] in jobs.reports(2))]
    states = [Path(f"/proc/{pid}/status") for pid in pids]
    launcher.send_signal(signal.SIGTSTP)
    wait_for(lambda: all("T (stopped)" in state.read_text() for state in states), "the pause")
    (jobs.folder / "go").touch()
    launcher.send_signal(signal.SIGCONT)
    jobs.finish(launcher)


def test_a_host_that_is_cut_off_is_named_and_cleans_up_by_itself(jobs, launch, network):
    path = jobs.script("""
        group = atoll.connect()
        report("connected")
        while group.slot == 1: print("more than the connection holds" * 1000); time.sleep(0.001)
        report(str(group.atomic(lambda: group.allreduce(1))))
    """)
    quiet = ["sh", "-c", 'exec "$@" >/dev/null', "sh"]
    launcher = jobs.start(*quiet, *launch, "--hosts", "a:1,b:1", "--silence", 2, path)
    jobs.reports(2)
    network.cut(network[1])
    try:
        assert "atoll: lost peer-1 with the connection to b" in jobs.finish(launcher, status=1)
        jobs.assert_nothing_is_left()
    finally:
        network.mend(network[1])
    assert jobs.reports()[0] == ["1"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--hosts a,10.0.0.3 sleep 1000", ["Connection refused", "start peers on 10.0.0.3: ssh"]),
        ("--hosts a --ssh-option Port=1 true", ["port 1: Connection refused"]),
        ("--hosts a --ssh-option PubkeyAuthentication=no true", ["denied", "with no prompt"]),
        ("--hosts a --ssh-option UserKnownHostsFile=none true", ["Host key verification failed"]),
        ("--hosts a,b no-such-program", ["cannot run no-such-program: No such file"]),
        ("--hosts b missing.py", ["cannot start peers on b: cannot read missing.py"]),
        ("--hosts a --listen 127.0.0.1:0 true", ["on a: it cannot reach the coordinator"]),
    ],
)
def test_a_host_that_cannot_start_its_peers_ends_the_launch(jobs, launch, options, words):
    output = jobs.run(*launch, "-n", 2, *options.split(), status=1)
    assert all(part in output for part in words), output


def test_a_host_without_atoll_is_told_where_it_must_be(jobs, launch):
    # The hosts have a /run of their own.
    with tempfile.TemporaryDirectory(dir="/run", suffix=" it's") as folder:
        program = shutil.copy(ATOLL, folder)
        if not os.access(program, os.X_OK):
            pytest.skip("/run is mounted noexec")
        command = [program if word == ATOLL else word for word in launch]
        output = jobs.run(*command, "--hosts", "a:1", "true", status=1)
    assert f"it has no {program}. Every host needs Atoll at the same path" in output


def test_localhost_needs_no_ssh(jobs):
    options = ["--hosts", "localhost:2", "--listen", "127.0.0.1:0"]
    jobs.run(ATOLL, "launch", *options, jobs.script(TRAIN), PATH="/nowhere")
    assert jobs.reports() == trained([0, 1])


# atoll bench


def test_bench_prints_every_pair_and_suggests_what_its_figures_imply(jobs):
    options = ["--parameters", "125M,1.5b", "--step-seconds", "0.5", "--share", 10, "--json"]
    output = jobs.run(ATOLL, "bench", "-n", 3, "--seconds", 4, *options)
    [report] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert report["peers"] == ["peer-0", "peer-1", "peer-2"]
    # A busy machine may run out of time before the last pair.
    pairs = [(link["from"][-1], link["to"][-1]) for link in report["links"]]
    assert pairs == [("0", "1"), ("1", "2"), ("0", "2")][: max(len(pairs), 1)]
    assert {time["compression"] for time in report["allreduce"]} == {"none", "int8"}
    small, large = report["suggestions"]
    assert (small["parameters"], large["parameters"]) == (125e6, 1.5e9)
    assert small["exchange_seconds"] < large["exchange_seconds"]
    for one in (small, large):
        exchange, steps = one["exchange_seconds"], one["sync_every"]
        assert (
            exchange / (exchange + 0.5 * steps) <= 0.1 < exchange / (exchange + 0.5 * (steps - 1))
        )


def test_bench_runs_under_mpirun_and_prints_tables(jobs, mpirun):
    output = jobs.run(mpirun, "-n", 2, ATOLL, "bench", "--seconds", 0.5, "--compression", "none")
    assert output.startswith("2 peers, mpi engine\n")
    for start in ("peer-0 to peer-1 ", "4 KiB ", "125M ", "7B "):
        assert output.count(f"\n{start}") == 1, output


def test_bench_stops_early_in_a_large_group_and_says_so(jobs):
    output = jobs.run(ATOLL, "launch", "-n", 12, "atoll", "bench", "--seconds", 0.1)
    assert " of 66 pairs; for more, raise --seconds" in output


def test_bench_never_reports_more_than_the_wire_can_carry(jobs):
    with (
        network_or_skip(2, bits_per_second=20e6, round_trip=0.02) as far,
        serving(Ssh, far) as servers,
    ):
        options = ["--ssh-config", servers.config, "--hosts", "a:1,b:1", "--seconds", 2, "--json"]
        output = jobs.run(*far[0].prefix, ATOLL, "bench", *options)
    [report] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    [link] = report["links"]
    assert link["round_trip"] >= 0.02
    # A busy machine lengthens the round trip, and at most half of a time is put down to that.
    assert 0 < link["bits_per_second"] < 2 * 20e6
    assert 0 < link["bits_per_second_back"] < 2 * 20e6
    for time in report["allreduce"]:
        size = time["values"] * {"none": 4, "int8": 1}[time["compression"]]
        assert time["seconds"] > size * 8 / 20e6
