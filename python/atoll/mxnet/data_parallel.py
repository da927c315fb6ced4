"""Synchronous data parallel for a Gluon training loop."""

from collections.abc import Callable
from typing import Any

import mxnet as mx

from atoll import _core
from atoll._checkpoints import Folder, Seconds
from atoll._defense import Transform
from atoll.errors import Error
from atoll.group import Compression, Group
from atoll.mxnet._loop import GluonRun
from atoll.mxnet._state import Views, array_of
from atoll.robust import Rule, Zeno
from atoll.run import check_checkpoints, check_compression, weakly, whole_number


class DataParallel(GluonRun):
    """Makes every `trainer.step()` use the peers' mean gradients.

        with atoll.mxnet.DataParallel(net, trainer) as run:
            for step in run.steps(10_000):
                ...
                trainer.step(batch_size)

    Gradients travel in buckets while the engine still computes those of the earlier layers.
    """

    _core: _core.DataParallel

    def __init__(
        self,
        net: Any,
        trainer: Any,
        *,
        compression: Compression = "none",
        bucket_bytes: int | None = None,
        defense: Rule | None = None,
        transform: Transform | None = None,
        weight: float = 1.0,
        checkpoint: Folder | None = None,
        checkpoint_every: Seconds | None = None,
        checkpoint_keep: int | None = None,
        on_round: Callable[["DataParallel"], object] | None = None,
        group: Group | None = None,
    ) -> None:
        self._take_loop(net, trainer)
        if bucket_bytes is not None and whole_number("bucket_bytes", bucket_bytes) < 1:
            raise ValueError(f"bucket_bytes must be at least 1, and it is {bucket_bytes}")
        settings = check_compression(compression), bucket_bytes, float(weight)
        saving = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.DataParallel(core, *settings), on_round, group, saving)
        self._defend(defense, transform)
        self._scores = isinstance(defense, Zeno)
        if self._scores:
            self._core.set_rate(weakly(self._rate))
        self._usable: bool | None = None  # Whether this step has a mean, once that is known.
        self._insist_on_entry()

    def __enter__(self) -> "DataParallel":
        super().__enter__()
        self._wrap("allreduce_grads", self._allreduce_grads)
        return self

    def _hand_over(self, *callbacks: Callable[..., Any]) -> None:
        save, allocate, load = callbacks
        self._core.prepare([], 0, save, allocate, load, lambda: False)

    def _allreduce_grads(self, allreduce_grads: Callable[[], None]) -> None:
        if self._scores:
            raise Error("Zeno needs the batch size to score gradients; use trainer.step()")
        allreduce_grads()
        self._average(1.0)

    def _update(self, update: Callable[[bool], None], ignore_stale_grad: bool = False) -> None:
        optimizer, scale = self._trainer._optimizer, self._trainer._scale
        if self._usable is None:
            if not ignore_stale_grad and not all(map(_is_fresh, self._active())):
                return update(False)  # It raises, and names the parameter.
            # Each peer divides by its own batch size first, so that those may differ.
            factor, optimizer.rescale_grad = optimizer.rescale_grad / scale, scale
            self._average(factor)
            optimizer.rescale_grad = scale
        usable, self._usable = self._usable, None
        return super()._update(update if usable else lambda _: None, ignore_stale_grad)

    def _active(self) -> list[Any]:
        return [one for one in self._state.trained if one.grad_req != "null"]

    def _average(self, factor: float) -> None:
        if hasattr(self._trainer, "_amp_loss_scaler"):
            raise Error("data parallel cannot keep AMP's loss scale the same on all peers")
        self._state.check_roles()
        self._read_metrics()
        trained = self._state.trained
        with mx.autograd.pause():
            gradients = [_gradient(parameter, factor) for parameter in trained]
        views = self._borrowed = Views()
        if self._state.buffers:
            self._core.locate_buffers([(views.add(array_of(b)), 0) for b in self._state.buffers])
        # The engine computes the last layer's first.
        for index in reversed(range(len(trained))):
            used = _is_fresh(trained[index])
            self._core.ready(index, views.add(gradients[index]), None, 0, used, 0)
        optimizer = self._trainer._optimizer
        settings = f"lr={optimizer.learning_rate:.6g} and rescale_grad={optimizer.rescale_grad:.6g}"
        averaged = self._core.average(settings, lambda *_: ([], 0))
        views.written()

        self._usable, unused = averaged.usable, set(averaged.unused)
        for index, (parameter, mean) in enumerate(zip(trained, gradients, strict=True)):
            if parameter.grad_req == "null":
                continue
            array_of(parameter)._fresh_grad = averaged.usable and index not in unused
            if (own := parameter.list_grad()[0]) is not mean:
                with mx.autograd.pause():
                    mean.tostype(own.stype).copyto(own)

    def _rate(self) -> float:
        optimizer = self._trainer._optimizer
        return float(optimizer.learning_rate * optimizer.rescale_grad)


def _is_fresh(parameter: Any) -> bool:
    return parameter.grad_req != "null" and bool(array_of(parameter)._fresh_grad)


def _gradient(parameter: Any, factor: float) -> Any:
    """A dense one, which is zeros if no backward pass has written it since the last step."""
    if parameter.grad_req == "null":
        return mx.nd.zeros_like(array_of(parameter).as_nd_ndarray())
    gradient = parameter.list_grad()[0]
    if gradient.stype != "default":
        gradient = gradient.tostype("default")
    if not _is_fresh(parameter):
        gradient[...] = 0
    elif factor != 1:
        gradient *= factor
    return gradient
