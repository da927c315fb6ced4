"""Peers on two test hosts, which share no memory and no loopback."""

import os
import socket
import subprocess
import sys

import numpy as np
import pytest

import atoll
from harness import ATOLL, PATIENCE, ROOT, Event, Process, wait_for
from hosts import INTERFACE, network_or_skip


@pytest.fixture
def hosts():
    with network_or_skip(2) as network:
        yield network


@pytest.fixture
def invite(hosts, tmp_path):
    """Of a coordinator on the first host, with no address given."""
    command = [ATOLL, "serve", "--out", tmp_path / "run", "--peers", "3", "--silence", "3"]
    with subprocess.Popen([*hosts[0].prefix, *command]) as server:
        wait_for((tmp_path / "run/owner.invite").exists, "the invite")
        yield tmp_path / "run/owner.invite"
        server.kill()


def start_on(host, invite, function, **options):
    def main():
        with atoll.connect(invite, **options) as group:
            return function(group)

    with host.inside():
        return Process(main)


def test_the_example_trains_across_hosts_with_only_an_invite(hosts, invite):
    started = [
        subprocess.Popen(
            [*host.prefix, sys.executable, ROOT / "examples/train.py"],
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
        captured = bytearray()
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)) as tap:
            tap.bind((INTERFACE, 0))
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

    with hosts[0].inside():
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
                        hosts.cut(hosts[1])
                    run.step(run.params + 1)
        except atoll.Timeout as error:
            return str(error)
        return run.fingerprint, run.last_round.number, len(run.last_round.contributors)

    started = [start_on(host, invite, peer, timeout=2) for host in (hosts[0], hosts[0], hosts[1])]
    try:
        first, second, cut_off = (one.result() for one in started)
    finally:
        for one in started:
            one.kill()
    assert first == second and first[1:] == (6, 2)
    assert cut_off.startswith("lost the coordinator (")
