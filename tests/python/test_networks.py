"""Peers behind NAT, on IPv6, with several interfaces and in containers."""

import contextlib
import ctypes
import re
import socket
import ssl
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

import atoll
from harness import KILLED, PATIENCE, Barrier, Event, Process, die, wait_for
from hosts import network_or_skip

VALUES = 1 << 18
MODEL_BYTES = 4 * VALUES
ROUNDS = 4
PORT = 7000


def train(group, values=VALUES, rounds=ROUNDS, before_step=lambda step: None):
    """Each peer's step adds 1, so every round does."""
    options = {"outer_lr": 1, "outer_momentum": 0, "compression": "none"}
    with atoll.DiLoCo(np.zeros(values, "f4"), sync_every=1, **options) as run:
        for step in run.steps(rounds):
            before_step(step)
            run.step(run.params + 1)
    np.testing.assert_allclose(run.params, rounds, rtol=1e-5)
    return run.fingerprint, len(run.last_round.contributors)


def serve_on(host, serve, peers, *options, silence=3):
    with host.inside():
        return serve("--peers", peers, "--silence", silence, "--listen", f":{PORT}", *options)


def start_on(hosts, coordinator, function=train, **options):
    """Each peer is newer than those before it."""
    started = []
    for host in hosts:
        with host.inside():
            started += coordinator.start_in_order([function], **options)
    return started


def assert_all_trained(started, coordinator):
    results = [peer.result() for peer in started]
    assert results == [(results[0][0], len(started))] * len(started)
    assert "lost" not in coordinator.log()


def carried_a_model(host):
    return host.bytes_received() > MODEL_BYTES


def streams_to_coordinator():
    command = f"ss --tcp --numeric --no-header state established dport {PORT}"
    return len(subprocess.check_output(command.split(), text=True).splitlines())


@pytest.mark.parametrize("hidden", ["older", "newer"])
def test_a_peer_behind_nat_gets_a_direct_link_to_one_that_is_not(serve, hidden):
    with network_or_skip(3) as network:
        hosts = [network.behind_nat(network[1]), network[2]]
        coordinator = serve_on(network[0], serve, 2)
        started = start_on(hosts if hidden == "older" else hosts[::-1], coordinator)
        assert_all_trained(started, coordinator)
        assert not carried_a_model(network[0])


@pytest.mark.parametrize("silent", [True, False], ids=["dropping", "refusing"])
def test_peers_that_are_all_behind_nat_train_through_the_coordinator(serve, silent):
    with network_or_skip(4) as network:
        hosts = [network.behind_nat(gateway, silent=silent) for gateway in network[1:]]
        # A fall-back that waited for the silence would never come.
        coordinator = serve_on(network[0], serve, 3, silence=10 * PATIENCE)
        assert_all_trained(start_on(hosts, coordinator), coordinator)
        assert carried_a_model(network[0])


def test_a_direct_link_wins_over_a_relay_that_is_much_nearer(serve):
    def peer(group):
        result = train(group, values=100, rounds=1)
        wait_for(lambda: streams_to_coordinator() == 1, "the tunnel to close")
        group.barrier()
        return result

    with network_or_skip(2, round_trip=0.3) as network:
        coordinator = serve_on(network.router, serve, 2, silence=2)
        hosts = [network.behind_nat(network[0]), network[1]]
        assert_all_trained(start_on(hosts, coordinator, peer), coordinator)


def test_tunnels_go_through_a_reachable_peer_and_outlive_it(serve):
    def peer(group):
        group.barrier()
        wait_for(lambda: streams_to_coordinator() == 1, "the tunnel to leave the coordinator")
        group.barrier()
        result = train(group)
        if group.slot == 0:
            assert not carried_a_model(network[0])
        group.barrier()
        return result, train(group, before_step=lambda step: (group.slot, step) == (0, 2) and die())

    with network_or_skip(4) as network:
        hosts = [network[1], network.behind_nat(network[2]), network.behind_nat(network[3])]
        coordinator = serve_on(network[0], serve, 3)
        carrier, first, second = (one.result() for one in start_on(hosts, coordinator, peer))
        assert carrier == KILLED
        assert first == second and [contributors for _, contributors in first] == [3, 2]
        assert re.findall(r"lost (\S+):", coordinator.log()) == ["peer-0"]
        assert carried_a_model(network[0])


def test_tunnels_come_back_with_a_coordinator_that_restarts(serve):
    paused, killed = Barrier(3), Event()

    def peer(group):
        def wait(step):
            if step == 2:
                paused.wait(PATIENCE)
                killed.wait(PATIENCE)

        return train(group, before_step=wait)

    with network_or_skip(3) as network:
        hosts = [network.behind_nat(gateway) for gateway in network[1:]]
        coordinator = serve_on(network[0], serve, 2)
        started = start_on(hosts, coordinator, peer)
        paused.wait(PATIENCE)
        coordinator.server.kill()
        coordinator.server.wait()
        killed.set()
        with network[0].inside():
            coordinator.serve()
        assert_all_trained(started, coordinator)


def test_two_peers_that_lose_only_each_other_go_on_through_a_tunnel(serve):
    reunited = Event()

    def peer(group):
        with atoll.DiLoCo(np.zeros(100, "f4"), sync_every=1) as run:
            for step in run.steps(10**9):
                if (group.slot, step) == (0, 2):
                    network.cut(network[1], network[2])
                run.step(run.params + 1)
                if step > 2 and len(run.last_round.contributors) == 2:
                    reunited.set()
                if reunited.is_set():
                    run.stop()
        return run.last_round.number > 2

    with network_or_skip(3) as network:
        coordinator = serve_on(network[0], serve, 2, silence=2)
        assert [one.result() for one in start_on(network[1:], coordinator, peer)] == [True, True]
        assert coordinator.log().count("does not work") == 1


def memory_of(pid):
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            bounds, rights = line.split()[:2]
            start, end = (int(bound, 16) for bound in bounds.split("-"))
            if rights.startswith("rw") and end - start < 1 << 28:
                memory.seek(start)
                yield memory.read(end - start)


def test_the_relay_cannot_read_what_it_carries_and_holds_little_of_it(serve):
    marker = b"for the other end alone."
    data = np.frombuffer(marker * (1 << 21), "u1")
    sent, looked = Barrier(3), Event()

    def peer(group):
        group.barrier()
        group.send(data, to=1) if group.rank == 0 else group.recv(source=0)
        sent.wait(PATIENCE)
        looked.wait(PATIENCE)

    def peak_bytes():
        status = Path(f"/proc/{coordinator.server.pid}/status").read_text()
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    with network_or_skip(3) as network:
        hosts = [network.behind_nat(gateway) for gateway in network[1:]]
        # The receiver's wire is the narrowest, so the relay has to hold the sender back.
        narrow = "tc qdisc add dev port2 root tbf rate 400mbit burst 1m limit 2m"
        network.router.run(*narrow.split())
        coordinator = serve_on(network[0], serve, 2)
        before = peak_bytes()
        started = start_on(hosts, coordinator, peer)
        sent.wait(PATIENCE)
        assert peak_bytes() - before < 4 << 20
        regions = list(memory_of(coordinator.server.pid))
        looked.set()
        assert [one.result() for one in started] == [None, None]
        assert network[0].bytes_received() > data.size
    assert any(b"peer-1" in region for region in regions)
    assert not any(marker in region for region in regions)


@pytest.mark.parametrize("relayed", [False, True], ids=["direct", "relayed"])
def test_nobody_is_declared_dead_while_a_transfer_fills_a_slow_link(serve, relayed):
    """The model takes longer than the silence to cross, in both directions at once."""
    with network_or_skip(3, bits_per_second=10e6) as network:
        hosts = [network.behind_nat(host) if relayed else host for host in network[1:]]
        coordinator = serve_on(network[0], serve, 2, silence=2)

        def peer(group):
            values = np.full(700_000, group.rank, "f4")
            return float(group.atomic(lambda: group.allreduce(values)).mean()), group.size

        assert_all_trained(start_on(hosts, coordinator, peer), coordinator)
        assert carried_a_model(network[0]) == relayed


@pytest.mark.parametrize(
    "families", [("6", "6", "6"), ("46", "6", "46"), ("46", "4", "6")], ids="-".join
)
def test_peers_train_over_ipv6_and_beside_peers_that_have_none(serve, families):
    """The coordinator's families come first."""
    with network_or_skip(3) as network:
        for host, family in zip(network, families, strict=True):
            if "6" in family:
                network.add_ipv6(host, only=family == "6")
        coordinator = serve_on(network[0], serve, 2)
        assert_all_trained(start_on(network[1:], coordinator), coordinator)
        assert carried_a_model(network[0]) == (families[1:] == ("4", "6"))


def test_interfaces_that_lead_nowhere_do_not_get_in_the_way(serve):
    """All listen on one port, so each meets itself at the others' bridge address."""
    with network_or_skip(3) as network:
        for number, host in enumerate(network):
            host.add_interface("docker0", "172.17.0.1/16")
            # More than a peer announces, and its way out comes after them.
            for bridge in range(20):
                host.add_interface(f"bridge{bridge}", f"172.{20 + number}.{bridge}.1/24")
            network.add_ipv6(host, only=True)
            host.ip("route add default via fd00::fe dev wire onlink")
        coordinator = serve_on(network[0], serve, 2)
        assert_all_trained(start_on(network[1:], coordinator, listen=f":{PORT}"), coordinator)
        assert not carried_a_model(network[0])


def test_a_peer_that_meets_itself_at_an_address_of_its_coordinator_waits_for_it(serve):
    with network_or_skip(2) as network:
        for host in network:
            host.add_interface("docker0", "172.17.0.1/16")
        coordinator = serve_on(network[0], serve, 1)
        coordinator.stop()
        with network[1].inside(), pytest.raises(atoll.Timeout, match="it has another key"):
            atoll.connect(coordinator.invite, listen=f":{PORT}", timeout=0.3)


@pytest.mark.parametrize("setting", [None, "listen", "advertise"])
def test_peers_whose_host_name_is_loopback_take_part(serve, setting):
    def main():
        assert ctypes.CDLL(None).unshare(0x04000000) == 0  # CLONE_NEWUTS
        socket.sethostname("localhost")
        options = {setting: f"{socket.gethostname()}:{PORT}"} if setting else {}
        with atoll.connect(coordinator.invite, **options) as group:
            return train(group)

    with network_or_skip(3) as network:
        coordinator = serve_on(network[0], serve, 2)
        started = []
        for host in network[1:]:
            with host.inside():
                started.append(Process(main))
        assert_all_trained(started, coordinator)
        assert carried_a_model(network[0]) == (setting is not None)


def test_containers_with_mapped_ports_link_directly(serve, monkeypatch):
    with network_or_skip(3) as network:
        inner = [network.behind_nat(host, mapped={30_000: PORT}) for host in network]
        coordinator = serve_on(inner[0], serve, 2, "--advertise", f"{network[0].address}:30000")
        monkeypatch.setenv("ATOLL_LISTEN", f"0.0.0.0:{PORT}")
        started = []
        for gateway, container in zip(network[1:], inner[1:], strict=True):
            monkeypatch.setenv("ATOLL_ADVERTISE", f"{gateway.address}:30000")
            started += start_on([container], coordinator)
        assert_all_trained(started, coordinator)
        assert not carried_a_model(network[0])


def tunnel_frame(payload=b"", part=0):
    return struct.pack("<IIQQQ", len(payload), 9, 0, 0, part) + payload


def make_stranger(key):
    """Gives a TLS context with a key of its own, and that key's fingerprint."""
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=stranger"]
    subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)
    digest = ["openssl", "x509", "-in", key, "-noout", "-fingerprint", "-sha256"]
    fingerprint = subprocess.check_output(digest).split(b"=")[1].strip().replace(b":", b"")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(key)
    return context, fingerprint.lower()


def test_strangers_get_no_tunnel_and_a_scanner_disturbs_none(serve, tmp_path):
    linked, scanned = Event(), Event()
    (first, first_key), (second, second_key) = (make_stranger(tmp_path / name) for name in "ab")

    def peer(group):
        def wait(step):
            if step == 1:
                linked.set()
                scanned.wait(PATIENCE)

        return train(group, before_step=wait)

    def ask(context, target, request):
        stream = held.enter_context(context.wrap_socket(socket.create_connection(target, PATIENCE)))
        stream.sendall(request)
        return stream

    with network_or_skip(3) as network, contextlib.ExitStack() as held:
        hosts = [network.behind_nat(gateway) for gateway in network[1:]]
        coordinator = serve_on(network[0], serve, 2)
        started = start_on(hosts, coordinator, peer, listen=f":{PORT}")
        linked.wait(PATIENCE)
        for host in (network[0], hosts[0]):
            target = host.address, PORT
            with host.inside():
                for _ in range(300):
                    held.enter_context(socket.create_connection(target))
                with socket.create_connection(target) as plain:
                    plain.sendall(tunnel_frame(first_key))
                for request in [b"", b"\xff" * 64, *[first_key] * 80]:
                    ask(second, target, tunnel_frame(request))
                pair = [
                    ask(first, target, tunnel_frame(second_key)),
                    ask(second, target, tunnel_frame(first_key)),
                ]
            unknown = tunnel_frame(part=3)
            assert [stream.makefile("rb").read() for stream in pair] == [unknown, unknown]
        scanned.set()
        assert_all_trained(started, coordinator)
        assert carried_a_model(network[0])
