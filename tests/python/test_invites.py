"""Who gets in."""

import base64
import contextlib
import json
import socket
import ssl
import stat
import struct
import subprocess

import numpy as np
import pytest

import atoll
from harness import PATIENCE, Event, Process, wait_for


def attempt(invite, **options):
    """Connects in another process, and gives the peer's name or its error."""

    def main():
        try:
            with atoll.connect(invite, **options) as group:
                return group.name
        except atoll.Error as error:
            return f"{type(error).__name__}: {error}"

    return Process(main).result()


def parts_of(invite):
    _, secret, address, _ = base64.urlsafe_b64decode(invite.strip()[7:]).decode().split()
    host, port = address.split(":")
    return secret, (host, int(port))


def test_secrets_are_private_and_stay_out_of_logs(serve):
    coordinator = serve()
    invite = coordinator.invite.read_text()
    assert attempt(invite) == "peer-0"
    assert {stat.S_IMODE(path.stat().st_mode) for path in coordinator.folder.iterdir()} == {0o600}
    assert parts_of(invite)[0] not in coordinator.log() and invite[7:40] not in coordinator.log()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text + "\r\n",
        lambda text: f"\n\n  {text} \t\n\n",
        lambda text: "\ufeff" + text,
        lambda text: "\r\n".join(text[i : i + 72] for i in range(0, len(text), 72)),
    ],
    ids=["crlf", "padded", "bom", "wrapped"],
)
def test_an_invite_works_as_people_save_it(serve, tmp_path, save):
    text = save(serve().invite.read_text().strip())
    (tmp_path / "copy.txt").write_bytes(text.encode())
    assert attempt(tmp_path / "copy.txt") == attempt(text) == "peer-0"


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:50] + ("A" if text[50] != "A" else "B") + text[51:], "mistyped"),
        (lambda text: text[:-9], "cut short"),
        (lambda text: text[:60] + "." + text[61:], "mistyped"),
        (lambda text: text[:60] + "/" + text[61:], "mistyped"),
        (lambda text: text[1:], "holds no invite"),
        (lambda text: f'"{text}"', "holds no invite"),
        (lambda text: text.replace("atoll1", "atoll7"), "newer version"),
    ],
)
def test_a_damaged_invite_is_refused_with_the_cause_and_never_quoted(serve, spoil, words):
    text = serve().invite.read_text().strip()
    error = attempt(spoil(text))
    assert error.startswith("Refused") and words in error
    assert text[100:120] not in error


def test_files_that_are_no_invite(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "wide").write_text("atoll1-AAAA", encoding="utf-16")
    (tmp_path / "huge").write_bytes(bytes(1 << 20))
    assert "holds no invite" in attempt(tmp_path / "empty")
    assert "UTF-8" in attempt(tmp_path / "wide")
    assert "over the limit" in attempt(tmp_path / "huge")
    assert "Is a directory" in attempt(tmp_path)
    assert "neither an invite nor the path of a file" in attempt("no-such-file")
    assert "Timeout: there is no invite at" in attempt(tmp_path / "never.invite", timeout=0.3)


def test_a_revoked_invite_and_one_for_another_run_are_refused(serve):
    coordinator = serve()
    old = coordinator.invite.read_text()
    coordinator.stop()
    assert "Timeout: cannot reach the coordinator" in attempt(old, timeout=0.3)

    coordinator.invite.unlink()
    coordinator.serve()
    assert "Refused: the coordinator does not accept this invite" in attempt(old)
    assert attempt(coordinator.invite) == "peer-0"

    coordinator.stop()
    other = serve("--listen", "{}:{}".format(*parts_of(old)[1]))
    assert "Refused: this invite is for another run" in attempt(coordinator.invite)
    assert "connected" not in other.log()


def test_peers_may_start_before_their_coordinator(serve, capfd):
    coordinator = serve("--peers", 2, later=True)
    started = [coordinator.start(lambda group: group.allreduce(1)) for _ in range(2)]
    wait_for(lambda: "waiting for `atoll serve`" in capfd.readouterr().err, "a peer to wait")
    coordinator.serve()
    assert [peer.result() for peer in started] == [2, 2]


def test_names_keep_their_slots_and_slots_can_run_out(serve):
    def slot_of(name):
        return coordinator.start(lambda group: group.slot, name=name).result()

    coordinator = serve("--slots", 2)
    assert [slot_of(name) for name in ("a", "b", "a")] == [0, 1, 0]
    coordinator.stop()
    coordinator.serve()
    assert [slot_of(name) for name in ("b", "c", "b")] == [1, 0, 1]

    coordinator.start_in_order([lambda group: Event().wait()] * 2)
    assert attempt(coordinator.invite) == "Refused: all 2 slots of the run are taken"
    assert "at most 128 bytes" in attempt(coordinator.invite, name="x" * 129)


def test_a_name_stays_text_in_the_log(serve):
    coordinator = serve()
    name = "a\n00:00:00 atoll info: forged \x1b[2J{}"
    assert attempt(coordinator.invite, name=name) == name
    assert r"a\x0a00:00:00 atoll info: forged \x1b[2J{} connected" in coordinator.log()


def frame(payload, length=None):
    return struct.pack("<IIQQQ", len(payload) if length is None else length, 1, 0, 0, 0) + payload


@pytest.fixture
def stranger(tmp_path):
    """stranger(address, data) sends data over TLS with a key of its own, and gives the answer."""
    key = tmp_path / "stranger.pem"
    request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=stranger"]
    subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.load_cert_chain(key)

    def talk(address, data):
        answer = b""
        with context.wrap_socket(socket.create_connection(address, PATIENCE)) as stream:
            assert stream.version() == "TLSv1.3"
            with contextlib.suppress(ConnectionError, ssl.SSLError):
                stream.sendall(data)
                while block := stream.recv(4096):
                    answer += block
        return answer

    talk.context = context
    return talk


def test_another_protocol_version_is_told_so(serve, stranger):
    _, address = parts_of(serve().invite.read_text())
    answer = stranger(address, frame(json.dumps({"type": "hello", "version": 99}).encode()))
    assert b"speaks protocol version 99 and the coordinator version 1" in answer


def test_strangers_and_scanners_leave_the_run_undisturbed(serve, stranger):
    scanned = Event()

    def peer(group):
        with atoll.DiLoCo(np.zeros(1), sync_every=1) as run:
            for _ in run.steps(10**9):
                run.step(run.params + 1)
                if scanned.is_set():
                    run.stop()
                assert len(run.last_round.contributors) == 2 or scanned.is_set()
        return run.last_round.number > 0

    with socket.create_server(("127.0.0.1", 0)) as probe:
        peer_address = probe.getsockname()
    coordinator = serve("--peers", 2, "--silence", 3)
    listen = "{}:{}".format(*peer_address)
    started = coordinator.start_in_order([peer], listen=listen, shared_memory=False)
    started += coordinator.start_in_order([peer], shared_memory=False)
    _, address = parts_of(coordinator.invite.read_text())

    with contextlib.ExitStack() as idle:
        for target in (address, peer_address):
            for data in (b"", b"GET / HTTP/1.0\r\n\r\n", bytes(range(256)) * 16):
                with (
                    socket.create_connection(target) as plain,
                    contextlib.suppress(ConnectionError),
                ):
                    plain.sendall(data)
            for _ in range(300):
                idle.enter_context(socket.create_connection(target))
            for data in (frame(b"", 2**32 - 1), frame(b"[" * 10_000), frame(b'{"type": "bye"}')):
                assert b"peer-0" not in stranger(target, data)
        # A greeting that is in order, from a key that is not in the roster.
        assert not stranger(peer_address, frame(b"")).strip(b"\0")
        assert attempt(coordinator.invite, name="late") == "late"

    stranger.context.maximum_version = ssl.TLSVersion.TLSv1_2
    with pytest.raises(ssl.SSLError):
        stranger(address, b"")
    scanned.set()
    assert [one.result() for one in started] == [True, True]
    assert "lost" not in coordinator.log()
