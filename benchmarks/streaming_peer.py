"""The processes of streaming.py: one training loop, under Atoll, torchft and hivemind."""

import importlib
import json
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

import atoll.torch
from fleet import Reporter, hosts

PEERS = ["peer-0", "peer-1"]
TENSORS, TENSOR = 4, 5 << 18
SYNC_EVERY, STEP_SECONDS = 48, 0.08
PERIODS = 3  # That are timed, after one that is not.
LIGHTHOUSE_PORT = 7000
PATIENCE = 20


@dataclass(frozen=True)
class Settings:
    fragments: int = 1
    overlap: int = 0
    compressed: bool = False


def gradient_of(name: str) -> torch.Tensor:
    return torch.randn(TENSOR, generator=torch.Generator().manual_seed(1 + PEERS.index(name)))


def meet(report: Reporter, occasion: str) -> None:
    """Through files, so that no library has a hand in it."""
    (report.folder / f"{occasion}-{report.name}").touch()
    while not all((report.folder / f"{occasion}-{name}").exists() for name in PEERS):
        time.sleep(0.001)


def outer_optimizer(parameters: Iterable[torch.Tensor]) -> torch.optim.SGD:
    return torch.optim.SGD(parameters, lr=0.7, momentum=0.9, nesterov=True, fused=True)


class Loop:
    """A step sleeps, as if it waited for a GPU, and then steps SGD on the whole model."""

    def __init__(self, report: Reporter) -> None:
        self.layers = [torch.nn.ParameterList([torch.zeros(TENSOR)]) for _ in range(TENSORS)]
        self.model = torch.nn.ModuleList(self.layers)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, fused=True)
        self._report = report
        self._gradient = gradient_of(report.name)
        self._stepped = 0.0
        # This comes before the libraries' hooks, in which syncs take place.
        self.optimizer.register_step_post_hook(self._note)

    def _note(self, *_: object) -> None:
        self._stepped = time.monotonic()

    def fragments(self, count: int) -> list[torch.nn.Module]:
        size = TENSORS // count
        return [torch.nn.ModuleList(self.layers[k : k + size]) for k in range(0, TENSORS, size)]

    def run(self, after: Callable[[int], None] = lambda steps: None) -> None:
        meet(self._report, "start")
        times = []
        for step in range((1 + PERIODS) * SYNC_EVERY):
            began = time.monotonic()
            time.sleep(STEP_SECONDS)
            for parameter in self.model.parameters():
                parameter.grad = self._gradient
            self.optimizer.step()
            self.optimizer.zero_grad()
            after(step + 1)
            times.append((began, self._stepped, time.monotonic()))
        self._report("steps", times=times[SYNC_EVERY:])

    def end(self, shared: Iterable[torch.Tensor]) -> None:
        """Reports a sample of the shared model, and stays for a peer that still needs this one."""
        self._report("model", sample=[one.detach()[:: 1 << 12].tolist() for one in shared])
        meet(self._report, "end")


def with_atoll(report: Reporter, settings: Settings, _server: str) -> None:
    loop = Loop(report)
    with atoll.torch.DiLoCo(
        loop.model,
        loop.optimizer,
        sync_every=SYNC_EVERY,
        outer_warmup=0,
        fragments=settings.fragments,
        overlap=settings.overlap,
        compression="int8" if settings.compressed else "none",
    ) as run:
        loop.run()
        with run.shared():
            shared = [one.detach().clone() for one in loop.model.parameters()]
    loop.end(shared)


def lighthouse(report: Reporter, peers: int, silence: float) -> None:
    server = importlib.import_module("torchft.coordination").LighthouseServer(
        bind=f"{report.address}:{LIGHTHOUSE_PORT}",
        min_replicas=peers,
        quorum_tick_ms=10,
        heartbeat_timeout_ms=round(1000 * silence),
    )
    signal.pause()
    server.shutdown()


def with_torchft(report: Reporter, settings: Settings, server: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE
    # Otherwise each thread that Gloo wakes preempts one that holds its lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torchft = importlib.import_module("torchft")
    local_sgd = importlib.import_module("torchft.local_sgd")
    transports = importlib.import_module("torchft.checkpointing.pg_transport")
    loop = Loop(report)
    patience = timedelta(seconds=PATIENCE)
    store = TCPStore(report.address, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=patience)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=loop.model.load_state_dict,
        state_dict=loop.model.state_dict,
        min_replica_size=len(PEERS),
        use_async_quorum=False,
        rank=0,
        world_size=1,
        store_addr=report.address,
        store_port=store.port,
        lighthouse_addr=f"http://{server}:{LIGHTHOUSE_PORT}",
        replica_id=report.name,
        hostname=report.address,
        checkpoint_transport=transports.PGTransport(group, patience, torch.device("cpu")),
        init_sync=False,
    )
    fragments = loop.fragments(settings.fragments)
    with local_sgd.DiLoCo(
        manager,
        fragments,
        loop.optimizer,
        [outer_optimizer(fragment.parameters()) for fragment in fragments],
        SYNC_EVERY,
        # Its delay must be shorter than the time between two fragments.
        fragment_sync_delay=min(settings.overlap, SYNC_EVERY // settings.fragments - 1),
    ) as diloco:
        loop.run()
    if manager.current_step() != (1 + PERIODS) * settings.fragments:
        raise RuntimeError(f"torchft committed only {manager.current_step()} syncs")
    loop.end(one for part in diloco._fragments for one in part.original_parameters.values())
    os._exit(0)  # Its threads would keep the process.


class AveragedFragment:
    """Streaming DiLoCo on hivemind's averager. Its Optimizer has no outer step, and with local
    updates it waits at the next step for an average that runs in the background."""

    def __init__(self, dht: Any, number: int, fragment: torch.nn.Module, compressed: bool) -> None:
        hivemind = importlib.import_module("hivemind")
        codecs = importlib.import_module("hivemind.compression")
        self._local = list(fragment.parameters())
        self.shared = [one.detach().clone() for one in self._local]
        self._outer = outer_optimizer(self.shared)
        self.averager = hivemind.DecentralizedAverager(
            [torch.zeros_like(one) for one in self.shared],
            dht,
            start=True,
            prefix=f"fragment-{number}",
            target_group_size=len(PEERS),
            compression=codecs.Uniform8BitQuantization() if compressed else codecs.NoCompression(),
        )
        self._find_group()

    def _find_group(self) -> None:
        """Ahead of time, beside the steps."""
        self.control = self.averager.step(wait=False, require_trigger=True, timeout=PATIENCE)

    @torch.no_grad()
    def send(self) -> None:
        with self.averager.get_tensors() as updates:
            for update, shared, local in zip(updates, self.shared, self._local, strict=True):
                torch.sub(shared, local, out=update)
        self.control.allow_allreduce()

    @torch.no_grad()
    def apply(self) -> None:
        if len(self.control.result()) != len(PEERS):
            raise RuntimeError("hivemind averaged without a peer")
        with self.averager.get_tensors() as updates:
            for update, shared in zip(updates, self.shared, strict=True):
                shared.grad = update
            self._outer.step()
        for shared, local in zip(self.shared, self._local, strict=True):
            local.lerp_(shared, 0.5)
        self._find_group()


def with_hivemind(report: Reporter, settings: Settings, _server: str) -> None:
    multiprocessing.set_start_method("fork", force=True)
    # Parts that are not used here ask for a decorator that PyTorch has dropped.
    vars(torch.jit).setdefault("script", lambda function: function)
    hivemind = importlib.import_module("hivemind")
    loop = Loop(report)
    addresses = report.folder / "addresses"
    is_first = report.name == PEERS[0]
    if not is_first:
        meet(report, "dht")
    # It knows only the other test host: no public peers, IPFS, relays or port mapping.
    dht = hivemind.DHT(
        [] if is_first else json.loads(addresses.read_text()),
        start=True,
        host_maddrs=[f"/ip4/{report.address}/tcp/0"],
        use_ipfs=False,
        use_relay=False,
        use_auto_relay=False,
        auto_nat=False,
        nat_port_map=False,
    )
    if is_first:
        addresses.write_text(json.dumps([str(one) for one in dht.get_visible_maddrs()]))
        meet(report, "dht")
    meet(report, "known")
    fragments = [
        AveragedFragment(dht, number, fragment, settings.compressed)
        for number, fragment in enumerate(loop.fragments(settings.fragments))
    ]
    interval = SYNC_EVERY // settings.fragments

    def sync(steps: int) -> None:
        """At torchft's steps: a fragment is applied at the end of its interval."""
        number, place = divmod(steps - 1, interval)
        fragment = fragments[number % len(fragments)]
        if place + 1 == max(interval - settings.overlap, 1):
            fragment.send()
        if place + 1 == interval:
            fragment.apply()

    loop.run(sync)
    loop.end(one for fragment in fragments for one in fragment.shared)
    for fragment in fragments:
        fragment.control.cancel()
        fragment.averager.shutdown()
    dht.shutdown()
    os._exit(0)  # Its threads would keep the process.
