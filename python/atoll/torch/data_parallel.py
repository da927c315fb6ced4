"""Synchronous data parallel for a PyTorch training loop."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from atoll import _core
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll._packing import Packed
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.robust import Mean, Rule, Zeno
from atoll.run import check_checkpoints, check_compression, weakly, whole_number
from atoll.torch._gradients import Gradients, sparse_among
from atoll.torch._loop import TorchRun, listed
from atoll.torch._scalers import Scalers
from atoll.torch._state import ModelState
from atoll.torch._tensors import side_stream
from atoll.torch.functional import in_a_graph

_queue_callback = torch.autograd.Variable._execution_engine.queue_callback


class DataParallel(TorchRun):
    """Makes every `backward()` leave the peers' mean gradients.

        with atoll.torch.DataParallel(model, optimizer) as run:
            for step in run.steps(10_000):
                ...
                loss.backward()
                optimizer.step()

    Gradients travel in buckets while the pass still runs. It returns once all survivors have them.
    """

    _core: _core.DataParallel

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        compression: Compression = "none",
        bucket_bytes: int | None = None,
        defense: Rule | None = None,
        transform: Transform | None = None,
        weight: float = 1.0,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        scheduler: LRScheduler | Sequence[LRScheduler] | None = None,
        scaler: GradScaler | Sequence[GradScaler] | None = None,
        on_round: Callable[["DataParallel"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(model, optimizer, scheduler)
        if any(isinstance(one, torch.optim.LBFGS) for one in self._optimizers):
            raise TypeError("LBFGS steers by each peer's own loss, so the peers would drift apart")
        self._scalers = Scalers(listed("scaler", scaler, GradScaler) if scaler else [])
        if bucket_bytes is not None and whole_number("bucket_bytes", bucket_bytes) < 1:
            raise ValueError(f"bucket_bytes must be at least 1, and it is {bucket_bytes}")
        settings = check_compression(compression), bucket_bytes, float(weight)
        saving = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.DataParallel(core, *settings), on_round, group, saving)
        self._defend(defense, transform)
        self._defended = defense is not None and not isinstance(defense, Mean)
        if isinstance(defense, Zeno):
            self._core.set_rate(weakly(self._rate))
        self._handover = self._make_handover()
        self._syncing = True
        self._pass = -1  # The backward pass whose end is awaited.
        self._holding = False
        self._unsynced = False
        self._fresh: set[Optimizer] = set()  # Those that have not stepped since the last mean.
        self._steps = dict.fromkeys(self._optimizers, 0)
        self._fetched: dict[str, Any] = {}
        self._joining = True
        self._insist_on_entry()

    def __enter__(self) -> "DataParallel":
        self._note_entry()
        if self._entered:
            super().__enter__()
        # Parameters that only share their memory each have a gradient.
        self._state = ModelState(self._model, self._optimizers, identity=id)
        if not (parameters := self._state.trained()):
            raise ValueError("no parameter requires a gradient, so there is nothing to train")
        sparse = sparse_among(self._model, parameters)
        first = parameters[0]
        stream = side_stream(first.device).cuda_stream if first.is_cuda else 0
        handing_over = weakly(self._save), self._handover.allocate, weakly(self._load)
        self._core.prepare(sparse, stream, *handing_over, weakly(self._loss_is_scaled))
        self._gradients = Gradients(self._core, parameters, sparse)
        super().__enter__()

        self._joining = False
        fetched, self._fetched = self._fetched, {}
        epochs = fetched.get("epochs") or self._epochs()
        self._watch_loop([epoch - self._core.step_count for epoch in epochs])
        for index, parameter in enumerate(parameters):
            watch: Callable[..., RemovableHandle] = parameter.register_post_accumulate_grad_hook
            self._hooks.append(watch(partial(self._on_gradient, index)))
        for index in fetched["frozen"] if fetched and self._core.step_count else []:
            parameters[index].requires_grad_(False)
        # On a GPU's own thread, a pass that waits would be deaf to Ctrl-C, and hold up all others.
        self._own_thread = torch.autograd.set_multithreading_enabled(False)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._own_thread.__exit__(None, None, None)
        super().__exit__(kind, *details)

    def steps(self, total: int) -> Iterator[int]:
        """Counts from where the run stands up to `total`."""
        for step in super().steps(total):
            yield step
            if self._stepped:  # Some optimizers sat this pass out.
                self._stepped.clear()
                self._core.step()

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        """Backward passes inside only add to this peer's gradients. The next one averages them."""
        before, self._syncing = self._syncing, False
        try:
            yield
        finally:
            self._syncing = before

    def _on_gradient(self, index: int, _: torch.Tensor) -> None:
        self._unsynced = True
        if not self._syncing:
            return
        if (running := torch._C._current_graph_task_id()) != self._pass:
            self._pass = running
            self._holding = in_a_graph()
            _queue_callback(self._end_of_pass)
            self._open_step()
        # A peer that leaves a parameter unused sends its bucket later than the others, so
        # buckets would take different places among the pass's own collectives.
        if not self._holding:
            self._gradients.give(index, computed=True)

    def _open_step(self) -> None:
        if not self._gradients.given and self._state.has_buffers:
            self._core.locate_buffers(self._state.locate_buffers())

    def _end_of_pass(self) -> None:
        # A reentrant checkpoint runs a pass of its own, inside a node of the one that counts.
        if (node := torch._C._current_autograd_node()) is not None:

            def after_node(*_: object) -> None:
                hook.remove()
                _queue_callback(self._end_of_pass)

            hook = node.register_hook(after_node)
        elif self._unsynced:
            self._average()

    def _average(self) -> None:
        self._open_step()
        self._state.check_roles()
        self._keep_time()
        self._read_metrics()
        if self._defended and self._scalers.scales():
            raise Error("a defense cannot judge scaled gradients; use bfloat16, with no GradScaler")
        self._gradients.average(self._settings())
        self._state.buffers_written()
        self._unsynced = False
        self._fresh = set(self._optimizers)

    def _rate(self) -> float:
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return max(float(group.get("lr") or 0) for group in groups)

    def _settings(self) -> str:
        """What must be the same on all peers, if they are to take the same step."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        rates = ", ".join(f"{float(group['lr']):.6g}" for group in groups if group.get("lr"))
        text = f"lr={rates} after {list(self._steps.values())} optimizer steps"
        return f"{text} and the loss scale {scales}" if (scales := self._scalers.scales()) else text

    def _before_step(self, optimizer: Optimizer, *call: Any) -> None:
        arguments, keywords = call
        has_closure = any(map(callable, [*arguments[1:], *keywords.values()]))
        # Gradients that were set by hand or left by no_sync(), or the lack of any, count too.
        if optimizer not in self._stepping and not has_closure:
            if self._unsynced or optimizer not in self._fresh:
                self._average()
            self._fresh.discard(optimizer)
        if optimizer not in self._stepping:
            self._scalers.before_step(optimizer)
            self._steps[optimizer] += 1
        super()._before_step(optimizer)

    def _epochs(self) -> list[int]:
        if self._clocks:
            return [clock.epoch_at(self._core.step_count) for clock in self._clocks]
        return [scheduler.last_epoch for scheduler in self._schedulers]

    def _save(self) -> Packed:
        frozen = [index for index, one in enumerate(self._state.trained()) if not one.requires_grad]
        # A peer that is still joining passes on what its checkpoint had.
        loaded = self._fetched if self._joining else {}
        return self._handover.save(
            epochs=loaded.get("epochs") or self._epochs(),
            steps=list(self._steps.values()),
            scalers=self._scalers.save(),
            frozen=loaded.get("frozen", frozen),
        )

    def _load(self) -> None:
        self._fetched = self._handover.load()
        self._scalers.load(self._fetched["scalers"])
        self._steps = dict(zip(self._optimizers, self._fetched["steps"], strict=True))
        for clock, epoch in zip(self._clocks, self._fetched["epochs"], strict=False):
            clock.reach(epoch)

    def _loss_is_scaled(self) -> bool:
        return self._scalers.tolerate_overflow(stepped=any(self._steps.values()))
