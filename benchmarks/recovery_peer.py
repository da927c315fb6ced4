"""The processes of recovery.py: one training loop, under Atoll's DiLoCo and under torchft's."""

import hashlib
import importlib
import itertools
import os
import signal
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch._C._distributed_c10d import TCPStore

import atoll.torch
from fleet import Reporter, hosts, serve

TENSOR = 1 << 20
LIGHTHOUSE_PORT = 7000


@dataclass(frozen=True)
class Work:
    tensors: int
    step_seconds: float
    sync_every: int
    silence: float


class Trainer:
    """A step sleeps, as if it waited for a GPU, and then changes one tensor of the model."""

    def __init__(self, report: Reporter, work: Work) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.ParameterList(torch.randn(TENSOR) for _ in range(work.tensors))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3)
        self._gradient = torch.randn(TENSOR, generator=torch.Generator().manual_seed(os.getpid()))
        self._report, self._work = report, work
        self._worked = self._began = 0.0
        # This comes before the libraries' hooks, in which rounds take place.
        self.optimizer.register_step_post_hook(self._count)
        report("up")

    def _count(self, *_: object) -> None:
        self._worked += time.monotonic() - self._began if self._began else 0
        self._began = 0

    def step(self, number: int) -> None:
        self._began = time.monotonic()
        time.sleep(self._work.step_seconds)
        self.optimizer.zero_grad()
        self.model[number % len(self.model)].grad = self._gradient.clone()
        self.optimizer.step()

    def forget(self) -> None:
        """The steps since the last round were thrown away."""
        self._worked = 0

    def committed(self, number: int, peers: int) -> None:
        sample = torch.cat([tensor.detach()[:: 1 << 12] for tensor in self.model])
        digest = hashlib.sha256(sample.numpy().tobytes()).hexdigest()[:16]
        self._report("commit", round=number, peers=peers, worked=self._worked, model=digest)
        self.forget()


def coordinator(report: Reporter, peers: int, work: Work) -> None:
    serve(report, peers, work.silence)


def with_atoll(report: Reporter, work: Work, _server: str) -> None:
    trainer = Trainer(report, work)

    def on_round(run: atoll.torch.DiLoCo) -> None:
        last = run.last_round
        assert last is not None
        if report.name not in last.contributors:
            trainer.forget()
        trainer.committed(last.number, len(last.contributors))

    with atoll.torch.DiLoCo(
        trainer.model,
        trainer.optimizer,
        sync_every=work.sync_every,
        outer_warmup=0,
        on_round=on_round,
    ) as run:
        for step in run.steps(10**9):
            trainer.step(step)


def lighthouse(report: Reporter, peers: int, work: Work) -> None:
    # A short wait gets past a lost peer sooner. But in long rounds it drops live ones that are a
    # little late, and fetching the state makes them late again.
    wait = 0.1 if work.sync_every == 1 else work.silence
    server = importlib.import_module("torchft.coordination").LighthouseServer(
        bind=f"{report.address}:{LIGHTHOUSE_PORT}",
        min_replicas=peers - 1,
        join_timeout_ms=round(1000 * wait),
        quorum_tick_ms=10,
        heartbeat_timeout_ms=500,
    )
    signal.pause()
    server.shutdown()


def with_torchft(report: Reporter, work: Work, server: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = hosts.INTERFACE
    # Otherwise each thread that Gloo wakes preempts one that holds its lock.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torchft = importlib.import_module("torchft")
    local_sgd = importlib.import_module("torchft.local_sgd")
    transports = importlib.import_module("torchft.checkpointing.pg_transport")
    trainer = Trainer(report, work)

    def heal(state: dict[str, Any]) -> None:
        trainer.model.load_state_dict(state)
        trainer.forget()

    silence = timedelta(seconds=work.silence)
    store = TCPStore(report.address, 0, is_master=True, wait_for_workers=False)
    group = torchft.ProcessGroupGloo(timeout=silence)
    manager = torchft.Manager(
        pg=group,
        load_state_dict=heal,
        state_dict=trainer.model.state_dict,
        min_replica_size=1,
        use_async_quorum=False,
        timeout=silence,
        connect_timeout=silence,
        rank=0,
        world_size=1,
        store_addr=report.address,
        store_port=store.port,
        lighthouse_addr=f"http://{server}:{LIGHTHOUSE_PORT}",
        replica_id=report.name,
        hostname=report.address,
        checkpoint_transport=transports.PGTransport(group, silence, torch.device("cpu")),
        init_sync=False,
    )
    outer = torch.optim.SGD(
        trainer.model.parameters(), lr=0.7, momentum=0.9, nesterov=True, fused=True
    )
    with local_sgd.DiLoCo(manager, [trainer.model], trainer.optimizer, outer, work.sync_every):
        # A newcomer gets the state only in a round, and would lose its steps before that.
        for _ in range(work.sync_every - 1):
            trainer.optimizer.step()
        for step in itertools.count(work.sync_every - 1):
            before = manager.batches_committed()
            trainer.step(step)
            if manager.batches_committed() > before and not manager.errored():
                trainer.committed(manager.current_step(), manager.num_participants())
            elif (step + 1) % work.sync_every == 0:  # A round that fails restores the model.
                trainer.forget()
