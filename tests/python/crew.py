"""Peers on one engine that stay connected, and run the functions that they are sent."""

import contextlib
import multiprocessing.connection as pipes
import os
import shutil
import socket
import subprocess
import sys
import traceback

import atoll
from harness import PATIENCE, Coordinator, Process

MPIRUN = {
    "openmpi": ["mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"],
    "mpich": ["mpirun.mpich"],
}
OPTIONS = {"shared-memory": {}, "tls": {"shared_memory": False}, "gloo": {"engine": "gloo"}}
ENGINES = [*OPTIONS, *MPIRUN]


def serve(address, *invite, **options):
    with atoll.connect(*invite, **options) as group, pipes.Client(address) as pipe:
        pipe.send(group.rank)
        while job := pipe.recv():
            try:
                pipe.send((True, job[0](group, *job[1:])))
            except BaseException:
                pipe.send((False, traceback.format_exc()))


class Crew:
    """`hosts` has each peer's test host. Ranks follow no order among those."""

    def __init__(self, engine, size, folder, hosts=None):
        self.engine, self.size, self._folder, self._hosts = engine, size, folder, hosts
        self._starts = 0
        self._pipes = []
        self._undo = contextlib.ExitStack()

    @staticmethod
    def lacks(engine):
        program = MPIRUN.get(engine, [sys.executable])[0]
        return None if shutil.which(program) else f"{program} is not installed"

    def run(self, function, *arguments):
        """Gives `function(group, *arguments)` of each peer, by rank."""
        try:
            if not self._pipes:
                self._start()
            results = {}
            for pipe in self._pipes:
                pipe.send((function, *arguments))
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                ready = pipes.wait(waiting, PATIENCE)
                assert ready, "a peer hangs"
                returned, results[ready[0]] = ready[0].recv()
                assert returned, f"rank {self._pipes.index(ready[0])} raised:\n{results[ready[0]]}"
            return [results[pipe] for pipe in self._pipes]
        except BaseException:
            self.stop()  # The others may be anywhere.
            raise

    def _start(self):
        self._starts += 1
        address = str(self._folder / f"crew{self._starts}")
        with socket.create_server(address, family=socket.AF_UNIX) as listener:
            listener.settimeout(PATIENCE)
            self._launch(address)
            joined = [pipes.Connection(listener.accept()[0].detach()) for _ in range(self.size)]
        self._pipes = sorted(joined, key=pipes.Connection.recv)

    def _launch(self, address):
        if self.engine in MPIRUN:
            command = [
                *MPIRUN[self.engine],
                "-n",
                str(self.size),
                sys.executable,
                __file__,
                address,
            ]
            launcher = self._undo.enter_context(
                subprocess.Popen(command, env={**os.environ, "ATOLL_ENGINE": "mpi"})
            )
            self._undo.callback(launcher.terminate)
            return
        places = [host.inside for host in self._hosts] if self._hosts else []
        places = places or [contextlib.nullcontext] * self.size
        listen = ["--listen", f"{self._hosts[0].address}:0"] if self._hosts else []
        coordinator = Coordinator(f"{address}-run", "--peers", self.size, "--silence", 60, *listen)
        self._undo.callback(coordinator.stop)
        with places[0]():
            coordinator.serve()
        for place in places:
            with place():
                peer = Process(lambda: serve(address, coordinator.invite, **OPTIONS[self.engine]))
            self._undo.callback(peer.kill)

    def stop(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError), pipe:
                pipe.send(None)
        self._pipes = []
        self._undo.close()


if __name__ == "__main__":
    serve(sys.argv[1])
