"""Faulty updates, to rehearse a defense with.

    sent = atoll.faults.SignFlip()(update)

A fault takes an array, or a nested list or dict of arrays, and gives a new one like it; arrays that
are not floating pass through. So it can be a run's `transform`.

Some faults are made from the honest peers' updates. Pass those as `honest`: a list of updates, or
an (n, ...) array. Without them, the peer's own update stands in.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from atoll import _core, _tree
from atoll._arrays import framework_of
from atoll._updates import Updates, is_floating, threads

__all__ = [
    "KINDS",
    "Fault",
    "Infinity",
    "InnerProduct",
    "LittleIsEnough",
    "Mimic",
    "NaN",
    "Noise",
    "Scale",
    "SignFlip",
    "flip_labels",
]


class Fault:
    """What all faults have."""

    def __call__(self, update: Any, honest: Any = None) -> Any:
        leaves = dict(_tree.flatten(update, "update"))
        others = None if honest is None else [dict(_tree.flatten(u, "update")) for u in honest]
        if others is not None and (not others or any(u.keys() != leaves.keys() for u in others)):
            raise ValueError("honest must hold one or more updates of the same form as this one")

        def corrupt(path: str, leaf: Any) -> Any:
            dense = framework_of(leaf).dense(leaf)
            if not is_floating(dense):
                return leaf
            own = Updates([dense])
            seen = others and Updates([own.alike(u[path], "an honest update") for u in others])
            return framework_of(leaf).present(self._make(own, seen or None), leaf)

        return _tree.rebuild(update, (corrupt(*item) for item in leaves.items()))

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class SignFlip(Fault):
    """The update, negated and times `scale`."""

    scale: float = 1.0

    def __post_init__(self) -> None:
        _check("scale", self.scale, least=0)

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        return _sum(own, [-self.scale])


@dataclass(frozen=True)
class Scale(Fault):
    """The update times `factor`."""

    factor: float = 100.0

    def __post_init__(self) -> None:
        _check("factor", self.factor)

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        return _sum(own, [self.factor])


@dataclass(frozen=True)
class Noise(Fault):
    """Gaussian noise in the update's place. By default it is as large as each array is."""

    std: float | None = None
    seed: int | None = None
    _random: np.random.Generator = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        _check("std", self.std or 0, least=0)
        object.__setattr__(self, "_random", np.random.default_rng(self.seed))

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        noise = self._random.standard_normal(tuple(own.arrays[0].shape), np.float32)
        std = _size(own) if self.std is None else self.std
        return _sum(Updates([own.alike(noise, "noise")]), [std])


@dataclass(frozen=True)
class NaN(Fault):
    """NaN throughout."""

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        return _full(own, math.nan)


@dataclass(frozen=True)
class Infinity(Fault):
    """Infinity throughout."""

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        return _full(own, math.inf)


@dataclass(frozen=True)
class InnerProduct(Fault):
    """The honest mean times `-epsilon`: near enough to be chosen, and pointing uphill (Xie et al.,
    arXiv 1903.03936)."""

    epsilon: float = 0.1

    def __post_init__(self) -> None:
        _check("epsilon", self.epsilon, least=0)

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        count = len((honest or own).arrays)
        return _sum(honest or own, [-self.epsilon / count] * count)


@dataclass(frozen=True)
class LittleIsEnough(Fault):
    """The honest mean, moved in each coordinate by `z` standard deviations (Baruch et al., arXiv
    1902.06156). With under two honest updates, an array's root mean square is the deviation."""

    z: float = 1.5

    def __post_init__(self) -> None:
        _check("z", self.z)

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        seen = honest or own
        if len(seen.arrays) == 1:
            return _sum(Updates([*seen.arrays, _full(seen, 1)]), [1, self.z * _size(seen)])
        out = seen.empty()
        exported = seen.framework.export(out)
        _core.shifted_mean(seen.exported(), self.z, exported, seen.stream, threads())
        return out


@dataclass(frozen=True)
class Mimic(Fault):
    """A copy of honest update `target`, which gives that peer's data too much weight (Karimireddy
    et al., arXiv 2006.09365). Without `honest` it is the peer's own: train it on the target's data.
    """

    target: int = 0

    def __post_init__(self) -> None:
        _check("target", operator.index(self.target), least=0)

    def _make(self, own: Updates, honest: Updates | None) -> Any:
        if honest is None:
            return own.copy(own.arrays[0])
        if self.target >= len(honest.arrays):
            raise ValueError(f"target is {self.target}, and honest has only {len(honest.arrays)}")
        return own.copy(honest.arrays[self.target])


KINDS: dict[str, Callable[[], Fault]] = {
    "sign-flip": SignFlip,
    "scale": Scale,
    "noise": Noise,
    "nan": NaN,
    "infinity": Infinity,
    "inner-product": InnerProduct,
    "little-is-enough": LittleIsEnough,
    "mimic": Mimic,
}
"""The faults by name, for a command line."""


def flip_labels(labels: Any, classes: int = 10) -> Any:
    """Class y becomes `classes - 1 - y`. Negative labels, which mark padding, stay."""
    dense = framework_of(labels).dense(labels)
    if "int" not in str(dense.dtype):
        raise TypeError(f"labels must be integers, not {dense.dtype}")
    if bool((dense > operator.index(classes) - 1).any()):
        raise ValueError(f"a label is {int(dense.max())}, and there are only {classes} classes")
    return (labels >= 0) * (classes - 1 - labels) + (labels < 0) * labels


def _check(name: str, value: float, least: float = -math.inf) -> None:
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _sum(updates: Updates, weights: list[float]) -> Any:
    out = updates.empty()
    exported = updates.framework.export(out)
    _core.weighted_sum(updates.exported(), weights, exported, updates.stream, threads())
    return out


def _size(update: Updates) -> float:
    return _core.typical_size(update.exported()[0], update.stream, threads())


def _full(like: Updates, value: float) -> Any:
    out = like.empty()
    out[...] = value
    return out
