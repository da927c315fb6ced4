"""A run's `defense=` and `transform=`, as the core takes them."""

import contextlib
import dataclasses
import math
import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from atoll._messages import Wanted
from atoll._packing import Packed, Unpacker, pack
from atoll.robust import Zeno

Transform = Callable[[Any], Any]

# The threads of `spawn` share the generators.
_GENERATORS = threading.RLock()


def transforming(transform: Transform, tensors: bool) -> Callable[[Any], None]:
    """The function gets an array of its own, as a tensor if the run is PyTorch's."""
    if not callable(transform) or isinstance(transform, type):
        raise TypeError(f"transform must be a function or an object to call, not {transform!r}")

    def apply(borrowed: np.ndarray) -> None:
        try:
            own = borrowed.copy()
            result = transform(sys.modules["torch"].from_numpy(own) if tensors else own)
            if hasattr(result, "detach"):
                result = result.detach().float().cpu()
            if tuple(getattr(result, "shape", ())) != own.shape:
                raise ValueError(
                    f"transform must return an array of its input's shape, {own.shape}, and it "
                    f"returned {getattr(result, 'shape', type(result).__name__)}"
                )
            with np.errstate(over="ignore"):
                borrowed[:] = np.asarray(result)
        finally:
            del borrowed  # A traceback would keep it for longer than the core keeps its memory.

    return apply


def _generators() -> list[tuple[Callable[[], Any], Callable[[Any], Any], Callable[[int], Any]]]:
    """How to read, write and seed each global one."""
    found: list[Any] = [
        (random.getstate, random.setstate, random.seed),
        (np.random.get_state, np.random.set_state, np.random.seed),
    ]
    if (torch := sys.modules.get("torch")) is not None:
        generators = [torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        found += [(one.get_state, one.set_state, one.manual_seed) for one in generators]
    return found


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Training's random numbers go on afterwards as if nothing had happened."""
    with _GENERATORS:
        states = [(write, read()) for read, write, _ in _generators()]
        for _, _, set_seed in _generators():
            set_seed(seed)
        try:
            yield
        finally:
            for write, state in states:
                write(state)


class Validation:
    """Draws each round's batch for Zeno, or takes it from the owner that did, and scores on it."""

    def __init__(self, rule: Zeno, evaluate: Callable[[Callable[[Any], Any]], Any]) -> None:
        """`evaluate` calls its argument with the model, made ready to be scored."""
        self._rule = rule
        self._evaluate = evaluate
        self._unpacker = Unpacker(to_gpu=True)
        self._kind: type | None = None
        self._batch: Any = None
        self._seed = 0
        self._interruption: BaseException | None = None

    def _next(self) -> Any:
        # It follows from this peer's own seed, so that a run repeats.
        torch = sys.modules.get("torch")
        own = torch.initial_seed() if torch else int(np.random.get_state()[1][0])  # type: ignore[index]
        self._seed = random.Random(f"{own} {self._seed}").getrandbits(32)
        with _seeded(self._seed):
            return self._rule._next_batch()

    def draw(self) -> Packed:
        self._batch = self._next()
        fields = _fields(self._batch)
        sent = self._seed, fields is not None, self._batch if fields is None else fields
        return pack(sent, "Zeno's batch")

    def allocate(self, wanted: Wanted, form: bytes, rows: object) -> tuple[list[Any], int]:
        return self._unpacker.allocate(wanted, form, rows)

    def load(self) -> None:
        seed, in_fields, batch = self._unpacker.result()
        if in_fields:  # No class travels, so it is taken from a batch of this peer's own.
            self._kind = self._kind or type(self._next())
            make: Callable[..., Any] = self._kind
            batch = make(batch) if issubclass(self._kind, Mapping) else make(**batch)
        self._seed, self._batch = seed, batch

    def loss(self) -> float:
        """A loss that draws random numbers gets the same at every point, on every owner."""
        function = self._rule.loss
        assert function is not None
        # The core takes an error at a guest's update for a bad score, unless the next call raises.
        if self._interruption is not None:
            raise self._interruption
        try:
            with _seeded(self._seed):
                value = self._evaluate(lambda model: function(model, self._batch))
        except (KeyboardInterrupt, SystemExit) as interruption:
            self._interruption = interruption
            raise
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            kind = getattr(value, "shape", type(value).__name__)
            raise TypeError(f"Zeno's loss must return one number, not {kind}")
        return float(value.item() if hasattr(value, "item") else value)


def _fields(batch: Any) -> dict[Any, Any] | None:
    if dataclasses.is_dataclass(batch):
        return {field.name: getattr(batch, field.name) for field in dataclasses.fields(batch)}
    if isinstance(batch, Mapping) and not isinstance(batch, dict):
        return dict(batch)
    return batch._asdict() if hasattr(batch, "_asdict") else None
