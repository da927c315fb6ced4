"""Peers that train until they are told to end, and a journal of the rounds that they saw."""

import json
import mmap
import time

import numpy as np

import atoll
from harness import wait_for

MEAN = {"compression": "none", "outer_lr": 1, "outer_momentum": 0}


class Flag:
    """Shared with forked children. Unlike an Event it has no lock, which a peer that is killed or
    frozen as it looks would keep."""

    def __init__(self):
        self._byte = mmap.mmap(-1, 1)

    def set(self):
        self._byte[0] = 1

    def clear(self):
        self._byte[0] = 0

    def is_set(self):
        return self._byte[0] == 1


class Journal:
    """Slot k adds 2**k at each step. So with a plain mean, a round's result says whose work is in
    it, and that none of it is stale."""

    def __init__(self, path):
        self._path = path
        self._path.touch()
        self.end = Flag()

    def train(
        self,
        group,
        *,
        steps=10**9,
        size=3,
        pause=0.005,
        before_step=lambda run, step: None,
        **options,
    ):
        """Gives the final bits."""
        taken = 0

        def on_round(run):
            nonlocal taken
            last = run.last_round
            entry = {
                **vars(last),
                "name": group.name,
                "slot": group.slot,
                "size": group.size,
                "taken": taken,
                "value": float(run.params[-1]),
                "fingerprint": run.fingerprint,
            }
            taken = 0
            with self._path.open("a") as file:
                file.write(json.dumps(entry) + "\n")

        options = {"sync_every": 2, **MEAN, "on_round": on_round, **options}
        with atoll.DiLoCo(np.zeros(size), **options) as run:
            for step in run.steps(steps):
                if self.end.is_set():
                    break
                time.sleep(pause)
                run.params += 2**group.slot
                before_step(run, step)
                taken += 1
                run.step(run.params)
        return run.params.tobytes()

    def entries(self):
        return [json.loads(line) for line in self._path.read_text().split("\n")[:-1]]

    def rounds(self):
        return [one for _, one in sorted({e["number"]: e for e in self.entries()}.items())]

    def await_round_of(self, *names):
        """Waits for a round, later than any so far, with exactly these contributors."""
        start = max((one["number"] for one in self.entries()), default=0) + 1

        def matches():
            return [
                one
                for one in self.entries()
                if one["number"] > start and sorted(one["contributors"]) == sorted(names)
            ]

        wait_for(matches, f"a round of {names}")
        return matches()[0]

    def check_one_history(self, mean=True):
        """Each round was committed once, on the last, and all who saw it hold the same bits."""
        entries = self.entries()
        value = 0
        for number, one in enumerate(self.rounds(), 1):
            assert one["number"] == number
            seen = {e["name"]: e for e in entries if e["number"] == number}
            assert {e["fingerprint"] for e in seen.values()} == {one["fingerprint"]}
            # A contributor that was lost just after its vote cannot say how many steps it took.
            if mean and one["contributors"] and all(name in seen for name in one["contributors"]):
                work = [
                    seen[name]["taken"] * 2 ** seen[name]["slot"] for name in one["contributors"]
                ]
                np.testing.assert_allclose(one["value"], value + np.mean(work), rtol=1e-6)
            value = one["value"]
