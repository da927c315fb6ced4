"""What the algorithms put on the wires between real hosts."""

from pathlib import Path

import numpy as np
import pytest

import oracle
from crew import Crew
from hosts import INTERFACE, Network, Unavailable
from oracle import ALGORITHMS, Case

BYTES = 8_000_000
PEERS_BY_HOST = [3, 1, 2]


@pytest.fixture(scope="module")
def crew(tmp_path_factory):
    try:
        network = Network(len(PEERS_BY_HOST))
    except Unavailable as reason:
        pytest.skip(str(reason))
    with network:
        hosts = [host for host, n in zip(network, PEERS_BY_HOST, strict=True) for _ in range(n)]
        made = Crew("shared-memory", len(hosts), tmp_path_factory.mktemp("crew"), hosts)
        yield made
        made.stop()


def check_cases(group, cases):
    return [oracle.check(group, case) for case in cases]


def test_every_algorithm_is_right_when_hosts_hold_different_numbers_of_peers(crew):
    arrays = (("float16", (100_001,)), ("float64", (7, 3)))
    cases = [
        Case(kind, arrays, "sum", algorithm, compression, root=root, in_place=root == 4)
        for kind in ("allreduce", "broadcast")
        for algorithm in ALGORITHMS[kind]
        for compression, root in [("none", 0), ("none", 4), ("fp16", 5)]
    ]
    first, *others = crew.run(check_cases, cases)
    assert all(digests == first for digests in others)


def bytes_sent_by_this_host():
    lines = Path("/proc/self/net/dev").read_text().splitlines()
    (line,) = [line for line in lines if line.strip().startswith(f"{INTERFACE}:")]
    return int(line.split(":")[1].split()[8])


def traffic(group, operation, options):
    """In copies of the array, counted once for each host."""
    group.barrier()
    before = bytes_sent_by_this_host()
    group.barrier()
    getattr(group, operation)(np.ones(BYTES // 4, "f4"), **options)
    group.barrier()
    return (bytes_sent_by_this_host() - before) / BYTES / group.local_size


@pytest.mark.parametrize(
    ("operation", "options", "copies"),
    [
        ("allreduce", {}, 4),
        ("allreduce", {"compression": "int8"}, 4 * 132 / 512),
        ("allreduce", {"algorithm": "direct"}, 2 * 22 / 6),
        ("broadcast", {}, 2),
    ],
)
def test_by_default_the_data_crosses_to_each_host_only_once(crew, operation, options, copies):
    """Of the 30 ordered pairs of peers, 22 are on different hosts."""
    assert copies < sum(crew.run(traffic, operation, options)) < 1.1 * copies
