"""Test hosts on one machine: network namespaces around a router that can be slow, far and lossy.

    with Network(4, bits_per_second=100e6, round_trip=0.08) as network:
        a, b, *_ = network
        a.address                           # "10.0.0.1", on the interface "wire"
        a.run("ip", "address")              # a command's output
        subprocess.Popen([*a.prefix, ...])  # a command, from any process of this user
        with a.inside():                    # sockets, threads and processes made here stay on a
            Process(function)
        network.round_trip(a, b), network.bandwidth(a, b)  # what was really obtained
        network.cut(a, b)                   # or cut(a), from all others
        network.mend(a, b)
        inner = network.behind_nat(a)       # a new host, for which a is the gateway
        network.add_ipv6(b, only=True)      # b.address becomes "fd00::2"
        b.add_interface("docker0", "172.17.0.1/16")

Each host has a wire of its own to the router, with the bandwidth in each direction. Hosts share
this machine's files, processes and host name, and reach nothing but each other.

Leaving the block kills every process that is still on a host. The namespaces have no names, so
even after a crash they go with their last process.

It needs root, iproute2 and util-linux; nftables for loss and NAT; and a C++ compiler for a round
trip, which delay_line.cc adds because not every kernel has netem. Without them it raises
Unavailable.
"""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

INTERFACE = "wire"
ROUTER = "10.0.0.254"
ROUTER6 = "fd00::fe"

_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"
_PATIENCE = 30
_libc = ctypes.CDLL(None, use_errno=True)


class Unavailable(Exception):
    """This machine cannot make test hosts. The message says what it lacks."""


def _require(program: str, package: str) -> None:
    if shutil.which(program) is None:
        raise Unavailable(f"test hosts need the program {program}; install {package}")


def _enter(namespace: int) -> None:
    if _libc.setns(namespace, _CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


def move_to(path: str) -> None:
    """Puts the calling thread, for good, on the host that has this `path`."""
    with open(path) as namespace:
        _enter(namespace.fileno())


@contextlib.contextmanager
def _coming_back() -> Iterator[None]:
    with open(_OWN_NAMESPACE) as home:
        try:
            yield
        finally:
            if not os.path.samestat(os.fstat(home.fileno()), os.stat(_OWN_NAMESPACE)):
                _enter(home.fileno())


class Host:
    """One network namespace."""

    def __init__(self, address: str) -> None:
        self.address = address
        with _coming_back():
            if _libc.unshare(_CLONE_NEWNET) != 0:
                reason = os.strerror(ctypes.get_errno())
                raise Unavailable(f"making network namespaces needs root: {reason}")
            self._namespace = os.open(_OWN_NAMESPACE, os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._namespace}"
        self.prefix = ["nsenter", f"--net={self.path}"]

    @contextlib.contextmanager
    def inside(self) -> Iterator[None]:
        """Puts the calling thread on this host for a while."""
        with _coming_back():
            _enter(self._namespace)
            yield

    def run(self, *command: str | Path, stdin: str = "") -> str:
        with self.inside():
            done = subprocess.run(command, input=stdin, capture_output=True, text=True, check=False)
        if done.returncode != 0:
            raise RuntimeError(f"{' '.join(map(str, command))} failed: {done.stderr}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip", "-batch", "-", stdin="\n".join(commands))

    def sysctl(self, name: str, value: object) -> None:
        """Sets net.NAME, such as "ipv4.tcp_wmem", on this host alone."""
        with self.inside():
            Path("/proc/sys/net", *name.split(".")).write_text(str(value))

    def add_interface(self, name: str, address: str) -> None:
        """One that leads nowhere, as a container bridge does. `address` has a prefix length."""
        self.ip(f"link add {name} up type bridge", f"address add {address} dev {name}")

    def bytes_received(self) -> int:
        """On its wire, so far."""
        (link,) = json.loads(self.run("ip", "-json", "-statistics", "link", "show", INTERFACE))
        return int(link["stats64"]["rx"]["bytes"])

    def close(self) -> None:
        own = os.fstat(self._namespace)
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.path.samestat(own, (process / "ns/net").stat()):
                    os.kill(int(process.name), signal.SIGKILL)
        os.close(self._namespace)


class Network:
    """`count` hosts, as a sequence.

    `bits_per_second` counts Ethernet frames, so TCP carries 95.6% of it. A wire queues one round
    trip of traffic, and at least 20 ms. `round_trip` is added between any two hosts, in seconds.
    `loss` is the share of packets that the router drops. `congestion` names the hosts' default TCP
    congestion control, in place of this machine's; "lock cubic" also forbids any other.
    """

    def __init__(
        self,
        count: int,
        *,
        bits_per_second: float | None = None,
        round_trip: float = 0,
        loss: float = 0,
        congestion: str | None = None,
    ) -> None:
        if not 0 < count < 254:
            raise ValueError(f"a network has 1 to 253 hosts, not {count}")
        _require("ip", "iproute2")
        _require("nsenter", "util-linux")
        with contextlib.ExitStack() as undo:
            self.router = undo.enter_context(contextlib.closing(Host(ROUTER)))
            self.router.ip("link set lo up", f"address add {ROUTER}/32 dev lo")
            self.router.sysctl("ipv4.ip_forward", 1)
            for scope in ("all", "default"):
                self.router.sysctl(f"ipv4.conf.{scope}.rp_filter", 0)
            self._hosts = [
                undo.enter_context(contextlib.closing(Host(f"10.0.0.{number + 1}")))
                for number in range(count)
            ]
            for number, host in enumerate(self._hosts):
                self._plug(host, f"port{number}", congestion)
                if bits_per_second is not None:
                    for end, device in ((host, INTERFACE), (self.router, f"port{number}")):
                        _shape(end, device, bits_per_second, max(round_trip, 0.02))
            if round_trip > 0:
                self._delay(round_trip / 2, undo)
            if loss > 0:
                self._lose(loss)
            self._undo = undo.pop_all()

    def __enter__(self) -> "Network":
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def __len__(self) -> int:
        return len(self._hosts)

    def __iter__(self) -> Iterator[Host]:
        return iter(self._hosts)

    def __getitem__(self, number: int) -> Host:
        return self._hosts[number]

    def cut(self, a: Host, b: Host | None = None) -> None:
        """Silently drops what passes between two hosts, or between one and all others."""
        self._blackhole("add", a, b)

    def mend(self, a: Host, b: Host | None = None) -> None:
        """Undoes the cut that had these arguments."""
        self._blackhole("delete", a, b)

    def behind_nat(
        self, gateway: Host, *, silent: bool = True, mapped: dict[int, int] | None = None
    ) -> Host:
        """Makes a host with a private address, whose calls go out under the gateway's.

        `mapped` leads from ports of the gateway to ports of the new host, as for a container. A
        call to another site's private address is dropped if `silent`, and else refused.
        """
        _require("nft", "nftables")
        site = f"192.168.{self._hosts.index(gateway)}"
        host = self._undo.enter_context(contextlib.closing(Host(f"{site}.2")))
        gateway.sysctl("ipv4.ip_forward", 1)
        gateway.ip(
            f"link add inside up type veth peer {INTERFACE} netns {host.path}",
            f"address add {site}.1/24 dev inside",
            f"route add {'blackhole' if silent else 'unreachable'} default",
        )
        host.ip(
            "link set lo up",
            f"address add {host.address}/24 dev {INTERFACE}",
            f"link set {INTERFACE} up",
            f"route add default via {site}.1",
        )
        ports = "\n".join(
            f"ip daddr {gateway.address} tcp dport {outer} dnat to {host.address}:{inner}"
            for outer, inner in (mapped or {}).items()
        )
        rules = f"""table ip nat {{
            chain arriving {{
                type nat hook prerouting priority dstnat
                {ports}
            }}
            chain leaving {{
                type nat hook postrouting priority srcnat
                ip saddr {site}.0/24 masquerade
            }}
        }}"""
        gateway.run("nft", "--file", "-", stdin=rules)
        return host

    def add_ipv6(self, host: Host, *, only: bool = False) -> None:
        """Gives a host an IPv6 address, to which no cut, delay or loss applies."""
        if not Path("/proc/net/if_inet6").exists():
            raise Unavailable("this kernel has no IPv6")
        number = self._hosts.index(host)
        address = f"fd00::{number + 1:x}"
        self.router.sysctl("ipv6.conf.all.forwarding", 1)
        self.router.ip(
            f"address add {ROUTER6}/128 dev port{number} nodad",
            # Without one, it would not look for its neighbor until its own has been checked.
            f"address add fe80::fe/64 dev port{number} nodad",
            f"route add {address} dev port{number}",
        )
        host.ip(
            f"address add {address}/128 dev {INTERFACE} nodad",
            f"route add fd00::/64 via {ROUTER6} dev {INTERFACE} onlink",
        )
        if only:
            host.ip(f"address delete {host.address}/24 dev {INTERFACE}")
            host.address = address

    def round_trip(self, a: Host, b: Host) -> float:
        """The median time in seconds for a byte to go there and back."""
        times = []
        with _connected(a, b) as (near, far):
            for _ in range(5):
                start = time.perf_counter()
                near.sendall(b"?")
                far.sendall(far.recv(1))
                near.recv(1)
                times.append(time.perf_counter() - start)
        return statistics.median(times)

    def bandwidth(self, a: Host, b: Host, seconds: float = 2) -> float:
        """The bits a second that one TCP stream carries from a to b, in the last half of a run."""
        with _connected(a, b) as (near, far):

            def send() -> None:
                block = bytes(1 << 20)
                with contextlib.suppress(OSError):
                    while True:
                        near.sendall(block)

            def receive() -> float:
                room, total, start = bytearray(1 << 20), 0, time.perf_counter()
                while (elapsed := time.perf_counter() - start) < seconds / 2:
                    total += far.recv_into(room)
                return 8 * total / elapsed

            sender = threading.Thread(target=send)
            sender.start()
            try:
                receive()
                return receive()
            finally:
                near.shutdown(socket.SHUT_RDWR)
                sender.join()

    def _plug(self, host: Host, port: str, congestion: str | None) -> None:
        self.router.ip(
            f"link add {port} type veth peer {INTERFACE} netns {host.path}",
            f"link set {port} up",
            f"route add {host.address} dev {port}",
        )
        control = f" congctl {congestion}" if congestion else ""
        host.ip(
            "link set lo up",
            f"address add {host.address}/24 dev {INTERFACE} noprefixroute",
            f"link set {INTERFACE} up",
            f"route add 10.0.0.0/24 via {ROUTER} dev {INTERFACE} onlink{control}",
        )

    def _delay(self, seconds: float, undo: contextlib.ExitStack) -> None:
        _require("c++", "g++")
        if not os.access("/dev/net/tun", os.R_OK | os.W_OK):
            raise Unavailable("a delay between test hosts needs /dev/net/tun")
        program = Path(undo.enter_context(tempfile.TemporaryDirectory()), "delay_line")
        source = Path(__file__).with_name("delay_line.cc")
        subprocess.run(["c++", "-std=c++17", "-O1", "-o", program, source], check=True)
        command = [str(program), "delay", str(round(seconds * 1e6))]
        with self.router.inside():
            line = undo.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        undo.callback(line.kill)
        if line.stdout is None or not line.stdout.readline():
            raise Unavailable("a delay between test hosts needs a tun device")
        # What comes from a host goes into the line, and what comes out of it goes on to a host.
        self.router.ip(
            "link set delay txqueuelen 10000 up",
            "route add default dev delay table 1",
            *(f"rule add priority 2 iif port{number} table 1" for number in range(len(self))),
        )

    def _lose(self, share: float) -> None:
        _require("nft", "nftables")
        for host in self:  # Otherwise a whole burst is one packet.
            host.ip(f"link set {INTERFACE} gso_max_segs 1")
        rules = f"""table ip loss {{
            chain forward {{
                type filter hook forward priority 0
                oifname "port*" numgen random mod 1000000 < {round(share * 1e6)} drop
            }}
        }}"""
        self.router.run("nft", "--file", "-", stdin=rules)

    def _blackhole(self, verb: str, a: Host, b: Host | None) -> None:
        ends = a.address, b.address if b else "all"
        rule = "rule {} priority 1 from {} to {} blackhole"
        self.router.ip(rule.format(verb, *ends), rule.format(verb, *reversed(ends)))


def network_or_skip(count: int, **options: Any) -> Network:
    """For tests: skips the test on a machine that cannot make the network."""
    import pytest

    try:
        return Network(count, **options)
    except Unavailable as error:
        pytest.skip(str(error))


def _shape(host: Host, device: str, bits_per_second: float, queue_seconds: float) -> None:
    # The burst makes up for timers that fire late on a busy machine.
    burst = max(round(bits_per_second / 8 * 0.002), 4000)
    limit = max(round(bits_per_second / 8 * queue_seconds), 64_000)
    shape = f"tbf rate {bits_per_second:.0f}bit burst {burst} limit {limit}"
    host.run("tc", "qdisc", "add", "dev", device, "root", *shape.split())


@contextlib.contextmanager
def _connected(a: Host, b: Host) -> Iterator[tuple[socket.socket, socket.socket]]:
    with contextlib.ExitStack() as sockets:
        with b.inside():
            server = sockets.enter_context(socket.create_server((b.address, 0)))
        with a.inside():
            near = sockets.enter_context(socket.create_connection(server.getsockname(), _PATIENCE))
        server.settimeout(_PATIENCE)
        far = sockets.enter_context(server.accept()[0])
        far.settimeout(_PATIENCE)
        yield near, far
