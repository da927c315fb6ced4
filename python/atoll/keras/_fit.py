"""One call of `Model.fit`.

A callback is not told of exceptions or of `initial_epoch`, and cannot choose its place among the
others. So it looks at the call's frame, and wraps a few methods while it trains.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import keras

from atoll.errors import Error

_EVENTS = "on_epoch_begin", "on_epoch_end", "on_train_batch_begin", "on_train_batch_end"


def fit_of(callback: Any) -> dict[str, Any] | None:
    """The local variables of the `fit` that calls it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "fit" and "epoch_iterator" in (found := frame.f_locals):
            called = getattr(found.get("callbacks"), "callbacks", [])
            if callback in called:
                return dict(found)
        frame = frame.f_back
    return None


def go_first(callback: Any, callbacks: Any) -> None:
    """From the next event on."""
    callbacks.callbacks = [callback, *(one for one in callbacks.callbacks if one is not callback)]


class Fit:
    """Takes a run's steps as `fit` takes its own, and keeps the epochs on the run's step."""

    def __init__(self, local: dict[str, Any]) -> None:
        self._model, self._callbacks = local["self"], local["callbacks"]
        self._batches, self._epochs = local["epoch_iterator"], local["epochs"]
        self._first = self._model._initial_epoch or local["initial_epoch"]
        self._steps: int | None = self._batches.num_batches
        self._total = max(self._epochs - self._first, 0) * self._steps if self._steps else 2**62
        self._epoch = self._first
        self._begin = 0
        self._cut = False  # The stop is only for this epoch.
        self._run: Any = None  # While this peer is in it.
        self._undo = contextlib.ExitStack()
        self._between = contextlib.ExitStack()
        self._shows_shared = False
        if any(isinstance(c, keras.callbacks.BackupAndRestore) for c in self._callbacks.callbacks):
            raise Error("BackupAndRestore would load weights into the run; use checkpoint= instead")
        if not self._model.built:  # TensorFlow leaves that to the first step.
            self._model._symbolic_build(iterator=self._batches)
            self._batches.reset()

    @property
    def knows_its_length(self) -> bool:
        return bool(self._steps)

    def begin(self, run: Any, retrace: bool) -> None:
        """`retrace` says that the step is another function inside the run."""
        model, callbacks = self._model, self._callbacks
        self._run = run.__enter__()
        with self._guard():
            callbacks._async_train = False
            if retrace:
                model.train_function = None
                model.make_train_function()
                self._undo.callback(setattr, model, "train_function", None)
            for owner, name in (
                (model, "train_function"),
                (model, "evaluate"),
                *((callbacks, event) for event in _EVENTS),
                *((callback, "on_train_begin") for callback in callbacks.callbacks),
            ):
                self._wrap(owner, name, self._guarded)
            self._wrap(callbacks, "on_train_batch_end", self._cutting)
            self._wrap(self._batches, "catch_stop_iteration", self._guarded_block)

            self._undo.callback(setattr, model, "_initial_epoch", None)
            model._initial_epoch = self._first
            if not self._goes_on():
                model._initial_epoch = self._epochs
            elif self._steps:
                model._initial_epoch += run._core.step_count // self._steps

    def begin_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._show_local()

    def begin_batch(self, batch: int) -> None:
        self._begin = batch

    def end_batch(self, batch: int, logs: dict[str, Any]) -> None:
        self._end = min(batch + 1, self._steps) if self._steps else batch + 1
        if "loss" in logs:
            self._run.log(loss=logs["loss"])
        for _ in range(self._begin, self._end):
            self._run.step()
            if not self._goes_on():
                self._model.stop_training = True
                break

    def show_shared(self) -> None:
        """Between epochs, so that validation and what is saved are of one model on all peers."""
        if self._cut:
            self._cut = self._model.stop_training = False
        if self._run is not None and not self._shows_shared:
            self._between.enter_context(self._run.shared())
            self._shows_shared = True

    def end(self) -> None:
        with self._undo:
            self._leave(None)

    def abandon(self) -> None:
        with self._undo:
            self._leave(Error)

    def _show_local(self) -> None:
        self._shows_shared = False
        self._between.close()

    def _goes_on(self) -> bool:
        """The last step ends the run, so that the last epoch is judged by the final model."""
        if self._run._core.next_step(self._total) is None:
            self._leave(None)
        return self._run is not None

    def _leave(self, error: type[Exception] | None) -> None:
        if (run := self._run) is not None:
            self._run = None
            try:
                self._show_local()
            except BaseException:
                error = Error
                raise
            finally:
                run.__exit__(error)

    def _cutting(self, end_batch: Callable[..., None], *arguments: Any) -> None:
        """A peer that came late or skipped steps ends its epoch when the others do."""
        end_batch(*arguments)
        if self._model.stop_training or not self._steps or self._end == self._steps:
            return
        if self._run._core.step_count >= (self._epoch - self._first + 1) * self._steps:
            self._cut = self._model.stop_training = True

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except StopIteration:  # The epoch's data has ended.
            raise
        except BaseException:
            self.abandon()
            raise

    def _guarded(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        with self._guard():
            return function(*arguments, **keywords)

    @contextlib.contextmanager
    def _guarded_block(self, block: Callable[[], Any]) -> Iterator[None]:
        with self._guard(), block():
            yield

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        own = vars(owner)
        if name in own:
            self._undo.callback(own.update, {name: own[name]})
        else:
            self._undo.callback(own.pop, name)
        own[name] = functools.partial(wrapper, getattr(owner, name))
