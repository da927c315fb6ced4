"""The order in which a peer takes the batches of a Trainer's loader.

The Trainer seeds every process alike. Each peer still passes over all the data in an epoch, so that
the run's length does not depend on how many peers there are, but in an order of its own.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import skip_first_batches
from torch.utils.data import IterableDataset

# The batches of a step, and whether they end an epoch.
Step = tuple[list[Any], bool]


def is_indexed(loader: Any) -> bool:
    has_sampler = getattr(loader, "batch_sampler", None) is not None
    return has_sampler and not isinstance(loader.dataset, IterableDataset)


def _set_epoch(loader: Any, epoch: int) -> None:
    sampler = getattr(loader, "batch_sampler", None)
    for one in (loader, sampler, getattr(sampler, "batch_sampler", None)):
        if one is not None and hasattr(one, "set_epoch"):
            one.set_epoch(epoch)


def _phase(slot: int) -> float:
    """0, 1/2, 1/4, 3/4, 1/8 and so on: far apart, however many slots there come to be."""
    return int(f"{slot:b}"[::-1], 2) / (1 << slot.bit_length())


class Indexed:
    """Starts each epoch at this slot's point of the sampler's order, and wraps around. The run's
    step alone says which batches are next."""

    def __init__(self, loader: Any, accumulation: int, slot: int) -> None:
        self._loader = loader
        self._accumulation = accumulation
        self._slot = slot
        self._steps = max(math.ceil(len(loader) / accumulation), 1)
        self._order: list[Any] = []
        self._batches: Iterator[Any] = iter(())
        self._epoch = self._next = -1

    def epochs_at(self, step: int) -> float:
        return step / self._steps

    def take(self, step: int) -> Step:
        epoch, place = divmod(step, self._steps)
        if epoch != self._epoch:
            _set_epoch(self._loader, epoch)
            order = list(self._loader.batch_sampler)
            start = int(len(order) * _phase(self._slot))
            self._order = order[start:] + order[:start]
        if epoch != self._epoch or step != self._next:
            copy = skip_first_batches(self._loader, place * self._accumulation)
            copy.batch_sampler.batch_sampler = self._order
            self._batches = iter(copy)
        self._epoch, self._next = epoch, step + 1
        last = place == self._steps - 1
        return list(itertools.islice(self._batches, None if last else self._accumulation)), last


class Stream:
    """Takes every `slots`th batch, and reads the stream again for each of the other remainders."""

    def __init__(
        self, loader: Any, accumulation: int, slot: int, slots: Callable[[], int], skipped: int
    ) -> None:
        self._loader = loader
        self._accumulation = accumulation
        self._slot = slot
        self._slots = slots
        self._steps = itertools.islice(self._all_steps(), skipped, None)

    def epochs_at(self, step: int) -> None:
        return None

    def take(self, step: int) -> Step:
        return next(self._steps, ([], True))

    def _all_steps(self) -> Iterator[Step]:
        for epoch in itertools.count():
            batches = self._epoch(epoch)
            group = list(itertools.islice(batches, self._accumulation))
            if not group:
                return
            while group:
                following = list(itertools.islice(batches, self._accumulation))
                yield group, not following
                group = following

    def _epoch(self, epoch: int) -> Iterator[Any]:
        slots = max(self._slots(), self._slot + 1)
        for turn in range(slots):
            _set_epoch(self._loader, epoch)
            yield from itertools.islice(self._loader, (self._slot + turn) % slots, None, slots)
