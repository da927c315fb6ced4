"""Atoll inside a user's process: waiting, signals, forks, exits and imports."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch

import atoll
from harness import ATOLL, KILLED, PATIENCE, ROOT, Event, Process, Value, die


def share_of_a_core(wait):
    start, used = time.monotonic(), time.process_time()
    wait()
    return (time.process_time() - used) / (time.monotonic() - start)


def test_an_idle_or_waiting_peer_uses_under_a_hundredth_of_a_core(peers, transport):
    def peer(group):
        group.barrier()
        if group.rank == 0:
            return share_of_a_core(group.barrier)
        share = share_of_a_core(lambda: time.sleep(2))
        group.barrier()
        return share

    assert max(peers(2, peer, **transport)) < 0.01


@pytest.mark.parametrize(
    "call",
    [
        lambda group: group.allreduce(1),
        lambda group: group.heal(),
        lambda group: group.atomic(group.barrier),
        lambda group: atoll.DiLoCo(np.ones(3)).__enter__(),
    ],
    ids=["allreduce", "heal", "atomic", "DiLoCo"],
)
def test_ctrl_c_interrupts_a_wait_within_a_second_and_the_group_can_heal(peers, call):
    interrupted = Event()

    def peer(group):
        if group.rank == 0:
            sent = []

            def press():
                sent.append(time.monotonic())
                os.kill(os.getpid(), signal.SIGINT)

            threading.Timer(0.5, press).start()
            with pytest.raises(KeyboardInterrupt):
                call(group)
            assert time.monotonic() - sent[0] < 1
            interrupted.set()
        interrupted.wait()
        group.heal()
        return group.allreduce(1)

    assert peers(2, peer) == [2, 2]


def test_a_peer_that_holds_the_gil_is_not_lost(peers, transport):
    def peer(group):
        if group.rank == 0:
            # Unlike CDLL, PyDLL keeps the GIL during a call.
            ctypes.PyDLL(None).sleep(3)
        return group.allreduce(1)

    assert peers(2, peer, silence=1, **transport) == [2, 2]


class Items(torch.utils.data.Dataset):
    def __init__(self, group):
        self.group = group

    def __len__(self):
        return 4

    def __getitem__(self, index):
        for call in (self.group.barrier, atoll.connect):
            with pytest.raises(atoll.Error, match="forked child"):
                call()
        self.group.close()
        return index


def test_data_loader_workers_neither_use_nor_close_the_group(peers, transport):
    def peer(group):
        loader = torch.utils.data.DataLoader(
            Items(group), num_workers=2, multiprocessing_context="fork"
        )
        return [group.allreduce(item).item() for item in loader], group.allreduce(1)

    assert peers(2, peer, **transport) == [([0, 2, 4, 6], 2)] * 2


def test_a_child_does_not_keep_its_dead_parent_looking_alive(serve, transport):
    """The silence outlasts the test, so only a closed connection can end it."""
    child = Value("i")

    def parent(group):
        if (pid := os.fork()) == 0:
            time.sleep(PATIENCE + 10)
            os._exit(0)
        child.value = pid
        die()

    def other(group):
        with pytest.raises(atoll.PeerLost) as caught:
            group.barrier()
        return caught.value.peers

    coordinator = serve("--peers", 2, "--silence", 1000)
    survivor, dead = coordinator.start_in_order([other, parent], **transport)
    try:
        assert survivor.result() == ["peer-1"]
    finally:
        os.kill(child.value, signal.SIGKILL)
    assert dead.result() == KILLED


def test_a_script_may_end_without_closing_its_group(tmp_path):
    """A forked child that ends normally runs the exit handlers too."""
    script = tmp_path / "script.py"
    script.write_text(
        "import contextlib, os, sys, threading, atoll\n"
        "group = atoll.connect()\n"
        "if os.fork() == 0: sys.exit()\n"
        "os.wait()\n"
        "print(group.allreduce(1))\n"
        "def wait():\n"
        "    with contextlib.suppress(atoll.Error): group.barrier()\n"
        "if group.rank == 0: threading.Thread(target=wait, daemon=True).start()\n"
    )
    command = [ATOLL, "launch", "-n", "2", "--silence", "1000", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["[peer-0] 2", "[peer-1] 2"])
    assert "warning" not in done.stderr and "Error" not in done.stderr


def test_a_second_thread_cannot_call_but_can_close(peers):
    finished = Event()

    def peer(group):
        if group.rank == 1:
            return finished.wait()
        errors = []

        def wait():
            try:
                group.barrier()
            except atoll.Error as error:
                errors.append(str(error))
                group.close()

        threads = [threading.Thread(target=wait) for _ in range(2)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        finished.set()
        return errors

    first, second = peers(2, peer)[0]
    assert "one call at a time" in first
    assert second == "the group is closed"


def test_connect_gives_the_open_group_and_alone_has_one_peer():
    def main():
        with atoll.connect() as group:
            with atoll.connect() as same:
                assert same is group
            with pytest.raises(ValueError, match="other options"):
                atoll.connect(name="other")
            facts = group.rank, group.size, group.slot, group.atomic(lambda: group.allreduce(5))
        with pytest.raises(atoll.Error, match="closed"):
            group.barrier()
        return facts, atoll.connect(name="again").name

    assert Process(main).result() == ((0, 1, 0, 5), "again")


@pytest.mark.parametrize(
    ("variable", "value", "error", "words"),
    [
        ("ATOLL_ENGINE", "carrier-pigeon", ValueError, "choose from stream"),
        ("ATOLL_LOG", "loud", ValueError, "ATOLL_LOG"),
        ("WORLD_SIZE", "4", atoll.Error, "there is no invite"),
    ],
)
def test_an_environment_that_cannot_work_is_an_error(variable, value, error, words):
    def main():
        os.environ[variable] = value
        with pytest.raises(error, match=words):
            atoll.connect()
        return "raised"

    assert Process(main).result() == "raised"


def test_nothing_is_bound_to_the_installed_pytorch():
    """Nothing links against it, and the package works without it."""
    for binary in (atoll._core.__file__, ATOLL):
        needed = subprocess.check_output(
            ["readelf", "--dynamic", "--dyn-syms", "--wide", binary], text=True
        )
        assert "libssl" in needed
        assert not any(name in needed for name in ("libtorch", "libc10", "_ZN3c10", "_ZN2at"))
    code = (
        "import sys; sys.modules['torch'] = None; import atoll; print(atoll.connect().allreduce(3))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "3\n"


def test_the_type_stubs_describe_the_module(tmp_path):
    made = tmp_path / "_core.pyi"
    subprocess.run(
        [sys.executable, "-m", "nanobind.stubgen", "-m", "atoll._core", "-o", made], check=True
    )
    assert made.read_text() == (ROOT / "python/atoll/_core.pyi").read_text()
