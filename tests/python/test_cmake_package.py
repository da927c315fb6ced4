"""The installed C++ package, as a project outside the checkout uses it."""

import os
import re
import shutil
import subprocess

from harness import ROOT

DATA = ["--data", "/usr/share/datasets/fashion-mnist", "--steps", "600"]


def test_the_example_builds_against_it_and_trains_with_no_python(tmp_path):
    def run(*command, status=0, **variables):
        bare = {"PATH": os.defpath, **variables}
        done = subprocess.run(command, capture_output=True, text=True, timeout=280, env=bare)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    cmake, build, prefix = shutil.which("cmake"), tmp_path / "build", tmp_path / "prefix"
    run(cmake, "--install", ROOT / "build/dev", "--component", "cpp", "--prefix", tmp_path / "old")
    (tmp_path / "old").rename(prefix)
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT) not in file.read_text()
    source = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source")
    run(cmake, source, "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}", "-DCMAKE_CXX_FLAGS=-O2")
    run(cmake, "--build", build)
    program, fashion = prefix / "bin/atoll", build / "fashion"

    def train(*options, peers, status=0):
        output = run(program, "launch", "-n", "3", fashion, *DATA, *options, status=status)
        ends = re.findall(r"accuracy (\S+), model (\w+)", output)
        assert len(ends) == peers and len(set(ends)) == 1, output
        assert float(ends[0][0]) > 0.7, output
        return output

    assert "rejected peer-2" in train("--defense", "zeno", "--faulty", "2", peers=3)
    train("--strategy", "gossip", "--kill", "1", peers=2, status=1)

    # The gloo engine is a module, and it needs a coordinator even for one peer.
    real = program.rename(program.with_name("real"))
    program.write_text(f'#!/bin/sh\ntouch {tmp_path}/ran\nexec {real} "$@"\n')
    program.chmod(0o755)
    assert "accuracy" in run(fashion, *DATA, ATOLL_ENGINE="gloo")
    assert (tmp_path / "ran").exists()
