"""Peers on test hosts that are far apart, and the test hosts themselves."""

import re
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np
import pytest

import atoll
from harness import Barrier, Process
from hosts import network_or_skip


def run_on(network, serve, function, silence=10):
    """Gives the result of function(group) on each host. The coordinator is on the first."""
    with network[0].inside():
        listen = f"{network[0].address}:7000"
        coordinator = serve("--peers", len(network), "--silence", silence, "--listen", listen)
    started = []
    for host in network:
        with host.inside():
            started += coordinator.start_in_order([function], may_raise=atoll.Error)
    return [peer.result() for peer in started]


def data_streams():
    """What `ss` says of each TCP stream of this host that leads to a peer."""
    command = "ss --tcp --info --numeric --oneline --no-header not ( sport 7000 or dport 7000 )"
    return subprocess.check_output(command.split(), text=True).splitlines()


def sum_and_look(group, values=1 << 20, times=3):
    pattern = np.arange(values, dtype="f4") % 4099
    for turn in range(times):
        total = group.allreduce(pattern + group.rank + turn)
        np.testing.assert_array_equal(total, group.size * (pattern + turn) + sum(range(group.size)))
    streams = data_streams()
    group.barrier()
    return streams


def bytes_sent(stream):
    return int(re.search(r"bytes_sent:(\d+)", stream)[1])


def test_a_long_link_spreads_over_streams_when_one_has_too_small_a_buffer(serve):
    with network_or_skip(2, round_trip=0.02) as network:
        for host in network:
            host.sysctl("ipv4.tcp_wmem", "4096 16384 131072")
        for streams in run_on(network, serve, sum_and_look):
            sent = [bytes_sent(stream) for stream in streams]
            assert len(sent) == 8
            assert max(sent) < sum(sent) / 2


def require_control(name):
    if name not in Path("/proc/sys/net/ipv4/tcp_available_congestion_control").read_text():
        pytest.skip(f"this kernel has not loaded the congestion control {name}")


@pytest.mark.parametrize("default", ["reno", "bbr"])
def test_a_short_link_has_one_stream_and_no_bbr(serve, default):
    require_control(default)
    with network_or_skip(2, congestion=default) as network:
        for [stream] in run_on(network, serve, sum_and_look):
            assert " reno " in stream or (default == "bbr" and " cubic " in stream)


@pytest.mark.parametrize(("default", "used"), [("reno", "bbr"), ("lock reno", "reno")])
def test_sums_are_right_on_a_lossy_link_with_bbr_where_it_is_allowed(serve, default, used):
    require_control(used)
    link = {"bits_per_second": 100e6, "round_trip": 0.01, "loss": 0.01}
    with network_or_skip(3, congestion=default, **link) as network:
        for streams in run_on(network, serve, lambda group: sum_and_look(group, 1 << 19)):
            # One that lost a packet of its handshake may not be open yet.
            busy = [one for one in streams if "bytes_sent" in one and bytes_sent(one) > 16_000]
            assert len(busy) >= 2 and all(f" {used} " in stream for stream in busy), streams
            assert any("bytes_retrans" in stream for stream in streams)


def test_a_cut_between_far_peers_removes_one_and_the_others_go_on(serve):
    with network_or_skip(3, round_trip=0.02) as network:
        together = Barrier(3)

        def peer(group):
            sum_and_look(group, times=1)
            if together.wait() == 0:
                network.cut(network[1], network[2])
            together.wait()
            return float(group.atomic(lambda: group.allreduce(np.ones(1 << 18, "f4")))[-1])

        first, *others = run_on(network, serve, peer, silence=3)
    assert first == 2
    assert others.count(2) == 1


def test_hosts_are_no_nearer_and_no_faster_than_asked():
    with network_or_skip(2, bits_per_second=20e6, round_trip=0.03) as network:
        assert network.round_trip(*network) > 0.029
        assert 0 < network.bandwidth(*network, seconds=1) < 25e6


def test_a_cut_drops_packets_until_it_is_mended():
    with network_or_skip(3) as network:
        a, b, c = network
        with b.inside():
            receiver = socket.socket(type=socket.SOCK_DGRAM)

        def send(host, text):
            with host.inside(), socket.socket(type=socket.SOCK_DGRAM) as sender:
                sender.sendto(text, (b.address, 7000))

        with receiver:
            receiver.bind((b.address, 7000))
            receiver.settimeout(30)
            network.round_trip(a, b)  # Otherwise a packet could wait for ARP until the mend.
            network.cut(a, b)
            send(a, b"cut")
            send(c, b"beside")
            assert receiver.recv(10) == b"beside"
            network.mend(a, b)
            send(a, b"mended")
            assert receiver.recv(10) == b"mended"


def test_what_still_runs_on_a_host_ends_with_the_network():
    with network_or_skip(1) as network, network[0].inside():
        left = Process(signal.pause)
    assert left.result() == "killed"
