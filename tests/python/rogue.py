"""A guest written from the protocol alone, which sends whatever a test tells it to."""

import base64
import contextlib
import json
import socket
import ssl
import struct
import subprocess
import threading

from harness import PATIENCE

HEADER = struct.Struct("<IIQQQ")
HEARTBEAT, TEXT, MESSAGE, STATE = 0, 1, 4, 5
WANTS_PIECE, WANTS_RESULT, WANTS_SUMMARY, WANTS_FROZEN, HOLDS, BAD_UPDATE, UPDATE = range(7)
NOWHERE = {"view": 0, "sequence": 0, "with": []}

_FLAGS = (
    "follows usable on_device island has_work full leaving unsure patient stopped urgent ripe "
    "draining"
)
_NUMBERS = "passed fingerprint heard voted caught_up patience steps cursor weight guest_room"
REPORT = {
    **dict.fromkeys(_FLAGS.split(), False),
    **dict.fromkeys(_NUMBERS.split(), 0),
    "run": -1,
    "spec": [],
    "metrics": {},
    "changed_buffers": [],
    "holds": {"run": "", "generation": 0, "round": 0, "step": 0, "cursor": 0},
    "pace": {
        **dict.fromkeys(["timed", "gossips", "overlaps", "summons"], False),
        **{"quorum": 0, "grace": None, "step_seconds": 0, "round_seconds": 0},
    },
    "lockstep": {
        **dict.fromkeys(["on", "meets", "finite", "between_steps"], False),
        **{"age": 0, "holds_result_of": 0, "unused": [], "order": [], "settings": ""},
    },
}


class Stream:
    def __init__(self, context, address):
        host, port = address.rsplit(":", 1)
        self._socket = context.wrap_socket(socket.create_connection((host, int(port)), PATIENCE))
        self._file = self._socket.makefile("rb")
        self._lock = threading.Lock()

    def send(self, kind, payload=b"", epoch=0, sequence=0, part=0):
        with self._lock:
            self._socket.sendall(HEADER.pack(len(payload), kind, epoch, sequence, part) + payload)

    def receive(self):
        header = self._file.read(HEADER.size)
        if len(header) < HEADER.size:
            raise ConnectionError("closed")
        length, kind, *_ = HEADER.unpack(header)
        return kind, self._file.read(length)

    def close(self):
        self._file.close()
        self._socket.close()


class Rogue(contextlib.ExitStack):
    """Connects, asks for a host, and links with it. It is heard only while it listens."""

    def __init__(self, invite, folder, name="rogue", report=None, **hello):
        super().__init__()
        key = folder / f"{name}.pem"
        request = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=r"]
        subprocess.run([*request, "-keyout", key, "-out", key], check=True, capture_output=True)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self._context.check_hostname, self._context.verify_mode = False, ssl.CERT_NONE
        self._context.load_cert_chain(key)

        _, secret, address, *_ = base64.urlsafe_b64decode(invite[7:]).decode().split()
        self._streams = []
        self.control = self._open(address)
        texts = dict.fromkeys(["fingerprint", "host", "local_socket", "local_token"], "")
        contact = {**texts, "addresses": [], "engine": "stream", "engine_note": ""}
        usual = {"resumes": 0, "former_slot": None, "repeated": False, "bans": ""}
        self.say("hello", version=1, secret=secret, name=name, contact=contact, **usual | hello)
        self._report = REPORT | (report or {})
        self._frames = 0

    def _open(self, address):
        self._streams.append(Stream(self._context, address))
        return self.enter_context(contextlib.closing(self._streams[-1]))

    def lodge(self):
        self.say("enter", ticket=1, purpose=2, at=NOWHERE, report=self._report)
        self.lodging = self.hear("lodging")
        self.round = self.lodging["commit"]["record"]["number"]
        self.link = self._open(self.lodging["host"]["contact"]["addresses"][0])
        self.link.send(TEXT)
        return self

    def say(self, kind, **fields):
        self.control.send(TEXT, json.dumps({"type": kind, **fields}).encode())

    def hear(self, wanted):
        while True:
            kind, payload = self.control.receive()
            with contextlib.suppress(OSError):  # Its last words may still be unread.
                for stream in self._streams:
                    stream.send(HEARTBEAT)
            if kind == TEXT and (message := json.loads(payload))["type"] in (wanted, "dismissal"):
                assert message["type"] == wanted, message
                return message

    def tell_host(self, what, payload=b"", part=0, kind=STATE, round=None):
        epoch = self.round if round is None else round
        self.link.send(kind + (self._frames << 8), payload, epoch, what, part)
        self._frames += 1
