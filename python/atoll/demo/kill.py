"""`atoll demo --kill`: watches a launched run, kills peers in it, and judges how the rest end."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
import sys
from collections.abc import Iterator

# From `atoll launch`. It prefixes all that peers print, so a text sample cannot pass for these.
STARTED = re.compile(r"atoll: started (\S+) \(pid (\d+)\)")
FAILED = re.compile(r"atoll: (\S+) (was killed by \S+|exited with status \d+)")
# From train.py.
PROGRESS = re.compile(r"\[\S+\] step +(\d+)/")
SAME_BITS = re.compile(r"\[\S+\] all (\d+) peers hold the same bits")
SAVED = re.compile(r"\[\S+\] wrote model\.safetensors")


def relay(launch: "subprocess.Popen[bytes]") -> Iterator[str]:
    """Passes the process's stdout and stderr on to ours, and yields the lines of both."""
    assert launch.stdout is not None
    assert launch.stderr is not None
    with selectors.DefaultSelector() as selector:
        selector.register(launch.stdout, selectors.EVENT_READ, sys.stdout.buffer)
        selector.register(launch.stderr, selectors.EVENT_READ, sys.stderr.buffer)
        partial = dict.fromkeys(selector.get_map(), b"")
        while selector.get_map():
            for key, _ in selector.select():
                chunk = os.read(key.fd, 1 << 16)
                if not chunk:
                    selector.unregister(key.fd)
                key.data.write(chunk)
                key.data.flush()
                *lines, partial[key.fd] = (partial[key.fd] + chunk).split(b"\n")
                yield from (line.decode(errors="replace") for line in lines)


class Watcher:
    """Follows a run line by line, and kills the victims once it reports `at_step`."""

    def __init__(self, victims: list[str], at_step: int) -> None:
        self.victims = victims
        self.at_step = at_step
        self.struck = False
        self.pids: dict[str, int] = {}
        self.failures: dict[str, str] = {}
        self.agreeing = 1  # A lone survivor has nobody to compare with, and says nothing.
        self.saved = False

    def read(self, line: str) -> None:
        if match := STARTED.match(line):
            self.pids[match[1]] = int(match[2])
        elif match := FAILED.match(line):
            self.failures[match[1]] = match[2]
        elif match := SAME_BITS.match(line):
            self.agreeing = int(match[1])
        elif SAVED.match(line):
            self.saved = True
        elif (match := PROGRESS.match(line)) and not self.struck and int(match[1]) >= self.at_step:
            self.strike()

    def strike(self) -> None:
        self.struck = True
        for name in self.victims:
            if name not in self.failures:  # A dead peer's pid may belong to another process by now.
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.pids[name], signal.SIGKILL)
                    print(f"Sent SIGKILL to {name}", flush=True)

    def problem(self, survivors: int) -> str | None:
        """What went otherwise than planned, once the run is over."""
        for name, fate in self.failures.items():
            if not (self.struck and name in self.victims and fate == "was killed by SIGKILL"):
                return f"{name} {fate}, which the demo did not cause"
        if not self.saved:
            return "the run ended without a model"
        if len(self.failures) < len(self.victims) or self.agreeing > survivors:
            return "the run ended before the kill took effect; give it more --steps"
        if self.agreeing < survivors:
            return f"only {self.agreeing} of the {survivors} survivors ended with the run"
        return None


def run_and_kill(command: list[str], *, peers: int, kill: int, at_step: int) -> int:
    """Runs an `atoll launch` command, kills its last `kill` peers, and returns an exit status."""
    survivors = peers - kill
    watcher = Watcher([f"peer-{slot}" for slot in range(survivors, peers)], at_step)
    signals: list[int] = []

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as launch:

        def forward(number: int, _frame: object) -> None:
            signals.append(number)
            launch.terminate()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, forward)
        try:
            for line in relay(launch):
                watcher.read(line)
        except BaseException:
            launch.terminate()
            raise

    if signals:
        return 128 + signals[0]
    if problem := watcher.problem(survivors):
        print(f"atoll demo: {problem}", file=sys.stderr)
        return 1
    print(f"Killed {kill} of {peers} peers in mid-run; the rest finished.")
    return 0
