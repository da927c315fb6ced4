"""Processes that import a framework once and then run many cases.

TensorFlow and JAX do not survive a fork, so the process of the tests never imports them.
"""

import ast
import importlib
import json
import os
import select
import subprocess
import sys
import traceback
from pathlib import Path

PATIENCE = 240


def cases_of(module):
    """The names of its functions that start with `check_`, found without importing it."""
    tree = ast.parse(Path(__file__).with_name(f"{module}.py").read_text())
    names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    return [name.removeprefix("check_") for name in names if name.startswith("check_")]


class Worker:
    """Calls functions by their module and name. Arguments and results are JSON."""

    def __init__(self, hidden, **environment):
        """The package `hidden` cannot be imported there."""
        self._hidden = hidden
        self._environment = environment
        self._process = None
        self._busy = False

    def start(self, module, function, *arguments):
        if self._busy:  # An earlier test has failed in the middle of a call.
            self.stop()
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, __file__, self._hidden],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | self._environment,
            )
        self._busy = True
        print(json.dumps([module, function, arguments]), file=self._process.stdin, flush=True)
        return self

    def result(self):
        assert select.select([self._process.stdout], [], [], PATIENCE)[0], "the worker hangs"
        line = self._process.stdout.readline()
        assert line, f"the worker ended with status {self._process.wait()}"
        self._busy = False
        returned, value = json.loads(line)
        assert returned, f"the worker raised:\n{value}"
        return value

    def call(self, *call):
        return self.start(*call).result()

    def stop(self):
        if self._process is not None:
            with self._process:
                self._process.kill()
        self._process, self._busy = None, False


def _serve():
    sys.modules[sys.argv[1]] = None
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        module, function, arguments = json.loads(line)
        try:
            answer = True, getattr(importlib.import_module(module), function)(*arguments)
        except BaseException:
            answer = False, traceback.format_exc()
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve()
