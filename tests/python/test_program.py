"""The `atoll` program, and the examples as users run them."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import atoll
from harness import ATOLL, PATIENCE, ROOT, wait_for


def run(*arguments, **options):
    command = [ATOLL, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


@pytest.fixture
def script(tmp_path):
    def write(text):
        (tmp_path / "script.py").write_text("import os, sys, time, atoll\n" + text)
        return tmp_path / "script.py"

    return write


def running(pid):
    status = Path(f"/proc/{pid}/stat")
    try:
        return status.read_text().rsplit(")", 1)[1].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_launch_gives_each_peer_its_slot_arguments_and_share_of_the_cores(script, tmp_path):
    path = script(
        "group = atoll.connect()\n"
        "print(group.name, group.slot, group.size, os.environ['OMP_NUM_THREADS'], sys.argv[1:])\n"
        "print(sys.prefix, end='', file=sys.stderr)\n"
    )
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    del environment["OMP_NUM_THREADS"]
    done = run("launch", "-n", 3, path, "-n", "a b", "--out", "--help", env=environment)
    threads = max(len(os.sched_getaffinity(0)) // 3, 1)
    arguments = ["-n", "a b", "--out", "--help"]
    assert sorted(done.stdout.splitlines()) == [
        f"[peer-{k}] peer-{k} {k} 3 {threads} {arguments}" for k in range(3)
    ]
    assert f"[peer-2] {sys.prefix}\n" in done.stderr
    assert done.returncode == 0
    assert list(tmp_path.iterdir()) == [path]


def test_launch_runs_any_program_and_keeps_lines_whole():
    done = run("launch", "-n", 2, "sh", "-c", "for i in $(seq 300); do printf a; echo b; done")
    assert sorted(done.stdout.splitlines()) == ["[peer-0] ab"] * 300 + ["[peer-1] ab"] * 300


@pytest.mark.parametrize(
    ("ending", "report"),
    [("sys.exit(3)", "exited with status 3"), ("os.kill(os.getpid(), 9)", "was killed by SIGKILL")],
)
def test_a_peer_that_dies_before_connecting_fails_the_launch_but_not_the_others(
    script, ending, report
):
    path = script(
        f"if os.environ['ATOLL_NAME'] == 'peer-0': {ending}\n"
        "print(atoll.connect().atomic(lambda: atoll.connect().allreduce(1)))"
    )
    done = run("launch", "-n", 3, path)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (1, ["[peer-1] 2", "[peer-2] 2"])
    assert f"atoll: peer-0 {report}" in done.stderr


@pytest.mark.parametrize(
    ("stop", "stubborn"), [(signal.SIGINT, False), (signal.SIGTERM, True), (signal.SIGKILL, True)]
)
def test_launch_leaves_no_process_behind(script, tmp_path, stop, stubborn):
    path = script(
        "import signal, subprocess\n"
        f"if {stubborn}: signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "group = atoll.connect()\n"
        # A launcher that is killed itself can take only its own children with it.
        f"child = subprocess.Popen(['sleep', '200']).pid if {stop != signal.SIGKILL} else ''\n"
        "print(os.getpid(), child)\n"
        "group.barrier() if group.rank else time.sleep(1000)\n"
    )
    command = [ATOLL, "launch", "-n", "2", "--stop-timeout", "1", "--out", tmp_path / "run", path]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as launcher:
        pids = [int(pid) for _ in range(2) for pid in launcher.stdout.readline().split()[1:]]
        assert all(map(running, pids))
        launcher.send_signal(stop)
        assert launcher.wait(PATIENCE) == (-9 if stop == signal.SIGKILL else 128 + stop)
    wait_for(lambda: not any(map(running, pids)), "the peers to end")


ATTEMPT = """
name = os.environ["ATOLL_NAME"]
with open(name, "a") as file:
    file.write("x")
attempt = os.path.getsize(name)
"""


@pytest.mark.parametrize(("restarts", "status", "size"), [(2, 0, 3), (1, 1, 2)])
def test_the_first_view_waits_for_a_peer_while_it_has_restarts(
    script, tmp_path, restarts, status, size
):
    path = script(
        ATTEMPT + "if name == 'peer-1' and attempt == 1: os.kill(os.getpid(), 9)\n"
        "if name == 'peer-1' and attempt == 2: sys.exit(3)\n"
        "group = atoll.connect()\n"
        "print(group.slot, group.allreduce(1))\n"
    )
    done = run("launch", "-n", 3, "--restart", restarts, path, cwd=tmp_path)
    slots = [0, 1, 2] if size == 3 else [0, 2]
    assert sorted(done.stdout.splitlines()) == [f"[peer-{k}] {k} {size}" for k in slots]
    assert done.returncode == status
    assert "peer-1 was killed by SIGKILL; restarting it in 0.5 s" in done.stderr
    assert [(tmp_path / f"peer-{k}").stat().st_size for k in range(3)] == [1, 1 + restarts, 1]


def test_a_restarted_peer_rejoins_the_run_in_its_slot(script, tmp_path):
    path = script(
        ATTEMPT + "with atoll.DiLoCo(0.0, sync_every=2) as run:\n"
        "    x = run.params\n"
        "    for step in run.steps(10**6):\n"
        "        x = run.step(x + 0.01)\n"
        "        time.sleep(0.01)\n"
        "        if name == 'peer-0' and attempt == 1 and step > 3: os.kill(os.getpid(), 9)\n"
        "        if attempt == 2 and run.last_round and name in run.last_round.contributors:\n"
        "            open('back', 'w').close()\n"
        "        if os.path.exists('back'): break\n"
        "print(run.slot, attempt)\n"
    )
    done = run("launch", "-n", 2, "--restart", 1, path, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert sorted(done.stdout.splitlines()) == ["[peer-0] 0 2", "[peer-1] 1 1"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_nothing_is_restarted_once_the_launch_is_told_to_stop(stop):
    peer = 'test "$ATOLL_NAME" = peer-0 && exit 1; exec sleep 1000'
    command = [ATOLL, "launch", "-n", "2", "--restart", "9", "sh", "-c", peer]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as launcher:
        assert any("restarting it in 2 s" in line for line in launcher.stderr)
        launcher.send_signal(stop)
        assert launcher.stderr.read() == ""
        assert launcher.wait(PATIENCE) == 128 + stop


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh", sys.executable]])
def test_sigterm_leaves_a_peer_its_workers_and_time_to_save(script, wrapper):
    # Ctrl-C would leave it 5 seconds.
    seconds = 0.5 if wrapper else 5.5
    path = script(
        "import signal, subprocess\n"
        "worker = subprocess.Popen(['sleep', '200'])\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])\n"
        "print('ready')\n"
        "signal.sigwait([signal.SIGTERM])\n"
        f"time.sleep({seconds})\n"
        "print('saved', worker.poll())\n"
    )
    command = [ATOLL, "launch", "-n", "1", *wrapper, path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        launcher.terminate()
        assert launcher.stdout.read() == f"[peer-0] saved {-15 if wrapper else None}\n"
        assert launcher.wait(PATIENCE) == 143


def test_launches_join_one_run_under_names_of_their_own(script, serve, tmp_path):
    path = script(
        ATTEMPT + "if attempt == 1: sys.exit(1)\n"
        "group = atoll.connect()\n"
        "assert not any('atoll1-' in value for value in os.environ.values())\n"
        "assert 'ATOLL_ONE_JOB' not in os.environ\n"
        "print(group.name, attempt, group.allreduce(1))\n"
    )
    coordinator = serve("--peers", 6, later=True)
    command = [ATOLL, "launch", "-n", "2", "--restart", "1", "--invite"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    early = subprocess.Popen([*command, coordinator.invite, path], **options)
    assert "waiting for `atoll serve`" in early.stderr.readline()
    coordinator.serve()
    named = subprocess.Popen([*command, coordinator.invite, "--name", "paris", path], **options)
    invite = coordinator.invite.read_text()
    piped = run(*command[1:], "/dev/stdin", path, cwd=tmp_path, input=invite)
    output = piped.stdout + "".join(one.communicate(timeout=PATIENCE)[0] for one in (early, named))
    assert [one.returncode for one in (early, named, piped)] == [0, 0, 0]
    found = [line.split()[1:] for line in output.splitlines()]
    assert [rest for _, *rest in found] == [["2", "6"]] * 6
    names = {name for name, *_ in found}
    assert len(names) == 6 and {"paris-0", "paris-1"} < names

    pasted = run(*command[1:], invite.strip(), path)
    assert pasted.returncode == 1 and "not the invite itself" in pasted.stderr
    assert invite[10:40] not in pasted.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("launch -n 0 true", "not in range"),
        ("launch -n 2 missing.py", "cannot read missing.py: No such file"),
        ("launch -n 2 no-such-program", "cannot run no-such-program"),
        ("launch -n 2 --silence 0 true", "from 0.1 to"),
        ("launch -n 2 --frobnicate true", "--frobnicate"),
        ("launch true", "-n is required"),
        ("launch -n 1 --env NOT_SET true", "NOT_SET, which is not set"),
        ("launch -n 1 --ssh-option Port=1 true", "requires --hosts"),
        ("launch -n 1 --hosts=-oProxyCommand=x true", "cannot start with '-'"),
        ("launch -n 1 --hosts me@-x true", "cannot start with '-'"),
        ("launch -n 1 --hosts a;b true", "a host is written"),
        ("launch -n 3 --hosts a,,b true", "a host is written"),
        ("launch --hosts a:0 true", "must be a number of peers"),
        ("launch -n 2 --hosts a,a true", "has a twice"),
        ("launch --hosts a:2,b true", "give -n, or a count for every host"),
        ("launch -n 2 --hosts a:2,b true", "-n is 2, but --hosts needs at least 3"),
        ("launch -n 2 --hosts a:2,[::1]:4 true", "-n is 2, but --hosts needs 6"),
        ("launch -n 1 --restart -1 true", "not in range"),
        ("launch -n 1 --stop-timeout 0 true", "from 0.1 to"),
        ("launch -n 1 --name a true", "--name requires --invite"),
        ("launch -n 1 --invite a --out run true", "excludes"),
        ("launch -n 1 --invite a --silence 3 true", "excludes"),
        ("launch --hosts a:1 --invite a --listen :1 true", "excludes"),
        ("launch -n 1 --invite missing true", "there is no invite at missing"),
        ("launch -n 1 --invite /dev/null true", "/dev/null holds no invite"),
        ("launch -n 1 --invite a --name \a true", "no control character"),
        ("bench", "needs two peers or more"),
        ("bench --silence 3", "no effect without -n"),
        ("bench -n 2 --parameters 7Q", "must be a number from 1 to"),
        ("bench -n 2 --step-seconds nan", "must be a number"),
        ("bench -n 2 --share 100", "must be a number from 0.1 to 99"),
        ("bench -n 2 --compression zip", "choose from"),
        ("serve", "--out is required"),
        ("serve --out run --listen 80", "write HOST:PORT"),
        ("serve --out run --listen 127.0.0.1:99999", "write HOST:PORT"),
        ("serve --out /dev/null/run", "cannot create the folder"),
        ("serve --out run --peers 3 --slots 2", "could never connect"),
        ("frobnicate", "frobnicate"),
    ],
)
def test_bad_arguments_are_named(tmp_path, arguments, words):
    done = run(*arguments.split(), cwd=tmp_path)
    assert done.returncode != 0
    assert words in done.stderr


def test_a_folder_that_is_in_use_damaged_or_from_a_later_version_is_left_as_it_is(serve):
    coordinator = serve()
    command = ["serve", "--out", coordinator.folder, "--listen", "127.0.0.1:0"]
    assert "another coordinator is running" in run(*command).stderr
    coordinator.server.terminate()
    assert coordinator.server.wait(PATIENCE) == 0

    ledger = coordinator.folder / "ledger.json"
    good = ledger.read_text()
    for text, words in [
        (good[:20], "is damaged"),
        (good.replace('"format":1', '"format":2'), "has format 2"),
    ]:
        ledger.write_text(text)
        assert f"ledger.json {words}" in run(*command).stderr
        assert ledger.read_text() == text


def test_the_program_and_the_package_have_one_version():
    assert run("--version").stdout == f"atoll {atoll.__version__}\n"


def test_the_readme_example_runs_alone_and_under_launch(tmp_path):
    example = tmp_path / "train.py"
    example.write_text(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1])
    assert example.read_text() in (ROOT / "examples/train.py").read_text()

    alone = subprocess.check_output([sys.executable, example], text=True, timeout=PATIENCE)
    assert alone.endswith("from ['peer-0']\n")
    done = run("launch", "-n", 4, example)
    lines = [line.split(" ", 1)[1] for line in done.stdout.splitlines()]
    assert (done.returncode, lines) == (0, lines[:1] * 4)
    assert lines[0].endswith("from ['peer-0', 'peer-1', 'peer-2', 'peer-3']")
    assert float(re.search(r"'loss': ([\d.]+)", lines[0])[1]) < 0.2


def test_the_readmes_other_examples_run(tmp_path):
    readme = (ROOT / "README.md").read_text()
    training, collectives = re.findall(r"```python\n(.*?)```", readme, re.S)
    (line,) = re.findall(r"`(with atoll.torch.DataParallel.*?)`", readme)
    example = tmp_path / "example.py"
    example.write_text(re.sub("with atoll.torch.DiLoCo.*", line, training) + collectives)
    done = run("launch", "-n", 3, example)
    assert done.returncode == 0, done.stderr
    lines = sorted(line.split(" ", 1)[1] for line in done.stdout.splitlines())
    assert lines[:3] == lines[:1] * 3 and "from ['peer-0', 'peer-1', 'peer-2']" in lines[0]
    assert lines[3:] == ["{'rank': 1.0, 'ones': array([1., 1., 1.])} [0 0 1]"] * 3


def test_the_cpp_example_runs_alone_and_under_launch():
    example = ROOT / "build/dev/examples/fit_line"
    assert subprocess.check_output([example], text=True) == "y = 3.00x + 1.00 after 2000 steps\n"
    assert run("launch", "-n", 3, example).stdout == "[peer-0] y = 3.00x + 1.00 after 6000 steps\n"
    many = run("launch", "-n", 64, example)
    assert (many.returncode, many.stdout) == (0, "[peer-0] y = 3.00x + 1.00 after 128000 steps\n")


def test_a_spawned_worker_that_connects_does_not_take_its_parents_place(script):
    path = script(
        "import multiprocessing\n"
        "group = atoll.connect()\n"
        "def size(): return group.size\n"
        "if __name__ == '__main__':\n"
        "    with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "        print(pool.apply(size), group.allreduce(1))\n"
    )
    done = run("launch", "-n", 2, path)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (
        0,
        ["[peer-0] 1 2", "[peer-1] 1 2"],
    )


def test_a_daemon_thread_in_a_call_does_not_spoil_the_exit(script):
    path = script(
        "import contextlib, threading\n"
        "group = atoll.connect()\n"
        "def spin():\n"
        "    while True:\n"
        "        with contextlib.suppress(atoll.Error): group.barrier()\n"
        "threading.Thread(target=spin, daemon=True).start()\n"
        "time.sleep(0.2)\n"
    )
    assert run("launch", "-n", 2, path).returncode == 0


def test_ctrl_z_pauses_the_whole_launch(script):
    path = script("group = atoll.connect()\nprint()\ntime.sleep(1)\nprint(group.allreduce(1))")
    command = [ATOLL, "launch", "-n", "2", "--silence", "1", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        launcher.stdout.readline()
        launcher.send_signal(signal.SIGTSTP)
        os.waitpid(launcher.pid, os.WUNTRACED)
        time.sleep(2)
        launcher.send_signal(signal.SIGCONT)
        assert "[peer-1] 2\n" in launcher.stdout.read()
        assert launcher.wait(PATIENCE) == 0


def test_a_launch_in_the_folder_of_a_finished_run_takes_no_steps(script, tmp_path):
    path = script(
        "with atoll.DiLoCo(1.0, sync_every=2) as run:\n"
        "    steps = [run.step(2.0) for _ in run.steps(4)]\n"
        "print(len(steps), run.finished)\n"
    )
    command = ["launch", "-n", 1, "--silence", 1, "--out", tmp_path / "run", path]
    assert run(*command).stdout == "[peer-0] 4 True\n"
    again = run(*command)
    assert (again.returncode, again.stdout) == (0, "[peer-0] 0 True\n"), again.stderr
