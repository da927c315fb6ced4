"""`atoll demo` from end to end, with real processes."""

import hashlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

import pytest
import torch
from safetensors.torch import load_file

from atoll.demo import train
from atoll.demo.kill import Watcher

ATOLL = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")


@pytest.fixture
def text(tmp_path):
    words = ["reef", "lagoon", "coral", "island", "tide", "palm", "harbor", "current"]
    path = tmp_path / "words.txt"
    path.write_text(" ".join(random.Random(0).choices(words, k=5000)))
    return path


def run(folder, *command):
    return subprocess.run(
        list(map(str, command)),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=180,
        check=False,
    )


def demo(folder, *arguments):
    return run(folder, ATOLL, "demo", *arguments)


def summary_of(done, out):
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((out / "summary.json").read_text())


def test_peers_learn_and_save_the_model_that_they_all_hold(tmp_path, text):
    # 43 steps end in the middle of a round.
    done = demo(tmp_path, "--peers", 2, "--steps", 43, "--data", text, "--out", "a/b")
    summary = summary_of(done, tmp_path / "a/b")

    assert summary["steps"] == 43
    assert summary["final_loss"] < summary["first_loss"] / 3
    assert 0 < summary["bytes_sent"] < summary["bytes_if_every_step"] / 4
    assert summary["bytes_if_every_step"] == 43 * 4 * summary["parameters"]
    assert "all 2 peers hold the same bits" in done.stdout

    model = train.Transformer()
    model.load_state_dict(load_file(tmp_path / "a/b/model.safetensors"))
    saved = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    assert summary["sha256"] == 2 * [hashlib.sha256(saved).hexdigest()]
    held_out = train.load_passages(text)[1]
    assert model.evaluate(held_out) == pytest.approx(summary["final_loss"], abs=1e-3)


@pytest.mark.parametrize("strategy", ["diloco", "data-parallel", "gossip"])
def test_the_rest_finish_after_a_kill(tmp_path, text, strategy):
    options = "--peers", 3, "--kill", 1, "--steps", 40, "--strategy", strategy
    done = demo(tmp_path, *options, "--data", text)
    summary = summary_of(done, tmp_path / "atoll-demo")
    assert summary["strategy"] == strategy

    assert "peer-2 was killed by SIGKILL" in done.stderr
    contributors = re.findall(r"step +\d+/.* peers (\d+)", done.stdout)
    assert (contributors[0], contributors[-1]) == ("3", "2")
    assert (summary["steps"], summary["peers"], len(set(summary["sha256"]))) == (40, 2, 1)
    assert summary["final_loss"] < summary["first_loss"] / 3


def test_a_copy_of_the_script_runs_alone_on_the_default_data(tmp_path):
    shutil.copy(train.__file__, tmp_path)
    done = run(tmp_path, sys.executable, "train.py", "--steps", 10)
    summary = summary_of(done, tmp_path / "atoll-demo")

    assert summary["peers"] == 1
    assert summary["final_loss"] < summary["first_loss"] - 0.5


def test_sigterm_ends_the_demo_and_its_peers(tmp_path, text):
    command = [ATOLL, "demo", "--peers", "2", "--kill", "1", "--steps", "99999", "--data", text]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        pids = []
        for line in process.stderr:
            pids += map(int, re.findall(r"started \S+ \(pid (\d+)\)", line))
            if len(pids) == 2:
                break
        process.terminate()
        process.communicate(timeout=60)

    assert process.returncode == 128 + signal.SIGTERM
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--peers 0", "--peers: needs a whole number from 1"),
        ("--steps many", "--steps: needs a whole number from 1"),
        ("--kill -1", "--kill: needs a whole number from 0"),
        ("--peers 2 --kill 2", "would leave none"),
        ("--kill 1 --steps 1", "--kill needs --steps"),
        ("--data missing.txt", "missing.txt: no such file or folder"),
        ("--data tiny.txt", "tiny.txt: 5 bytes of text are too few"),
        ("--out tiny.txt", "--out tiny.txt: cannot write"),
        ("--speed 11", "unrecognized arguments"),
    ],
)
def test_a_bad_argument_is_named_before_anything_starts(tmp_path, arguments, message):
    (tmp_path / "tiny.txt").write_text("hello")
    done = demo(tmp_path, *arguments.split())

    assert done.returncode == 2
    assert message in done.stderr
    assert not (tmp_path / "atoll-demo").exists()


@pytest.mark.parametrize("package", ["torch", "safetensors"])
def test_a_missing_package_says_what_to_install(tmp_path, package):
    script = (
        f"import runpy, sys; sys.modules[{package!r}] = None; "
        "runpy.run_module('atoll.demo', run_name='__main__')"
    )
    done = run(tmp_path, sys.executable, "-c", script)

    assert done.returncode == 1
    assert "pip install 'atoll[torch]'" in done.stderr
    assert "Traceback" not in done.stderr


def test_held_out_text_comes_from_every_text_file_and_is_never_trained_on(tmp_path):
    (tmp_path / "nested").mkdir()
    (tmp_path / "one.txt").write_bytes(b"a" * 3800 + b"A" * 200)
    (tmp_path / "nested/two.txt").write_bytes(b"b" * 3800 + b"B" * 200)
    (tmp_path / ".hidden").write_bytes(b"h" * 4000)
    (tmp_path / "image.bin").write_bytes(b"\0i" * 2000)

    training, held_out = train.load_passages(tmp_path)

    assert bytes(torch.unique(training).tolist()) == b"ab"
    assert bytes(torch.unique(held_out).tolist()) == b"AB"


def test_the_model_cannot_see_the_byte_that_it_predicts():
    model = train.Transformer()
    before, after = model(torch.tensor([[1, 2, 3, 4], [1, 2, 3, 5]]))

    torch.testing.assert_close(before[:3], after[:3])
    assert not torch.allclose(before[3], after[3])


def test_a_sample_cannot_steer_the_terminal():
    sample = "é\n\x1b[2J\r\x07\x9b\u202e".encode() + b"\xff"
    assert train.harmless(sample) == "é\n" + r"\x1b[2J\r\x07\x9b\u202e\xff"


@pytest.mark.parametrize(
    ("ending", "problem"),
    [
        ("atoll: peer-1 exited with status 1", "peer-1 exited with status 1"),
        ("atoll: peer-1 was killed by SIGKILL", "peer-1 was killed by SIGKILL"),
        ("[peer-0] all 3 peers hold the same bits", "before the kill took effect"),
        ("[peer-0]   | all 2 peers hold the same bits", "only 1 of the 2 survivors"),
    ],
)
def test_a_kill_excuses_no_other_failure(ending, problem):
    watcher = Watcher(["peer-2"], at_step=10)
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as victim:
        watcher.read(f"atoll: started peer-2 (pid {victim.pid})")
        watcher.read("[peer-0] step    10/30")
    assert victim.returncode == -signal.SIGKILL
    watcher.read("atoll: peer-2 was killed by SIGKILL")
    watcher.read(ending)
    watcher.read("[peer-0] wrote model.safetensors and summary.json to atoll-demo")

    assert problem in watcher.problem(survivors=2)
