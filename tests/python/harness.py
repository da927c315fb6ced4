"""Real processes for tests. Peers are forked, so that they need not import PyTorch again."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sysconfig
import time
import traceback
from pathlib import Path

import atoll

ATOLL = shutil.which("atoll", path=sysconfig.get_path("scripts")) or shutil.which("atoll")
ROOT = Path(__file__).parents[2]
PATIENCE = 120
KILLED = "killed"

_fork = multiprocessing.get_context("fork")
Event = _fork.Event
Barrier = _fork.Barrier
Value = _fork.Value


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)


class Process:
    """Runs a function. Its result must hold no tensor, which would be sent as shared memory."""

    def __init__(self, function):
        self._results, sender = _fork.Pipe(duplex=False)
        self._process = _fork.Process(target=self._main, args=(function, sender))
        self._process.start()
        sender.close()
        self.pid = self._process.pid

    @staticmethod
    def _main(function, sender):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            sender.send((True, function()))
        except BaseException:
            sender.send((False, traceback.format_exc()))

    def result(self):
        assert self._results.poll(PATIENCE), "a peer hangs"
        try:
            returned, value = self._results.recv()
        except EOFError:
            self._process.join()
            assert self._process.exitcode == -signal.SIGKILL, f"exit {self._process.exitcode}"
            return KILLED
        assert returned, f"a peer raised:\n{value}"
        return value

    def signal(self, number):
        os.kill(self.pid, number)

    def exit_code(self):
        self._process.join(PATIENCE)
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()


class Coordinator:
    """`atoll serve` on loopback, and the peers that were started for it."""

    def __init__(self, folder, *options):
        self.folder = Path(folder)
        self.invite = self.folder / "owner.invite"
        self._options = [str(option) for option in options]
        self._peers = []
        self.server = None
        self.prefix = []  # Puts the server on a test host.

    def serve(self):
        listen = [] if "--listen" in self._options else ["--listen", "127.0.0.1:0"]
        command = [*self.prefix, ATOLL, "serve", "--out", self.folder, *listen, *self._options]
        self._log = self.folder.with_suffix(".log")
        with self._log.open("w") as log:
            self.server = subprocess.Popen(command, stderr=log)
        wait_for(lambda: "to join" in self.log() or self.server.poll() is not None, "atoll serve")
        assert self.server.poll() is None, self.log()
        return self

    def log(self):
        return self._log.read_text()

    def start(self, function, may_raise=(), invite=None, **options):
        """Starts a peer that runs `function(group)`. An error that it may raise is its result."""

        def main():
            try:
                with atoll.connect(invite or self.invite, **options) as group:
                    return function(group)
            except may_raise as error:
                return str(error)

        self._peers.append(Process(main))
        return self._peers[-1]

    def start_in_order(self, functions, **options):
        """Starts peers that get the next free slots in the order given."""
        started = []
        for function in functions:
            before = self.log().count("connected, in slot")
            started.append(self.start(function, **options))
            wait_for(lambda n=before: self.log().count("connected, in slot") > n, "a peer")
        return started

    def command(self, verb, *arguments):
        """Gives what `atoll VERB FOLDER ARGUMENTS` prints."""
        command = [ATOLL, verb, self.folder, *arguments]
        return subprocess.check_output(command, text=True, timeout=PATIENCE).strip()

    def restart(self):
        """Kills the server, and starts it again in its folder."""
        self.server.kill()
        self.server.wait()
        self.serve()

    def stop(self):
        for peer in self._peers:
            peer.kill()
        if self.server is not None:
            self.server.kill()
            self.server.wait()
