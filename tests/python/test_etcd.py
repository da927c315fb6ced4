"""Standby coordinators on a real etcd of three members."""

import contextlib
import json
import signal
import socket
import subprocess
import time

import numpy as np
import pytest

import atoll
from etcd import Etcd
from harness import ATOLL, PATIENCE, Value, wait_for

LEADING = "leading the run"
STOPPED = "stopped leading"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.closing(Etcd(tmp_path_factory.mktemp("etcd"))) as cluster:
        yield cluster


@pytest.fixture
def etcd(cluster):
    return cluster.start()


@pytest.fixture
def prefix(tmp_path):
    """The tests share one etcd, as runs may."""
    return f"/{tmp_path.name}"


@pytest.fixture
def coordinator(serve, etcd, prefix):
    def start(silence=3, first=0):
        options = ["--etcd-prefix", prefix, "--silence", silence]
        return serve(*etcd.options(first), *options, "--peers", 2)

    return start


class Training:
    """Two peers whose rounds each add exactly 1 to the model, until they are told to end."""

    def __init__(self, coordinator):
        self._rounds = [Value("i", 0), Value("i", 0)]
        self._last = Value("i", 10**6)
        self._peers = [coordinator.start(self._train) for _ in self._rounds]
        self.goes_on()

    def _train(self, group):
        history = []

        def on_round(run):
            last = run.last_round
            history.append((last.number, run.fingerprint, len(last.contributors)))
            self._rounds[group.slot].value = last.number

        options = {"outer_lr": 1, "outer_momentum": 0, "compression": "none"}
        with atoll.DiLoCo(
            np.zeros(5, np.float32), sync_every=1, on_round=on_round, **options
        ) as run:
            x = run.params
            for _ in run.steps(10**6):
                time.sleep(0.02)
                x = run.step(x + 0.5 + run.slot)
                if run.last_round.number >= self._last.value:
                    break
        return history, run.params.tolist()

    def goes_on(self):
        goal = max(one.value for one in self._rounds) + 3
        wait_for(lambda: min(one.value for one in self._rounds) >= goal, "more rounds")

    def ends_well(self):
        self.goes_on()
        self._last.value = max(one.value for one in self._rounds) + 20
        (history, model), other = (peer.result() for peer in self._peers)
        assert other == (history, model)
        assert [(n, peers) for n, _, peers in history] == [(n + 1, 2) for n in range(len(history))]
        assert model == [len(history)] * 5


def leads(coordinator, times=1):
    wait_for(lambda: coordinator.log().count(LEADING) >= times, "a coordinator to take over")


def answers(coordinator):
    port = int((coordinator.folder / "standby.port").read_text())
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_a_standby_takes_over_from_a_killed_leader_and_hands_back_on_sigterm(coordinator):
    first = coordinator()
    # These peers hear of the standby from the leader, since their invite is older.
    training = Training(first)
    before = first.invite.read_text()
    second = coordinator()
    wait_for(lambda: first.invite.read_text() != before, "the standby to be in the invite")
    training.goes_on()
    assert answers(first) and not answers(second)

    first.server.kill()
    leads(second)
    training.goes_on()
    first.serve()
    assert "standing by" in first.log() and not answers(first)
    second.server.terminate()
    assert second.server.wait(PATIENCE) == 0
    leads(first)
    training.ends_well()
    assert sorted(path.name for path in second.folder.iterdir()) == ["owner.invite", "standby.port"]
    assert second.invite.stat().st_mode & 0o777 == 0o600


def test_a_leader_that_was_frozen_stands_by_when_it_wakes(coordinator):
    first, second = coordinator(), coordinator()
    training = Training(second)
    first.server.send_signal(signal.SIGSTOP)
    leads(second)
    training.goes_on()
    first.server.send_signal(signal.SIGCONT)
    wait_for(lambda: "standing by" in first.log(), "the old leader to stand by")
    assert STOPPED in first.log() and not answers(first)
    training.ends_well()


def test_etcd_refuses_the_write_of_a_leader_that_does_not_know_it_was_deposed(
    coordinator, etcd, prefix
):
    # It would not look at its lease again for a minute.
    first = coordinator(silence=300)
    Training(first).ends_well()
    wait_for(lambda: first.log().count(" left") == 2, "the peers to leave")
    etcd.put(f"{prefix}/leader", "another")
    ledger = etcd.get(f"{prefix}/files/ledger.json")
    assert json.loads(ledger)["runs"][0]["round"] > 0

    late = first.start(lambda group: "admitted", atoll.Timeout, name="late", timeout=1)
    wait_for(lambda: "standing by" in first.log(), "the old leader to stand by")
    assert "etcd refused its write" in first.log()
    assert etcd.get(f"{prefix}/files/ledger.json") == ledger
    assert "coordinator" in late.result()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_losing_the_leader_of_etcd_costs_no_takeover(coordinator, etcd, fault):
    victim = etcd.leader()
    first = coordinator(silence=20, first=victim)
    training = Training(first)
    etcd.members[victim].send_signal(fault)
    try:
        training.ends_well()
    finally:
        etcd.kill(victim)
    assert STOPPED not in first.log()


def test_a_run_waits_while_etcd_has_no_majority(coordinator, etcd):
    first = coordinator()
    training = Training(first)
    etcd.kill(0)
    etcd.kill(1)
    wait_for(lambda: STOPPED in first.log() and not answers(first), "the leader to stop")
    assert "cannot use etcd" in first.log()
    etcd.start()
    leads(first, times=2)
    training.ends_well()


def refusal(tmp_path, *options):
    command = [
        ATOLL,
        "serve",
        "--out",
        tmp_path / "run",
        "--listen",
        "127.0.0.1:0",
        "--silence",
        "1",
    ]
    done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode in (1, 2)
    return done.stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("/ca.pem", "/other-ca.pem", "its certificate is not trusted"),
        ("127.0.0.1", "localhost", "not trusted: hostname mismatch"),
        ("/client.", "/other-ca.", "--etcd-cert and --etcd-key"),
        ("/client.key", "/ca.key", "cannot use --etcd-key"),
        ("/ca.pem", "/missing.pem", "missing.pem: No such file"),
        ("https:", "http:", "have no effect without https://"),
    ],
)
def test_wrong_tls_settings_are_named(etcd, tmp_path, old, new, words):
    assert words in refusal(tmp_path, *(word.replace(old, new) for word in etcd.options()))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        # These are refused before any connection, and no host can have that name.
        ("--etcd http://etcd.invalid:2379", "in the clear"),
        ("--etcd https://127.0.0.1:1,http://etcd.invalid", "in the clear"),
        ("--etcd etcd.invalid:2379", "write https://HOST:PORT"),
        ("--etcd https://etcd.invalid,", "write https://HOST:PORT"),
        ("--etcd https://etcd.invalid:2379/v3", "write HOST:PORT"),
        ("--etcd https://me:secret@etcd.invalid", "takes no user or password"),
        ("--etcd https://etcd.invalid --etcd-cert a", "requires --etcd-key"),
        ("--etcd-prefix /a", "requires --etcd"),
    ],
)
def test_bad_options_are_named(tmp_path, options, words):
    error = refusal(tmp_path, *options.split())
    assert words in error and "secret" not in error
    assert not (tmp_path / "run").exists()


def test_plain_http_works_on_loopback_and_a_folder_keeps_to_its_kind_of_run(serve, tmp_path):
    with contextlib.closing(Etcd(tmp_path, count=1, tls=False)) as etcd:
        assert f"{etcd.urls[0]}: cannot connect" in refusal(tmp_path, *etcd.options())
        assert "belongs to a run that is in etcd" in refusal(tmp_path)
        etcd.start()
        assert serve(*etcd.options()).start(lambda group: group.size).result() == 1

        plain = serve()
        plain.stop()
        command = [ATOLL, "serve", "--out", plain.folder, *etcd.options()]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
        assert "holds a run that is not in etcd" in done.stderr
