"""Two network namespaces that the test makes, joined by a veth pair and nothing else."""

import ctypes
import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import atoll
from harness import ATOLL, PATIENCE, ROOT, Event, Process, wait_for


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def enter(host):
    with open(f"/run/netns/{host}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


@pytest.fixture
def hosts():
    names = [f"atoll-{os.getpid()}-{side}" for side in "ab"]
    try:
        ip("netns", "add", names[0])
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"making network namespaces needs root and iproute2: {error}")
    try:
        ip("netns", "add", names[1])
        ip("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", names[1])
        for number, name in enumerate(names, start=1):
            ip("-n", name, "address", "add", f"10.0.0.{number}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@pytest.fixture
def invite(hosts, tmp_path):
    """Of a coordinator on the first host, with no address given."""
    command = [ATOLL, "serve", "--out", tmp_path / "run", "--peers", "3", "--silence", "3"]
    with subprocess.Popen(["ip", "netns", "exec", hosts[0], *command]) as server:
        wait_for((tmp_path / "run/owner.invite").exists, "the invite")
        yield tmp_path / "run/owner.invite"
        server.kill()


def start_on(host, invite, function):
    def main():
        enter(host)
        with atoll.connect(invite) as group:
            return function(group)

    return Process(main)


def test_the_example_trains_across_hosts_with_only_an_invite(hosts, invite):
    started = [
        subprocess.Popen(
            ["ip", "netns", "exec", host, sys.executable, ROOT / "examples/train.py"],
            env={**os.environ, "ATOLL_INVITE": str(invite), "ATOLL_NAME": name},
            stdout=subprocess.PIPE,
            text=True,
        )
        for name, host in zip("xyz", [hosts[0], hosts[1], hosts[1]], strict=True)
    ]
    try:
        lines = [peer.communicate(timeout=PATIENCE)[0] for peer in started]
    finally:
        for peer in started:
            peer.kill()
    assert lines == lines[:1] * 3
    assert all(f"'{name}'" in lines[0] for name in "xyz")


def test_nothing_crosses_the_wire_in_the_clear(hosts, invite):
    marker = b"in the clear"
    listening, done = Event(), Event()

    def sniff():
        enter(hosts[0])
        captured = bytearray()
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
            tap.bind(("wire", 0))
            tap.settimeout(0.2)
            listening.set()
            while True:
                try:
                    captured += tap.recv(1 << 17)
                except TimeoutError:
                    if done.is_set():
                        return bytes(captured)

    def peer(group):
        data = np.frombuffer(marker * 2000, "u1")
        assert group.allgather(data).tobytes() == marker * 6000
        return group.local_size

    sniffer = Process(sniff)
    listening.wait()
    started = [start_on(host, invite, peer) for host in (hosts[0], hosts[1], hosts[1])]
    try:
        assert [one.result() for one in started] == [1, 2, 2]
    finally:
        done.set()
        for one in started:
            one.kill()
    captured = sniffer.result()
    assert len(captured) > 2000 * len(marker)
    assert not any(text in captured for text in (marker, b"secret", b"peer-1"))


def test_a_cut_wire_leaves_one_history(hosts, invite):
    """The peers beside the coordinator go on, and the one that is cut off raises."""

    def peer(group):
        try:
            with atoll.DiLoCo(np.zeros(100_000), sync_every=1) as run:
                for step in run.steps(6):
                    if step == 3 and group.local_size == 1:
                        ip("link", "set", "wire", "down")
                    run.step(run.params + 1)
        except atoll.Timeout as error:
            return str(error)
        return run.fingerprint, run.last_round.number, len(run.last_round.contributors)

    started = [start_on(host, invite, peer) for host in (hosts[0], hosts[0], hosts[1])]
    try:
        first, second, cut_off = (one.result() for one in started)
    finally:
        for one in started:
            one.kill()
    assert first == second and first[1:] == (6, 2)
    assert cut_off == "lost the coordinator: it was silent for 3 s"
