"""Rules that make one update of many, of which some may be faulty.

    result = atoll.robust.Median()(updates)

`updates` is an (n, ...) array or a list of n arrays, and the result is like one of them. Every rule
first drops the updates that hold NaN or infinity, and counts them against its `f`.
"""

import dataclasses
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from atoll import _core
from atoll._arrays import NUMPY, Hosted, identify
from atoll._updates import Updates, floating, threads

__all__ = [
    "AdaptiveClip",
    "CenteredClip",
    "Custom",
    "Explanation",
    "GeometricMedian",
    "Krum",
    "Mean",
    "Median",
    "NearestMix",
    "Rule",
    "TrimmedMean",
    "Zeno",
]


@dataclass(frozen=True, eq=False)
class Explanation:
    result: Any
    kept: list[int]
    """The updates that had a part in the result, in rising order."""
    scores: list[float]
    """One for each update, and NaN for one that was dropped. Unless its rule says otherwise, a
    score is the update's distance from the result."""


class Rule:
    """What all rules have. `center` is the point that CenteredClip and AdaptiveClip measure from,
    such as the last result; by default it is zero."""

    def __post_init__(self) -> None:
        self._native()

    def __call__(self, updates: Any, *, center: Any = None) -> Any:
        return self._run(Updates(updates), False, {"center": center}).result

    def explain(self, updates: Any, *, center: Any = None) -> Explanation:
        return self._run(Updates(updates), True, {"center": center})

    def tolerates(self, updates: int) -> int:
        """How many of so many updates may be faulty."""
        return self._native().tolerates(max(_whole("updates", updates), 0))

    def _native(self, torch: bool = False) -> _core.Rule:
        """The core's rule. `torch` says which arrays a Custom function gets."""
        raise TypeError("make a rule of your own with atoll.robust.Custom(function)")

    def _run(
        self,
        updates: Updates,
        explained: bool,
        arrays: dict[str, Any],
        lr: float | None = None,
        loss: Callable[[Any], float] | None = None,
    ) -> Explanation:
        export, out = updates.framework.export, updates.empty()
        given = {
            name: export(updates.alike(x, name)) for name, x in arrays.items() if x is not None
        }
        kept, scores = self._native(updates.framework is not NUMPY).call(
            updates.exported(),
            export(out),
            updates.stream,
            threads(),
            explained,
            lr=lr,
            # The core writes each point to `out`, and the user's function may keep what it gets.
            loss=None if loss is None else lambda: loss(updates.present(updates.copy(out))),
            **given,
        )
        return Explanation(updates.present(out), kept, scores)


@dataclass(frozen=True)
class Mean(Rule):
    """Withstands nothing but NaN and infinity."""

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.mean()


@dataclass(frozen=True)
class Median(Rule):
    """Each coordinate's median. That of an even count is the midpoint."""

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.median()


@dataclass(frozen=True)
class TrimmedMean(Rule):
    """Each coordinate's mean without its `f` least and `f` greatest values."""

    f: int

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.trimmed_mean(_whole("f", self.f))


@dataclass(frozen=True)
class Krum(Rule):
    """The mean of the `keep` updates of lowest score, which is the sum of the squared distances to
    the n - f - 2 nearest others."""

    f: int
    keep: int = 1

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.krum(_whole("f", self.f), _whole("keep", self.keep))


@dataclass(frozen=True)
class GeometricMedian(Rule):
    """The point whose distances to the updates have the least sum."""

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.geometric_median()


@dataclass(frozen=True)
class CenteredClip(Rule):
    """Moves the center by the mean of the updates' offsets from it, each cut to `radius`, so many
    times. A score is the last offset's length before the cut."""

    radius: float
    iterations: int = 1

    def _native(self, torch: bool = False) -> _core.Rule:
        iterations = _whole("iterations", self.iterations)
        return _core.Rule.centered_clip(_real("radius", self.radius), iterations)


@dataclass(frozen=True)
class Custom(Rule):
    """`fn` gets the finite updates as one new (n, ...) array, and gives the result. You vouch that
    it withstands `f` faulty ones."""

    fn: Callable[[Any], Any]
    f: int = 0

    def _native(self, torch: bool = False) -> _core.Rule:
        if not callable(self.fn):
            raise TypeError(f"Custom takes a function, not {type(self.fn).__name__}")

        def call(borrowed: list[Any], out: Any) -> None:
            try:
                stacked = (sys.modules["torch"] if torch else np).stack(borrowed)
                like = Updates(stacked[:1])
                like.framework.assign(out, like.alike(self.fn(stacked), "the function's result"))
            finally:
                # A traceback would keep these for longer than the core keeps their memory.
                del borrowed, out

        name = getattr(self.fn, "__qualname__", type(self.fn).__qualname__)
        return _core.Rule.custom(call, torch, _whole("f", self.f), name)


@dataclass(frozen=True)
class NearestMix(Rule):
    """Replaces each update by the mean of the n - f nearest, and hands those to `then`."""

    f: int
    then: Rule

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.nearest_mix(_whole("f", self.f), _next(self.then, torch))


@dataclass(frozen=True)
class AdaptiveClip(Rule):
    """Cuts the 2f(n - f)/n longest updates to the length of the next, and hands all to `then`."""

    f: int
    then: Rule

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.adaptive_clip(_whole("f", self.f), _next(self.then, torch))


@dataclass(frozen=True)
class Zeno(Rule):
    """Scores each update u as loss(at) - loss(at - lr * u) - rho * |u|^2, and so withstands a
    faulty majority.

    With `drop`, it averages all but so many of the worst, and `rho` defaults to 0.0005. Without,
    it keeps those that compare well with `reference`, a trusted update, and `rho` defaults to 0.

    It calls `loss(point, batch)`. Unless a call has a `batch`, it takes the next one from `data`,
    which is started again at its end.
    """

    loss: Callable[[Any, Any], Any] | None = None
    data: Iterable[Any] | None = None
    drop: int | None = None
    rho: float | None = None
    _batches: list[Iterator[Any]] = field(
        default_factory=list, init=False, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss must be a function, not {type(self.loss).__name__}")
        if not (self.data is None or any(hasattr(self.data, name) for name in _ITERABLE)):
            raise TypeError(f"data must give batches, which {type(self.data).__name__} does not")
        super().__post_init__()

    def __call__(  # type: ignore[override]
        self,
        updates: Any,
        *,
        at: Any = None,
        lr: float | None = None,
        batch: Any = None,
        reference: Any = None,
    ) -> Any:
        """`at` is the parameters that the updates are for. `lr` is 0.2 by default."""
        return self.explain(updates, at=at, lr=lr, batch=batch, reference=reference).result

    def explain(  # type: ignore[override]
        self,
        updates: Any,
        *,
        at: Any = None,
        lr: float | None = None,
        batch: Any = None,
        reference: Any = None,
    ) -> Explanation:
        given = scored = Updates(updates)
        # A small step would be lost in a dtype narrower than that of the parameters.
        if hasattr(at, "dtype") and floating(at).itemsize > given.arrays[0].itemsize:
            like = Updates([at])
            if like.framework is given.framework:
                scored = Updates([like.alike(update, "an update") for update in given.arrays])
        drawn = self._next_batch() if batch is None else batch

        def loss(point: Any) -> float:
            assert self.loss is not None
            value = self.loss(point, drawn)
            if isinstance(framework := identify(value), Hosted):
                value = framework.dense(value)
            return float(value.item() if hasattr(value, "item") else value)

        found = self._run(
            scored,
            True,
            {"at": at, "reference": reference},
            None if lr is None else _real("lr", lr),
            None if self.loss is None else loss,
        )
        if scored is given:
            return found
        return dataclasses.replace(found, result=given.present(given.copy(found.result)))

    def _next_batch(self) -> Any:
        if self.data is None:
            return None
        for batches in self._batches:
            for batch in batches:
                return batch
        self._batches[:] = [iter(self.data)]
        for batch in self._batches[0]:
            return batch
        raise ValueError(
            "Zeno's data has no batch left; give it a list, a loader or an endless one"
        )

    def _native(self, torch: bool = False) -> _core.Rule:
        return _core.Rule.zeno(
            None if self.drop is None else _whole("drop", self.drop),
            None if self.rho is None else _real("rho", self.rho),
        )


_ITERABLE = ("__iter__", "__getitem__")


def _whole(name: str, value: Any) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if abs(value) >= 2**31:
        raise ValueError(f"{name} is out of range: {value}")
    return operator.index(value)


def _real(name: str, value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return float(value)


def _next(then: Any, torch: bool) -> _core.Rule:
    if not isinstance(then, Rule):
        raise TypeError(f"then must be a rule, such as Median(), not {then!r}")
    return then._native(torch)
