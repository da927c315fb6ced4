"""A real etcd cluster on loopback, with TLS and client certificates, in a temporary folder."""

import base64
import contextlib
import http.client
import json
import os
import socket
import ssl
import subprocess
from pathlib import Path

from cluster import find
from harness import wait_for


def certify(folder, name, signer=None, names="IP:127.0.0.1"):
    """Writes NAME.pem and NAME.key. With no signer it is an authority."""
    command = ["openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", f"/CN={name}"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    command += ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
    if signer:
        command += ["-CA", f"{signer}.pem", "-CAkey", f"{signer}.key"]
        command += ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


def encoded(text):
    return base64.b64encode(text.encode()).decode()


class Etcd:
    def __init__(self, folder, count=3, tls=True):
        self.folder, self._tls, self._program = Path(folder), tls, find("etcd")
        for name in ("ca", "other-ca"):
            certify(folder, name)
        # The members' common name is a host for which their certificate is not valid.
        for name in ("localhost", "client"):
            certify(folder, name, "ca")
        # Bound and not listening, these keep the ports from others while a member is down.
        self._held = [socket.socket() for _ in range(2 * count)]
        for held in self._held:
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("127.0.0.1", 0))
        ports = [held.getsockname()[1] for held in self._held]
        self._ports = ports[:count]
        self.urls = [f"{'https' if tls else 'http'}://127.0.0.1:{port}" for port in self._ports]
        self._peer_urls = [f"http://127.0.0.1:{port}" for port in ports[count:]]
        self.members = [None] * count

    def options(self, first=0):
        """For `atoll serve`, which asks the member `first` before the others."""
        urls = ["--etcd", ",".join(self.urls[first:] + self.urls[:first])]
        files = {"ca": "ca.pem", "cert": "client.pem", "key": "client.key"} if self._tls else {}
        return urls + [f"--etcd-{name}={self.folder / file}" for name, file in files.items()]

    def start(self):
        """Starts the members that do not run, and waits until all serve."""
        for k, member in enumerate(self.members):
            if member is None or member.poll() is not None:
                self.members[k] = self._start(k)
        for k in range(len(self.members)):
            wait_for(lambda k=k: self._serves(k), "etcd")
        return self

    def _start(self, k):
        settings = {
            "name": k,
            "data-dir": f"data{k}",
            "listen-client-urls": self.urls[k],
            "advertise-client-urls": self.urls[k],
            "listen-peer-urls": self._peer_urls[k],
            "initial-advertise-peer-urls": self._peer_urls[k],
            "initial-cluster": ",".join(f"{n}={url}" for n, url in enumerate(self._peer_urls)),
            "heartbeat-interval": 50,
            "election-timeout": 500,
        }
        if self._tls:
            settings |= {"cert-file": "localhost.pem", "key-file": "localhost.key"}
            settings |= {"trusted-ca-file": "ca.pem", "client-cert-auth": "true"}
        command = [self._program, *(f"--{name}={value}" for name, value in settings.items())]
        # etcd 3.4 needs that variable on ARM.
        environment = {"ETCD_UNSUPPORTED_ARCH": "arm64"} if os.uname().machine == "aarch64" else {}
        with (self.folder / f"{k}.log").open("a") as log:
            return subprocess.Popen(command, cwd=self.folder, env=environment, stderr=log)

    def _serves(self, k):
        assert self.members[k].poll() is None, (self.folder / f"{k}.log").read_text()
        with contextlib.suppress(OSError):
            return "header" in self.call("kv/range", k, key=encoded("any"))

    def call(self, path, member=0, **request):
        if self._tls:
            context = ssl.create_default_context(cafile=self.folder / "ca.pem")
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.load_cert_chain(self.folder / "client.pem", self.folder / "client.key")
            link = http.client.HTTPSConnection("127.0.0.1", self._ports[member], context=context)
        else:
            link = http.client.HTTPConnection("127.0.0.1", self._ports[member])
        link.timeout = 10
        with contextlib.closing(link):
            link.request("POST", f"/v3/{path}", json.dumps(request))
            return json.load(link.getresponse())

    def get(self, key):
        return base64.b64decode(self.call("kv/range", key=encoded(key))["kvs"][0]["value"]).decode()

    def put(self, key, value):
        assert "header" in self.call("kv/put", key=encoded(key), value=encoded(value))

    def leader(self):
        """The member that leads etcd itself."""
        states = [self.call("maintenance/status", k) for k in range(len(self.members))]
        return [state["header"]["member_id"] for state in states].index(states[0]["leader"])

    def kill(self, k):
        self.members[k].kill()
        self.members[k].wait()

    def close(self):
        for k, member in enumerate(self.members):
            if member is not None:
                self.kill(k)
        for held in self._held:
            held.close()
