"""What every strategy does in a Gluon training loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, SupportsFloat, TypeVar

import mxnet as mx

from atoll._checkpoints import Exported
from atoll._core import Role
from atoll.errors import Error
from atoll.mxnet._state import Handover, ModelState
from atoll.run import Run, weakly

R = TypeVar("R", bound="GluonRun")

# Reading a logged array waits for the engine, so they are read once a round, or this many at once.
_MOST_UNREAD = 256


class GluonRun(Run):
    """A trainer has no hooks. So while the run lasts, attributes of the instance stand in front of
    its methods. `step` and `update` both end in `_update`."""

    def _take_loop(self, net: Any, trainer: Any) -> None:
        if not isinstance(net, mx.gluon.Block):
            raise TypeError(f"net must be a Gluon Block, not {type(net).__name__}")
        if not isinstance(trainer, mx.gluon.Trainer):
            raise TypeError(f"trainer must be a Gluon Trainer, not {type(trainer).__name__}")
        store = trainer._kvstore_params["kvstore"]
        if store is not None and (not isinstance(store, str) or "dist" in store):
            raise ValueError("Atoll takes the kvstore's place; make the Trainer with kvstore=None")
        self._net, self._trainer = net, trainer
        self._wrapped: list[str] = []
        self._unread: list[tuple[str, Any]] = []

    def _wrap(self, name: str, wrapper: Callable[..., Any]) -> None:
        """The wrapper gets the trainer's own method first."""
        setattr(self._trainer, name, partial(wrapper, getattr(self._trainer, name)))
        self._wrapped.append(name)

    def _unwrap(self) -> None:
        while self._wrapped:
            vars(self._trainer).pop(self._wrapped.pop(), None)

    def _insist_on_entry(self) -> None:
        """A loop whose run was made and never entered would train on each peer alone."""

        def refuse(*_: object) -> None:
            self._unwrap()
            name = type(self).__name__
            raise Error(f"{name} does nothing until it is entered; put the loop in a `with` block")

        if "_update" in vars(self._trainer):
            raise Error("this trainer already belongs to a run")
        self._wrap("_update", refuse)

    def __enter__(self: R) -> R:
        if not self._entered:
            self._unwrap()
            self._state = ModelState(self._net, self._trainer)
            own = self._handover = Handover(self._trainer, self._state)
            self._hand_over(weakly(own.save), weakly(own.allocate), weakly(own.load))
        super().__enter__()
        self._keep_time(self._core.step_count)
        self._wrap("_update", self._update)
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._unwrap()
        super().__exit__(kind, *details)

    def _hand_over(self, *callbacks: Callable[..., Any]) -> None:
        self._core.track_optimizer(*callbacks)

    def _keep_time(self, steps: int) -> None:
        """A schedule follows `num_update`, which lags on a peer that came late or skipped steps."""
        self._trainer._optimizer.num_update = self._handover.start + steps

    def _update(self, update: Callable[[bool], None], ignore_stale_grad: bool = False) -> None:
        self._state.check_roles()
        self._keep_time(self._core.step_count + 1)
        update(ignore_stale_grad)
        self._core.step()

    def log(self, **metrics: SupportsFloat) -> None:
        """Adds to the means in `last_round.metrics`, without waiting for the engine."""
        for key, value in metrics.items():
            if not isinstance(array := value, mx.nd.NDArray):
                self._core.log(key, float(value))
            elif array.size != 1:
                raise ValueError(f"{key} has shape {array.shape}; log one number, such as its mean")
            else:
                self._unread.append((key, array.detach().copy()))
        if len(self._unread) >= _MOST_UNREAD:
            self._read_metrics()

    def _read_metrics(self) -> None:
        unread, self._unread = self._unread, []
        for key, value in unread:
            self._core.log(key, float(value.asnumpy().item()))

    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        with mx.autograd.pause(train_mode=False):
            value = loss(self._net)
        return value.asnumpy() if isinstance(value, mx.nd.NDArray) else value

    def _names(self) -> list[tuple[str, Role]]:
        return self._state.names()

    def _exported(self) -> list[Exported]:
        return self._state.exported()

    def _locate(self) -> list[tuple[Any, int]]:
        self._read_metrics()
        return self._state.locate()

    def _written(self) -> None:
        self._state.written()

    def _repair(self) -> None:
        self._handover.reset()
        for parameter in self._state.trained:
            parameter.zero_grad()
