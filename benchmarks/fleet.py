"""Processes on test hosts that can be killed and started again, and the events that they report."""

import json
import multiprocessing
import multiprocessing.process
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests/python"))
import hosts as hosts

Event = dict[str, Any]

# Each process is forked from one that has PyTorch loaded, so that a restart takes no core for long.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["torch", "torch._dynamo", "atoll.torch"])


class Failure(Exception):
    """The run did not do what it must."""


class Reporter:
    """How a process knows its name and reports to its fleet."""

    def __init__(self, folder: Path, name: str, address: str) -> None:
        self.folder, self.name, self.address = folder, name, address

    def __call__(self, kind: str, **details: object) -> None:
        event = {"kind": kind, "name": self.name, "time": time.monotonic(), **details}
        with (self.folder / "events").open("ab", buffering=0) as file:
            file.write(json.dumps(event).encode() + b"\n")


def _main(report: Reporter, host: str, function: Callable[..., None], *arguments: object) -> None:
    hosts.move_to(host)
    with (report.folder / f"{report.name}.log").open("a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    os.environ["ATOLL_INVITE"] = str(report.folder / "run/owner.invite")
    os.environ["ATOLL_NAME"] = report.name
    function(report, *arguments)


def serve(report: Reporter, peers: int, silence: float) -> None:
    """Becomes `atoll serve`, with the invite where the fleet's peers look for it."""
    atoll = shutil.which("atoll", path=sysconfig.get_path("scripts")) or "atoll"
    options = [f"--out={report.folder / 'run'}", f"--listen={report.address}:7000"]
    os.execvp(atoll, [atoll, "serve", *options, f"--peers={peers}", f"--silence={silence}"])


class Fleet:
    """Keeps each process's log, and the events of all, in `folder`. Leaving kills what is left."""

    def __init__(self, folder: Path) -> None:
        os.environ["OMP_NUM_THREADS"] = "1"
        folder.mkdir(parents=True)
        self.folder = folder
        self.events: list[Event] = []
        self._file = (folder / "events").open("w+b")
        self._unfinished = b""
        self._plans: dict[str, tuple[Any, ...]] = {}
        self._running: dict[str, multiprocessing.process.BaseProcess] = {}

    def __enter__(self) -> "Fleet":
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self._running):
            self.kill(name)
        self._file.close()

    def start(
        self, name: str, host: hosts.Host, function: Callable[..., None], *arguments: object
    ) -> None:
        """Runs `function(reporter, *arguments)` on a host."""
        report = Reporter(self.folder, name, host.address)
        self._plans[name] = (report, host.path, function, *arguments)
        self.restart(name)

    def restart(self, name: str) -> None:
        self._running[name] = _forks.Process(target=_main, args=self._plans[name])
        self._running[name].start()

    def pid(self, name: str) -> int:
        pid = self._running[name].pid
        assert pid is not None
        return pid

    def kill(self, name: str) -> None:
        process = self._running.pop(name)
        process.kill()
        process.join()

    def ended(self, name: str) -> bool:
        return self._running[name].exitcode is not None

    def poll(self) -> list[Event]:
        """The events that are new. Raises Failure if a process has failed by itself."""
        for name, process in self._running.items():
            if process.exitcode:
                log = (self.folder / f"{name}.log").read_text().splitlines()[-20:]
                raise Failure("\n".join([f"{name} ended with status {process.exitcode}:", *log]))
        *lines, self._unfinished = (self._unfinished + self._file.read()).split(b"\n")
        new = [json.loads(line) for line in lines]
        self.events += new
        return new

    def wait_for(self, condition: Callable[[], object], what: str, seconds: float = 120) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                raise Failure(f"waited {seconds:g} s for {what}")
            time.sleep(0.05)
            self.poll()

    def pause(self, until: float) -> None:
        """Until a time of the monotonic clock."""
        time.sleep(max(until - time.monotonic(), 0))
        self.poll()
