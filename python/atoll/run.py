"""What a run is in every framework. A subclass hands over the framework's tensors."""

import contextlib
import operator
import os
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Any, Literal, SupportsFloat, TypeVar

from atoll import _core
from atoll._checkpoints import Exported, Folder, Seconds, Stateful, Tracked, seconds
from atoll._core import Group as CoreGroup
from atoll._core import Role
from atoll._defense import Transform, Validation, transforming
from atoll.errors import Error
from atoll.group import Compression, Group, connect
from atoll.robust import Rule, Zeno

Core = _core.DiLoCo | _core.DataParallel | _core.Gossip
Checkpoints = tuple[bytes, float | None, int | None]
R = TypeVar("R", bound="Run")


@dataclass(frozen=True)
class Round:
    """A committed round."""

    number: int
    """From 1."""
    step: int
    """The run's optimizer steps so far."""
    contributors: list[str]
    rejected: dict[str, str]
    """From name to reason."""
    metrics: dict[str, float]
    """The peers' mean of what they gave `log`."""
    seconds: float
    """That the round kept this peer from training, waiting for the others included."""
    bytes_sent: int
    """By this peer."""
    generation: int
    """Rises when the run resumes from a checkpoint that may not be of its last round."""
    scores: dict[str, float]
    """From name to the defense's score."""


def round_of(core: _core.Round | None) -> Round | None:
    return Round(*(getattr(core, field.name) for field in fields(Round))) if core else None


def whole_number(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a whole number, not {value!r}") from None


def check_compression(compression: Compression) -> str:
    if not isinstance(compression, str):
        raise TypeError(f"compression must be a name, such as 'none', not {compression!r}")
    return compression


def check_period(period: int | timedelta) -> tuple[int, float | None]:
    if isinstance(period, timedelta):
        return 0, period.total_seconds()
    try:
        return operator.index(period), None
    except TypeError:
        raise TypeError(
            f"sync_every must be a whole number of steps or a timedelta, not {period!r}"
        ) from None


def check_pace(
    quorum: int | None, grace: Seconds | Literal["auto"] | None
) -> tuple[int | None, bool, float | None]:
    return (
        None if quorum is None else min(whole_number("quorum", quorum), 2**31 - 1),
        grace is not None,
        None if grace is None or grace == "auto" else seconds("grace", grace),
    )


def check_checkpoints(
    folder: Folder | None, every: Seconds | None, keep: int | None
) -> Checkpoints | None:
    if folder is None:
        if every is not None or keep is not None:
            raise ValueError("checkpoint_every and checkpoint_keep need a folder in checkpoint=")
        return None
    if not isinstance(folder, str | os.PathLike):
        raise TypeError(f"checkpoint must be the path of a folder, not {folder!r}")
    if not os.fspath(folder):
        raise ValueError("checkpoint is empty; name a folder, or pass None")
    return (
        os.fsencode(os.path.expanduser(folder)),
        None if every is None else seconds("checkpoint_every", every),
        None if keep is None else min(whole_number("checkpoint_keep", keep), 2**31 - 1),
    )


def weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """The garbage collector cannot see through the core, so a cycle through it would never end."""
    reference = weakref.WeakMethod(method)
    return lambda *arguments: reference()(*arguments)  # type: ignore[misc]


class Run(ABC):
    """Entering gives every peer the run's model. Leaving commits the unfinished round, unless it is
    by an exception."""

    _core: Core
    _has_tensors = False

    def __init__(
        self,
        make: Callable[[CoreGroup], Core],
        on_round: Callable[[Any], object] | None,
        group: Group | None,
        checkpoints: Checkpoints | None,
    ) -> None:
        if on_round is not None and not callable(on_round):
            raise TypeError(f"on_round must be a function, not {on_round!r}")
        self.group = self._connect(group)
        self._core = make(self.group._core)
        self._on_round = on_round
        self._entered = False
        self._tracked: list[Tracked] = []
        self._saves = checkpoints is not None
        if checkpoints is not None:
            self._core.save_to(*checkpoints)

    def _connect(self, group: Group | None) -> Group:
        return group if group is not None else connect()

    def _defend(self, defense: Rule | None, transform: Transform | None) -> None:
        if transform is not None:
            self._core.set_transform(transforming(transform, self._has_tensors))
        if defense is None:
            return
        if not isinstance(defense, Rule):
            raise TypeError(
                f"defense must be a rule, such as atoll.robust.Median(), not {defense!r}"
            )
        self._core.set_rule(defense._native(self._has_tensors))
        if isinstance(defense, Zeno) and defense.loss is not None:
            own = self._validation = Validation(defense, weakly(self._evaluate))
            self._core.set_loss(weakly(own.loss))
            if defense.data is not None:
                self._core.set_batch(weakly(own.draw), weakly(own.allocate), weakly(own.load))

    @abstractmethod
    def _evaluate(self, loss: Callable[[Any], Any]) -> Any:
        """Calls it with the model, and leaves no trace of that."""

    @abstractmethod
    def _names(self) -> list[tuple[str, Role]]:
        """Each tensor's name and role."""

    @abstractmethod
    def _locate(self) -> list[tuple[Any, int]]:
        """Each tensor as dense memory that lives until `_written`, with its CUDA stream."""

    @abstractmethod
    def _written(self) -> None:
        """The core has written to that memory."""

    @abstractmethod
    def _exported(self) -> list[Exported]:
        """What `atoll export` is to write."""

    def _repair(self) -> None:
        """This peer's update was not finite, or too large."""
        return

    def _after_round(self) -> None:
        if self._on_round is not None:
            self._on_round(self)

    def __enter__(self: R) -> R:
        if self._entered:
            raise Error("a run can be entered only once; make a new one")
        self._entered = True
        if self._saves:
            self._core.export_as(self._exported())
        callbacks = self._locate, self._written, self._repair, self._after_round
        self._core.join(self._names(), *map(weakly, callbacks))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._core.finish()
        else:
            self._core.abandon()

    def steps(self, total: int) -> Iterator[int]:
        """Counts from where the run stands up to `total`."""
        total = whole_number("total", total)
        while (step := self._core.next_step(total)) is not None:
            yield step

    def log(self, **metrics: SupportsFloat) -> None:
        """Adds to the means in `last_round.metrics`. Values that are not finite are left out."""
        for key, value in metrics.items():
            self._core.log(key, float(value))

    def track(self, name: str, obj: Stateful) -> None:
        """Saves an object with this slot's checkpoints, and restores it now if it was saved."""
        if not isinstance(name, str):
            raise TypeError(f"track takes a name and then an object, not {name!r}")
        tracked = Tracked(name, obj)
        if self._saves:
            tracked.save()
        self._core.track(name, weakly(tracked.save), weakly(tracked.allocate), weakly(tracked.load))
        self._tracked.append(tracked)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Inside it the model is the last committed one, to evaluate or save."""
        yield

    def stop(self) -> None:
        """Ends `steps` at its next pass. Safe on any thread, and in a signal handler."""
        self._core.stop()

    @property
    def finished(self) -> bool:
        """Whether `steps` reached its end, or the run had finished before this peer came."""
        return self._core.finished

    @property
    def slot(self) -> int:
        return self.group.slot

    @property
    def slots(self) -> int:
        """How many slots there are to divide data among."""
        return self._core.slots

    @property
    def id(self) -> str:
        return self._core.id

    @property
    def is_leader(self) -> bool:
        """True on one peer, for logging and saving. It changes only at a commit."""
        return self._core.is_leader

    @property
    def last_round(self) -> Round | None:
        return round_of(self._core.last_round)

    @property
    def fingerprint(self) -> str:
        """Names the bits of the shared model, and in DiLoCo of the outer momentum."""
        return f"{self._core.fingerprint():016x}"


class DiLoCoRun(Run):
    """What DiLoCo adds in every framework."""

    _core: _core.DiLoCo

    def __init__(
        self,
        *,
        sync_every: int | timedelta,
        outer_lr: float,
        outer_momentum: float,
        outer_warmup: int | Literal["auto"],
        compression: Compression,
        fragments: int,
        overlap: int,
        weight: float,
        offload: bool | Literal["auto"],
        defense: Rule | None,
        transform: Transform | None,
        quorum: int | None,
        grace: Seconds | Literal["auto"] | None,
        checkpoint: Folder | None,
        checkpoint_every: Seconds | None,
        checkpoint_keep: int | None,
        on_round: Callable[[Any], object] | None,
        group: Group | None,
    ) -> None:
        if offload != "auto" and not isinstance(offload, bool):
            raise TypeError(f"offload must be True, False or 'auto', not {offload!r}")
        settings = (
            *check_period(sync_every),
            float(outer_lr),
            float(outer_momentum),
            None if outer_warmup == "auto" else whole_number("outer_warmup", outer_warmup),
            check_compression(compression),
            float(weight),
            None if offload == "auto" else offload,
            *check_pace(quorum, grace),
            whole_number("fragments", fragments),
            whole_number("overlap", overlap),
        )
        checkpoints = check_checkpoints(checkpoint, checkpoint_every, checkpoint_keep)
        super().__init__(lambda core: _core.DiLoCo(core, *settings), on_round, group, checkpoints)
        self._defend(defense, transform)

    @contextlib.contextmanager
    def shared(self) -> Iterator[None]:
        """Swaps the last committed model in, to evaluate or save it, then restores local work."""
        self._core.swap_in_shared()
        try:
            yield
        finally:
            self._core.swap_out_shared()
